"""Drafters' interface, and the choice of a draft for each pass."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from metal_decode.runtime.speculative.cost_model import DecayingMean

_PRIOR_WEIGHT = 6.0  # In guesses.
_SURE = 0.85  # No drafter is paid to improve on a guess this good.


class DraftToken(NamedTuple):
    token: int
    kind: Hashable  # Guesses of one kind are right about equally often,
    prior: float  # which until some have been seen is this often.


class Drafter(Protocol):
    accuracy: float  # How often it is right, as a prior over all its guesses.

    def append(self, token: int) -> None:
        """The text has grown."""

    def cost(self) -> float:
        """Of the next guess, in single steps of the target."""

    def propose(self, ahead: Sequence[int]) -> DraftToken | None:
        """The token after the text and then `ahead`."""


class DraftPlan(NamedTuple):
    draft: list[int]
    speedup: float  # Expected tokens over cost.


class Planner:
    """It guesses token by token, and keeps the length with the most expected tokens over cost."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        """The cheapest comes first. A later one is asked only where that could pay."""
        self._drafters = drafters
        self._right: dict[object, DecayingMean] = defaultdict(DecayingMean)  # By drafter, and by kind of guess.
        self._open: deque[tuple[Drafter, DraftToken]] = deque()  # Drafted or not, they are scored as the text arrives.

    def append(self, token: int) -> None:
        for drafter in self._drafters:
            drafter.append(token)
        if self._open:
            drafter, proposal = self._open.popleft()
            for key in (drafter, proposal.kind):
                self._right[key].add(proposal.token == token)
            if proposal.token != token:
                self._open.clear()

    def plan(self, costs: Mapping[int, float], run_draft_model: bool = True) -> DraftPlan:
        """`costs` has the cost of each width that may be used.

        With `run_draft_model=False`, do not run the draft model; only estimate its speed-up.
        """
        self._open.clear()
        for mean in self._right.values():
            mean.decay()
        tokens: list[int] = []
        expected, chance, spent, estimated_speedup = (
            [1.0],
            1.0,
            0.0,
            0.0,
        )  # Tokens from a pass of each width; all right so far.

        def best() -> tuple[float, int]:
            return max(
                (expected[width - 1] / (costs[width] + spent), -width) for width in costs if width <= len(expected)
            )

        def outlook(odds: float, cost: float) -> float:
            """The best that further guesses with these odds could give."""
            gained, all_accepted, found = expected[-1], chance, 0.0
            for more, width in enumerate(range(len(expected) + 1, max(costs) + 1), 1):
                all_accepted *= odds
                gained += all_accepted
                if width in costs:
                    found = max(found, gained / (costs[width] + spent + more * cost))
            return found

        while outlook(1.0, 0.0) > (to_beat := best()[0]):
            chosen, odds = None, 0.0
            for drafter in self._drafters:
                if cost := drafter.cost():
                    usual = self._right[drafter].value(drafter.accuracy, _PRIOR_WEIGHT)
                    if odds >= _SURE or (estimate := outlook(usual, cost)) <= to_beat:
                        continue
                    if not run_draft_model:
                        estimated_speedup = max(estimated_speedup, estimate)
                        continue
                    spent += cost
                if proposal := drafter.propose(tokens):
                    own = self._right[proposal.kind].value(proposal.prior, _PRIOR_WEIGHT)
                    if own > odds:
                        chosen, odds = (drafter, proposal), own
            if chosen is None:
                break
            self._open.append(chosen)
            tokens.append(chosen[1].token)
            chance *= odds
            expected.append(expected[-1] + chance)
        speedup, width = best()
        return DraftPlan(tokens[: -width - 1], max(speedup, estimated_speedup))
