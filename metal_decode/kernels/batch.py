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
        self._masks: dict[tuple[int, int | None], mx.array] = {}
        self._temperatures: dict[tuple[float, int], mx.array] = {}
        self._slots: dict[int, mx.array] = {}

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

    def last_rows(self, x: mx.array) -> mx.array:
        """Of each span."""
        return mx.concatenate([x[end - 1 : end] for end in accumulate(self.spans)])

    def last_tokens(self) -> "Batch":
        starts = tuple(start + size - 1 for start, size in zip(self.starts, self.spans, strict=True))
        return Batch(self.last_rows(self.tokens), (1,) * len(starts), starts)

    def rotation(self, rope: Rope) -> mx.array:
        """Cosines, then sines: (2, count, pairs)."""
        if rope not in self._rotations:
            angles = self.positions[:, None].astype(mx.float32) * frequencies(rope)
            both = [mx.cos(angles), mx.sin(angles)]
            self._rotations[rope] = mx.stack([each * rope.gain if rope.gain != 1 else each for each in both])
        return self._rotations[rope]

    def temperatures(self, growth: float, period: int) -> mx.array:
        """What each token's queries are multiplied by: (count, 1)."""
        if (growth, period) not in self._temperatures:
            periods = (self.positions[:, None] // period).astype(mx.float32)
            self._temperatures[growth, period] = 1 + growth * mx.log1p(periods)
        return self._temperatures[growth, period]

    def slots(self, length: int) -> mx.array:
        """Each token's place in a ring of so many."""
        if length not in self._slots:
            self._slots[length] = self.positions % length
        return self._slots[length]

    def mask(self, length: int, window: int | None = None) -> mx.array:
        """Which of so many cached places each token sees: (count, length). With a window, they may be a ring."""
        if (length, window) not in self._masks:
            own, places = self.positions[:, None], mx.arange(length)
            seen = (own + length - places) % length <= mx.minimum(own, window - 1) if window else places <= own
            self._masks[length, window] = seen
        return self._masks[length, window]
