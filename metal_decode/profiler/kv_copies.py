"""Finds out whether decode steps copy the KV cache. MLX does so silently whenever something else still holds it."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from metal_decode.engine import selftest
from metal_decode.formats.synthetic import random_checkpoint
from metal_decode.kernels.base import Kernels
from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence
from metal_decode.runtime import decode_loop
from metal_decode.runtime.sampling import greedy

_LAYERS, _STEPS = 16, 8
_DEPTH = 60_000  # The caches take 500 MB, so the GPU falls behind the host. Only then can a copy happen.


def added_peak(sequence: TokenSequence, steps: Callable[[], object]) -> float:
    """Return the peak memory that `steps` adds, as a multiple of the sequence's KV caches."""
    steps()  # The first call compiles.
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    steps()
    return max(mx.get_peak_memory() - before, 0) / sequence.state_bytes


def kv_cache_copies(kernels: Kernels) -> float:
    """Run pipelined steps of a small model at depth. The result is near 0 if every update is in place."""
    model = Model.load(random_checkpoint(replace(selftest.SMALL, layers=_LAYERS), selftest.mixed_type), kernels)
    sequence = model.sequence()
    sequence.reserve(_DEPTH + 2 * _STEPS)
    sequence.extend([0] * _DEPTH)  # The caches stay zero, which takes attention just as long.

    def steps() -> None:
        logits = decode_loop.prefill(model, sequence, [0])
        deque(decode_loop.pipelined_steps(model, sequence, logits, greedy, _STEPS), maxlen=0)

    return added_peak(sequence, steps)
