"""A recurrent state for one sequence, such as that of a Gated DeltaNet layer."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import mlx.core as mx

from metal_decode.kernels.state import SMALL_BATCH

# (the tokens' projections, the state's arrays) -> (the outputs, the next state's arrays)
Update = Callable[[mx.array, Sequence[mx.array]], tuple[mx.array, list[mx.array]]]


@dataclass(frozen=True)
class _Pass:
    start: int
    end: int
    before: list[mx.array]
    projected: mx.array | None = None  # Kept only for a pass of at most SMALL_BATCH tokens.


class RecurrentState:
    """Arrays of a fixed size, which every token changes. A forward pass replaces them and never edits them.

    A rewind replays the first tokens of a small forward pass from its saved projections, which reads no weights.
    """

    needs_snapshots = True

    def __init__(self, shapes: Sequence[tuple[int, ...]], update: Update) -> None:
        self._update, self._shapes = update, shapes
        self._reset(0)

    def _reset(self, length: int) -> None:
        self.arrays = [mx.zeros(shape) for shape in self._shapes]  # A small pass appends its projections as one more.
        self._passes = [_Pass(length, length, self.arrays)] if length else []

    def run(self, projected: mx.array) -> mx.array:
        output, after = self._update(projected, self.arrays[: len(self._shapes)])
        self.arrays = [*after, projected] if projected.shape[0] <= SMALL_BATCH else after
        return output

    def reserve(self, positions: int) -> None:
        pass

    def _history(self) -> list[_Pass]:
        if len(self.arrays) > len(self._shapes):
            self._passes = [*self._passes[:-1], replace(self._passes[-1], projected=self.arrays[-1])]
            self.arrays = self.arrays[:-1]
        return self._passes

    def begin(self, start: int, end: int, max_rollback: int) -> None:
        self.rewind(start)  # The last pass may have been interrupted.
        undoable = [p for p in self._passes if p.end > end - max_rollback]
        self._passes = [*undoable, _Pass(start, end, self.arrays)]

    def can_rewind_to(self, length: int) -> bool:
        passes = self._history()
        replayable = (length == p.start or (p.start < length < p.end and p.projected is not None) for p in passes)
        return length == 0 or length == passes[-1].end or any(replayable)

    def rewind(self, length: int) -> None:
        passes = self._history()
        if passes and length == passes[-1].end:
            return
        if length == 0:
            self._reset(0)
            return
        *earlier, last = (p for p in passes if p.start <= length)
        projected = None if last.projected is None or length == last.start else last.projected[: length - last.start]
        after = last.before if projected is None else self._update(projected, last.before)[1]
        self.arrays, self._passes = after, [*earlier, replace(last, end=length, projected=projected)]

    def fork(self, capacity: int | None = None) -> Self:
        return copy.copy(self)  # A shallow copy is enough, since no list is changed in place.
