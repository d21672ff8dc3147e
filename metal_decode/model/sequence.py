"""A sequence: its tokens, and each layer's state for them."""

from collections.abc import Sequence
from typing import Self

import mlx.core as mx

from metal_decode.kernels.state import State

Tokens = Sequence[int] | mx.array  # An array may still be lazy.

GROWTH = 256  # Positions. Each growth copies the cache, and traces a compiled step again.


class TokenSequence:
    def __init__(self, states: list[State], stream: mx.Device, growth: int = GROWTH) -> None:
        self.states = states
        self._stream = stream
        self._growth = growth
        self._capacity = 0
        self._known: list[int] = []
        self._pending: mx.array | None = None  # Reading it would wait for the device.

    @property
    def length(self) -> int:
        return len(self._known) + (0 if self._pending is None else self._pending.size)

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

    def extend(self, tokens: Tokens) -> None:
        """For the model to call, once every state holds them."""
        known = self._settled()
        if isinstance(tokens, mx.array):
            self._pending = tokens
        else:
            known.extend(tokens)

    def rewind(self, length: int) -> int:
        """Forget the later tokens. Return how many are left, which a state may make fewer."""
        length = min(length, self.length)
        while (kept := min(state.rewind(length) for state in self.states)) < length:
            length = kept
        del self._settled()[length:]
        return length

    def fork(self) -> Self:
        """A copy that goes on by itself."""
        twin = type(self)([state.fork() for state in self.states], self._stream, self._growth)
        twin._known, twin._capacity = list(self.tokens), self._capacity
        return twin

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: object) -> Self:
        return self.fork()
