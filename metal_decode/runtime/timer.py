"""Timing the build, submit and wait phases of each decode step."""

import time
from collections.abc import Callable

from metal_decode.kernels.base import Kernels
from metal_decode.utils.diagnostics import Step


class StepTimer:
    """Splits time into steps with no gaps: host work between two steps counts towards the later one's build time."""

    def __init__(self, kernels: Kernels, on_built: Callable[[], None] | None = None) -> None:
        self._kernels, self._on_built = kernels, on_built
        self.steps: list[Step] = []
        self._busy_ns = self._kernels.busy_ns()
        self._cpu_ns = time.thread_time_ns()
        self._start_ns = self._built_ns = self._submitted_ns = time.perf_counter_ns()

    def built(self) -> None:
        if self._on_built:
            self._on_built()
        self._built_ns = time.perf_counter_ns()

    def submitted(self) -> None:
        self._submitted_ns = time.perf_counter_ns()

    def finished(self) -> None:
        now_ns, busy_ns, cpu_ns = time.perf_counter_ns(), self._kernels.busy_ns(), time.thread_time_ns()
        step = Step(
            build_ns=self._built_ns - self._start_ns,
            submit_ns=self._submitted_ns - self._built_ns,
            wait_ns=now_ns - self._submitted_ns,
            host_cpu_ns=cpu_ns - self._cpu_ns,
            kernel_ns=None if busy_ns is None or self._busy_ns is None else busy_ns - self._busy_ns,
        )
        self.steps.append(step)
        self._start_ns, self._busy_ns, self._cpu_ns = now_ns, busy_ns, cpu_ns
