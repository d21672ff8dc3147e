"""A worker's side of short turns, in which several loaded engines alternate after every repetition."""

import os
import socket
from collections.abc import Callable

_parent: socket.socket | None = None  # Set only in a worker that takes short turns.


def connect(descriptor: int) -> None:
    global _parent
    _parent = socket.socket(fileno=descriptor)


def wait(warm_up: Callable[[], object] = lambda: None) -> None:
    """Call this before each repetition. With short turns, let the other engines run, and then warm up again."""
    if _parent:
        _parent.sendall(b".")
        if not _parent.recv(1):  # The parent has ended.
            os._exit(1)
        warm_up()
