"""A sequence: its tokens, and each layer's state for them."""

from collections.abc import Sequence
from typing import Self

import mlx.core as mx

from metal_decode.kernels.state import LayerState

Tokens = Sequence[int] | mx.array  # An array may still be lazy.

GROWTH = 256  # Positions. Each growth copies the cache, and traces a compiled step again.
SNAPSHOTS = 2  # The most that a sequence keeps. Each is a copy of its windows and recurrent states.


class TokenSequence:
    def __init__(self, states: list[LayerState], stream: mx.Device, growth: int = GROWTH) -> None:
        self.states = states
        self.max_rollback = (
            1  # How many tokens of its latest short passes can always be taken back, beyond the last pass.
        )
        self.snapshot_lengths: set[int] = set()  # Lengths at which a prefill takes a snapshot.
        self._snapshotted = [index for index, state in enumerate(states) if state.needs_snapshots]
        self._snapshots: dict[int, list[LayerState]] = {}
        self._stream = stream
        self._growth = growth
        self._capacity = 0
        self._known: list[int] = []
        self._pending: mx.array | None = None  # Reading it would wait for the device.

    @property
    def length(self) -> int:
        return len(self._known) + (0 if self._pending is None else self._pending.size)

    @property
    def needs_snapshots(self) -> bool:
        """Whether a rewind may leave fewer tokens than it is asked to."""
        return bool(self._snapshotted)

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def tokens(self) -> Sequence[int]:
        return self._settled()

    def _settled(self) -> list[int]:
        if self._pending is not None:
            values, self._pending = memoryview(self._pending).tolist(), None  # type: ignore[arg-type]
            self._known += values
        return self._known

    def reserve(self, positions: int) -> None:
        if positions > self._capacity:
            capacity = positions + -positions % self._growth
            with mx.stream(self._stream):
                for state in self.states:
                    state.reserve(capacity)
            self._capacity = capacity

    def begin(self, count: int) -> None:
        """For the model to call, before a pass."""
        start = self.length
        self.reserve(start + count)
        if self._snapshotted:
            with mx.stream(self._stream):
                for index in self._snapshotted:
                    self.states[index].begin(start, start + count, self.max_rollback)

    def extend(self, tokens: Tokens) -> None:
        """For the model to call, once every state holds them."""
        known = self._settled()
        if isinstance(tokens, mx.array):
            self._pending = tokens
        else:
            known.extend(tokens)

    def snapshot(self) -> None:
        """Make the present length one that a rewind can return to, in place of the earliest such."""
        if self._snapshotted:
            length, states = self.length, [self.states[index].fork() for index in self._snapshotted]
            for state in states:
                state.begin(length, length, max_rollback=0)  # An empty pass, so that it lets go of what came before.
            self._snapshots = dict([*self._snapshots.items()][1 - SNAPSHOTS :]) | {length: states}

    def rewind(self, length: int) -> int:
        """Forget the later tokens. Return how many are left: past a state's reach, those of a snapshot, or none."""
        length = min(length, self.length)
        if self._snapshotted:
            with mx.stream(self._stream):
                length = self._rewind_states(length)
        del self._settled()[length:]
        return length

    def rewind_target(self, length: int) -> int:
        """What a rewind to it would leave."""
        return length if self._can_rewind_to(length) else max((at for at in self._snapshots if at <= length), default=0)

    def _can_rewind_to(self, length: int) -> bool:
        return all(self.states[index].can_rewind_to(length) for index in self._snapshotted)

    def _rewind_states(self, length: int) -> int:
        self._snapshots = {at: states for at, states in self._snapshots.items() if at <= length}
        if not self._can_rewind_to(length):
            length = max(self._snapshots, default=0)
            for index, state in zip(self._snapshotted, self._snapshots.get(length, ()), strict=False):
                self.states[index] = state.fork(self._capacity)
                self.states[index].reserve(self._capacity)
        for index in self._snapshotted:
            self.states[index].rewind(length)
        return length

    def fork(self, length: int | None = None) -> Self:
        """A copy that goes on by itself. With a length, it is rewound to that, and only as large as it then must be."""
        capacity = self._capacity if length is None else min(self._capacity, length + -length % self._growth)
        with mx.stream(self._stream):
            twin = self._twin([state.fork(capacity) for state in self.states], length)
        twin._known, twin._capacity = list(self.tokens), capacity
        twin._snapshots, twin.max_rollback = dict(self._snapshots), self.max_rollback
        if length is not None:
            twin.rewind(length)
        return twin

    def _twin(self, states: list[LayerState], length: int | None) -> Self:
        return type(self)(states, self._stream, self._growth)
