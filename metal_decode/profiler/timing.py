"""Two ways to time the parts of a step."""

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


def by_clocks(loaded: engine.Engine, each: Sequence[ProfiledOp], step: Callable[[], object]) -> list[Interval] | None:
    """One real step, cut up by the kernels' own clocks. Orchestration is every moment when none of them runs."""
    ends_ns = []

    def run() -> None:
        ends_ns.append(time.perf_counter_ns())
        step()
        ends_ns.append(time.perf_counter_ns())

    if (events := loaded.kernels.time_kernels(run, [part.matrix for part in each])) is None:
        return None
    spans, idle_ns = [], ends_ns[0]
    for part, (start_ns, end_ns) in sorted(zip(each, events, strict=True), key=lambda pair: pair[1]):
        spans += [
            Interval(ORCHESTRATION, idle_ns, start_ns - idle_ns),
            Interval(part.kind, start_ns, end_ns - start_ns),
        ]
        idle_ns = end_ns
    return [*spans, Interval(ORCHESTRATION, idle_ns, ends_ns[1] - idle_ns)]


class Chains:
    """Each kind of operation over all layers, in one command buffer. The kinds take turns, so none stays in a cache."""

    def __init__(self, loaded: engine.Engine, each: Sequence[ProfiledOp]) -> None:
        self._kernels, self._chains = loaded.kernels, {}
        for kind in dict.fromkeys(part.kind for part in each):
            own = [part for part in each if part.kind == kind]
            links = [part.link for part in own]

            def chain(x: mx.array, links: list[microbench.ChainedOp] = links) -> mx.array:
                return microbench.through(links, x)

            with mx.stream(self._kernels.stream):
                start = own[0].start * 1  # A trace may not take in an array that it also holds as a constant.
                mx.eval(start, chain(start))  # What the links share is then no part of it.
            fuses = self._kernels.compiles and own[0].is_compiled
            self._chains[kind] = partial(mx.compile(chain) if fuses else chain, start)
        self._small = mx.array([1.0])

    def spans(self, build_ns: int) -> list[Interval]:
        """A step pays the latency of an evaluation once, so that is moved from each chain to orchestration."""
        with mx.stream(self._kernels.stream):
            timed = {kind: self._time(chain) for kind, chain in self._chains.items()}
            start_ns, latency_ns = self._time(lambda: self._small + self._small)
        spans = [Interval(kind, start, max(ns - latency_ns, 0)) for kind, (start, ns) in timed.items()]
        return [*spans, Interval(ORCHESTRATION, start_ns, build_ns + latency_ns)]

    def _time(self, chain: Callable[[], mx.array]) -> tuple[int, int]:
        mx.synchronize()  # Until the last buffer lets go of a cache, an update would copy it.
        end = chain()
        with apple.one_command_buffer():
            if self._kernels.device == "gpu":
                mx.async_eval(end)  # It is committed only once all of it is encoded.
            start_ns = time.perf_counter_ns()
            mx.eval(end)
            return start_ns, time.perf_counter_ns() - start_ns
