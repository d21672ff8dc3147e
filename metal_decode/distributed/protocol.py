"""What the ranks say to each other."""

from typing import Any

import mlx.core as mx
import msgspec
import numpy as np

RemoteCall = list[Any]  # The name of a method of `PipelineWorker`, then its arguments.


class RingMessage(msgspec.Struct):
    """Rank 0 sends it, and each rank in turn makes its calls. It holds only plain data, since anyone could send one."""

    number: int
    calls: list[RemoteCall]
    replies: list[Any] = []  # Each rank's, to the last call.
    error: str | None = None
    rows: int = 0
    hidden_states: bytes = b""  # What a part of the model hands to the next.

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "RingMessage":
        return msgspec.msgpack.decode(data, type=cls)

    def set_hidden_states(self, stream: mx.array) -> None:
        self.rows, self.hidden_states = stream.shape[0], np.asarray(stream).astype(np.float32, copy=False).tobytes()

    def get_hidden_states(self) -> mx.array:
        return mx.array(np.frombuffer(self.hidden_states, np.float32).reshape(self.rows, -1))
