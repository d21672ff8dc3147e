"""A model: weights on a kernel set, and the call that runs a batch of sequences through one forward pass."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import mlx.core as mx

from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels import apple
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.kv_cache import padded_kv_len
from metal_decode.kernels.state import SMALL_BATCH, LayerState
from metal_decode.model.draft_head import DraftHead
from metal_decode.model.forward import Caches, forward
from metal_decode.model.sequence import GROWTH, Tokens, TokenSequence
from metal_decode.model.weights import Weights, load_weights

COMPILED_TOKENS = SMALL_BATCH  # Forward passes of up to this many tokens repeat, so they are worth compiling.
_MAX_TRACES = 64
# See `Model.submit`. MLX's host thread runs up to 10 command buffers ahead, and a layer has at least 6 dispatches.
_BUFFERS_PER_STEP, _DISPATCHES_PER_LAYER = 16, 6
_COPYABLE_SHARE = 0.05  # Copying a KV cache below this share of the weights should cost less than the extra commits.

# `forward`, or a function that is built from its parts: (ops, weights, batch, caches, *further inputs) -> its output.
Forward = Callable[..., mx.array]
StateArrays = list[list[mx.array]]
# (tokens, positions, the arrays of each sequence's states, *further inputs) -> (the output, the states' next arrays)
PureForward = Callable[..., tuple[mx.array, StateArrays]]


def caches_by_layer(weights: Weights, states_by_sequence: Sequence[Sequence[LayerState]]) -> Caches:
    """Give each layer its state in every sequence. A layer that shares a KV cache gets its source layer's.

    A draft head's states stay at the end.
    """
    caches = list(zip(*states_by_sequence, strict=True))
    shared = [caches[layer.kv_source_layer] for layer in weights.layers if layer.kv_source_layer is not None]
    n_own = len(weights.layers) - len(shared)
    return caches[:n_own] + shared + caches[n_own:]


def _new_states(kernels: Kernels, weights: Weights, head: DraftHead | None) -> list[LayerState]:
    return [kernels.state(attn) for attn in weights.stateful_attention] + (head.states(kernels) if head else [])


def pure_forward(
    kernels: Kernels,
    weights: Weights,
    query_lens: tuple[int, ...],
    run: Forward = forward,
    kv_lens: tuple[int, ...] = (),
    head: DraftHead | None = None,
) -> PureForward:
    """Wrap the forward pass as a function of arrays alone, which `mx.compile` can trace."""

    def pure(
        tokens: mx.array, positions: mx.array, arrays: StateArrays, *inputs: mx.array
    ) -> tuple[mx.array, StateArrays]:
        by_sequence = [_new_states(kernels, weights, head) for _ in query_lens]
        states = [state for sequence in by_sequence for state in sequence]
        for state, state_arrays in zip(states, arrays, strict=True):
            state.arrays = state_arrays
        batch = Batch(tokens, query_lens, positions, kv_lens=kv_lens)
        output = run(kernels, weights, batch, caches_by_layer(weights, by_sequence), *inputs)
        return output, [state.arrays for state in states]

    return pure


class TraceKey(NamedTuple):
    """What a compiled pass is traced for. Each field has a value for each sequence."""

    query_lens: tuple[int, ...]
    capacities: tuple[int, ...]
    kv_lens: tuple[int, ...]  # Empty unless the pass uses MLX's attention.


def _compile(kernels: Kernels, weights: Weights, run: Forward, head: DraftHead | None, key: TraceKey) -> PureForward:
    """Compile one function for each set of cache capacities, because MLX frees a trace only with its function."""
    return mx.compile(pure_forward(kernels, weights, key.query_lens, run, key.kv_lens, head))


class Model:
    is_lazy = True  # Whether a call returns before its logits are computed.

    def __init__(
        self,
        kernels: Kernels,
        weights: Weights,
        run: Forward = forward,
        weight_bytes: int = 0,
        head: DraftHead | None = None,
    ) -> None:
        self.kernels = kernels
        self.weights = weights
        self.head = head
        self._forward = run
        self._weight_bytes = weight_bytes
        self._stream = kernels.stream
        self._compiled = lru_cache(_MAX_TRACES)(partial(_compile, kernels, weights, run, head))
        if kernels.device == "gpu":
            apple.pin_attention()

    @classmethod
    def load(cls, checkpoint: Checkpoint, kernels: Kernels) -> "Model":
        weight_bytes = sum(tensor.data.size for group in checkpoint.matrices() for tensor in group)
        return cls(kernels, load_weights(checkpoint, kernels), weight_bytes=weight_bytes)

    def with_head(self, head: DraftHead) -> "Model":
        """Return the same model, whose sequences also keep the states that this draft head needs."""
        return Model(self.kernels, self.weights, head.forward, self._weight_bytes, head)

    def sequence(self, growth: int = GROWTH) -> TokenSequence:
        return TokenSequence(self._states(), self._stream, growth)

    def _states(self) -> list[LayerState]:
        with mx.stream(self._stream):
            return _new_states(self.kernels, self.weights, self.head)

    def __call__(
        self, *feeds: tuple[TokenSequence, Tokens], all_logits: bool = False, inputs: Sequence[mx.array] = ()
    ) -> mx.array:
        """Append tokens to sequences in one forward pass. Return lazy logits for each last token, or for all tokens.

        `inputs` are further arguments for a model whose `run` function takes them.
        """
        sequences, token_arrays, starts, query_lens = [], [], [], []
        for sequence, new_ids in feeds:
            if sequence in sequences:
                raise ValueError("a sequence may appear only once in a batch")
            sequences.append(sequence)
            token_arrays.append(new_ids if isinstance(new_ids, mx.array) else mx.array(list(new_ids), mx.uint32))
            starts.append(sequence.length)
            query_lens.append(token_arrays[-1].size)
            sequence.begin(query_lens[-1])
        with mx.stream(self._stream):
            tokens = token_arrays[0] if len(feeds) == 1 else mx.concatenate(token_arrays)
            batch = Batch(tokens, tuple(query_lens), tuple(starts), all_logits or tokens.size == len(feeds))
            if self.kernels.compiles and batch.all_logits and batch.n_tokens <= COMPILED_TOKENS:
                logits = self._run_compiled(batch, sequences, inputs)
            else:
                caches = caches_by_layer(self.weights, [sequence.states for sequence in sequences])
                logits = self._forward(self.kernels, self.weights, batch, caches, *inputs)
        for sequence, new_ids in feeds:
            sequence.extend(new_ids)
        return logits

    def submit(self, output: mx.array, sequence: TokenSequence) -> None:
        """Start a pipelined decode step of the sequence, while its previous step may still be running.

        MLX copies a KV cache on update if a command buffer that read it is still in flight. So a step is split into
        more buffers than can be in flight. By the time a layer's update is encoded, the previous step's read of that
        cache has then finished. A large model's step has that many buffers anyway.
        """
        if self.kernels.device == "gpu" and sequence.state_bytes > _COPYABLE_SHARE * self._weight_bytes:
            with apple.small_command_buffers(len(self.weights.layers) * _DISPATCHES_PER_LAYER // _BUFFERS_PER_STEP):
                mx.async_eval(output)
        else:
            mx.async_eval(output)

    def trace_key(self, sequences: Sequence[TokenSequence], query_lens: tuple[int, ...]) -> TraceKey:
        """The key of a compiled pass that appends this many tokens to each sequence."""
        ends = (sequence.length + n_tokens for sequence, n_tokens in zip(sequences, query_lens, strict=True))
        kv_lens = tuple(map(padded_kv_len, ends)) if self.kernels.uses_mlx_attention else ()
        return TraceKey(query_lens, tuple([sequence.capacity for sequence in sequences]), kv_lens)

    def _run_compiled(self, batch: Batch, sequences: list[TokenSequence], inputs: Sequence[mx.array]) -> mx.array:
        states = [state for sequence in sequences for state in sequence.states]
        run = self._compiled(self.trace_key(sequences, batch.query_lens))
        logits, arrays = run(batch.tokens, batch.positions, [state.arrays for state in states], *inputs)
        for state, state_arrays in zip(states, arrays, strict=True):
            state.arrays = state_arrays
        return logits
