"""Queries and settings of Apple's GPU. Tests replace these functions to run the Mac's code paths on Linux."""

import ctypes
import os
from contextlib import AbstractContextManager

import mlx.core as mx

_UNLIMITED = 1 << 30
_SDPA_BLOCKS = 64
_USUAL_OPS_PER_BUFFER = 40  # MLX's default is 40 or 50, by the chip.


def has_gpu() -> bool:
    return mx.metal.is_available()


def chip() -> str:
    return str(mx.device_info()["device_name"])


def working_set_bytes() -> int:
    """How much memory the system lets the GPU keep resident."""
    return int(mx.device_info()["max_recommended_working_set_size"])


def footprint_bytes() -> int:
    """This process's memory as Activity Monitor shows it, GPU buffers included."""
    # struct rusage_info_v0 is a 16-byte UUID and ten uint64_t, of which the eighth is ri_phys_footprint.
    info = (ctypes.c_uint64 * 12)()
    if ctypes.CDLL(None, use_errno=True).proc_pid_rusage(os.getpid(), 0, info):
        raise OSError(ctypes.get_errno(), "proc_pid_rusage failed")
    return int(info[9])


def wire_memory() -> None:
    """Keep the weights resident. By default MLX wires nothing, and macOS pages GPU buffers in and out."""
    mx.set_wired_limit(working_set_bytes())


def exact_float32() -> AbstractContextManager[object]:
    """Turn off TF32, with which M5-class GPUs round the inputs of float32 matmul and attention."""
    return mx.config.scoped_update(MLX_ENABLE_TF32=0)


def one_command_buffer() -> AbstractContextManager[object]:
    """Make MLX encode a whole evaluation before it commits any of it, so that host and GPU never overlap."""
    return mx.config.scoped_update(MLX_MAX_OPS_PER_BUFFER=_UNLIMITED, MLX_MAX_MB_PER_BUFFER=_UNLIMITED)


def small_command_buffers(dispatches: int) -> AbstractContextManager[object]:
    """Make MLX commit a command buffer after at most this many dispatches. It commits once its limit is exceeded."""
    return mx.config.scoped_update(MLX_MAX_OPS_PER_BUFFER=min(max(dispatches - 1, 1), _USUAL_OPS_PER_BUFFER))


def pin_attention() -> None:
    """Fix the number of splits of MLX's attention, which otherwise depends on the pass's width and changes its sums.

    MLX reads the setting when it evaluates, so it must hold for the whole process. A value that the user set is kept.
    """
    mx.config.update("MLX_SDPA_BLOCKS", attention_splits())


def attention_splits() -> int:
    return mx.config.get("MLX_SDPA_BLOCKS", 0) or _SDPA_BLOCKS
