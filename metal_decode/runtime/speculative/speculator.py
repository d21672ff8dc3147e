"""The drafters of one request, and what all requests share."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Self

from metal_decode.kernels.kv_cache import padded_kv_len
from metal_decode.model import COMPILED_TOKENS, Model
from metal_decode.model.sequence import TokenSequence
from metal_decode.runtime.prefix_cache import PrefixCache
from metal_decode.runtime.speculative.answer_history import AnswerHistory
from metal_decode.runtime.speculative.cost_model import PassCosts
from metal_decode.runtime.speculative.draft_head import HeadConfig, HeadDrafter
from metal_decode.runtime.speculative.draft_model import DraftModel, ModelDrafter
from metal_decode.runtime.speculative.planner import Drafter, DraftPlan, Planner
from metal_decode.runtime.speculative.prompt_lookup import HistoryDrafter, PromptLookupDrafter
from metal_decode.runtime.speculative.verify_widths import VerifyWidths


@dataclass
class SpeculativeConfig:
    verify_widths: VerifyWidths
    draft: DraftModel | HeadConfig | None = None  # Used in addition to lookup, unless `length` is set.
    length: int | None = None  # The number of tokens in every draft. With None, the planner chooses.
    history: AnswerHistory = field(init=False)
    costs: PassCosts = field(init=False)

    def __post_init__(self) -> None:
        self.history, self.costs = AnswerHistory(), PassCosts(self.verify_widths.costs)

    def fresh(self) -> "SpeculativeConfig":
        """Return a copy that remembers nothing of earlier requests."""
        if isinstance(draft := self.draft, DraftModel):
            draft = replace(draft, prefix_cache=PrefixCache(draft.model))
        return replace(self, draft=draft)


@dataclass
class DraftStats:
    drafted: int = 0
    accepted: int = 0  # Draft tokens that the target model confirmed.


class Speculator:
    """Plans the drafts of one request, whether it runs alone or in a batch. Its `with` block lasts for the request."""

    def __init__(
        self,
        config: SpeculativeConfig,
        model: Model,
        sequence: TokenSequence,
        prompt: Sequence[int],
        max_tokens: int,
        stats: DraftStats,
        owner: Hashable = None,
    ) -> None:
        """Only requests of one `owner` draft from each other's answers, or share a draft model's KV cache."""
        self.config, self.stats, self._model, self._sequence = config, stats, model, sequence
        self._prompt, self._max_tokens, self._owner = prompt, max_tokens, owner
        self._answer: list[int] = []
        self._n_planned = 0  # How many of the answer's tokens the planner has seen.
        self._planner: Planner | None = None  # Created late, so that the first token does not wait for an index.
        self._cleanup = ExitStack()

    def append(self, token: int) -> None:
        """Add a token that the target model generated."""
        self._answer.append(token)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, at: TracebackType | None) -> None:
        if len(self._answer) > 1:
            self.config.history.add(self._owner, self._prompt, self._answer)
        self._cleanup.__exit__(kind, error, at)  # After an error, the draft model's prefix cache drops its sequence.

    def width_costs(self, n_others: int = 0) -> dict[int, float]:
        """Return the cost of a pass for each number of tokens that this request may add to it.

        Other requests have `n_others` tokens in the pass. This request's tokens must share one padded KV length.
        """
        config, length = self.config, self._sequence.length
        allowed = config.verify_widths.allowed(self._model, self._sequence)
        limit = min(self._max_tokens - len(self._answer), padded_kv_len(length + 1) - length)
        if n_others:
            limit = min(limit, COMPILED_TOKENS - n_others)
        costs = {width - n_others: cost for width, cost in config.costs.curve().items()}
        return {width: cost for width, cost in costs.items() if width in allowed and width <= limit}

    def plan(self, costs: Mapping[int, float], run_draft_model: bool = True, other_tokens: float = 0.0) -> DraftPlan:
        """See `Planner.plan`."""
        self._planner = self._planner or Planner(self._drafters())
        for token in self._answer[self._n_planned :]:
            self._planner.append(token)
        self._n_planned = len(self._answer)
        if self.config.length:
            return self._planner.fixed({width for width in costs if width <= self.config.length + 1})
        return self._planner.plan(costs, run_draft_model, other_tokens)

    def _drafters(self) -> list[Drafter]:
        config, prompt, draft = self.config, self._prompt, self.config.draft
        drafters: list[Drafter] = []
        if not (draft and config.length):
            drafters += [PromptLookupDrafter(prompt), HistoryDrafter(config.history, self._owner, prompt)]
        if isinstance(draft, HeadConfig):
            drafters.append(HeadDrafter(draft, self._model, self._sequence, config.costs))
        elif draft:
            sequence = self._cleanup.enter_context(draft.prefix_cache.acquire(prompt, owner=self._owner))
            drafters.append(ModelDrafter(draft, sequence, prompt, self._max_tokens, config.costs))
        return drafters
