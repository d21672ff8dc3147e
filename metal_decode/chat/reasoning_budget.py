"""Limits the length of the reasoning, by allowing only its closing tag once the budget is spent."""

import copy
from collections.abc import Callable, Sequence

import numpy as np

from metal_decode.tokenizer.detokenizer import Detokenizer


class ReasoningBudget:
    def __init__(
        self,
        budget: int,
        detokenizer: Detokenizer,
        closing_tokens: Sequence[int],
        vocab_size: int,
        grammar: Callable[[Sequence[int]], np.ndarray] | None,
    ) -> None:
        """`detokenizer` must be fresh; it tracks the reasoning. `grammar` gives the mask of any other constraint."""
        self._budget, self._closing_tokens, self._grammar = budget, closing_tokens, grammar
        self._unused, self._anything = detokenizer, np.ones(vocab_size, bool)
        self._restart()

    def _restart(self) -> None:
        self._text, self._n_read, self._n_spent, self._n_forced = copy.copy(self._unused), 0, 0, 0

    def _forced_token(self) -> int | None:
        is_spent = self._text.is_reasoning and self._n_spent >= self._budget
        return self._closing_tokens[self._n_forced] if is_spent and self._n_forced < len(self._closing_tokens) else None

    def allowed_after(self, tokens: Sequence[int]) -> np.ndarray:
        """Return a boolean mask over the vocabulary. `tokens` is the whole output so far."""
        if len(tokens) <= self._n_read:  # The sequence was rewound, so replay it.
            self._restart()
        for token in tokens[self._n_read :]:
            self._n_forced += token == self._forced_token()
            self._n_spent += self._text.is_reasoning
            self._text.push(token)
        self._n_read = len(tokens)
        allowed = self._grammar(tokens) if self._grammar else self._anything
        # A grammar forbids the tag only in the middle of a character, which may then be finished first.
        if (forced := self._forced_token()) is None or not allowed[forced]:
            return allowed
        return np.arange(len(allowed)) == forced
