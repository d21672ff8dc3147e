"""Passes messages round the ring of ranks over `mx.distributed`, and detects a rank that has died or stalled.

This is a token ring: one frame circulates at a time, and it is empty when there is no message. So every send has a
matching receive, which any backend supports, and silence always means a failure. A dedicated thread relays the frame in
host memory, because a GPU that waited for another machine would trip Metal's watchdog.
"""

import math
import os
import signal
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from itertools import count
from queue import Empty, SimpleQueue
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from metal_decode.errors import InputError, SetupError, first_line

# docs/distributed.md states these. The limits for starting, a pass and loading are multiples of the timeout.
TIMEOUT_S = 30.0
_START_TIMEOUTS, _PASS_TIMEOUTS, _LOAD_TIMEOUTS = 4, 20, 120
_HOLD_S = 0.5  # How long a rank waits for its own outgoing message before it sends an empty frame.
_IDLE_SLEEP_S = 0.05  # MLX spins while it waits to receive, so an idle rank sleeps first.
_TICK_S, _ALIVE_LEAD_S = 0.25, 2.0  # The watchdog's period, and how long before its timeout it sends ALIVE.
_TIMEOUT_SCRIPT = """import os, select, signal, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(int(sys.argv[3]), signal.SIGTERM)"""


class _Kind(IntEnum):
    EMPTY = 0
    MESSAGE = 1
    END = 2  # Carries rank 0's exit status.
    ALIVE = 3  # ALIVE and FAILED are sent out of turn, without waiting for the circulating frame.
    FAILED = 4  # Carries the reason.


class ExitStatus(NamedTuple):
    status: int
    failure: str | None = None


def _timeout_s() -> float:
    value = os.environ.get("METAL_DECODE_RANK_TIMEOUT") or str(TIMEOUT_S)
    with suppress(ValueError):
        if 5 <= float(value) <= 1e6:
            return float(value)
    raise InputError(f"METAL_DECODE_RANK_TIMEOUT is {value[:40]}; give a number of seconds, 5 or more")


def _group(within_s: float) -> mx.distributed.Group:
    """Connect the ranks. MLX holds the GIL while it waits for them, so only another process can time it out."""
    message = f"error: not every rank started within {within_s:g} s; check each one's output, and the hosts' addresses"
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGTERM)}
    alarm = [sys.executable, "-I", "-c", _TIMEOUT_SCRIPT, str(within_s), message, str(os.getpid())]
    try:
        with subprocess.Popen(alarm, stdin=subprocess.PIPE, start_new_session=True):
            return mx.distributed.init()
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"the ranks cannot connect ({first_line(error)}); check the hosts and their ports") from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class Transport:
    def __init__(self, on_end: Callable[[ExitStatus], None]) -> None:
        """`on_end` is called once, on any thread."""
        self._timeout_s = _timeout_s()
        self._group = _group(_START_TIMEOUTS * self._timeout_s)
        self.rank, self.size = self._group.rank(), self._group.size()
        if self.size < 2:
            raise SetupError("--distributed needs two ranks or more; start it as mlx.launch -n 2 -- metal-decode ...")
        self._previous, self._next = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self.exit_status: ExitStatus | None = None
        self._on_end, self._ended = on_end, threading.Event()
        self._inbox, self._outbox = SimpleQueue[bytes | None](), SimpleQueue[tuple[_Kind, bytes]]()
        self._sent, self._received = count(), count()
        self._sending, self._ending = threading.Lock(), threading.Lock()
        # Silence is counted in watchdog ticks, not clock time, so that a machine that was asleep blames no rank.
        self._awaited: int | None = None
        self._silent_s, self._time_left_s = 0.0, math.inf
        for target in (self._relay, self._watch):
            threading.Thread(target=target, daemon=True).start()

    def put(self, message: bytes) -> None:
        """Queue a message for the next rank. A worker puts exactly one for each message that it gets."""
        self._outbox.put((_Kind.MESSAGE, message))

    def get(self) -> bytes:
        while not self.exit_status:
            with suppress(Empty):  # Wake regularly to handle signals that were delivered to another thread.
                if (message := self._inbox.get(timeout=_HOLD_S)) is not None:
                    return message
        raise SetupError(self.exit_status.failure or "rank 0 has ended; see its output")

    @contextmanager
    def working(self, loads: bool = False) -> Iterator[None]:
        """Put a time limit on local work, which could hang while the relay thread keeps the ring alive."""
        outer_s, self._time_left_s = self._time_left_s, self._timeout_s * (_LOAD_TIMEOUTS if loads else _PASS_TIMEOUTS)
        try:
            yield
        finally:
            self._time_left_s = outer_s

    def end(self, status: int) -> None:
        """Send rank 0's exit status to the workers. Only rank 0 calls this."""
        self._outbox.put((_Kind.END, bytes([status])))
        self._ended.wait()

    def fail(self, reason: str) -> None:
        if self._ending.acquire(blocking=False):
            self._try_to_send(_Kind.FAILED, reason.encode(errors="replace"))
            self._finish(ExitStatus(1, reason))
        self._ended.wait()

    def _finish(self, outcome: ExitStatus) -> None:
        self._on_end(outcome)
        self.exit_status = outcome
        self._inbox.put(None)
        self._ended.set()

    def _relay(self) -> None:
        try:
            kind, data = (_Kind.MESSAGE, b"") if self.rank == 0 else self._receive()
            while kind != _Kind.FAILED:
                if kind == _Kind.END or (kind != _Kind.ALIVE and (data := self._forward(kind, data))):
                    if self._next and self.rank:
                        self._send_watched(_Kind.END, data)
                    if self._ending.acquire(blocking=False):
                        self._finish(ExitStatus(data[0]))
                    return
                kind, data = self._receive()
            self.fail(data.decode())
        except Exception as error:
            self.fail(f"rank {self._awaited} has died, or its link was lost ({first_line(error)}); see its output")

    def _forward(self, received: _Kind, data: bytes) -> bytes:
        """Deliver the received message and send the next frame. Return the exit status if it was sent, else b""."""
        if data:
            self._inbox.put(data)
        idle_s = 0.0 if self.rank else _IDLE_SLEEP_S
        try:
            kind, data = self._outbox.get(timeout=_HOLD_S if received == _Kind.MESSAGE else idle_s)
        except Empty:
            kind, data = _Kind.EMPTY, b""
        self._send_watched(kind, data)
        if kind == _Kind.EMPTY and self.rank:
            time.sleep(_IDLE_SLEEP_S)
        return data if kind == _Kind.END else b""

    def _receive(self) -> tuple[_Kind, bytes]:
        def read(length: int, dtype: mx.Dtype) -> np.ndarray:
            array = mx.distributed.recv((length,), dtype, self._previous, group=self._group, stream=mx.cpu)
            mx.eval(array)
            return np.asarray(array)

        self._silent_s, self._awaited = 0.0, self._previous
        number, kind, size, checksum = read(4, mx.int64).tolist()
        in_order = number == next(self._received)
        data = read(size, mx.uint8).tobytes() if size and in_order else b""
        if not in_order or zlib.crc32(data) != checksum:  # JACCL reports no errors, and may leave a stale buffer.
            raise RuntimeError("a message arrived damaged")
        self._awaited = None
        return _Kind(kind), data

    def _send_watched(self, kind: _Kind, data: bytes) -> None:
        self._silent_s, self._awaited = 0.0, self._next
        self._send(kind, data)
        self._awaited = None

    def _send(self, kind: _Kind, data: bytes) -> None:
        with self._sending:
            header = mx.array([next(self._sent), int(kind), len(data), zlib.crc32(data)], mx.int64)
            for array in [header, mx.array(np.frombuffer(data, np.uint8))] if data else [header]:
                mx.eval(mx.distributed.send(array, self._next, group=self._group, stream=mx.cpu))

    def _try_to_send(self, kind: _Kind, data: bytes) -> None:
        def send() -> None:
            with suppress(RuntimeError):
                self._send(kind, data)

        thread = threading.Thread(target=send, daemon=True)
        thread.start()
        thread.join(_TICK_S * 2)

    def _watch(self) -> None:
        """A stalled rank blocks all others. Each sends ALIVE before timing out, so only the stalled one is blamed."""
        remedy = "check that machine, or raise METAL_DECODE_RANK_TIMEOUT"
        while not self._ended.wait(_TICK_S):
            self._time_left_s -= _TICK_S
            if self._time_left_s < 0:
                self.fail(f"rank {self.rank} has stalled, though its process is running; {remedy}")
            if (awaited := self._awaited) is None:
                continue
            before_s, self._silent_s = self._silent_s, self._silent_s + _TICK_S
            if self._silent_s >= self._timeout_s:
                self.fail(f"rank {awaited} has stalled, and was silent for {self._timeout_s:g} s; {remedy}")
            elif self.size > 2 and before_s < self._timeout_s - _ALIVE_LEAD_S <= self._silent_s:
                self._try_to_send(_Kind.ALIVE, b"")
