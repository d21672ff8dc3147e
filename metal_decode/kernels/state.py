"""The interface of a layer's state for one sequence: a KV cache, or a recurrent state."""

from typing import Protocol, Self

import mlx.core as mx

SMALL_BATCH = 8  # After a forward pass of at most this many tokens, any state can be rewound to any point inside it.


class LayerState(Protocol):
    needs_snapshots: bool  # True for sliding-window and recurrent states, which cannot rewind to every earlier length.
    arrays: list[mx.array]  # Opaque to callers. A compiled forward pass takes these in, and returns the next ones.

    def reserve(self, positions: int) -> None: ...

    def begin(self, start: int, end: int, max_rollback: int) -> None:
        """Called before each forward pass if `needs_snapshots`. Keep enough history to undo `max_rollback` tokens."""

    def can_rewind_to(self, length: int) -> bool:
        """Every state can rewind to length 0."""

    def rewind(self, length: int) -> None:
        """Drop the tokens after `length`, which `can_rewind_to` must allow."""

    def fork(self, capacity: int | None = None) -> Self:
        """Return an independent copy, which needs room for only `capacity` positions."""
