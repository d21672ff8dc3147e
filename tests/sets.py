"""Kernel sets by name, made directly: without the trial that a Mac runs first."""

from functools import partial

import numpy as np

from metal_decode import hub
from metal_decode.errors import SetupError
from metal_decode.kernels import cpu
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.cpu import CpuKernels
from metal_decode.kernels.metal import MetalKernels
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.model import Model
from metal_decode.model.sequence import GROWTH
from metal_decode.runtime import decode_loop as loops
from metal_decode.runtime.sampling import greedy

FACTORIES = {
    "reference": ReferenceKernels,
    "mlx": MlxKernels,
    "cpu": partial(CpuKernels, threads=2),
    "metal": MetalKernels,
}
# Of the largest error over the largest value. They are the tests' own, so that the product cannot loosen them.
TOLERANCES = {"reference": 1e-4, "mlx": 2e-2, "metal": 2e-2, "cpu": 3e-2}


def load_model(path, name, **options):
    return Model.load(hub.open_checkpoint(path), FACTORIES[name](**options))


def logits_of(model, tokens, steps=0):
    """At every position: from a prefill, and the last `steps` of them from single steps."""
    sequence, split = model.sequence(), len(tokens) - steps
    return np.concatenate(
        [loops.prefill_logits(model, sequence, tokens[:split]), *loops.sync_steps(model, sequence, tokens[split:])]
    )


def greedy_ids(model, prompt, count, growth=GROWTH):
    sequence = model.sequence(growth)
    return list(loops.pipelined_steps(model, sequence, loops.prefill(model, sequence, prompt), greedy, count))


batch_at = Batch.of_positions


def instruction_sets():
    """This CPU's, the best first. Without the cpu kernels, the tests that use the names are skipped."""
    try:
        return cpu.native().INSTRUCTION_SETS
    except SetupError:
        return ["portable"]
