"""Speculative decoding with a draft model: a smaller model that has the target model's vocabulary."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from metal_decode.errors import CheckError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.model import COMPILED_TOKENS, Model
from metal_decode.model.sequence import TokenSequence
from metal_decode.runtime import decode_loop
from metal_decode.runtime.logprobs import log_sum_exp
from metal_decode.runtime.prefix_cache import PrefixCache, common_prefix_length
from metal_decode.runtime.speculative.cost_model import DraftCost, PassCosts
from metal_decode.runtime.speculative.planner import DraftToken

# Acceptance rates by tenths of the draft token's probability, measured for SmolLM2-135M drafting for SmolLM2-1.7B.
_ACCEPTANCE_RATES = (0.11, 0.18, 0.3, 0.38, 0.5, 0.63, 0.73, 0.83, 0.91, 0.98)
# The draft model prefills the prompt only once the answer should repay that. Both figures are in target model steps.
_PREFILL_COST = {"cpu": 0.4, "gpu": 0.15}  # For each prompt token, if the draft model were as large as the target.
_SAVING = 0.1  # For each generated token, compared with prompt lookup alone.
_TYPICAL_ANSWER_TOKENS = 96  # A longer answer is expected to double in length.


@dataclass(frozen=True)
class DraftModel:
    checkpoint: Checkpoint
    target: Checkpoint
    model: Model
    prefix_cache: PrefixCache


class ModelDrafter:
    accuracy = 0.78

    def __init__(
        self, draft: DraftModel, sequence: TokenSequence, prompt: Sequence[int], count: int, costs: PassCosts
    ) -> None:
        """`sequence` holds a prefix of the prompt. At most `count` tokens will be generated."""
        small, target = draft.checkpoint, draft.target
        self._model, self._name, self._sequence = draft.model, small.name, sequence
        sequence.max_rollback = COMPILED_TOKENS  # Rejected draft tokens are rewound.
        self._max_length = small.config.context_length
        self._vocab_size = min(small.config.vocab_size, target.config.vocab_size)  # Their padding may differ.
        self._prefill_cost = _PREFILL_COST[draft.model.kernels.device] * small.macs_per_token / target.macs_per_token
        self._text = [token if token < self._vocab_size else 0 for token in prompt]
        self._start, self._end = len(prompt), len(prompt) + count
        self._n_synced = sequence.length  # The length of the prefix that is known to match `_text`.
        self._cost = DraftCost(small.weight_bytes_per_token / target.weight_bytes_per_token, costs)

    def append(self, token: int) -> None:
        self._text.append(token if token < self._vocab_size else 0)
        self._cost.decay()

    def cost(self) -> float:
        length = len(self._text)
        to_come = min(self._end - length, max(_TYPICAL_ANSWER_TOKENS, length - self._start))
        lag = length - self._sequence.length
        if length >= self._max_length or (lag > COMPILED_TOKENS and lag * self._prefill_cost > to_come * _SAVING):
            return math.inf
        return self._cost.value

    def propose(self, ahead: Sequence[int]) -> DraftToken | None:
        if len(self._text) + len(ahead) > self._max_length:
            return None
        start_s, sequence, n_synced = time.perf_counter(), self._sequence, self._n_synced
        wanted = [*self._text[n_synced:], *(token if token < self._vocab_size else 0 for token in ahead)]
        kept = sequence.rewind(n_synced + common_prefix_length(sequence.tokens[n_synced:], wanted))
        new = [*self._text[kept:n_synced], *wanted[max(kept - n_synced, 0) :]]
        logits = self._logits_after(new)
        self._n_synced = len(self._text) - 1
        proposal = top_token(logits[: self._vocab_size], "model")
        if len(new) <= COMPILED_TOKENS:
            self._cost.observe(time.perf_counter() - start_s)
        return proposal

    def _logits_after(self, tokens: Sequence[int]) -> np.ndarray:
        try:
            if len(tokens) > COMPILED_TOKENS:
                return np.asarray(decode_loop.prefill(self._model, self._sequence, tokens))[-1]
            # Only a pass that computes every token's logits is compiled.
            logits = self._model((self._sequence, tokens), all_logits=self._model.kernels.compiles)
            return decode_loop.require_finite(logits)[-1]
        except CheckError:
            cause = f"the logits of the draft model {self._name} are not finite"
            raise CheckError(f"{cause}; download it again, or use --draft lookup") from None


def top_token(logits: np.ndarray, source: str) -> DraftToken:
    token = int(logits.argmax())
    confidence = min(int(10 * math.exp(logits[token] - log_sum_exp(logits))), 9)
    return DraftToken(token, (source, confidence), _ACCEPTANCE_RATES[confidence])
