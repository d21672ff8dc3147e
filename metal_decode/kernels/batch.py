"""The tokens of one pass."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate

import mlx.core as mx

from metal_decode.formats.layers import Rope


@cache
def frequencies(rope: Rope) -> mx.array:
    return mx.array(rope.frequencies, mx.float32)


def positions_of(starts: tuple[int, ...], spans: tuple[int, ...]) -> mx.array:
    return mx.array([start + at for start, size in zip(starts, spans, strict=True) for at in range(size)], mx.int32)


class Batch:
    """Each span is a run of one sequence's tokens: (1,) is a step, (5,) a prompt, and (1, 1, 1) three sequences."""

    def __init__(self, tokens: mx.array, spans: tuple[int, ...], where: tuple[int, ...] | mx.array) -> None:
        """`where` is each span's first position; or in a compiled pass, which serves them all, each token's."""
        self.tokens, self.spans, self.count = tokens, spans, sum(spans)
        self.starts: tuple[int, ...] = where if isinstance(where, tuple) else ()
        self._positions = None if isinstance(where, tuple) else where
        # What every layer would otherwise derive again.
        self._rotations: dict[Rope, mx.array] = {}
        self._masks: dict[int, mx.array] = {}

    @classmethod
    def of_positions(cls, start: int, count: int) -> "Batch":
        """One span, for an operation that reads no tokens."""
        return cls(mx.zeros(count, mx.uint32), (count,), (start,))

    @property
    def positions(self) -> mx.array:
        """(count,) int32"""
        if self._positions is None:
            self._positions = positions_of(self.starts, self.spans)
        return self._positions

    def each_span(self) -> Iterator[tuple[slice, "Batch"]]:
        """Its rows, and the span as a batch of its own."""
        if len(self.spans) == 1:
            yield slice(None), self
            return
        for index, (size, end) in enumerate(zip(self.spans, accumulate(self.spans), strict=True)):
            rows = slice(end - size, end)
            yield rows, Batch(self.tokens[rows], (size,), self.starts[index : index + 1] or self.positions[rows])

    def rotation(self, rope: Rope) -> mx.array:
        """Cosines, then sines: (2, count, pairs)."""
        if rope not in self._rotations:
            angles = self.positions[:, None].astype(mx.float32) * frequencies(rope)
            self._rotations[rope] = mx.stack([mx.cos(angles), mx.sin(angles)])
        return self._rotations[rope]

    def mask(self, length: int) -> mx.array:
        """Which of so many cached positions each token sees: (count, length)."""
        if length not in self._masks:
            self._masks[length] = mx.arange(length) <= self.positions[:, None]
        return self._masks[length]
