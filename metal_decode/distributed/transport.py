"""Messages round the ring of ranks, over `mx.distributed`, and noticing a rank that has died or stalls.

One frame goes round at a time, like a baton, and it is empty when there is nothing to say. So every send meets its
receive, which any back end can do, and silence always means trouble. A thread of its own passes it on, in host memory:
a GPU that waited for another machine would trip Metal's watchdog.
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

# docs/distributed.md states these.
TIMEOUT_S = 30.0
_START_TIMEOUTS, _PASS_TIMEOUTS, _LOAD_TIMEOUTS = 4, 20, 120
_HOLD_S = 0.5  # A rank waits so long for its own work before it lets the baton go empty.
_NAP_S = 0.05  # MLX spins while it waits to receive, so an idle rank sleeps first.
_TICK_S, _LAST_CALL_S = 0.25, 2.0
_ALARM = """import os, select, signal, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(int(sys.argv[3]), signal.SIGTERM)"""


class _Kind(IntEnum):
    EMPTY = 0
    MESSAGE = 1
    END = 2  # With rank 0's exit status.
    ALIVE = 3  # These two are sent without the baton.
    FAILED = 4  # With the reason.


class ExitStatus(NamedTuple):
    status: int
    failure: str | None = None


def _timeout_s() -> float:
    given = os.environ.get("METAL_DECODE_RANK_TIMEOUT") or str(TIMEOUT_S)
    with suppress(ValueError):
        if 5 <= float(given) <= 1e6:
            return float(given)
    raise InputError(f"METAL_DECODE_RANK_TIMEOUT is {given[:40]}; give a number of seconds, 5 or more")


def _group(within_s: float) -> mx.distributed.Group:
    """MLX holds Python's lock while it waits for the others, so only another process can end that wait."""
    late = f"error: not every rank started within {within_s:g} s; check each one's output, and the hosts' addresses"
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGTERM)}
    alarm = [sys.executable, "-I", "-c", _ALARM, str(within_s), late, str(os.getpid())]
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
        self._left, self._right = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self.outcome: ExitStatus | None = None
        self._on_end, self._ended = on_end, threading.Event()
        self._inbox, self._outbox = SimpleQueue[bytes | None](), SimpleQueue[tuple[_Kind, bytes]]()
        self._sent, self._received = count(), count()
        self._sending, self._ending = threading.Lock(), threading.Lock()
        # Counted in the watchdog's ticks, so that a machine which has slept blames nobody.
        self._awaited: int | None = None
        self._silent_s, self._time_left_s = 0.0, math.inf
        for job in (self._relay, self._watch):
            threading.Thread(target=job, daemon=True).start()

    def put(self, message: bytes) -> None:
        """For the next rank. Any rank but 0 puts one for each that it gets."""
        self._outbox.put((_Kind.MESSAGE, message))

    def get(self) -> bytes:
        while not self.outcome:
            with suppress(Empty):  # It wakes, because a signal may reach another thread.
                if (message := self._inbox.get(timeout=_HOLD_S)) is not None:
                    return message
        raise SetupError(self.outcome.failure or "rank 0 has ended; see its output")

    @contextmanager
    def working(self, loads: bool = False) -> Iterator[None]:
        """Around a task. This thread could hang while the baton still goes round."""
        outer_s, self._time_left_s = self._time_left_s, self._timeout_s * (_LOAD_TIMEOUTS if loads else _PASS_TIMEOUTS)
        try:
            yield
        finally:
            self._time_left_s = outer_s

    def end(self, status: int) -> None:
        """For rank 0."""
        self._outbox.put((_Kind.END, bytes([status])))
        self._ended.wait()

    def fail(self, reason: str) -> None:
        if self._ending.acquire(blocking=False):
            self._try_to_send(_Kind.FAILED, reason.encode(errors="replace"))
            self._finish(ExitStatus(1, reason))
        self._ended.wait()

    def _finish(self, outcome: ExitStatus) -> None:
        self._on_end(outcome)
        self.outcome = outcome
        self._inbox.put(None)
        self._ended.set()

    def _relay(self) -> None:
        try:
            kind, data = (_Kind.MESSAGE, b"") if self.rank == 0 else self._receive()
            while kind != _Kind.FAILED:
                if kind == _Kind.END or (kind != _Kind.ALIVE and (data := self._pass_on(kind, data))):
                    if self._right and self.rank:
                        self._send_watched(_Kind.END, data)
                    if self._ending.acquire(blocking=False):
                        self._finish(ExitStatus(data[0]))
                    return
                kind, data = self._receive()
            self.fail(data.decode())
        except Exception as error:
            self.fail(f"rank {self._awaited} has died, or its link was lost ({first_line(error)}); see its output")

    def _pass_on(self, came: _Kind, data: bytes) -> bytes:
        """The exit status, if that was sent."""
        if data:
            self._inbox.put(data)
        try:
            kind, data = self._outbox.get(timeout=_HOLD_S if came == _Kind.MESSAGE else _NAP_S * (self.rank == 0))
        except Empty:
            kind, data = _Kind.EMPTY, b""
        self._send_watched(kind, data)
        if kind == _Kind.EMPTY and self.rank:
            time.sleep(_NAP_S)
        return data * (kind == _Kind.END)

    def _receive(self) -> tuple[_Kind, bytes]:
        def read(length: int, dtype: mx.Dtype) -> np.ndarray:
            array = mx.distributed.recv((length,), dtype, self._left, group=self._group, stream=mx.cpu)
            mx.eval(array)
            return np.asarray(array)

        self._silent_s, self._awaited = 0.0, self._left
        number, kind, size, checksum = read(4, mx.int64).tolist()
        in_turn = number == next(self._received)
        data = read(size, mx.uint8).tobytes() if size and in_turn else b""
        if not in_turn or zlib.crc32(data) != checksum:  # JACCL reports no errors, and may leave a stale buffer.
            raise RuntimeError("a message arrived damaged")
        self._awaited = None
        return _Kind(kind), data

    def _send_watched(self, kind: _Kind, data: bytes) -> None:
        self._silent_s, self._awaited = 0.0, self._right
        self._send(kind, data)
        self._awaited = None

    def _send(self, kind: _Kind, data: bytes) -> None:
        with self._sending:
            header = mx.array([next(self._sent), int(kind), len(data), zlib.crc32(data)], mx.int64)
            for array in [header, mx.array(np.frombuffer(data, np.uint8))] if data else [header]:
                mx.eval(mx.distributed.send(array, self._right, group=self._group, stream=mx.cpu))

    def _try_to_send(self, kind: _Kind, data: bytes) -> None:
        def send() -> None:
            with suppress(RuntimeError):
                self._send(kind, data)

        thread = threading.Thread(target=send, daemon=True)
        thread.start()
        thread.join(_TICK_S * 2)

    def _watch(self) -> None:
        """When one stalls, all wait. So each first tells the next that it is alive, and one of them hears nothing."""
        remedy = "check that machine, or raise METAL_DECODE_RANK_TIMEOUT"
        while not self._ended.wait(_TICK_S):
            self._time_left_s -= _TICK_S
            if self._time_left_s < 0:
                self.fail(f"rank {self.rank} has stalled, though its process lives; {remedy}")
            if (awaited := self._awaited) is None:
                continue
            before_s, self._silent_s = self._silent_s, self._silent_s + _TICK_S
            if self._silent_s >= self._timeout_s:
                self.fail(f"rank {awaited} has stalled, and was silent for {self._timeout_s:g} s; {remedy}")
            elif self.size > 2 and before_s < self._timeout_s - _LAST_CALL_S <= self._silent_s:
                self._try_to_send(_Kind.ALIVE, b"")
