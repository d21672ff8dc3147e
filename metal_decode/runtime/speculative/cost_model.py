"""What a generation learns as it goes: how often guesses are right, and what passes cost."""

import statistics
from collections import defaultdict, deque
from collections.abc import Mapping

_MEMORY = 0.99  # Of an observation's weight, with each pass. So a choice that once looked bad is tried again.
_WIDTH_PRIOR, _SHAPE_PRIOR = 3.0, 0.25  # What the expected costs weigh, against observations of a width or of all.
_FIRST_STEP_WITHIN, _STEP_WITHIN = 4, 24  # Passes.


class DecayingMean:
    """Of observations that fade, and a prior."""

    def __init__(self) -> None:
        self.total = self.count = 0.0

    def add(self, value: float) -> None:
        self.total += value
        self.count += 1

    def decay(self) -> None:
        self.total *= _MEMORY
        self.count *= _MEMORY

    def value(self, prior: float, weight: float) -> float:
        return (self.total + prior * weight) / (self.count + weight)


class PassCosts:
    """The cost of each width in single steps, from the passes timed so far.

    It changes with the depth and with the machine's load, so it cannot be measured once. Widths that have not been
    timed are scaled by those that have.
    """

    def __init__(self, expected: Mapping[int, float]) -> None:
        self._expected = {width: max(cost - 1, 0.01) for width, cost in expected.items() if width > 1}
        self._extra: dict[int, DecayingMean] = defaultdict(DecayingMean)  # Beyond one step.
        self._steps_s: deque[float] = deque(maxlen=3)
        self._until_step = _FIRST_STEP_WITHIN

    @property
    def step_s(self) -> float | None:
        return statistics.median_low(self._steps_s) if self._steps_s else None

    @property
    def needs_step(self) -> bool:
        """Whether a single step is due, to measure the others against."""
        return self._until_step <= 0

    def observe(self, width: int, seconds: float) -> None:
        self._until_step -= 1
        if width == 1:
            self._steps_s.append(seconds)
            self._until_step = _STEP_WITHIN
        elif step_s := self.step_s:
            # A pass that the system held up says little.
            self._extra[width].add(min(seconds / step_s, 1.5 * self.curve()[width], width + 0.5) - 1)

    def decay(self) -> None:
        for mean in self._extra.values():
            mean.decay()

    def curve(self) -> dict[int, float]:
        seen = [(self._expected[width], mean) for width, mean in self._extra.items()]
        scale = (_SHAPE_PRIOR + sum(extra * mean.total for extra, mean in seen)) / (
            _SHAPE_PRIOR + sum(extra * extra * mean.count for extra, mean in seen)
        )
        wide = {
            width: 1 + max(self._extra[width].value(scale * extra, _WIDTH_PRIOR), 0)
            for width, extra in self._expected.items()
        }
        return {1: 1.0} | wide
