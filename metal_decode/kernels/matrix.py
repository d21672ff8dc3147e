"""A matrix, in whatever form a kernel set keeps it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx


class Matrix(Protocol):
    def __call__(self, x: mx.array) -> mx.array:
        """(count, width) -> (count, height), in float32 or float16."""

    def embed(self, ids: mx.array) -> mx.array:
        """(count,) uint32 -> (count, width), in float32."""

    def gather_matmul(self, x: mx.array, experts: mx.array) -> mx.array:
        """Of a stack: (count, 1 or used, width) and (count, used) uint32 -> (count, used, height)."""


@dataclass(frozen=True)
class ConcatMatrix:
    """Matrices that read the same input, and could not be stacked. Their outputs lie side by side."""

    parts: tuple[Matrix, ...]

    def __call__(self, x: mx.array) -> mx.array:
        return mx.concatenate([part(x) for part in self.parts], axis=1)

    def embed(self, ids: mx.array) -> mx.array:
        raise ValueError("an embedding table is one matrix")

    def gather_matmul(self, x: mx.array, experts: mx.array) -> mx.array:
        return mx.concatenate([part.gather_matmul(x, experts) for part in self.parts], axis=2)


def concat(parts: Sequence[Matrix]) -> Matrix:
    return parts[0] if len(parts) == 1 else ConcatMatrix(tuple(parts))
