"""The drafter that is a smaller model with the same vocabulary."""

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

_BINS = 10  # Of its confidence, which is close to how often the target agrees.
_PRICE_PRIOR = 2.0  # In passes.
# It reads the prompt only once the answer should repay that. In the target's steps:
_READING = {"cpu": 0.4, "gpu": 0.15}  # a token of a prompt, for a model with the target's arithmetic;
_SAVING = 0.15  # and what it saves for each token, beyond lookup.
_USUAL_ANSWER = 96  # Tokens. A longer one is expected to go on for as long again.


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
        """`sequence` holds a start of the prompt, and at most `count` tokens follow the prompt."""
        own, target = draft.checkpoint, draft.target
        self._model, self._name, self._sequence, self._costs = draft.model, own.name, sequence, costs
        sequence.max_rollback = COMPILED_TOKENS  # It takes a draft's steps back.
        self._context = own.config.context_length
        self._vocab_size = min(own.config.vocab_size, target.config.vocab_size)  # They may differ in padding.
        self._bytes_share = own.weight_bytes_per_token / target.weight_bytes_per_token
        self._reading = _READING[draft.model.kernels.device] * own.macs_per_token / target.macs_per_token
        self._text = [token * (token < self._vocab_size) for token in prompt]
        self._start, self._end = len(prompt), len(prompt) + count
        self._agreed = sequence.length  # So much of the sequence is known to be the text.
        self._cost = DecayingMean()

    def append(self, token: int) -> None:
        self._text.append(token * (token < self._vocab_size))
        self._cost.decay()

    def cost(self) -> float:
        length = len(self._text)
        to_come = min(self._end - length, max(_USUAL_ANSWER, length - self._start))
        unread = length - self._sequence.length
        if length >= self._context or (unread > COMPILED_TOKENS and unread * self._reading > to_come * _SAVING):
            return math.inf
        return self._cost.value(self._bytes_share, _PRICE_PRIOR)

    def propose(self, ahead: Sequence[int]) -> DraftToken | None:
        if len(self._text) + len(ahead) > self._context:
            return None
        start_s, sequence, agreed = time.perf_counter(), self._sequence, self._agreed
        wanted = [*self._text[agreed:], *(token * (token < self._vocab_size) for token in ahead)]
        kept = sequence.rewind(agreed + common_prefix_length(sequence.tokens[agreed:], wanted))
        new = [*self._text[kept:agreed], *wanted[max(kept - agreed, 0) :]]
        logits = self._after(new)[: self._vocab_size]
        self._agreed = len(self._text) - 1
        token = int(logits.argmax())
        level = min(int(_BINS * math.exp(logits[token] - log_sum_exp(logits))), _BINS - 1)
        if len(new) <= COMPILED_TOKENS and (step_s := self._costs.step_s):
            usual = self._cost.value(self._bytes_share, _PRICE_PRIOR)
            self._cost.add(min((time.perf_counter() - start_s) / step_s, 3 * usual))  # It may have been compiling.
        return DraftToken(token, ("model", level), min((level + 1) / _BINS, 0.97))

    def _after(self, tokens: Sequence[int]) -> np.ndarray:
        try:
            if len(tokens) > COMPILED_TOKENS:
                return np.asarray(decode_loop.prefill(self._model, self._sequence, tokens))[-1]
            return decode_loop.finite(self._model((self._sequence, tokens), all_logits=True))[-1]
        except CheckError:
            raise CheckError(
                f"the logits of the draft model {self._name} are not finite; download it again, or use --draft lookup"
            ) from None
