"""The message that travels round the ring of ranks."""

from typing import Any

import mlx.core as mx
import msgspec
import numpy as np

RemoteCall = list[Any]  # [name, *arguments], which calls `PipelineWorker.on_<name>`.


class RingMessage(msgspec.Struct):
    """Calls from rank 0, which each worker runs in turn. Sent as MessagePack, not pickle: anyone could send one."""

    number: int
    calls: list[RemoteCall]
    replies: list[Any] = []  # Each worker's result of the last call.
    error: str | None = None
    rows: int = 0
    hidden_states: bytes = b""  # The previous stage's output: `rows` rows of float32.

    def set_hidden_states(self, x: mx.array) -> None:
        self.rows, self.hidden_states = x.shape[0], np.asarray(x).astype(np.float32, copy=False).tobytes()

    def get_hidden_states(self) -> mx.array:
        return mx.array(np.frombuffer(self.hidden_states, np.float32).reshape(self.rows, -1))
