"""Timing work that is too short to time alone."""

import time
from collections.abc import Callable
from itertools import cycle, islice

import mlx.core as mx

SHORTEST_S = 0.05  # A GPU needs tens of milliseconds to raise its clocks, and each wait for it has a latency.
_TIMES = 5
_LONGEST = 1 << 14

Link = Callable[[mx.array], mx.array]


def seconds_each(prepare: Callable[[int], Callable[[], object]]) -> float:
    """The best time for one unit of work. `prepare(count)` is off the clock, and returns what does so many.

    The count doubles until a run is long enough. Those runs are the warm-up.
    """

    def timed_s(count: int) -> float:
        run = prepare(count)
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    count = 1
    while True:
        if timed_s(count) >= SHORTEST_S or count >= _LONGEST:
            best_s = min(timed_s(count) for _ in range(_TIMES))
            if best_s >= SHORTEST_S or count >= _LONGEST:  # The first run may only have been compiling.
                return best_s / count
        count *= 2


def chain_s(links: list[Link], start: mx.array) -> float:
    """The time for one turn through the links. Each reads the last one's output, so no two can overlap."""

    def prepare(turns: int) -> Callable[[], object]:
        x = start
        for link in islice(cycle(links), turns * len(links)):
            x = link(x)
        return lambda: mx.eval(x)

    return seconds_each(prepare)
