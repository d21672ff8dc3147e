"""The `profile` command's measurement: the time that each operation takes in a forward pass."""

import json
import statistics
import time
from collections import Counter, defaultdict, deque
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
from metal_decode.profiler.summary import Operation, Profile, concluded
from metal_decode.profiler.timing import ORCHESTRATION, Interval
from metal_decode.results.record import Host
from metal_decode.runtime import decode_loop
from metal_decode.runtime.timer import StepTimer
from metal_decode.utils import progress
from metal_decode.utils.diagnostics import Notice, Step

_WARM_UP, _MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 2, 5, 300, 6.0
_MIN_PREFILL_ROUNDS, _TRACED_ROUNDS = 2, 8
_PROBES = 3  # Of the read bandwidth, on which the floor depends.
_REMAINDER_LIMIT = 0.15
_Item = TypeVar("_Item")

BY_CLOCKS = (
    "The rows come from the kernels' own clocks inside real forward passes. qkv, swiglu and output include their "
    "RMSNorm, and attention includes RoPE. Orchestration is the time in which no kernel runs."
)
BY_CHAINS = (
    "Each kind of operation ran as a chain over all layers, in one command buffer. That leaves out switches between "
    "kinds, gaps between command buffers, and encoding that does not overlap the device's work. It also adds a small "
    "kernel between some operations. qkv includes RoPE. Orchestration is graph building plus one evaluation's latency."
)


@dataclass(frozen=True)
class _Pass:
    """A forward pass to profile: a decode pass, or one chunk of a prefill."""

    tokens: Sequence[int]
    all_logits: bool = True


@dataclass(frozen=True)
class _Timed:
    operations: list[ops.ProfiledOp]
    step_ms: float
    rounds: list[list[Interval]]
    method: str


def at_depth(
    checkpoint: Checkpoint, kernels: str, threads: int | None, depth: int, cache_type: str = "f16"
) -> tuple[engine.Engine, TokenSequence]:
    loaded = engine.load(checkpoint, kernels, threads, depth + 1, cache_type=cache_type)
    sequence = loaded.model.sequence()
    _fill(loaded, sequence, depth, 1)
    return loaded, sequence


def _fill(loaded: engine.Engine, sequence: TokenSequence, depth: int, room: int) -> None:
    sequence.reserve(depth + room)
    if missing := depth - sequence.length:
        with progress.task(f"Filling the KV cache to depth {depth}", 1):
            decode_loop.prefill(loaded.model, sequence, RandomTokens(loaded.checkpoint).take(missing))
    if depth:  # Sliding windows and recurrent states can undo a long pass only from a snapshot.
        sequence.snapshot()


def step(loaded: engine.Engine, sequence: TokenSequence, tokens: Sequence[int] = (0,), all_logits: bool = True) -> Step:
    """Time one forward pass that waits for its logits, then rewind the sequence."""
    depth, timer = sequence.length, StepTimer(loaded.kernels)
    deque(decode_loop.sync_steps(loaded.model, sequence, tokens, timer, len(tokens), all_logits), maxlen=0)
    sequence.rewind(depth)
    return timer.steps[0]


def measure(
    checkpoint: Checkpoint,
    kernels: str,
    threads: int | None,
    depths: Sequence[int],
    width: int = 1,
    n_prompt: int = 0,
    cache_type: str = "f16",
) -> tuple[list[Profile], str]:
    """Profile a decode pass, or with `n_prompt` a prefill, at each depth. Also return a trace that Perfetto opens."""
    if kernels == "reference":
        raise InputError("the reference kernels are for checking, and have no profile; choose other --kernels")
    if n_prompt and width != 1:
        raise InputError("-p profiles a prefill, and --width a decode pass; give one of them")
    workload = Workload(n_gen=1, n_prompt=n_prompt, depths=tuple(depths), widths=(width,), modes=("sync",))
    workload.require_fit(checkpoint)
    chosen = select_kernels(kernels, checkpoint, threads, workload.max_positions, cache_type=cache_type).kernels
    host_info = host.describe(chosen.device, chosen.threads)
    for _ in range(_PROBES - 1):
        host_info = host.with_bandwidth_probe(host_info, chosen.device, chosen.threads)
    loaded = engine.load(checkpoint, kernels, threads, workload.max_positions, cache_type=cache_type)
    checks, sequence = decode.run_self_test(loaded, [width]), loaded.model.sequence()
    tokens, size = RandomTokens(checkpoint).take(n_prompt or width), loaded.kernels.prefill_chunk
    chunks = [_Pass(tokens[start : start + size], all_logits=False) for start in range(0, n_prompt, size)]
    profiles, traced = [], list[list[Interval]]()
    for depth in sorted(depths):
        monitor = LoadMonitor(chosen.threads if chosen.device == "cpu" else 0)
        timed = []
        sequence.rewind(depth)  # The last depth's prefill may have gone past this one.
        for index, forward_pass in enumerate(passes := chunks or [_Pass(tokens)]):
            _fill(loaded, sequence, depth + index * size, len(forward_pass.tokens))
            timed.append(_time(loaded, sequence, forward_pass, _SECONDS / len(passes)))
        monitor.sample()
        step_ms, operations = sum(each.step_ms for each in timed), _operations(timed, host_info)
        remainder_ms, warnings = step_ms - sum(op.ms for op in operations), [*loaded.notices, *monitor.notices]
        if abs(remainder_ms) > _REMAINDER_LIMIT * step_ms:
            gap = f"The sum of the rows differs from the step's time by {abs(remainder_ms) / step_ms:.0%}"
            warnings.append(Notice("remainder", f"{gap}, so the rows are only a rough guide."))
        profile = Profile(
            ran=loaded.description,
            depth=depth,
            width=width,
            n_prompt=n_prompt,
            step_ms=step_ms,
            operations=operations,
            remainder_ms=remainder_ms,
            steps=min(len(each.rounds) for each in timed),
            method=timed[0].method,
            host=host_info,
            checks=checks,
            warnings=warnings,
        )
        profiles.append(concluded(profile))
        traced += (intervals for each in timed for intervals in each.rounds[:_TRACED_ROUNDS])
    return profiles, _trace(loaded.description, traced)


def _time(loaded: engine.Engine, sequence: TokenSequence, forward_pass: _Pass, seconds: float) -> _Timed:
    """Alternate plain and profiled passes."""
    tokens, all_logits = forward_pass.tokens, forward_pass.all_logits or len(forward_pass.tokens) == 1
    step_ops = list(ops.step_ops(loaded, sequence, len(tokens), all_logits))
    warm_ups, fewest = (_WARM_UP, _MIN_ROUNDS) if all_logits else (1, min(_MIN_ROUNDS, _MIN_PREFILL_ROUNDS))
    rounds: list[list[Interval]] = []
    steps_ns, chains, depth = [], None, sequence.length
    deadline = time.monotonic() + seconds

    def run() -> None:
        mx.eval(loaded.model((sequence, tokens), all_logits=all_logits))

    with progress.task(f"Profiling at depth {depth}", 1):
        while len(rounds) < warm_ups + fewest or (len(rounds) < _MAX_ROUNDS and time.monotonic() < deadline):
            plain_step = step(loaded, sequence, tokens, all_logits)
            intervals = timing.by_clocks(loaded, step_ops, run)
            sequence.rewind(depth)
            if intervals is None:
                chains = chains or timing.Chains(loaded, step_ops)
                intervals = chains.intervals(plain_step.build_ns)
            steps_ns.append(plain_step.total_ns)
            rounds.append(intervals)
    step_ms = statistics.fmean(_drop_slowest(sorted(steps_ns[warm_ups:]))) / 1e6
    return _Timed(step_ops, step_ms, rounds[warm_ups:], BY_CHAINS if chains else BY_CLOCKS)


def _drop_slowest(fastest_first: list[_Item]) -> list[_Item]:
    """Drop the slowest fifth, which the operating system probably delayed."""
    return fastest_first[: len(fastest_first) - len(fastest_first) // 5]


def _operations(passes: Sequence[_Timed], host_info: Host) -> list[Operation]:
    """Add up each kind of operation over the passes."""
    calls, sizes, totals_ms = Counter([ORCHESTRATION]), Counter[Kind](), defaultdict[Kind, float](float)
    for timed in passes:
        for op in timed.operations:
            calls[op.kind] += 1
            sizes[op.kind] += op.bytes
        kept = _drop_slowest(sorted(timed.rounds, key=lambda intervals: sum(interval.ns for interval in intervals)))
        for interval in chain.from_iterable(kept):
            totals_ms[interval.kind] += interval.ns / len(kept) / 1e6
    step_ms = sum(timed.step_ms for timed in passes)

    def operation(kind: Kind) -> Operation:
        ms, read = totals_ms[kind], host_info.read_gb_per_s
        speed = sizes[kind] / ms / 1e6 if ms > 0 and sizes[kind] else None
        return Operation(
            name=kind[0],
            type=kind[1] or None,
            calls=calls[kind],
            ms=ms,
            share=ms / step_ms,
            gb_per_s=speed,
            read_bandwidth_share=speed / read if speed and read else None,
            floor_ms=sizes[kind] / read / 1e6 if read else None,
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
