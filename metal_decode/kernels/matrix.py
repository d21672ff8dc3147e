"""The interface of a weight matrix, whatever layout a kernel set stores it in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx


class Matrix(Protocol):
    def __call__(self, x: mx.array) -> mx.array:
        """(n_tokens, n_cols) -> (n_tokens, n_rows), in float32 or float16."""

    def embed(self, ids: mx.array) -> mx.array:
        """(n_tokens,) uint32 -> (n_tokens, n_cols), in float32."""

    def gather_matmul(self, x: mx.array, experts: mx.array) -> mx.array:
        """Multiply by MoE experts: (n_tokens, 1 or top_k, n_cols), (n_tokens, top_k) -> (n_tokens, top_k, n_rows)."""


@dataclass(frozen=True)
class ConcatMatrix:
    """Matrices that read the same input but are stored separately. Their outputs are concatenated."""

    parts: tuple[Matrix, ...]

    def __call__(self, x: mx.array) -> mx.array:
        return mx.concatenate([part(x) for part in self.parts], axis=1)

    def embed(self, ids: mx.array) -> mx.array:
        raise ValueError("an embedding table is one matrix")

    def gather_matmul(self, x: mx.array, experts: mx.array) -> mx.array:
        return mx.concatenate([part.gather_matmul(x, experts) for part in self.parts], axis=2)


def concat(parts: Sequence[Matrix]) -> Matrix:
    return parts[0] if len(parts) == 1 else ConcatMatrix(tuple(parts))
