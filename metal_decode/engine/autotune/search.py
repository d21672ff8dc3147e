"""The first-run check's measurements: whole forward passes, attention at depth, and batch invariance."""

import statistics
import time
from collections import Counter

import mlx.core as mx
import numpy as np

from metal_decode.engine import microbench
from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.batch import Batch, positions_of
from metal_decode.kernels.metal import MATVEC_TOKENS
from metal_decode.model import Model

WIDTHS = tuple(range(1, MATVEC_TOKENS + 1))

_PASSES = 3
_ATTENTION_DEPTHS = 256, 4096
_STREAM_BYTES = 128 << 20  # Each timing reads this much, to overflow any Apple chip's last-level cache.


def pass_ms(model: Model, width: int, vocab_size: int) -> float:
    """Return the median time of a forward pass, after one that compiles. A whole prefill chunk is timed only once.

    The tokens are random, because equal tokens would all choose the same experts.
    """
    sequence, random, times_ns = model.sequence(), np.random.default_rng(0), []
    for _ in range(1 + (1 if width == model.kernels.prefill_chunk else _PASSES)):
        sequence.rewind(0)
        mx.eval([state.arrays for state in sequence.states])  # A real pass does not zero the recurrent states.
        tokens = random.integers(0, vocab_size, width).tolist()
        start_ns = time.perf_counter_ns()
        mx.eval(model((sequence, tokens), all_logits=width <= MATVEC_TOKENS))
        times_ns.append(time.perf_counter_ns() - start_ns)
    return statistics.median(times_ns[1:]) / 1e6


def attention_ms(model: Model) -> float:
    """Return the time that the attention of all layers takes in two compiled decode steps: a shallow and a deep one."""
    return sum(_attention_ms_at(model, depth) for depth in _ATTENTION_DEPTHS)


def _attention_ms_at(model: Model, depth: int) -> float:
    kernels, total_s = model.kernels, 0.0
    specs = Counter(layer.attention.spec for layer in model.weights.layers)
    batch = Batch(mx.zeros(1, mx.uint32), (1,), positions_of((depth - 1,), (1,)))
    for spec in [spec for spec in specs if isinstance(spec, AttentionSpec)]:
        with mx.stream(kernels.stream):
            q, n_bytes = mx.zeros((1, spec.heads, 1, spec.head_dim), kernels.attention_dtype), 0
            links: list[microbench.ChainedOp] = []
            while n_bytes < _STREAM_BYTES and len(links) < specs[spec]:
                cache = kernels.cache(spec)
                cache.reserve(depth)
                # No link appends keys or values: the update would copy a cache that an earlier link still reads.
                links.append(microbench.attend(cache, q, None, batch, None))
                n_bytes += cache.storage.nbytes
            total_s += microbench.chain_s(links, q) / len(links) * specs[spec]
    return total_s * 1e3


def batch_invariant_widths(model: Model, vocab_size: int) -> list[int]:
    """Return the widths at which a pass, and a step after a rewind into it, match single steps bit for bit."""
    prompt, tokens = np.random.default_rng(0).integers(0, vocab_size, (2, max(WIDTHS))).tolist()
    sequence = model.sequence()
    mx.eval(model((sequence, prompt)))
    sequence.snapshot()
    steps = np.concatenate([np.array(model((sequence, [token]))) for token in tokens])

    def is_invariant(width: int) -> bool:
        sequence.rewind(len(prompt))
        batched = np.array(model((sequence, tokens[:width]), all_logits=True))
        sequence.rewind(len(prompt) + width - 1)
        after_rewind = np.array(model((sequence, tokens[width - 1 : width])))
        return np.array_equal(batched, steps[:width]) and np.array_equal(after_rewind, batched[-1:])

    return list(filter(is_invariant, WIDTHS))
