"""The `doctor` report, which needs no model: the machine, each kernel's self-test and speed, and what is installed."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import mlx.core as mx
import numpy as np

from metal_decode import hub
from metal_decode.bench import host
from metal_decode.bench.peers import llama_bench
from metal_decode.engine import microbench, selftest
from metal_decode.engine.selftest.attention import check_attention
from metal_decode.engine.selftest.ops import measure
from metal_decode.errors import SetupError
from metal_decode.formats.layers import AttentionSpec
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.synthetic import random_tensor
from metal_decode.hub.openchat import CONFIG
from metal_decode.kernels import apple, cpu, gpu_timestamps
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.metal import MetalKernels, launch
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.profiler.kv_copies import kv_cache_copies
from metal_decode.results.record import Host, is_pinned_commit
from metal_decode.utils import machine, progress
from metal_decode.utils.diagnostics import Check

_STREAM_BYTES = 400_000_000  # Copies of a matrix are read in turn, so that none stays in a cache.
_PATTERN_ROWS = 1021  # Random rows repeat after this many, because generating them all would outlast the timing.
_HIDDEN, _INTERMEDIATE, _KV = CONFIG.hidden_size, CONFIG.intermediate_size, CONFIG.kv_heads * CONFIG.head_dim
_SPEC = cast(AttentionSpec, tensor_map_of(CONFIG).layers[0].attention.spec)
# An operation, its type, and its matrices' shapes in openchat-3.5.
_CASES = (
    ("attention", "Q4_K", ((_HIDDEN, _HIDDEN), (_KV, _HIDDEN), (_KV, _HIDDEN))),
    ("linear_add", "Q4_K", ((_HIDDEN, _HIDDEN),)),
    ("swiglu", "Q4_K", ((_INTERMEDIATE, _HIDDEN), (_INTERMEDIATE, _HIDDEN))),
    *(("linear_add", kind, ((_HIDDEN, _INTERMEDIATE),)) for kind in ("Q4_K", "Q5_K", "Q8_0", "Q4_0")),
    ("norm_linear", "Q6_K", ((CONFIG.vocab_size, _HIDDEN),)),
)


@dataclass(frozen=True)
class Speed:
    check: Check
    gb_per_s: float | None  # Counts the weights at their size in the file. None if the check failed.


@dataclass(frozen=True)
class SetReport:
    name: str
    device: str
    detail: str
    checks: list[Check]
    speeds: list[Speed]
    error: str | None = None
    kv_cache_copies: float | None = None  # On a GPU: the peak memory that pipelined steps add, in whole KV caches.

    @property
    def passed(self) -> bool:
        return not self.error and all(check.passed for check in (*self.checks, *(s.check for s in self.speeds)))


@dataclass(frozen=True)
class DoctorReport:
    passed: bool
    host: Host
    kernels: list[SetReport]
    llama_bench: str
    openchat_found: bool
    gpu_timestamps: str | None  # On a GPU: whether its timestamps can be read, or why not.


def examine() -> DoctorReport:
    sets = list(_sets())
    return DoctorReport(
        passed=all(report.passed for report in sets),
        host=host.describe("gpu" if apple.has_gpu() else "cpu", machine.cores()),
        kernels=sets,
        llama_bench=_llama_bench(),
        openchat_found=hub.find_openchat() is not None,
        gpu_timestamps=_gpu_timestamps() if apple.has_gpu() else None,
    )


def _gpu_timestamps() -> str:
    reason = gpu_timestamps.unavailable()
    return f"not used, because {reason}" if reason else "readable"


def _llama_bench() -> str:
    if not (binary := llama_bench.find()):
        return "not found"
    try:
        commit, is_debug = llama_bench.identify(binary)
    except SetupError:
        return "found, but it does not run"
    missing = llama_bench.missing_instructions_of(binary, hub.find_openchat())
    faults = [
        "it is a debug build" if is_debug else "",
        missing and f"it was built without this CPU's {', '.join(missing)}",
    ]
    text = f"found, build {commit} ({'' if is_pinned_commit(commit) else 'not '}the pinned build)"
    if found := [str(fault) for fault in faults if fault]:
        return f"{text}; compare will give it no verdict, because {' and '.join(found)}"
    return text + ("; its instruction sets are not known yet" if missing is None else "")


def _sets() -> Iterator[SetReport]:
    if apple.has_gpu():
        yield _examine_set(MetalKernels(), launch.TYPES)
        yield _examine_set(MlxKernels(), (*launch.TYPES, "F16"))
        yield _examine_set(MetalKernels(Tuning(frozenset({"subnormal"}))), launch.TYPES)
        return
    try:
        types = tuple(cpu.native().TYPES)
    except SetupError as error:
        yield SetReport("cpu", "cpu", "", [], [], str(error))
        return
    yield _examine_set(cpu.CpuKernels.create(None), types)


def _examine_set(kernels: Kernels, types: tuple[str, ...]) -> SetReport:
    report = SetReport(kernels.name, kernels.device, kernels.detail, [], [])
    try:
        with progress.task(f"Checking and timing the {kernels.name} kernels", len(types) + len(_CASES)) as advance:
            for kind in types:
                report.checks.extend(selftest.check_type(kernels, kind))
                advance(1)
            report.checks.append(selftest.check_steps(kernels))
            hybrid = selftest.check_steps(kernels, selftest.hybrid())
            report.checks.append(replace(hybrid, name="whole steps with experts and a delta net"))
            quantized = copy.copy(kernels).with_cache_type("q8_0")
            report.checks.append(replace(selftest.check_steps(quantized), name="whole steps with a q8_0 KV cache"))
            if isinstance(kernels, MetalKernels):
                report.checks.extend(check_attention(each, _SPEC, has_sinks=False) for each in (kernels, quantized))
            for case in _CASES:
                report.speeds.append(_speed(kernels, *case))
                mx.clear_cache()
                advance(1)
            if kernels.device == "gpu":
                report = replace(report, kv_cache_copies=kv_cache_copies(kernels))
    except Exception as error:  # A bug report needs all that Metal's compiler or driver said.
        return replace(report, error=str(error))
    return report


def _speed(kernels: Kernels, name: str, kind: str, shapes: tuple[tuple[int, int], ...]) -> Speed:
    tensors = []
    for index, (rows, n_cols) in enumerate(shapes):
        pattern = random_tensor(str(index), kind, (min(rows, _PATTERN_ROWS), n_cols))
        tensors.append(pattern.take(np.arange(rows) % _PATTERN_ROWS))
    x = mx.array(np.random.default_rng(0).standard_normal((1, shapes[0][1]), np.float32))
    reference, size = ReferenceKernels(), sum(tensor.data.size for tensor in tensors)
    with mx.stream(reference.stream):
        expected = np.array(microbench.standalone_op(reference, name, x, tensors, _SPEC)(x))
    n_copies = -(-_STREAM_BYTES // size)  # Each link loads its own copy of the tensors.
    links = [microbench.standalone_op(kernels, name, x, tensors, _SPEC) for _ in range(n_copies)]
    title = f"{name} {kind} {sum(rows for rows, _ in shapes)} x {x.size}"
    check = measure(title, np.array(links[0](x).astype(mx.float32)), expected, kernels.tolerance)
    return Speed(check, size * len(links) / microbench.chain_s(links, x) / 1e9 if check.passed else None)
