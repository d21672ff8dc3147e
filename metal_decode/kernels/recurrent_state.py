"""The recurrent state of one Gated DeltaNet layer for one sequence."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import mlx.core as mx

from metal_decode.formats.layers import DeltaNetSpec
from metal_decode.kernels.state import SMALL_BATCH

# (the tokens' projections, the state's arrays) -> (the outputs, the next state's arrays)
DeltaUpdate = Callable[[mx.array, Sequence[mx.array]], tuple[mx.array, list[mx.array]]]


@dataclass(frozen=True)
class _Pass:
    start: int
    end: int
    before: list[mx.array]
    projected: mx.array | None = None  # Its projections, if it was short.


class RecurrentState:
    """A delta net's matrices, and its convolution's latest inputs. No pass writes to them: it makes new ones.

    To go back, it runs the start of a short pass again from that pass's projections, which reads no weights.
    """

    needs_snapshots = True

    def __init__(self, spec: DeltaNetSpec, update: DeltaUpdate) -> None:
        self._update = update
        self._shapes = (spec.value_heads, spec.head_dim, spec.head_dim), (spec.conv_kernel - 1, spec.channels)
        self.arrays = [mx.zeros(shape) for shape in self._shapes]  # Just after a short pass, its projections follow.
        self._passes: list[_Pass] = []

    def run(self, projected: mx.array) -> mx.array:
        output, after = self._update(projected, self.arrays[:2])
        self.arrays = [*after, projected] if projected.shape[0] <= SMALL_BATCH else after
        return output

    def reserve(self, positions: int) -> None:
        pass

    def _recent(self) -> list[_Pass]:
        if self.arrays[2:]:
            self._passes = [*self._passes[:-1], replace(self._passes[-1], projected=self.arrays[2])]
            self.arrays = self.arrays[:2]
        return self._passes

    def begin(self, start: int, end: int, max_rollback: int) -> None:
        self.rewind(start)  # The last pass may have been interrupted.
        self._passes = [
            *(each for each in self._passes if each.end > end - max_rollback),
            _Pass(start, end, self.arrays),
        ]

    def can_rewind_to(self, length: int) -> bool:
        passes = self._recent()
        inside = (
            length == each.start or (each.start < length < each.end and each.projected is not None) for each in passes
        )
        return length == 0 or length == passes[-1].end or any(inside)

    def rewind(self, length: int) -> None:
        passes = self._recent()
        if passes and length == passes[-1].end:
            return
        if length == 0:
            self.arrays, self._passes = [mx.zeros(shape) for shape in self._shapes], []
            return
        *earlier, cut = (each for each in passes if each.start <= length)
        projected = cut.projected[: length - cut.start] if cut.projected is not None and length > cut.start else None
        after = cut.before if projected is None else self._update(projected, cut.before)[1]
        self.arrays, self._passes = after, [*earlier, replace(cut, end=length, projected=projected)]

    def fork(self, capacity: int | None = None) -> Self:
        return copy.copy(self)  # Its lists are replaced, and never changed.
