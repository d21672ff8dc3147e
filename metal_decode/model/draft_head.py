"""What the draft heads share. A draft head predicts the next token from a token and the target's hidden state.

The target's hidden state is its residual stream after the output norm: the input of its LM head.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.ops import Ops
from metal_decode.kernels.recurrent_state import RecurrentState
from metal_decode.kernels.state import LayerState
from metal_decode.model.forward import Caches, embed, lm_head, run_layers
from metal_decode.model.weights import Weights


def _delay(hidden: mx.array, before: Sequence[mx.array]) -> tuple[mx.array, list[mx.array]]:
    # A view would keep the hidden states of a whole prefill chunk alive.
    return mx.concatenate([before[0], hidden[:-1]]), [mx.contiguous(hidden[-1:])]


class LastHiddenState(RecurrentState):
    """The hidden state of a sequence's last token, or zeros. `run` returns that of the token before each new one.

    It never limits a rewind. Where it cannot follow one, it becomes zeros, which can only cost draft tokens.
    """

    def __init__(self, hidden_size: int) -> None:
        super().__init__([(1, hidden_size)], _delay)

    def can_rewind_to(self, length: int) -> bool:
        return True

    def rewind(self, length: int) -> None:
        super().rewind(length) if super().can_rewind_to(length) else self._reset(length)


class DraftHead(ABC):
    def __init__(self, weights: Weights, target: Weights) -> None:
        assert weights.nextn
        self.weights, self._nextn, self._target = weights, weights.nextn, target

    def states(self, kernels: Kernels) -> list[LayerState]:
        """Make the states that a sequence keeps for this head. They follow the target's."""
        caches = [kernels.state(attn) for attn in self.weights.stateful_attention]
        return [*caches, LastHiddenState(self._target.output_norm.weight.size)]

    def forward(self, ops: Ops, weights: Weights, batch: Batch, caches: Caches) -> mx.array:
        """The target's forward pass, which also brings this head's states up to date."""
        n_layers = len(weights.layers)
        x = run_layers(ops, weights.layers, embed(ops, weights, batch), batch, caches[:n_layers])
        hidden = ops.rms_norm(x, weights.output_norm)
        by_sequence = zip(cast(Sequence[LastHiddenState], caches[-1]), batch.each_sequence(), strict=True)
        previous = mx.concatenate([state.run(hidden[rows]) for state, (rows, _) in by_sequence])
        self._catch_up(ops, previous, batch, caches[n_layers:-1])
        logits = lm_head(ops, weights, batch.keep_outputs(x))
        # Nothing else reads the head's states until it drafts, so MLX would let their updates pile up.
        return mx.depends([logits], [state.arrays[0] for states in caches[n_layers:] for state in states])[0]

    @abstractmethod
    def _catch_up(self, ops: Ops, previous: mx.array, batch: Batch, caches: Caches) -> None:
        """Add the batch to the head's own KV caches. `previous` has the hidden state before each of its tokens."""

    @abstractmethod
    def step(
        self, ops: Ops, states: Sequence[LayerState], length: int, index: int, token: int, hidden: mx.array
    ) -> tuple[mx.array, mx.array]:
        """Return the logits after `token`, and the hidden state for the next step.

        `states` hold `length` tokens, and `token` is at position `length + index`.
        """
