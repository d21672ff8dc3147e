"""Reads the GPU's own start and end times from MLX's command buffers. MLX has no API for that.

This module calls into libmlx and reads one private pointer, so it runs only on the MLX version whose binary was
checked. A mistake would end the process, so the same calls are tried in a child process first.
"""

import ctypes
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

import mlx.core as mx

from metal_decode.errors import first_line
from metal_decode.kernels import apple

# To support another version, check the offset and the symbols in its libmlx.dylib. `CommandEncoder::synchronize` loads
# the command buffer with `ldr x0, [this, #0x18]`. See also `CommandEncoder` in mlx/backend/metal/device.h.
MLX_VERSION = "0.32.5"
_COMMAND_BUFFER_OFFSET = 24
_DEFAULT_STREAM = "_ZN3mlx4core14default_streamENS0_6DeviceE"
_GET_COMMAND_ENCODER = "_ZN3mlx4core5metal19get_command_encoderENS0_6StreamE"

_LIBMLX = Path(mx.__file__).parent / "lib" / "libmlx.dylib"
_LIBOBJC = "/usr/lib/libobjc.A.dylib"
_GPU = 1  # In MLX's DeviceType.
_COMPLETED = 4  # In MTLCommandBufferStatus.
_PROBE_TIMEOUT_S = 60
_PROBE_MATMULS = 256  # MLX would usually split these over six command buffers.
_PROBE_ROUNDS = 5  # The first compiles the kernels, and a busy machine may spoil others.

_Result = TypeVar("_Result")
_CType = type[ctypes.c_void_p] | type[ctypes.c_double] | type[ctypes.c_ulong]


class _Device(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("index", ctypes.c_int))


class _Stream(ctypes.Structure):
    _fields_ = (("index", ctypes.c_int), ("device", _Device))


class GpuTimestamps:
    """Times evaluations on the GPU stream of the thread that made this object. Call `unavailable` first."""

    def __init__(self) -> None:
        libmlx, self._objc = ctypes.CDLL(str(_LIBMLX)), ctypes.CDLL(_LIBOBJC)
        stream = ctypes.CFUNCTYPE(_Stream, _Device)((_DEFAULT_STREAM, libmlx))(_Device(_GPU, 0))
        encoder = ctypes.CFUNCTYPE(ctypes.c_void_p, _Stream)((_GET_COMMAND_ENCODER, libmlx))(stream)
        self._open_buffer = ctypes.c_void_p.from_address(encoder + _COMMAND_BUFFER_OFFSET)

    def _send(self, receiver: int | None, message: bytes, result_type: _CType | None = None) -> float:
        """On arm64, objc_msgSend must be called through the method's exact prototype."""
        selector = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("sel_registerName", self._objc))(message)
        send = ctypes.CFUNCTYPE(result_type, ctypes.c_void_p, ctypes.c_void_p)(("objc_msgSend", self._objc))
        return send(receiver, selector) or 0

    def measure(self, run: Callable[[Callable[[], None]], _Result]) -> tuple[_Result, int | None]:
        """Call `run(built)`, which builds a graph, calls `built`, and evaluates the graph once.

        Use this under `apple.one_command_buffer`, after `mx.synchronize`. Return the result and the GPU's time in
        nanoseconds. The time is None if building the graph evaluated something, since one buffer then misses some work.
        """
        buffer, open_when_built = self._open_buffer.value, []
        self._send(buffer, b"retain", ctypes.c_void_p)
        try:
            result = run(lambda: open_when_built.append(self._open_buffer.value))
            mx.synchronize()  # This commits the buffer if `run` did not. Otherwise the wait would never end.
            self._send(buffer, b"waitUntilCompleted")
            start_s, end_s = (self._send(buffer, name, ctypes.c_double) for name in (b"GPUStartTime", b"GPUEndTime"))
            is_valid = self._send(buffer, b"status", ctypes.c_ulong) == _COMPLETED and 0 < start_s < end_s
        finally:
            self._send(buffer, b"release")
        return result, round((end_s - start_s) * 1e9) if is_valid and open_when_built == [buffer] else None


@cache
def unavailable() -> str | None:
    """Return why the timestamps cannot be read on this machine, or None if they can."""
    if (version := mx.__version__) != MLX_VERSION:  # type: ignore[attr-defined]
        return f"reading them needs MLX {MLX_VERSION}, and this is {version}"
    try:
        command = [sys.executable, "-P", "-m", __name__]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return "a test of them in a child process did not finish"
    if child.returncode == 0:
        return None
    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"a test of them in a child process failed ({first_line(last_line or f'status {child.returncode}')})"


def probe() -> None:
    """Exit with an error unless a matmul chain's GPU time lies between half the wait and the whole evaluation."""
    timestamps, matrix = GpuTimestamps(), mx.eye(512)

    def run(built: Callable[[], None]) -> tuple[int, int]:
        product = matrix
        for _ in range(_PROBE_MATMULS):
            product = product @ matrix
        built()
        start_ns = time.perf_counter_ns()
        mx.async_eval(product)
        submitted_ns = time.perf_counter_ns()
        mx.eval(product)
        end_ns = time.perf_counter_ns()
        return end_ns - submitted_ns, end_ns - start_ns

    with apple.one_command_buffer():
        for _ in range(_PROBE_ROUNDS):
            mx.synchronize()
            (wait_ns, total_ns), gpu_ns = timestamps.measure(run)
            if gpu_ns is not None and wait_ns / 2 < gpu_ns < total_ns:
                return
    sys.exit(f"they gave {gpu_ns} ns for a wait of {wait_ns} ns")


if __name__ == "__main__":
    probe()
