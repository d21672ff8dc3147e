"""The batch of one forward pass: its tokens and positions, and the RoPE angles and attention masks for them."""

from collections import deque
from collections.abc import Iterator
from functools import cache
from itertools import accumulate

import mlx.core as mx

from metal_decode.formats.layers import Rope


@cache
def frequencies(rope: Rope) -> mx.array:
    return mx.array(rope.frequencies, mx.float32)


def positions_of(starts: tuple[int, ...], query_lens: tuple[int, ...]) -> mx.array:
    sequences = zip(starts, query_lens, strict=True)
    return mx.array([position for start, size in sequences for position in range(start, start + size)], mx.int32)


class Batch:
    """The new tokens of one or more sequences, concatenated.

    `query_lens` has each sequence's token count: (1,) is a decode step, (5,) a prefill, and (1, 1, 1) a decode step
    of three sequences. Without `all_logits`, only the last token of each sequence needs logits.
    """

    def __init__(
        self,
        tokens: mx.array,
        query_lens: tuple[int, ...],
        starts: tuple[int, ...] | mx.array,
        all_logits: bool = True,
        kv_lens: tuple[int, ...] = (),
    ) -> None:
        """`starts` has each sequence's first position. A compiled pass gives an array of every token's position.

        A compiled pass that uses MLX's attention also gives `kv_lens`: each sequence's `padded_kv_len`.
        """
        self.kv_lens = kv_lens
        self.tokens, self.query_lens, self.n_tokens, self.all_logits = tokens, query_lens, sum(query_lens), all_logits
        self.starts: tuple[int, ...] = starts if isinstance(starts, tuple) else ()
        self._positions = None if isinstance(starts, tuple) else starts
        self.per_layer_inputs: deque[mx.array] = deque()  # Gemma 4's embeddings for the layers that have yet to run.
        # Arrays that are computed from the positions once, and shared by all layers.
        self._rotations: dict[Rope, mx.array] = {}
        self._masks: dict[tuple[int, int | None], mx.array] = {}
        self._query_scales: dict[tuple[float, int], mx.array] = {}
        self._ring_indexes: dict[int, mx.array] = {}

    @classmethod
    def of_positions(cls, start: int, n_tokens: int) -> "Batch":
        """A batch of one sequence, for an operation that reads positions but no token ids."""
        return cls(mx.zeros(n_tokens, mx.uint32), (n_tokens,), (start,))

    @property
    def positions(self) -> mx.array:
        """(n_tokens,), int32"""
        if self._positions is None:
            self._positions = positions_of(self.starts, self.query_lens)
        return self._positions

    def each_sequence(self) -> Iterator[tuple[slice, "Batch"]]:
        """Yield each sequence's rows in this batch, and a batch of that sequence alone."""
        if len(self.query_lens) == 1:
            yield slice(None), self
            return
        for index, (size, end) in enumerate(zip(self.query_lens, accumulate(self.query_lens), strict=True)):
            rows = slice(end - size, end)
            starts = self.starts[index : index + 1] or self.positions[rows]
            yield rows, Batch(self.tokens[rows], (size,), starts, kv_lens=self.kv_lens[index : index + 1])

    def keep_outputs(self, x: mx.array) -> mx.array:
        """Shrink this batch to the tokens that need logits, and return their rows of `x`."""
        if self.all_logits:
            return x
        ends = list(accumulate(self.query_lens))

        def last_rows(array: mx.array) -> mx.array:
            return mx.concatenate([array[end - 1 : end] for end in ends])

        starts = tuple(start + size - 1 for start, size in zip(self.starts, self.query_lens, strict=True))
        shrunk = Batch(last_rows(self.tokens), (1,) * len(ends), starts)
        shrunk.per_layer_inputs.extend(map(last_rows, self.per_layer_inputs))
        vars(self).update(vars(shrunk))
        return last_rows(x)

    def rotation(self, rope: Rope) -> mx.array:
        """RoPE's cosines and sines: (2, n_tokens, pairs)."""
        if rope not in self._rotations:
            positions = self.positions + rope.position_offset if rope.position_offset else self.positions
            angles = positions[:, None].astype(mx.float32) * frequencies(rope)
            pair = [mx.cos(angles), mx.sin(angles)]
            self._rotations[rope] = mx.stack(pair if rope.attn_factor == 1 else [a * rope.attn_factor for a in pair])
        return self._rotations[rope]

    def query_scales(self, growth: float, period: int) -> mx.array:
        """The factors of `AttentionSpec.query_scale_by_position`: (n_tokens, 1)."""
        if (growth, period) not in self._query_scales:
            periods = (self.positions[:, None] // period).astype(mx.float32)
            self._query_scales[growth, period] = 1 + growth * mx.log1p(periods)
        return self._query_scales[growth, period]

    def ring_indexes(self, ring_size: int) -> mx.array:
        """Each token's index in a sliding-window KV cache, which is a ring buffer."""
        if ring_size not in self._ring_indexes:
            self._ring_indexes[ring_size] = self.positions % ring_size
        return self._ring_indexes[ring_size]

    def mask(self, length: int, window: int | None = None) -> mx.array:
        """The attention mask, (n_tokens, length), over `length` KV cache entries. With a window they may wrap."""
        if (length, window) not in self._masks:
            positions, entries = self.positions[:, None], mx.arange(length)
            if window:
                visible = (positions + length - entries) % length <= mx.minimum(positions, window - 1)
            else:
                visible = entries <= positions
            self._masks[length, window] = visible
        return self._masks[length, window]
