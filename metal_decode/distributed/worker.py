"""A worker, which is any rank but 0. It holds some layers, and their KV caches for each of rank 0's sequences."""

import gc
import time
from collections.abc import Callable, Sequence

import mlx.core as mx
from msgspec import msgpack

from metal_decode import engine
from metal_decode.distributed.handshake import Handshake
from metal_decode.distributed.partition import part_of
from metal_decode.distributed.protocol import RingMessage
from metal_decode.distributed.stage import StageInfo, later_stage, time_on_device
from metal_decode.distributed.transport import Transport
from metal_decode.engine import memory
from metal_decode.errors import Error
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence
from metal_decode.utils.diagnostics import Check


class PipelineWorker:
    def __init__(self, transport: Transport, open_model: Callable[[], tuple[Checkpoint, Handshake]]) -> None:
        self._transport, self._sequences = transport, dict[int, TokenSequence]()
        self._open_error: Error | None = None
        try:
            self._checkpoint, self._handshake = open_model()
        except Error as error:  # The handshake passes this error to rank 0, which reports it.
            self._open_error = error

    def run(self) -> None:
        """Run rank 0's calls until the transport raises an error."""
        while True:
            data = self._transport.get()
            self._start_ns = time.perf_counter_ns()
            self._message = message = msgpack.decode(data, type=RingMessage)
            *deferred, last = message.calls
            for call in deferred:
                self._dispatch(*call)
            try:
                message.replies += [] if message.error else [self._dispatch(*last)]
            except Error as error:
                message.error = f"rank {self._transport.rank}: {error}"
            self._transport.put(msgpack.encode(message))

    def _dispatch(self, name: str, *arguments: object) -> object:
        with self._transport.working(loads=name in ("load", "check")):
            return getattr(self, f"on_{name}")(*arguments)

    def on_meet(self) -> Handshake:
        if self._open_error:
            raise self._open_error
        return self._handshake

    def on_load(
        self, kernels: str, threads: int | None, positions: int, cache_type: str, cuts: list[tuple[int, int]]
    ) -> StageInfo:
        self._sequences.clear()
        for name in ("_engine", "_model"):  # Free the model of an earlier benchmark setting.
            vars(self).pop(name, None)
        gc.collect()
        mx.clear_cache()
        memory.reset_peak()
        layers = range(*cuts[self._transport.rank])
        part = part_of(self._checkpoint, self._transport.rank, layers)
        self._engine = engine.load(self._checkpoint, kernels, threads, positions, part, cache_type)
        self._model = Model(self._engine.kernels, self._engine.model.weights, later_stage)
        return StageInfo.of(self._engine)

    def on_check(self, widths: Sequence[int]) -> list[Check]:
        checks = self._engine.self_test(widths)
        mx.clear_cache()
        mx.reset_peak_memory()
        return checks

    def on_peak(self) -> int:
        return memory.peak_bytes(self._engine.kernels.device)

    def on_new(self, key: int, growth: int) -> None:
        self._sequences[key] = self._model.sequence(growth)

    def on_fork(self, key: int, original: int, length: int | None) -> None:
        self._sequences[key] = self._sequences[original].fork(length)

    def on_drop(self, key: int) -> None:
        self._sequences.pop(key, None)

    def on_reserve(self, key: int, positions: int) -> None:
        self._sequences[key].reserve(positions)

    def on_snapshot(self, key: int) -> None:
        self._sequences[key].snapshot()

    def on_reachable(self, key: int, length: int) -> int:
        return self._sequences[key].rewind_target(length)

    def on_rewind(self, key: int, length: int) -> None:
        self._sequences[key].rewind(length)

    def on_pass(self, entries: list[tuple[int, int, int]], all_logits: bool) -> tuple[int, int]:
        """Run this stage. Return the nanoseconds spent on this rank, and how many of them were on its device."""
        if any(self._sequences[key].length != start for key, start, _ in entries):
            raise RuntimeError("a sequence is out of step with rank 0's")
        feeds = [(self._sequences[key], [0] * count) for key, _, count in entries]  # Only rank 0 needs real ids.
        inputs = [self._message.get_hidden_states()]
        model = self._model
        x, device_ns = time_on_device(model.kernels, lambda: model(*feeds, all_logits=all_logits, inputs=inputs))
        self._message.set_hidden_states(x)
        return time.perf_counter_ns() - self._start_ns, device_ns
