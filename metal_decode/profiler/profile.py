"""Where a step's time goes."""

import json
import statistics
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import mlx.core as mx

from metal_decode import engine
from metal_decode.bench import decode, host
from metal_decode.bench.load_monitor import LoadMonitor
from metal_decode.bench.workload import RandomTokens, Workload
from metal_decode.engine.select_kernels import select_kernels
from metal_decode.errors import InputError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.model.sequence import TokenSequence
from metal_decode.profiler import ops, timing
from metal_decode.profiler.ops import Kind
from metal_decode.profiler.timing import ORCHESTRATION, Interval
from metal_decode.results.record import Host
from metal_decode.runtime import decode_loop
from metal_decode.runtime.timer import StepTimer
from metal_decode.utils import progress
from metal_decode.utils.diagnostics import Check, Notice, Step

_WARM_UP, _LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 2, 5, 300, 6.0
_TRACED_ROUNDS = 8
_REMAINDER_LIMIT = 0.15
_Item = TypeVar("_Item")

BY_CLOCKS = (
    "The rows come from the kernels' own clocks inside real steps. qkv, swiglu and output include their norms, and "
    "attention includes RoPE. Orchestration is the time in which no kernel runs."
)
BY_CHAINS = (
    "Each kind of operation ran as a chain over all layers, in one command buffer. That leaves out the changes between "
    "kinds, the gaps between command buffers, and encoding that the device does not hide; and it adds a small kernel "
    "between some links. qkv includes RoPE. Orchestration is building the step, and one evaluation's latency."
)


@dataclass(frozen=True, kw_only=True)
class Operation:
    name: str
    type: str | None
    calls: int
    ms: float
    share: float  # Of `step_ms`.
    gb_per_s: float | None
    read_bandwidth_share: float | None


@dataclass(frozen=True, kw_only=True)
class Profile:
    ran: str
    depth: int
    step_ms: float  # Of other steps, in which nothing was profiled.
    operations: list[Operation]
    remainder_ms: float
    steps: int
    method: str
    host: Host
    checks: list[Check]
    warnings: list[Notice]


def at_depth(
    checkpoint: Checkpoint, kernels: str, threads: int | None, depth: int
) -> tuple[engine.Engine, TokenSequence]:
    loaded = engine.load(checkpoint, kernels, threads, depth + 1)
    sequence = loaded.model.sequence()
    sequence.reserve(depth + 1)
    if depth:
        with progress.task(f"Filling the cache to depth {depth}", 1):
            decode_loop.prefill(loaded.model, sequence, RandomTokens(checkpoint).take(depth))
    return loaded, sequence


def step(loaded: engine.Engine, sequence: TokenSequence) -> Step:
    """As the sync mode times one. The sequence is left as it was."""
    depth, timer = sequence.length, StepTimer(loaded.kernels)
    deque(decode_loop.sync_steps(loaded.model, sequence, [0], timer), maxlen=0)
    sequence.rewind(depth)
    return timer.steps[0]


def measure(checkpoint: Checkpoint, kernels: str, threads: int | None, depth: int) -> tuple[Profile, str]:
    """With a trace of some of it, in the JSON that Perfetto opens."""
    if kernels == "reference":
        raise InputError("the reference kernels are for checking, and have no profile; choose other --kernels")
    Workload(n_gen=1, depths=(depth,), modes=("sync",)).require_fit(checkpoint)
    chosen = select_kernels(kernels, checkpoint, threads, depth + 1).kernels
    machine_facts = host.describe(chosen.device, chosen.threads)
    loaded, sequence = at_depth(checkpoint, kernels, threads, depth)
    checks = decode.checked(loaded)
    watch = LoadMonitor(chosen.threads * (chosen.device == "cpu"))
    parts = list(ops.step_ops(loaded, sequence))
    steps_ns, rounds, method = _rounds(loaded, sequence, parts)
    watch.sample()
    step_ms = statistics.fmean(_usual(steps_ns, steps_ns)) / 1e6
    usual = _usual(rounds, [sum(span.ns for span in spans) for spans in rounds])
    operations = _operations(parts, usual, step_ms, machine_facts)
    remainder_ms = step_ms - sum(operation.ms for operation in operations)
    warnings = [*loaded.notices, *watch.notices]
    if abs(remainder_ms) > _REMAINDER_LIMIT * step_ms:
        message = f"The rows miss the step by {abs(remainder_ms) / step_ms:.0%}, so they are only a rough guide."
        warnings.append(Notice("remainder", message))
    profile = Profile(
        ran=loaded.description,
        depth=depth,
        step_ms=step_ms,
        operations=operations,
        remainder_ms=remainder_ms,
        steps=len(rounds),
        method=method,
        host=machine_facts,
        checks=checks,
        warnings=warnings,
    )
    return profile, _trace(loaded.description, rounds[:_TRACED_ROUNDS])


def _rounds(
    loaded: engine.Engine, sequence: TokenSequence, parts: Sequence[ops.ProfiledOp]
) -> tuple[list[int], list[list[Interval]], str]:
    """Plain steps and profiled ones take turns."""
    rounds: list[list[Interval]] = []
    steps_ns, chains, depth = [], None, sequence.length
    deadline = time.monotonic() + _SECONDS
    with progress.task("Profiling", 1):
        while len(rounds) < _WARM_UP + _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.monotonic() < deadline):
            plain = step(loaded, sequence)
            spans = timing.by_clocks(loaded, parts, lambda: mx.eval(loaded.model((sequence, [0]))))
            sequence.rewind(depth)
            if spans is None:
                chains = chains or timing.Chains(loaded, parts)
                spans = chains.spans(plain.build_ns)
            steps_ns.append(plain.total_ns)
            rounds.append(spans)
    return steps_ns[_WARM_UP:], rounds[_WARM_UP:], BY_CHAINS if chains else BY_CLOCKS


def _usual(items: Sequence[_Item], times_ns: Sequence[int]) -> list[_Item]:
    """Less the slowest fifth, which the system held up."""
    order = sorted(range(len(items)), key=times_ns.__getitem__)
    return [items[index] for index in order[: len(order) - len(order) // 5]]


def _operations(
    parts: Sequence[ops.ProfiledOp], rounds: Sequence[list[Interval]], step_ms: float, machine_facts: Host
) -> list[Operation]:
    calls = Counter([*(part.kind for part in parts), ORCHESTRATION])
    sizes, totals_ns = Counter[Kind](), Counter[Kind]()
    for part in parts:
        sizes[part.kind] += part.bytes
    for spans in rounds:
        for span in spans:
            totals_ns[span.kind] += span.ns

    def operation(kind: Kind) -> Operation:
        ms, read = totals_ns[kind] / len(rounds) / 1e6, machine_facts.read_gb_per_s
        speed = sizes[kind] / ms / 1e6 if ms and sizes[kind] else None
        return Operation(
            name=kind[0],
            type=kind[1] or None,
            calls=calls[kind],
            ms=ms,
            share=ms / step_ms,
            gb_per_s=speed,
            read_bandwidth_share=speed / read if speed and read else None,
        )

    return sorted(map(operation, calls), key=lambda each: -each.ms)


def _trace(title: str, rounds: Sequence[list[Interval]]) -> str:
    """Chrome's trace events, in microseconds."""
    zero_ns, track = min(span.start_ns for span in rounds[0]), {"pid": 1, "tid": 1}
    events: list[dict[str, object]] = [{"ph": "M", "name": "process_name", "args": {"name": title}, **track}]
    for number, spans in enumerate(rounds):
        for span in spans:
            times = {"ts": (span.start_ns - zero_ns) / 1e3, "dur": span.ns / 1e3}
            events.append({"ph": "X", "name": " ".join(span.kind).strip(), "args": {"step": number}, **times, **track})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"
