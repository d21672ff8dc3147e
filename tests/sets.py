"""Kernel sets by name, made directly: without the trial that a Mac runs first."""

from functools import partial

import numpy as np

from metal_decode import catalog, decode
from metal_decode.kernels.cpu import CpuKernels
from metal_decode.kernels.metal import MetalKernels
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.kernels.stock import MlxKernels
from metal_decode.kernels.weights import load_weights
from metal_decode.model import Cache, Model

FACTORIES = {
    "reference": ReferenceKernels,
    "mlx": MlxKernels,
    "cpu": partial(CpuKernels, threads=2),
    "metal": MetalKernels,
}


def load_model(path, name, **options):
    checkpoint = catalog.open_checkpoint(path)
    kernels = FACTORIES[name](checkpoint.config, **options)
    return Model(kernels, load_weights(checkpoint, kernels))


def logits_of(model, tokens, steps=0):
    """At every position: from a prefill, and the last `steps` of them from single steps."""
    cache, split = Cache(model.kernels), len(tokens) - steps
    return np.concatenate(
        [decode.prefill_logits(model, cache, tokens[:split]), *decode.sync_steps(model, cache, tokens[split:])]
    )


def greedy_ids(model, prompt, count, growth=Cache.GROWTH):
    cache = Cache(model.kernels, growth)
    return list(decode.pipelined_steps(model, cache, decode.prefill(model, cache, prompt), decode.greedy, count))
