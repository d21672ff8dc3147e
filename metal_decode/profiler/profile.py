"""The `profile` command's measurement: the time that each operation takes in a decode step."""

import json
import statistics
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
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

_WARM_UP, _MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 2, 5, 300, 6.0
_TRACED_ROUNDS = 8
_REMAINDER_LIMIT = 0.15
_Item = TypeVar("_Item")

BY_CLOCKS = (
    "The rows come from the kernels' own clocks inside real decode steps. qkv, swiglu and output include their "
    "RMSNorm, and attention includes RoPE. Orchestration is the time in which no kernel runs."
)
BY_CHAINS = (
    "Each kind of operation ran as a chain over all layers, in one command buffer. That leaves out switches between "
    "kinds, gaps between command buffers, and encoding that does not overlap the device's work. It also adds a small "
    "kernel between some operations. qkv includes RoPE. Orchestration is graph building plus one evaluation's latency."
)


@dataclass(frozen=True, kw_only=True)
class Operation:
    name: str
    type: str | None
    calls: int
    ms: float
    share: float  # `ms` as a fraction of the profile's `step_ms`.
    gb_per_s: float | None
    read_bandwidth_share: float | None


@dataclass(frozen=True, kw_only=True)
class Profile:
    ran: str
    depth: int
    step_ms: float  # Measured on separate decode steps, with profiling off.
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
        with progress.task(f"Filling the KV cache to depth {depth}", 1):
            decode_loop.prefill(loaded.model, sequence, RandomTokens(checkpoint).take(depth))
    return loaded, sequence


def step(loaded: engine.Engine, sequence: TokenSequence) -> Step:
    """Time one decode step in sync mode, then rewind the sequence."""
    depth, timer = sequence.length, StepTimer(loaded.kernels)
    deque(decode_loop.sync_steps(loaded.model, sequence, [0], timer), maxlen=0)
    sequence.rewind(depth)
    return timer.steps[0]


def measure(checkpoint: Checkpoint, kernels: str, threads: int | None, depth: int) -> tuple[Profile, str]:
    """Return the profile, and a trace of its first rounds in the JSON format that Perfetto opens."""
    if kernels == "reference":
        raise InputError("the reference kernels are for checking, and have no profile; choose other --kernels")
    Workload(n_gen=1, depths=(depth,), modes=("sync",)).require_fit(checkpoint)
    chosen = select_kernels(kernels, checkpoint, threads, depth + 1).kernels
    host_info = host.describe(chosen.device, chosen.threads)
    loaded, sequence = at_depth(checkpoint, kernels, threads, depth)
    checks = decode.run_self_test(loaded)
    monitor = LoadMonitor(chosen.threads if chosen.device == "cpu" else 0)
    step_ops = list(ops.step_ops(loaded, sequence))
    steps_ns, rounds, method = _rounds(loaded, sequence, step_ops)
    monitor.sample()
    step_ms = statistics.fmean(_drop_slowest(sorted(steps_ns))) / 1e6
    kept = _drop_slowest(sorted(rounds, key=lambda intervals: sum(interval.ns for interval in intervals)))
    operations = _operations(step_ops, kept, step_ms, host_info)
    remainder_ms = step_ms - sum(operation.ms for operation in operations)
    warnings = [*loaded.notices, *monitor.notices]
    if abs(remainder_ms) > _REMAINDER_LIMIT * step_ms:
        gap = f"The sum of the rows differs from the step's time by {abs(remainder_ms) / step_ms:.0%}"
        warnings.append(Notice("remainder", f"{gap}, so the rows are only a rough guide."))
    profile = Profile(
        ran=loaded.description,
        depth=depth,
        step_ms=step_ms,
        operations=operations,
        remainder_ms=remainder_ms,
        steps=len(rounds),
        method=method,
        host=host_info,
        checks=checks,
        warnings=warnings,
    )
    return profile, _trace(loaded.description, rounds[:_TRACED_ROUNDS])


def _rounds(
    loaded: engine.Engine, sequence: TokenSequence, step_ops: Sequence[ops.ProfiledOp]
) -> tuple[list[int], list[list[Interval]], str]:
    """Alternate plain and profiled steps. Return the plain times, the profiled intervals, and the method used."""
    rounds: list[list[Interval]] = []
    steps_ns, chains, depth = [], None, sequence.length
    deadline = time.monotonic() + _SECONDS
    with progress.task("Profiling", 1):
        while len(rounds) < _WARM_UP + _MIN_ROUNDS or (len(rounds) < _MAX_ROUNDS and time.monotonic() < deadline):
            plain_step = step(loaded, sequence)
            intervals = timing.by_clocks(loaded, step_ops, lambda: mx.eval(loaded.model((sequence, [0]))))
            sequence.rewind(depth)
            if intervals is None:
                chains = chains or timing.Chains(loaded, step_ops)
                intervals = chains.intervals(plain_step.build_ns)
            steps_ns.append(plain_step.total_ns)
            rounds.append(intervals)
    return steps_ns[_WARM_UP:], rounds[_WARM_UP:], BY_CHAINS if chains else BY_CLOCKS


def _drop_slowest(fastest_first: list[_Item]) -> list[_Item]:
    """Drop the slowest fifth, which the operating system probably delayed."""
    return fastest_first[: len(fastest_first) - len(fastest_first) // 5]


def _operations(
    step_ops: Sequence[ops.ProfiledOp], rounds: Sequence[list[Interval]], step_ms: float, host_info: Host
) -> list[Operation]:
    calls = Counter([*(op.kind for op in step_ops), ORCHESTRATION])
    sizes, totals_ns = Counter[Kind](), Counter[Kind]()
    for op in step_ops:
        sizes[op.kind] += op.bytes
    for interval in chain.from_iterable(rounds):
        totals_ns[interval.kind] += interval.ns

    def operation(kind: Kind) -> Operation:
        ms, read = totals_ns[kind] / len(rounds) / 1e6, host_info.read_gb_per_s
        speed = sizes[kind] / ms / 1e6 if ms > 0 and sizes[kind] else None
        return Operation(
            name=kind[0],
            type=kind[1] or None,
            calls=calls[kind],
            ms=ms,
            share=ms / step_ms,
            gb_per_s=speed,
            read_bandwidth_share=speed / read if speed and read else None,
        )

    return sorted(map(operation, calls), key=lambda row: -row.ms)


def _trace(title: str, rounds: Sequence[list[Interval]]) -> str:
    """Format the rounds as Chrome trace events, whose times are in microseconds."""
    zero_ns, track = min(interval.start_ns for interval in rounds[0]), {"pid": 1, "tid": 1}
    events: list[dict[str, object]] = [{"ph": "M", "name": "process_name", "args": {"name": title}, **track}]
    for number, intervals in enumerate(rounds):
        for interval in intervals:
            name = " ".join(interval.kind).strip()
            times = {"ts": (interval.start_ns - zero_ns) / 1e3, "dur": max(interval.ns, 0) / 1e3}
            events.append({"ph": "X", "name": name, "args": {"step": number}, **times, **track})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"
