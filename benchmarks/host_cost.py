"""Measure the host time, dispatches and bytes read in one decode step of openchat-shape, for each fast kernel set.

Run it on Linux, from the repository's root:  python -m benchmarks.host_cost

`metal` and `mlx` are built as on a Mac, and never evaluated: MLX lets a Metal kernel be called on Linux only
inside an export. So their time is for building the graph, and leaves out Metal's encoding.
"""

import statistics
import time
from collections.abc import Callable
from unittest import mock

import mlx.core as mx
import pytest

from metal_decode import engine, hub
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels import apple
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.metal import MetalKernels
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.model import Model, pure_forward
from metal_decode.runtime.decode_loop import sync_steps
from metal_decode.runtime.timer import StepTimer
from tests.msl import graph, mac

STEPS = 200


def median_ms(build: Callable[[], object]) -> float:
    times_ns = []
    for _ in range(STEPS):
        start_ns = time.perf_counter_ns()
        build()
        times_ns.append(time.perf_counter_ns() - start_ns)
    return statistics.median(times_ns) / 1e6


def as_on_a_mac(checkpoint: Checkpoint, factory: type[Kernels]) -> str:
    with mock.patch.object(apple, "has_gpu", lambda: True), mock.patch.object(apple, "wire_memory"):
        kernels = factory()
    model = Model.load(checkpoint, kernels)
    with pytest.MonkeyPatch.context() as patch:
        mac.pretend(patch)
        dispatches = graph.pass_graph(model).dispatches()
    arguments, sequence = graph.pass_arguments(model), model.sequence()
    sequence.reserve(STEPS)

    times = []

    def timed(unused: mx.array) -> mx.array:
        step = pure_forward(kernels, model.weights, (1,))
        times.append(median_ms(lambda: model((sequence, [1]))))
        times.append(median_ms(lambda: step(*arguments)))
        return unused

    # On a GPU, RoPE, attention and RMSNorm are one primitive each. On Linux some are dozens, so they get stand-ins.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx.fast, "rope", lambda x, *args, offset, freqs, **options: mx.depends(x, [offset, freqs]))
        patch.setattr(mx.fast, "rms_norm", lambda x, weight, epsilon: mx.depends(x, [weight]))
        patch.setattr(
            mx.fast, "scaled_dot_product_attention", lambda q, k, v, scale, mask, sinks: mx.depends(q, [k, v, mask])
        )
        mx.export_function(lambda event: None, timed, arguments[0])
    streamed = engine.Engine(checkpoint, model, ()).streamed_bytes_per_token
    return (
        f"{kernels.name}: {dispatches.total()} dispatches, {streamed:,} bytes, "
        f"build {times[0]:.2f} ms compiled and {times[1]:.2f} ms uncompiled"
    )


def on_this_cpu(checkpoint: Checkpoint) -> str:
    loaded = engine.load(checkpoint, "cpu")
    timer = StepTimer(loaded.kernels)
    for _ in sync_steps(loaded.model, loaded.model.sequence(), [1] * 32, timer):
        pass
    build = statistics.median(step.build_ns for step in timer.steps) / 1e6
    busy = statistics.median(step.host_cpu_ns for step in timer.steps) / 1e6
    return (
        f"cpu: {loaded.streamed_bytes_per_token:,} bytes, build {build:.2f} ms, "
        f"{busy:.2f} ms of the calling thread with scheduling"
    )


if __name__ == "__main__":
    shape = hub.open_checkpoint("openchat-shape")
    print(on_this_cpu(shape))
    print(as_on_a_mac(shape, MetalKernels))
    print(as_on_a_mac(shape, MlxKernels))
