"""A sequence: its tokens, and each layer's KV cache or recurrent state. It can be rewound, snapshotted and forked."""

from collections.abc import Sequence
from typing import Self

import mlx.core as mx

from metal_decode.kernels.state import LayerState

Tokens = Sequence[int] | mx.array  # An array may still be lazy.

GROWTH = 256  # The fewest positions by which KV caches grow.
SNAPSHOTS = 2  # The most that a sequence keeps. A snapshot copies the sliding-window KV caches and recurrent states.


def capacity_for(positions: int, growth: int = GROWTH) -> int:
    """Round a length up to a KV cache capacity. A long sequence's caches grow by between a sixteenth and an eighth.

    Each growth copies the caches and traces a compiled step again, while unused capacity costs only memory.
    """
    step = growth << max((positions // (8 * growth)).bit_length() - 1, 0)
    return positions + -positions % step


class TokenSequence:
    def __init__(self, states: list[LayerState], stream: mx.Device, growth: int = GROWTH) -> None:
        self.states = states
        self.max_rollback = 1  # How many tokens a rewind can always undo, across consecutive small forward passes.
        self.snapshot_lengths: set[int] = set()  # Lengths at which a prefill takes a snapshot.
        self._snapshot_layers = [index for index, state in enumerate(states) if state.needs_snapshots]
        self._snapshots: dict[int, list[LayerState]] = {}
        self._stream = stream
        self._growth = growth
        self.capacity = 0
        self._tokens: list[int] = []
        self._lazy_tokens: mx.array | None = None  # The latest tokens, if reading them would wait for the device.

    @property
    def length(self) -> int:
        return len(self._tokens) + (0 if self._lazy_tokens is None else self._lazy_tokens.size)

    @property
    def needs_snapshots(self) -> bool:
        """Whether a rewind may have to go back further than requested, to a snapshot or to the start."""
        return bool(self._snapshot_layers)

    @property
    def state_bytes(self) -> int:
        return sum([array.nbytes for state in self.states for array in state.arrays])

    @property
    def tokens(self) -> Sequence[int]:
        return self._evaluated_tokens()

    def _evaluated_tokens(self) -> list[int]:
        if self._lazy_tokens is not None:
            values, self._lazy_tokens = memoryview(self._lazy_tokens).tolist(), None  # type: ignore[arg-type]
            self._tokens += values
        return self._tokens

    def reserve(self, positions: int) -> None:
        if positions > self.capacity:
            capacity = capacity_for(positions, self._growth)
            with mx.stream(self._stream):
                for state in self.states:
                    state.reserve(capacity)
            self.capacity = capacity

    def begin(self, n_tokens: int) -> None:
        """Prepare the states for `n_tokens` more. The model calls this before a forward pass."""
        start = self.length
        self.reserve(start + n_tokens)
        if self._snapshot_layers:
            with mx.stream(self._stream):
                for index in self._snapshot_layers:
                    self.states[index].begin(start, start + n_tokens, self.max_rollback)

    def extend(self, tokens: Tokens) -> None:
        """Append tokens. The model calls this after the forward pass that added them to every state."""
        evaluated = self._evaluated_tokens()
        if isinstance(tokens, mx.array):
            self._lazy_tokens = tokens
        else:
            evaluated.extend(tokens)

    def snapshot(self) -> None:
        """Save the states, so that a rewind can return to the current length. The oldest snapshot may be dropped."""
        if self._snapshot_layers:
            length, states = self.length, [self.states[index].fork() for index in self._snapshot_layers]
            for state in states:
                state.begin(length, length, max_rollback=0)  # An empty pass drops the state's rollback history.
            self._snapshots = dict([*self._snapshots.items()][1 - SNAPSHOTS :]) | {length: states}

    def rewind(self, length: int) -> int:
        """Drop the tokens after `length`. Return the new length, which may instead be an earlier snapshot's, or 0."""
        length = min(length, self.length)
        if self._snapshot_layers:
            with mx.stream(self._stream):
                length = self._rewind_states(length)
        del self._evaluated_tokens()[length:]
        return length

    def rewind_target(self, length: int) -> int:
        """Return the length that `rewind(length)` would leave."""
        return length if self._can_rewind_to(length) else max((at for at in self._snapshots if at <= length), default=0)

    def _can_rewind_to(self, length: int) -> bool:
        return all(self.states[index].can_rewind_to(length) for index in self._snapshot_layers)

    def _rewind_states(self, length: int) -> int:
        self._snapshots = {at: states for at, states in self._snapshots.items() if at <= length}
        if not self._can_rewind_to(length):
            length = max(self._snapshots, default=0)
            for index, state in zip(self._snapshot_layers, self._snapshots.get(length, ()), strict=False):
                self.states[index] = state.fork(self.capacity)
                self.states[index].reserve(self.capacity)
        for index in self._snapshot_layers:
            self.states[index].rewind(length)
        return length

    def fork(self, length: int | None = None) -> Self:
        """Return an independent copy. If `length` is given, the copy is rewound to it and has no spare capacity."""
        capacity = self.capacity if length is None else min(self.capacity, capacity_for(length, self._growth))
        with mx.stream(self._stream):
            forked = self._with_states([state.fork(capacity) for state in self.states], length)
        forked._tokens, forked.capacity = list(self.tokens), capacity
        forked._snapshots, forked.max_rollback = dict(self._snapshots), self.max_rollback
        if length is not None:
            forked.rewind(length)
        return forked

    def _with_states(self, states: list[LayerState], length: int | None) -> Self:
        return type(self)(states, self._stream, self._growth)
