"""Queries and settings of Apple's GPU. Tests replace these functions to run the Mac's code paths on Linux."""

from contextlib import AbstractContextManager

import mlx.core as mx

_UNLIMITED = 1 << 30


def has_gpu() -> bool:
    return mx.metal.is_available()


def chip() -> str:
    return str(mx.device_info()["device_name"])


def working_set_bytes() -> int:
    """How much memory the system lets the GPU keep resident."""
    return int(mx.device_info()["max_recommended_working_set_size"])


def wire_memory() -> None:
    """Keep the weights resident. By default MLX wires nothing, and macOS pages GPU buffers in and out."""
    mx.set_wired_limit(working_set_bytes())


def exact_float32() -> AbstractContextManager[object]:
    """Turn off TF32, with which M5-class GPUs round the inputs of float32 matmul and attention."""
    return mx.config.scoped_update(MLX_ENABLE_TF32=0)


def one_command_buffer() -> AbstractContextManager[object]:
    """Make MLX encode a whole evaluation before it commits any of it, so that host and GPU never overlap."""
    return mx.config.scoped_update(MLX_MAX_OPS_PER_BUFFER=_UNLIMITED, MLX_MAX_MB_PER_BUFFER=_UNLIMITED)
