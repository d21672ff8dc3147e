"""The drafter interface, and the planner that chooses the draft tokens for each forward pass."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from metal_decode.runtime.speculative.cost_model import DecayingMean

_PRIOR_WEIGHT = 6.0  # In draft tokens.
_HIGH_ACCEPTANCE = 0.85  # The draft model is not run to improve on a draft token with this acceptance rate.


class DraftToken(NamedTuple):
    token: int
    kind: Hashable  # Draft tokens of one kind have about the same acceptance rate.
    prior: float  # The acceptance rate to assume for this kind until it has been measured.


class Drafter(Protocol):
    accuracy: float  # The prior acceptance rate over all of its draft tokens.

    def append(self, token: int) -> None:
        """Add a token that the target model generated to the text."""

    def cost(self) -> float:
        """Return the cost of the next draft token, in decode steps of the target model."""

    def propose(self, ahead: Sequence[int]) -> DraftToken | None:
        """Predict the token that follows the text and the draft tokens `ahead`."""


class DraftPlan(NamedTuple):
    draft: list[int]
    speedup: float  # Expected tokens per unit of cost.


class Planner:
    """Drafts one token at a time, and keeps the draft length that gives the most expected tokens per unit of cost."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        """`drafters` are in order of cost, the cheapest first. A costly one runs only where it could pay off."""
        self._drafters = drafters
        self._acceptance: dict[object, DecayingMean] = defaultdict(DecayingMean)  # By drafter, and by kind.
        self._proposals: deque[tuple[Drafter, DraftToken]] = deque()  # Scored as tokens arrive, even if unused.

    def append(self, token: int) -> None:
        for drafter in self._drafters:
            drafter.append(token)
        if self._proposals:
            drafter, proposal = self._proposals.popleft()
            for key in (drafter, proposal.kind):
                self._acceptance[key].add(proposal.token == token)
            if proposal.token != token:
                self._proposals.clear()

    def plan(self, costs: Mapping[int, float], run_draft_model: bool = True) -> DraftPlan:
        """Choose a draft, given the cost of each width that the next pass may have.

        With `run_draft_model=False`, do not run the draft model; only estimate its speed-up.
        """
        self._proposals.clear()
        for mean in self._acceptance.values():
            mean.decay()
        tokens: list[int] = []
        expected = [1.0]  # expected[n] is the expected number of tokens from a pass with n draft tokens.
        p_all_accepted, drafting_cost, estimated_speedup = 1.0, 0.0, 0.0

        def best() -> tuple[float, int]:
            """Return the best speed-up so far, and its width, negated so that the narrowest wins a tie."""
            return max((expected[w - 1] / (costs[w] + drafting_cost), -w) for w in costs if w <= len(expected))

        def best_if_extended(rate: float, cost: float) -> float:
            """Return the best speed-up that more draft tokens with this acceptance rate and cost could give."""
            n_tokens, probability, speedup = expected[-1], p_all_accepted, 0.0
            for n_added, width in enumerate(range(len(expected) + 1, max(costs) + 1), 1):
                probability *= rate
                n_tokens += probability
                if width in costs:
                    speedup = max(speedup, n_tokens / (costs[width] + drafting_cost + n_added * cost))
            return speedup

        while best_if_extended(1.0, 0.0) > (to_beat := best()[0]):
            chosen, best_rate = None, 0.0
            for drafter in self._drafters:
                if cost := drafter.cost():
                    mean_rate = self._acceptance[drafter].value(drafter.accuracy, _PRIOR_WEIGHT)
                    if best_rate >= _HIGH_ACCEPTANCE or (estimate := best_if_extended(mean_rate, cost)) <= to_beat:
                        continue
                    if not run_draft_model:
                        estimated_speedup = max(estimated_speedup, estimate)
                        continue
                    drafting_cost += cost
                if proposal := drafter.propose(tokens):
                    rate = self._acceptance[proposal.kind].value(proposal.prior, _PRIOR_WEIGHT)
                    if rate > best_rate:
                        chosen, best_rate = (drafter, proposal), rate
            if chosen is None:
                break
            self._proposals.append(chosen)
            tokens.append(chosen[1].token)
            p_all_accepted *= best_rate
            expected.append(expected[-1] + p_all_accepted)
        speedup, negated_width = best()
        return DraftPlan(tokens[: -negated_width - 1], max(speedup, estimated_speedup))
