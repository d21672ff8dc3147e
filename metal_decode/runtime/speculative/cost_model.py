"""Online estimates for speculative decoding: a decaying mean, and the cost of a forward pass of each width."""

import statistics
from collections import defaultdict, deque
from collections.abc import Mapping

_DECAY = 0.99  # Multiplies each observation's weight at every pass, so an option that once looked bad is tried again.
_WIDTH_PRIOR, _SHAPE_PRIOR = 3.0, 0.25  # The weight of the expected costs against timings of one width, and of all.
_DRAFT_PRIOR = 2.0  # The same for the cost of a draft token.
_FIRST_STEP_WITHIN, _STEP_WITHIN = 4, 48  # A single step is timed within this many passes.


class DecayingMean:
    def __init__(self) -> None:
        self.total = self.count = 0.0

    def add(self, value: float) -> None:
        self.total += value
        self.count += 1

    def decay(self) -> None:
        self.total *= _DECAY
        self.count *= _DECAY

    def value(self, prior: float, weight: float) -> float:
        return (self.total + prior * weight) / (self.count + weight)


class PassCosts:
    """The cost of a pass of each width, in units of one decode step, estimated from the passes timed so far.

    Costs vary with depth and machine load, so one measurement is not enough. Untimed widths scale with the timed ones.
    """

    def __init__(self, expected: Mapping[int, float]) -> None:
        self._expected = {width: max(cost - 1, 0.01) for width, cost in expected.items() if width > 1}
        self._extra: dict[int, DecayingMean] = defaultdict(DecayingMean)  # Each width's cost, minus 1.
        self._steps_s: deque[float] = deque(maxlen=3)
        self._until_step = _FIRST_STEP_WITHIN

    @property
    def step_s(self) -> float | None:
        return statistics.median_low(self._steps_s) if self._steps_s else None

    @property
    def needs_step(self) -> bool:
        """Whether it is time to run a single step, which is the unit of the other costs."""
        return self._until_step <= 0

    def forget_step(self) -> None:
        """Start on another sequence, whose depth gives a step another time. The costs, in steps, stay."""
        self._steps_s.clear()
        self._until_step = _FIRST_STEP_WITHIN

    def observe(self, width: int, seconds: float, n_sequences: int = 1) -> None:
        """A batch without drafts stands in for a single step, which a busy server never runs."""
        self._until_step -= 1
        if width == n_sequences:
            self._steps_s.append(seconds / self.curve()[width] if width > 1 else seconds)
            self._until_step = _STEP_WITHIN
        elif step_s := self.step_s:
            # Clamp outliers, such as a pass that the operating system delayed.
            self._extra[width].add(min(seconds / step_s, 1.5 * self.curve()[width], width + 0.5) - 1)

    def decay(self) -> None:
        for mean in self._extra.values():
            mean.decay()

    def curve(self) -> dict[int, float]:
        timed = [(self._expected[width], mean) for width, mean in self._extra.items()]
        numerator = _SHAPE_PRIOR + sum(extra * mean.total for extra, mean in timed)
        scale = numerator / (_SHAPE_PRIOR + sum(extra * extra * mean.count for extra, mean in timed))  # Least squares.
        costs = {1: 1.0}
        for width, extra in self._expected.items():
            costs[width] = 1 + max(self._extra[width].value(scale * extra, _WIDTH_PRIOR), 0)
        return costs


class DraftCost:
    """The cost of one token from a draft model or a draft head, in decode steps of the target model."""

    def __init__(self, expected: float, costs: PassCosts) -> None:
        self._expected, self._costs, self._mean = expected, costs, DecayingMean()

    @property
    def value(self) -> float:
        return self._mean.value(self._expected, _DRAFT_PRIOR)

    def observe(self, seconds: float) -> None:
        if step_s := self._costs.step_s:
            self._mean.add(min(seconds / step_s, 3 * self.value))  # Clamp a pass that compiled.

    def decay(self) -> None:
        self._mean.decay()
