"""Two ways to time the operations of a decode step: by the kernels' own clocks, or as chains of one operation."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from metal_decode import engine
from metal_decode.engine import microbench
from metal_decode.kernels import apple
from metal_decode.profiler.ops import Kind, ProfiledOp

ORCHESTRATION: Kind = ("orchestration", "")


@dataclass(frozen=True)
class Interval:
    kind: Kind
    start_ns: int
    ns: int


def by_clocks(loaded: engine.Engine, ops: Sequence[ProfiledOp], step: Callable[[], object]) -> list[Interval] | None:
    """Split one real step into intervals by the kernels' clocks. Time with no kernel running is orchestration."""
    ends_ns = []

    def run() -> None:
        ends_ns.append(time.perf_counter_ns())
        step()
        ends_ns.append(time.perf_counter_ns())

    if (events := loaded.kernels.time_kernels(run, [op.matrix for op in ops])) is None:
        return None
    intervals, idle_ns = [], ends_ns[0]
    for op, (start_ns, end_ns) in sorted(zip(ops, events, strict=True), key=lambda pair: pair[1]):
        intervals.append(Interval(ORCHESTRATION, idle_ns, start_ns - idle_ns))
        intervals.append(Interval(op.kind, start_ns, end_ns - start_ns))
        idle_ns = end_ns
    return [*intervals, Interval(ORCHESTRATION, idle_ns, ends_ns[1] - idle_ns)]


class Chains:
    """Times each kind of operation over all layers in one command buffer. Kinds alternate, so none stays in a cache."""

    def __init__(self, loaded: engine.Engine, ops: Sequence[ProfiledOp]) -> None:
        self._kernels, self._chains = loaded.kernels, {}
        for kind in dict.fromkeys(op.kind for op in ops):
            same_kind = [op for op in ops if op.kind == kind]
            chain = partial(microbench.through, [op.link for op in same_kind])
            with mx.stream(self._kernels.stream):
                start = same_kind[0].start * 1  # A trace may not take in an array that it also holds as a constant.
                mx.eval(start, chain(start))  # Evaluate the arrays that the links share, to keep them out of the trace.
            fuses = self._kernels.compiles and same_kind[0].is_compiled
            self._chains[kind] = partial(mx.compile(chain) if fuses else chain, start)
        self._small = mx.array([1.0])

    def intervals(self, build_ns: int) -> list[Interval]:
        """Time every chain. A real step pays an evaluation's latency only once, so that counts as orchestration.

        Noise can make a short chain's time negative. It stays so, since rounding it up would bias the mean.
        """
        with mx.stream(self._kernels.stream):
            timed = {kind: self._time(chain) for kind, chain in self._chains.items()}
            start_ns, latency_ns = self._time(lambda: self._small + self._small)
        intervals = [Interval(kind, start, ns - latency_ns) for kind, (start, ns) in timed.items()]
        return [*intervals, Interval(ORCHESTRATION, start_ns, build_ns + latency_ns)]

    def _time(self, chain: Callable[[], mx.array]) -> tuple[int, int]:
        mx.synchronize()  # While an earlier command buffer still holds a KV cache, an update would copy that cache.
        end = chain()
        with apple.one_command_buffer():
            if self._kernels.device == "gpu":
                mx.async_eval(end)  # Encode the whole chain before the clock starts.
            start_ns = time.perf_counter_ns()
            mx.eval(end)
            return start_ns, time.perf_counter_ns() - start_ns
