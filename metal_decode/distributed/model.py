"""Rank 0's view of a split model. It is used as any other, and what is done to a sequence is done on every rank."""

import time
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, count, islice
from typing import NamedTuple, Self, cast

import mlx.core as mx

from metal_decode.distributed.protocol import RemoteCall, RingMessage
from metal_decode.distributed.stage import first_stage, time_on_device
from metal_decode.distributed.transport import Transport
from metal_decode.errors import SetupError
from metal_decode.kernels.state import LayerState
from metal_decode.model import Model
from metal_decode.model.forward import lm_head
from metal_decode.model.sequence import GROWTH, Tokens, TokenSequence


class WorkerGroup:
    """The other ranks. Calls that need no reply wait for one that does."""

    def __init__(self, transport: Transport) -> None:
        self.transport, self.numbers = transport, count()
        self._later: list[RemoteCall] = []

    def tell(self, *call: object) -> None:
        """From any thread, as the garbage collector does."""
        self._later.append(list(call))

    def ask(self, *call: object, stream: mx.array | None = None) -> RingMessage:
        earlier = list(self._later)
        message = RingMessage(next(self.numbers), [*earlier, list(call)])
        if stream is not None:
            message.set_hidden_states(stream)
        data = message.encode()
        del self._later[: len(earlier)]  # Only now, since Ctrl-C may come at any time.
        self.transport.put(data)
        while (reply := RingMessage.decode(self.transport.get())).number != message.number:
            pass  # Ctrl-C ended the wait for it.
        if reply.error:
            raise SetupError(reply.error)
        return reply


class PassTimes(NamedTuple):
    wire_ns: int  # The time away from rank 0, less that on the others.
    device_ns: tuple[int, ...]  # Of each rank.


class PipelineSequence(TokenSequence):
    def __init__(
        self, states: list[LayerState], stream: mx.Device, growth: int, workers: WorkerGroup, needs_snapshots: bool
    ) -> None:
        super().__init__(states, stream, growth)
        self._others, self._any_needs_snapshots, self.key = workers, needs_snapshots, next(workers.numbers)
        weakref.finalize(self, workers.tell, "drop", self.key)

    @property
    def needs_snapshots(self) -> bool:
        return self._any_needs_snapshots

    def reserve(self, positions: int) -> None:
        if positions > self.capacity:
            self._others.tell("reserve", self.key, positions)
            with self._others.transport.working():
                super().reserve(positions)

    def snapshot(self) -> None:
        self._others.tell("snapshot", self.key)
        super().snapshot()

    def rewind_target(self, length: int) -> int:
        """All have their snapshots at the same lengths, so all can reach the least of these."""
        asks = self.needs_snapshots and 0 < length < self.length
        return min(
            [super().rewind_target(length), *(self._others.ask("reachable", self.key, length).replies if asks else ())]
        )

    def rewind(self, length: int) -> int:
        length = self.rewind_target(min(length, self.length))
        self._others.tell("rewind", self.key, length)
        return super().rewind(length)

    def fork(self, length: int | None = None) -> Self:
        return super().fork(length and self.rewind_target(min(length, self.length)))

    def _twin(self, states: list[LayerState], length: int | None) -> Self:
        twin = type(self)(states, self._stream, self._growth, self._others, self.needs_snapshots)
        self._others.tell("fork", twin.key, self.key, length)
        return twin


class PipelineModel(Model):
    is_lazy = False

    def __init__(self, own: Model, workers: WorkerGroup, needs_snapshots: bool, context_length: int) -> None:
        super().__init__(own.kernels, own.weights, first_stage)
        self._others, self._forgets = workers, needs_snapshots
        self._times: deque[PassTimes] = deque(maxlen=context_length)

    def latest(self, count: int) -> list[PassTimes]:
        return list(islice(reversed(self._times), count))[::-1]

    def sequence(self, growth: int = GROWTH) -> TokenSequence:
        made = PipelineSequence(self._states(), self._stream, growth, self._others, self._forgets)
        self._others.tell("new", made.key, growth)
        return made

    def __call__(
        self, *feeds: tuple[TokenSequence, Tokens], all_logits: bool = False, inputs: Sequence[mx.array] = ()
    ) -> mx.array:
        spans = [(cast(PipelineSequence, sequence).key, sequence.length, len(new)) for sequence, new in feeds]
        try:
            with self._others.transport.working():
                stream, own_ns = time_on_device(
                    self.kernels, lambda: Model.__call__(self, *feeds, all_logits=all_logits)
                )
            start_ns = time.perf_counter_ns()
            reply = self._others.ask("pass", spans, all_logits, stream=stream)
        except BaseException:  # It may have reached only some ranks. A sequence that goes on starts afresh.
            for sequence, _ in feeds:
                sequence.rewind(0)
            raise
        wire_ns = time.perf_counter_ns() - start_ns - sum(total_ns for total_ns, _ in reply.replies)
        with self._others.transport.working(), mx.stream(self._stream):
            x = reply.get_hidden_states()
            if not all_logits and reply.rows > len(spans):
                x = mx.concatenate([x[end - 1 : end] for end in accumulate(size for *_, size in spans)])
            logits, last_ns = time_on_device(self.kernels, lambda: lm_head(self.kernels, self.weights, x))
        self._times.append(PassTimes(wire_ns, (own_ns + last_ns, *(device_ns for _, device_ns in reply.replies))))
        return logits
