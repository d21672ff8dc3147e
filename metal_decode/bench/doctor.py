"""A health report that needs no model: the machine, each kernel's check and speed, and what was found."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx
import numpy as np

from metal_decode import catalog, machine, progress
from metal_decode.bench import chains, host
from metal_decode.bench.peers import llama_bench
from metal_decode.catalog.openchat import CONFIG
from metal_decode.engine import selfcheck
from metal_decode.errors import SetupError
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.synthetic import random_tensor
from metal_decode.kernels import apple, cpu
from metal_decode.kernels.base import AttentionWeights, Kernels, Matrices
from metal_decode.kernels.check import measure
from metal_decode.kernels.metal import MetalKernels, launch
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.kernels.stock import MlxKernels
from metal_decode.results.record import Check, Host, is_pin

_STREAM_BYTES = 400_000_000  # Copies of a matrix are read in turn, so that none stays in a cache.
_PATTERN_ROWS = 1021  # Random rows repeat after this many: making them is slower than timing them.
_WIDTH, _FFN, _KV = CONFIG.width, CONFIG.ffn_width, CONFIG.kv_heads * CONFIG.head_size
# An operation, its type, and its matrices' shapes in openchat.
_CASES = (
    ("attention", "Q4_K", ((_WIDTH, _WIDTH), (_KV, _WIDTH), (_KV, _WIDTH))),
    ("project_add", "Q4_K", ((_WIDTH, _WIDTH),)),
    ("swiglu", "Q4_K", ((_FFN, _WIDTH), (_FFN, _WIDTH))),
    *(("project_add", kind, ((_WIDTH, _FFN),)) for kind in ("Q4_K", "Q5_K", "Q8_0", "Q4_0")),
    ("project", "Q6_K", ((CONFIG.vocab_size, _WIDTH),)),
)


@dataclass(frozen=True)
class Speed:
    check: Check
    gb_per_s: float | None  # Of the file's bytes. None where the check failed.


@dataclass(frozen=True)
class SetReport:
    name: str
    device: str
    detail: str
    checks: list[Check]
    speeds: list[Speed]
    error: str | None = None

    @property
    def passed(self) -> bool:
        return not self.error and all(check.passed for check in (*self.checks, *(s.check for s in self.speeds)))


@dataclass(frozen=True)
class Report:
    passed: bool
    host: Host
    kernels: list[SetReport]
    llama_bench: str
    openchat_found: bool


def examine() -> Report:
    sets = list(_sets())
    return Report(
        passed=all(report.passed for report in sets),
        host=host.describe("gpu" if apple.has_gpu() else "cpu", machine.cores()),
        kernels=sets,
        llama_bench=_llama_bench(),
        openchat_found=catalog.find_openchat() is not None,
    )


def _llama_bench() -> str:
    binary = llama_bench.find()
    try:
        commit = binary and llama_bench.commit_of(binary)
    except SetupError:
        return "found, but it does not run"
    return f"found, build {commit} ({'the' if is_pin(commit) else 'not the'} pin)" if commit else "not found"


def _sets() -> Iterator[SetReport]:
    if apple.has_gpu():
        yield _examine_set(MetalKernels, launch.TYPES)
        yield _examine_set(MlxKernels, (*launch.TYPES, "F16"))
        return
    try:
        types = tuple(cpu.native().TYPES)
    except SetupError as error:
        yield SetReport("cpu", "cpu", "", [], [], str(error))
        return
    yield _examine_set(partial(cpu.CpuKernels, threads=machine.cores()), types)


def _examine_set(factory: selfcheck.Factory, types: tuple[str, ...]) -> SetReport:
    kernels = factory(CONFIG)
    report = SetReport(kernels.name, kernels.device, kernels.detail, [], [])
    try:
        with progress.task(f"Checking and timing the {kernels.name} kernels", len(types) + len(_CASES)) as advance:
            for kind in types:
                report.checks.extend(selfcheck.check_type(factory, kind))
                advance(1)
            report.checks.append(selfcheck.check_steps(factory))
            for case in _CASES:
                report.speeds.append(_speed(kernels, *case))
                mx.clear_cache()
                advance(1)
    except Exception as error:  # A bug report needs all that Metal's compiler or driver said.
        return replace(report, error=str(error))
    return report


def _operation(kernels: Kernels, name: str, x: mx.array, norm: mx.array) -> Callable[[Matrices, mx.array], mx.array]:
    """A function of the matrices, and of an input that the same operation may have given."""
    at = kernels.positions(0, 1, 1)

    def attention(matrices: Matrices, last: mx.array) -> mx.array:
        cache = mx.zeros((2, CONFIG.kv_heads, 1, CONFIG.head_size), kernels.cache_dtype)
        return kernels.attention(last.astype(mx.float32), AttentionWeights(norm, matrices), cache, at)[0]

    if name == "project_add":
        return lambda matrices, last: kernels.project_add(x, matrices, last[:, :_WIDTH])
    if name == "attention":
        return attention
    return lambda matrices, last: getattr(kernels, name)(last[:, : x.size], norm, matrices)


def _speed(kernels: Kernels, name: str, kind: str, shapes: tuple[tuple[int, int], ...]) -> Speed:
    def make(index: int, rows: int, width: int) -> Tensor:
        pattern = random_tensor(str(index), kind, (min(rows, _PATTERN_ROWS), width))
        return pattern.take(np.arange(rows) % _PATTERN_ROWS)

    tensors = [make(index, *shape) for index, shape in enumerate(shapes)]
    x = mx.array(np.random.default_rng(0).standard_normal((1, shapes[0][1]), np.float32))
    norm, reference = mx.array(np.ones(x.size, np.float32)), ReferenceKernels(CONFIG)
    with mx.stream(reference.stream):
        expected = np.array(_operation(reference, name, x, norm)(reference.load(*tensors), x))
    run, size = _operation(kernels, name, x, norm), sum(tensor.data.size for tensor in tensors)
    copies = [
        kernels.load(*(replace(t, data=t.data.copy()) for t in tensors)) for _ in range(-(-_STREAM_BYTES // size))
    ]
    title = f"{name} {kind} {sum(rows for rows, _ in shapes)} x {x.size}"
    check = measure(title, np.array(run(copies[0], x).astype(mx.float32)), expected, kernels.tolerance)
    if not check.passed:
        return Speed(check, None)
    seconds = chains.chain_s([partial(run, copy) for copy in copies], x)
    return Speed(check, size * len(copies) / seconds / 1e9)
