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
from metal_decode.runtime.speculative.cost_model import DecayingMean, PassCosts
from metal_decode.runtime.speculative.planner import DraftToken

_BINS = 10  # Bins of the draft model's confidence, which is close to its acceptance rate.
_COST_PRIOR_WEIGHT = 2.0  # In passes.
# The draft model prefills the prompt only once the answer should repay that. Both figures are in target model steps.
_PREFILL_COST = {"cpu": 0.4, "gpu": 0.15}  # For each prompt token, if the draft model were as large as the target.
_SAVING = 0.15  # For each generated token, compared with prompt lookup alone.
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
        self._model, self._name, self._sequence, self._costs = draft.model, small.name, sequence, costs
        sequence.max_rollback = COMPILED_TOKENS  # Rejected draft tokens are rewound.
        self._max_length = small.config.context_length
        self._vocab_size = min(small.config.vocab_size, target.config.vocab_size)  # Their padding may differ.
        self._bytes_ratio = small.weight_bytes_per_token / target.weight_bytes_per_token
        self._prefill_cost = _PREFILL_COST[draft.model.kernels.device] * small.macs_per_token / target.macs_per_token
        self._text = [token if token < self._vocab_size else 0 for token in prompt]
        self._start, self._end = len(prompt), len(prompt) + count
        self._n_synced = sequence.length  # The length of the prefix that is known to match `_text`.
        self._cost = DecayingMean()

    def append(self, token: int) -> None:
        self._text.append(token if token < self._vocab_size else 0)
        self._cost.decay()

    def cost(self) -> float:
        length = len(self._text)
        to_come = min(self._end - length, max(_TYPICAL_ANSWER_TOKENS, length - self._start))
        lag = length - self._sequence.length
        if length >= self._max_length or (lag > COMPILED_TOKENS and lag * self._prefill_cost > to_come * _SAVING):
            return math.inf
        return self._cost.value(self._bytes_ratio, _COST_PRIOR_WEIGHT)

    def propose(self, ahead: Sequence[int]) -> DraftToken | None:
        if len(self._text) + len(ahead) > self._max_length:
            return None
        start_s, sequence, n_synced = time.perf_counter(), self._sequence, self._n_synced
        wanted = [*self._text[n_synced:], *(token if token < self._vocab_size else 0 for token in ahead)]
        kept = sequence.rewind(n_synced + common_prefix_length(sequence.tokens[n_synced:], wanted))
        new = [*self._text[kept:n_synced], *wanted[max(kept - n_synced, 0) :]]
        logits = self._logits_after(new)[: self._vocab_size]
        self._n_synced = len(self._text) - 1
        token = int(logits.argmax())
        confidence = min(int(_BINS * math.exp(logits[token] - log_sum_exp(logits))), _BINS - 1)
        if len(new) <= COMPILED_TOKENS and (step_s := self._costs.step_s):
            usual = self._cost.value(self._bytes_ratio, _COST_PRIOR_WEIGHT)
            self._cost.add(min((time.perf_counter() - start_s) / step_s, 3 * usual))  # Clamp a pass that compiled.
        return DraftToken(token, ("model", confidence), min((confidence + 1) / _BINS, 0.97))

    def _logits_after(self, tokens: Sequence[int]) -> np.ndarray:
        try:
            if len(tokens) > COMPILED_TOKENS:
                return np.asarray(decode_loop.prefill(self._model, self._sequence, tokens))[-1]
            return decode_loop.require_finite(self._model((self._sequence, tokens), all_logits=True))[-1]
        except CheckError:
            cause = f"the logits of the draft model {self._name} are not finite"
            raise CheckError(f"{cause}; download it again, or use --draft lookup") from None
