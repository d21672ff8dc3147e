"""The only thread that uses MLX. It runs the scheduler, and other threads submit jobs to it."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

from metal_decode.errors import SetupError
from metal_decode.runtime.scheduler import Job, Scheduler

_WAKE_S = 0.5  # A signal may be delivered to another thread, but Python handles it only when this one wakes.


class EngineWorker:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._inbox: SimpleQueue[Sequence[Job]] = SimpleQueue()
        self._should_stop, self._lock = False, threading.Lock()
        self.closed: Future[None] = Future()  # Completes when the worker stops accepting jobs.

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            if self.closed.done():
                raise stopping()
            self._inbox.put(jobs)

    def stop(self) -> None:
        """Safe to call from any thread, or from a signal handler."""
        self._should_stop = True
        self._inbox.put(())

    def run(self) -> None:
        try:
            while not self._should_stop:
                self._collect(wait=self.scheduler.is_idle)
                self.scheduler.step()
        finally:
            with self._lock:
                self.closed.set_result(None)
            self._collect(wait=False)
            self.scheduler.close(stopping())

    def _collect(self, wait: bool) -> None:
        with suppress(Empty):
            while True:
                self.scheduler.waiting.extend(self._inbox.get(wait, _WAKE_S))
                wait = False


def stopping() -> SetupError:
    return SetupError("the server is stopping; try again when it is back")
