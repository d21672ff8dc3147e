"""Detects what disturbs a benchmark: other programs' CPU load, swapping, battery power and thermal throttling."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

from metal_decode.bench import macos
from metal_decode.kernels import apple
from metal_decode.utils import machine
from metal_decode.utils.diagnostics import Notice

_BUSY_CORES, _BUSY_SHARE = 0.5, 0.12  # A desktop with many cores is never quite idle.
_MIN_INTERVAL_S = 0.5  # The system counts CPU time in hundredths of a second.
_SWAP_BYTES = 64 << 20


def _swapped_bytes() -> int | None:
    try:
        swap = psutil.swap_memory()
    except (RuntimeError, OSError):  # Some versions of macOS raise these.
        return None
    return swap.sin + swap.sout if psutil.LINUX else swap.used  # On macOS, sin counts plain file reads too.


def _others_cpu_s(server_pid: int | None) -> float:
    """Return the CPU time used so far on our cores, minus ours, our finished children's, and a running server's."""
    times = psutil.cpu_times(percpu=True)
    ours = [times[cpu] for cpu in machine.cpus() if cpu < len(times)] or times
    kinds = ("user", "nice", "system", "irq", "softirq", "steal")
    others_s = sum(getattr(cpu, kind, 0.0) for cpu in ours for kind in kinds) - sum(os.times()[:4])
    if server_pid:
        with suppress(psutil.Error):
            server = psutil.Process(server_pid)
            others_s -= sum(sum(each.cpu_times()[:4]) for each in (server, *server.children(recursive=True)))
    return others_s


class LoadMonitor:
    """Each sample covers all the time since the previous one, so a brief load between two samples is seen too."""

    def __init__(self, cpu_threads: int) -> None:
        """`cpu_threads` is the number of threads that compute at once: 0 on a GPU."""
        spare = len(machine.cpus()) - cpu_threads
        self._allowed_cores = max(_BUSY_CORES, min(_BUSY_SHARE * machine.cores(), spare))
        self._swapped_bytes = _swapped_bytes()
        self._seen: dict[str, Notice] = {}
        self.restart()

    def restart(self, server_pid: int | None = None) -> None:
        """Leave the time since the previous sample out of the next one, because nothing was timed in it.

        `server_pid` is a child that will still run at the next sample. Any other such child counts as another program.
        """
        self._server_pid = server_pid
        self._since_s, self._others_s = time.monotonic(), _others_cpu_s(server_pid)

    @property
    def notices(self) -> list[Notice]:
        return list(self._seen.values())

    def sample(self) -> None:
        self._seen |= {notice.code: notice for notice in self._conditions()}

    def foreseen(self) -> list[Notice]:
        """Return what disturbs the machine right now. It is kept out of `notices`, because nothing is being timed."""
        self.restart()
        return list(self._conditions())

    def _busy_cores(self) -> float:
        time.sleep(max(0.0, self._since_s + _MIN_INTERVAL_S - time.monotonic()))
        since_s, others_s = self._since_s, self._others_s
        self._since_s, self._others_s = time.monotonic(), _others_cpu_s(self._server_pid)
        return (self._others_s - others_s) / (self._since_s - since_s)

    def _conditions(self) -> Iterator[Notice]:
        if (busy := self._busy_cores()) > self._allowed_cores:
            yield Notice("loaded_host", f"Other programs kept {busy:.1f} cores busy. Close them, and run again.")
        before, now = self._swapped_bytes, _swapped_bytes()
        if before is not None and now is not None and (swapped := now - before) > _SWAP_BYTES:
            yield Notice("swapping", f"The system swapped {swapped / 1e6:.0f} MB. Free some memory, and run again.")
        if apple.has_gpu():
            yield from macos.power_notices()
