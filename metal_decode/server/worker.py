"""The one thread that touches MLX. Others hand it jobs."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue

from metal_decode.errors import SetupError
from metal_decode.runtime.scheduler import Job, Scheduler

_WAKE_S = 0.5  # A signal may reach another thread, and is handled only when this one runs.


class EngineWorker:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._inbox: SimpleQueue[Sequence[Job]] = SimpleQueue()
        self._stops, self._lock = False, threading.Lock()
        self.closed: Future[None] = Future()  # It is done once the worker takes no more jobs.

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            if self.closed.done():
                raise stopping()
            self._inbox.put(jobs)

    def stop(self) -> None:
        """From any thread, or a signal's handler."""
        self._stops = True
        self._inbox.put(())

    def run(self) -> None:
        try:
            while not self._stops:
                self._collect(wait=self.scheduler.is_idle)
                self.scheduler.step()
        finally:
            with self._lock:
                self.closed.set_result(None)
            self._collect(wait=False)
            self.scheduler.close(stopping())

    def _collect(self, wait: bool) -> None:
        try:
            while True:
                self.scheduler.waiting.extend(self._inbox.get(wait, _WAKE_S))
                wait = False
        except Empty:
            return


def stopping() -> SetupError:
    return SetupError("the server is stopping; try again when it is back")
