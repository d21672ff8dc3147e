"""The KV cache's memory: how it grows, and that a decode step does not copy it."""

from dataclasses import replace
from itertools import pairwise

import mlx.core as mx
import pytest

from metal_decode import hub
from metal_decode.engine import memory
from metal_decode.engine.selftest import SMALL
from metal_decode.formats.synthetic import random_checkpoint, random_tensor
from metal_decode.kernels import apple
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.metal import MetalKernels
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.model import Model
from metal_decode.model.sequence import capacity_for
from metal_decode.profiler import kv_copies
from metal_decode.runtime import decode_loop
from metal_decode.runtime.sampling import greedy
from tests.support import python


def test_a_long_cache_grows_seldom_and_wastes_at_most_an_eighth(tiny):
    capacities = sorted({capacity_for(length) for length in range(1, 131_073)})
    assert capacities[:16] == list(range(256, 4097, 256))
    assert (len(capacities), capacities[-1]) == (16 + 5 * 8, 131_072)
    assert all(after <= before * 9 / 8 for before, after in pairwise(capacities[15:]))

    checkpoint, kernels = hub.open_checkpoint(tiny), MlxKernels()
    sequence = Model.load(checkpoint, kernels).sequence()
    sequence.reserve(9000)
    assert (sequence.capacity, sequence.state_bytes) == (9216, memory.sequence_bytes(checkpoint, kernels, 9000))


@pytest.mark.parametrize(("keeps_a_reference", "copies"), [(False, 0), (True, 1)])
def test_a_compiled_pass_updates_the_cache_in_place_unless_something_holds_it(keeps_a_reference, copies):
    """This runs on MLX itself. The emulator replays graphs in Python, so it always copies."""
    model = Model.load(random_checkpoint(replace(SMALL, layers=1), lambda name: "F32"), MlxKernels())
    (sequence := model.sequence()).reserve(16_384)
    (cache,) = sequence.states
    q, kv = (mx.ones(shape, cache.storage.dtype) for shape in ((1, 4, 1, 64), (2, 2, 1, 64)))
    batch = Batch(mx.zeros(1), (1,), mx.array([5]), kv_lens=(256,))

    def step():
        held = cache.storage if keeps_a_reference else None
        mx.eval(cache.attend(q, kv, batch))
        del held

    assert kv_copies.added_peak(sequence, step) == pytest.approx(copies, abs=0.1)


@pytest.mark.metal
@pytest.mark.parametrize(("weight_bytes", "limit"), [(10**9, 50), (10**6, 11)])
def test_a_pipelined_step_takes_sixteen_command_buffers_once_its_cache_is_worth_it(
    weight_bytes, limit, gpu, monkeypatch
):
    """MLX commits after 12 dispatches at a limit of 11, and 32 layers have at least 192."""
    loaded = Model.load(random_checkpoint(replace(SMALL, layers=32), lambda name: "Q8_0"), MetalKernels())
    model, limits = Model(loaded.kernels, loaded.weights, weight_bytes=weight_bytes), []
    (sequence := model.sequence()).reserve(1)
    monkeypatch.setattr(Model, "__call__", lambda self, feed: mx.zeros((1, 9)))
    monkeypatch.setattr(mx, "async_eval", lambda array: limits.append(mx.config.get("MLX_MAX_OPS_PER_BUFFER", 0)))
    with mx.config.scoped_update(MLX_MAX_OPS_PER_BUFFER=50):
        list(decode_loop.pipelined_steps(model, sequence, mx.zeros((1, 9)), greedy, 3))
    assert limits == [50, limit, limit, limit]


def test_a_gpus_peak_memory_counts_the_buffer_pool_and_the_rest_of_the_process(monkeypatch):
    for name, size in (("get_peak_memory", 500), ("get_active_memory", 400), ("get_cache_memory", 300)):
        monkeypatch.setattr(mx, name, lambda size=size: size)
    monkeypatch.setattr(apple, "footprint_bytes", lambda: 790)
    assert memory.peak_bytes("gpu") == 790
    monkeypatch.setattr(mx, "get_peak_memory", lambda: 1000)
    assert memory.peak_bytes("gpu") == 1090


def test_a_prefills_scratch_counts_the_dequantized_matrices_in_flight(gpu):
    tensor = random_tensor("w", "Q8_0", (64, 256))
    kernels = MetalKernels(Tuning(frozenset({"long matmul"})))
    assert [kernels.scratch_bytes(count, tensor) for count in (64, 65)] == [0, 6 * 64 * 256 * 2]
    assert MetalKernels(Tuning(frozenset({"short matmul"}))).scratch_bytes(512, tensor) == 6 * 64 * 256 * 2
    assert MetalKernels().scratch_bytes(512, random_tensor("w", "Q8_0", (4, 64, 256))) == 0


@pytest.mark.slow
@pytest.mark.metal
def test_the_mlx_lm_peer_is_timed_without_our_attention_setting(endless, emulated_gpu):
    script = """
import sys, mlx.core as mx, pytest
from metal_decode import hub
from metal_decode.bench.peers import mlx_lm_arm
from metal_decode.bench.workload import Workload
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.model import Model
from tests.msl import mac

mac.pretend(pytest.MonkeyPatch())
checkpoint = hub.open_checkpoint(sys.argv[1])
assert mlx_lm_arm.measure(checkpoint, Workload(n_gen=2, repetitions=1)).arms
print(mx.config.get("MLX_SDPA_BLOCKS", 0))
Model.load(checkpoint, MlxKernels())
print(mx.config.get("MLX_SDPA_BLOCKS", 0))
"""
    finished = python(script, endless)
    assert finished.stdout.split() == ["0", "64"], finished.stderr
