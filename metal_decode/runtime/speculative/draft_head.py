"""Speculative decoding with a draft head: Qwen's MTP block, or Gemma 4's assistant."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from metal_decode.errors import CheckError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence
from metal_decode.runtime import decode_loop
from metal_decode.runtime.speculative.cost_model import DraftCost, PassCosts
from metal_decode.runtime.speculative.draft_model import top_token
from metal_decode.runtime.speculative.planner import DraftToken

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeadConfig:
    checkpoint: Checkpoint
    bytes_ratio: float  # The bytes of weights that a draft token reads, as a share of the target's.


class HeadDrafter:
    accuracy = 0.78

    def __init__(self, config: HeadConfig, model: Model, sequence: TokenSequence, costs: PassCosts) -> None:
        """`sequence` is the target's. When a draft is asked for, it holds every token but the latest."""
        self._name, self._model, self._sequence = config.checkpoint.name, model, sequence
        self._cost, self._latest = DraftCost(config.bytes_ratio, costs), 0
        self._has_failed = False
        self._hidden: list[mx.array] = []  # The input of each step since the latest token.

    def append(self, token: int) -> None:
        self._latest, self._hidden = token, []
        self._cost.decay()

    def cost(self) -> float:
        return math.inf if self._has_failed else self._cost.value

    def propose(self, ahead: Sequence[int]) -> DraftToken | None:
        if self._has_failed:
            return None
        start_s, model, sequence, tokens = time.perf_counter(), self._model, self._sequence, [self._latest, *ahead]
        assert model.head
        sequence.reserve(sequence.length + len(tokens))
        # Steps for the draft tokens of another drafter are run now. Their logits are never computed.
        self._hidden = self._hidden[: len(tokens)] or [sequence.states[-1].arrays[0]]
        with mx.stream(model.kernels.stream):
            for index in range(len(self._hidden) - 1, len(tokens)):
                inputs = sequence.length, index, tokens[index], self._hidden[index]
                logits, hidden = model.head.step(model.kernels, sequence.states, *inputs)
                self._hidden.append(hidden)
        try:
            proposal = top_token(decode_loop.require_finite(logits)[0], "head")
        except CheckError:  # `--draft auto` may have chosen the head, and the answer does not need it.
            self._has_failed = True
            _log.warning(
                "The logits of the draft head %s are not finite, so this answer goes on without it.", self._name
            )
            return None
        self._cost.observe(time.perf_counter() - start_s)
        return proposal
