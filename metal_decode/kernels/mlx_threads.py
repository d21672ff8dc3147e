"""Makes MLX safe to call from any thread, and refuses to call it from a forked process."""

import os
import threading
import weakref
from collections import deque

import mlx.core as mx

from metal_decode.errors import SetupError

_owner_pid: int | None = None
_this_thread = threading.local()
_idle_streams: deque[mx.Stream] = deque()


class _StreamLease:
    """MLX gives each Python thread a CPU stream with a worker thread that never ends, so we reuse streams instead."""

    def __init__(self) -> None:
        try:
            stream = _idle_streams.pop()
        except IndexError:
            stream = mx.new_thread_unsafe_stream(mx.cpu)
        mx.set_default_stream(stream)
        weakref.finalize(self, _idle_streams.append, stream)


def claim_mlx() -> None:
    """Call this before using MLX. It raises in a forked child, which would wait for ever on its parent's threads."""
    global _owner_pid
    _owner_pid = _owner_pid or os.getpid()
    if _owner_pid != os.getpid():
        raise SetupError(
            "this process was forked from one that had used a model, and MLX does not survive that; "
            'start processes with multiprocessing.get_context("spawn"), and load the model in each'
        )
    if not hasattr(_this_thread, "lease") and threading.current_thread() is not threading.main_thread():
        _this_thread.lease = _StreamLease()
