"""The tokens of one pass."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate

import mlx.core as mx

from metal_decode.formats.layers import Rope


@cache
def frequencies(rope: Rope) -> mx.array:
    return mx.array(rope.frequencies, mx.float32)


@dataclass(frozen=True)
class Batch:
    """Each span is a run of one sequence's tokens: (1,) is a step, (5,) a prompt, and (1, 1, 1) three sequences."""

    tokens: mx.array  # (count,) uint32
    positions: mx.array  # (count,) int32
    spans: tuple[int, ...]
    starts: tuple[int, ...] | None  # Each span's first position. A compiled pass serves them all, and has none.
    # What every layer would otherwise derive again.
    _rotations: dict[Rope, mx.array] = field(default_factory=dict)
    _masks: dict[int, mx.array] = field(default_factory=dict)

    @classmethod
    def of_positions(cls, start: int, count: int) -> "Batch":
        """One span, for an operation that reads no tokens."""
        return cls(mx.zeros(count, mx.uint32), mx.array(list(range(start, start + count))), (count,), (start,))

    @cached_property
    def count(self) -> int:
        return sum(self.spans)

    def each_span(self) -> Iterator[tuple[slice, "Batch"]]:
        """Its rows, and the span as a batch of its own."""
        if len(self.spans) == 1:
            yield slice(None), self
            return
        for index, (size, end) in enumerate(zip(self.spans, accumulate(self.spans), strict=True)):
            rows, start = slice(end - size, end), self.starts and self.starts[index : index + 1]
            yield rows, Batch(self.tokens[rows], self.positions[rows], (size,), start)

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
