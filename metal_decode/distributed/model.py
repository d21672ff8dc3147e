"""Rank 0's view of a pipeline-parallel model. It acts as a `Model`, and repeats sequence operations on every rank."""

import time
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, count, islice
from typing import NamedTuple, Self, cast

import mlx.core as mx
from msgspec import msgpack

from metal_decode.distributed.protocol import RemoteCall, RingMessage
from metal_decode.distributed.stage import first_stage, time_on_device
from metal_decode.distributed.transport import Transport
from metal_decode.errors import SetupError
from metal_decode.kernels.state import LayerState
from metal_decode.model import Model
from metal_decode.model.forward import lm_head
from metal_decode.model.sequence import GROWTH, Tokens, TokenSequence


class WorkerGroup:
    """The ranks other than 0. A call that needs no reply is deferred, and sent with the next call that needs one."""

    def __init__(self, transport: Transport) -> None:
        self.transport, self.numbers = transport, count()
        self._deferred: list[RemoteCall] = []

    def defer(self, *call: object) -> None:
        """Any thread may call this, because the garbage collector does."""
        self._deferred.append(list(call))

    def call(self, *remote_call: object, hidden_states: mx.array | None = None) -> RingMessage:
        deferred = list(self._deferred)
        message = RingMessage(next(self.numbers), [*deferred, list(remote_call)])
        if hidden_states is not None:
            message.set_hidden_states(hidden_states)
        data = msgpack.encode(message)
        del self._deferred[: len(deferred)]  # Not before encoding, or Ctrl-C could lose them.
        self.transport.put(data)
        while (reply := msgpack.decode(self.transport.get(), type=RingMessage)).number != message.number:
            pass  # Skip the reply to an earlier call that Ctrl-C interrupted.
        if reply.error:
            raise SetupError(reply.error)
        return reply


class PassTimes(NamedTuple):
    wire_ns: int  # The round trip from rank 0, minus the time spent on the workers.
    device_ns: tuple[int, ...]  # One for each rank.


class PipelineSequence(TokenSequence):
    def __init__(
        self, states: list[LayerState], stream: mx.Device, growth: int, workers: WorkerGroup, needs_snapshots: bool
    ) -> None:
        super().__init__(states, stream, growth)
        self._workers, self._any_needs_snapshots, self.key = workers, needs_snapshots, next(workers.numbers)
        weakref.finalize(self, workers.defer, "drop", self.key)

    @property
    def needs_snapshots(self) -> bool:
        return self._any_needs_snapshots

    def reserve(self, positions: int) -> None:
        if positions > self.capacity:
            self._workers.defer("reserve", self.key, positions)
            with self._workers.transport.working():
                super().reserve(positions)

    def snapshot(self) -> None:
        self._workers.defer("snapshot", self.key)
        super().snapshot()

    def rewind_target(self, length: int) -> int:
        """Every rank takes its snapshots at the same lengths, so all can reach the smallest of their targets."""
        target = super().rewind_target(length)
        if self.needs_snapshots and 0 < length < self.length:
            return min([target, *self._workers.call("reachable", self.key, length).replies])
        return target

    def rewind(self, length: int) -> int:
        length = self.rewind_target(min(length, self.length))
        self._workers.defer("rewind", self.key, length)
        return super().rewind(length)

    def fork(self, length: int | None = None) -> Self:
        return super().fork(length and self.rewind_target(min(length, self.length)))

    def _with_states(self, states: list[LayerState], length: int | None) -> Self:
        fork = type(self)(states, self._stream, self._growth, self._workers, self.needs_snapshots)
        self._workers.defer("fork", fork.key, self.key, length)
        return fork


class PipelineModel(Model):
    is_lazy = False

    def __init__(self, local: Model, workers: WorkerGroup, needs_snapshots: bool, context_length: int) -> None:
        super().__init__(local.kernels, local.weights, first_stage)
        self._workers, self._needs_snapshots = workers, needs_snapshots
        self._times: deque[PassTimes] = deque(maxlen=context_length)

    def recent_pass_times(self, count: int) -> list[PassTimes]:
        return list(islice(reversed(self._times), count))[::-1]

    def sequence(self, growth: int = GROWTH) -> TokenSequence:
        sequence = PipelineSequence(self._states(), self._stream, growth, self._workers, self._needs_snapshots)
        self._workers.defer("new", sequence.key, growth)
        return sequence

    def __call__(
        self, *feeds: tuple[TokenSequence, Tokens], all_logits: bool = False, inputs: Sequence[mx.array] = ()
    ) -> mx.array:
        entries = [(cast(PipelineSequence, sequence).key, sequence.length, len(new)) for sequence, new in feeds]
        try:
            with self._workers.transport.working():
                x, local_ns = time_on_device(self.kernels, lambda: Model.__call__(self, *feeds, all_logits=all_logits))
            start_ns = time.perf_counter_ns()
            reply = self._workers.call("pass", entries, all_logits, hidden_states=x)
        except BaseException:  # The pass may have reached only some ranks, so empty its sequences on all of them.
            for sequence, _ in feeds:
                sequence.rewind(0)
            raise
        wire_ns = time.perf_counter_ns() - start_ns - sum(total_ns for total_ns, _ in reply.replies)
        with self._workers.transport.working(), mx.stream(self._stream):
            x = reply.get_hidden_states()
            if not all_logits and reply.rows > len(entries):
                x = mx.concatenate([x[end - 1 : end] for end in accumulate(size for *_, size in entries)])
            logits, head_ns = time_on_device(self.kernels, lambda: lm_head(self.kernels, self.weights, x))
        self._times.append(PassTimes(wire_ns, (local_ns + head_ns, *(device_ns for _, device_ns in reply.replies))))
        return logits
