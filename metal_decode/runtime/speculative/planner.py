"""The drafter interface, and the planner that chooses the draft tokens for each forward pass."""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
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


class _Choice(NamedTuple):
    drafter: Drafter
    proposal: DraftToken
    rate: float


class DraftPlan(NamedTuple):
    draft: list[int]
    speedup: float  # Expected tokens per unit of cost.
    expected_tokens: float  # Of the whole pass.
    drafting_cost: float = 0.0


class Planner:
    """Drafts one token at a time, and keeps the draft length that gives the most expected tokens per unit of cost."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        """`drafters` are in order of cost, the cheapest first. A costly one runs only where it could pay off."""
        self._drafters = drafters
        self._acceptance: dict[object, DecayingMean] = defaultdict(DecayingMean)  # By drafter, and by kind.
        self._proposals: deque[_Choice] = deque()  # Scored as tokens arrive, even if unused.

    def append(self, token: int) -> None:
        for drafter in self._drafters:
            drafter.append(token)
        if self._proposals:
            drafter, proposal, _ = self._proposals.popleft()
            for key in (drafter, proposal.kind):
                self._acceptance[key].add(proposal.token == token)
            if proposal.token != token:
                self._proposals.clear()

    def _best_of(self, drafter: Drafter, ahead: Sequence[int], best: _Choice | None) -> _Choice | None:
        """Return the drafter's next token if it is likelier to be accepted than `best`, and otherwise `best`."""
        if proposal := drafter.propose(ahead):
            rate = self._acceptance[proposal.kind].value(proposal.prior, _PRIOR_WEIGHT)
            if rate > (best.rate if best else 0.0):
                return _Choice(drafter, proposal, rate)
        return best

    def fixed(self, widths: Collection[int]) -> DraftPlan:
        """Return the longest draft that gives a pass one of these widths, whatever it costs."""
        self._proposals.clear()
        tokens: list[int] = []
        while len(tokens) + 1 < max(widths):
            chosen = None
            for drafter in self._drafters:
                chosen = self._best_of(drafter, tokens, chosen)
            if chosen is None:
                break
            self._proposals.append(chosen)
            tokens.append(chosen.proposal.token)
        return DraftPlan(tokens[: max(width for width in widths if width <= len(tokens) + 1) - 1], 1.0, 1.0)

    def plan(self, costs: Mapping[int, float], run_draft_model: bool = True, other_tokens: float = 0.0) -> DraftPlan:
        """Choose a draft, given the cost of each width that the next pass may have.

        With `run_draft_model=False`, do not run the draft model; only estimate its speed-up.
        `other_tokens` is the number of tokens that the pass is expected to give to other requests.
        """
        self._proposals.clear()
        for mean in self._acceptance.values():
            mean.decay()
        tokens: list[int] = []
        expected = [1.0 + other_tokens]  # expected[n] is the number of tokens from a pass with n draft tokens.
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
            chosen: _Choice | None = None
            for drafter in self._drafters:
                if cost := drafter.cost():
                    mean_rate = self._acceptance[drafter].value(drafter.accuracy, _PRIOR_WEIGHT)
                    is_sure = chosen is not None and chosen.rate >= _HIGH_ACCEPTANCE
                    if is_sure or (estimate := best_if_extended(mean_rate, cost)) <= to_beat:
                        continue
                    if not run_draft_model:
                        estimated_speedup = max(estimated_speedup, estimate)
                        continue
                    drafting_cost += cost
                chosen = self._best_of(drafter, tokens, chosen)
            if chosen is None:
                break
            self._proposals.append(chosen)
            tokens.append(chosen.proposal.token)
            p_all_accepted *= chosen.rate
            expected.append(expected[-1] + p_all_accepted)
        speedup, negated_width = best()
        n_drafted = -negated_width - 1
        return DraftPlan(tokens[:n_drafted], max(speedup, estimated_speedup), expected[n_drafted], drafting_cost)
