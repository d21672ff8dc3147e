"""Every operation of every set, held to `reference`."""

from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from metal_decode import catalog
from metal_decode.engine import selfcheck
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.synthetic import random_checkpoint, random_tensor
from metal_decode.kernels import repack
from metal_decode.kernels.check import check_operations
from metal_decode.kernels.stock import MlxKernels
from metal_decode.kernels.weights import load_weights
from tests.models import BLOCKY, TINY, write_gguf
from tests.sets import FACTORIES
from tests.support import relative_error

TYPES = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]


def failures(checkpoint, factory, **options):
    kernels = factory(checkpoint.config)
    checks = check_operations(checkpoint, kernels, load_weights(checkpoint, kernels), **options)
    assert len(checks) >= 6
    return [check for check in checks if not check.passed]


@pytest.mark.parametrize("kind", TYPES)
def test_each_operation_matches_reference_on_each_type(kernel_set, kind):
    assert failures(random_checkpoint(selfcheck.SMALL, lambda name: kind), FACTORIES[kernel_set]) == []


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3"])
def test_biases_head_norms_and_half_rotation_match_reference(kernel_set, architecture, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", replace(BLOCKY, architecture=architecture), "Q4_K")
    assert failures(catalog.open_checkpoint(path), FACTORIES[kernel_set]) == []


def test_matrices_that_share_an_input_may_all_differ_in_type(kernel_set):
    types = {"attn_q": "Q4_K", "attn_k": "Q8_0", "attn_v": "Q6_K", "ffn_gate": "Q5_K", "ffn_up": "F16"}
    checkpoint = random_checkpoint(selfcheck.SMALL, lambda name: types.get(name.split(".")[-2], "Q4_K"))
    assert failures(checkpoint, FACTORIES[kernel_set]) == []


def test_whole_steps_match_reference_across_a_growth_of_the_cache(kernel_set):
    assert selfcheck.check_steps(FACTORIES[kernel_set]).passed


RAGGED = [
    (replace(TINY, width=36, ffn_width=172, heads=6, kv_heads=1, head_size=6, vocab_size=19), kind)
    for kind in ("F32", "F16", "BF16")
]
RAGGED += [(replace(TINY, width=96, ffn_width=160, heads=16, head_size=26, vocab_size=33), k) for k in TYPES[3:8]]
RAGGED += [(replace(BLOCKY, ffn_width=768, heads=32, kv_heads=32, head_size=8, vocab_size=17), k) for k in TYPES[8:]]


@pytest.mark.parametrize("instruction_set", [0, -1], ids=["best", "portable"])
@pytest.mark.parametrize(("config", "kind"), RAGGED, ids=[kind for _, kind in RAGGED])
def test_cpu_kernels_take_ragged_shapes(native, instruction_set, config, kind):
    factory = partial(FACTORIES["cpu"], threads=3, instruction_set=native.INSTRUCTION_SETS[instruction_set])
    checkpoint = random_checkpoint(replace(config, layers=1), lambda name: kind)
    assert failures(checkpoint, factory, passes=(257, 1, 7, 1)) == []


def test_one_wrong_row_fails_the_check():
    class Broken(MlxKernels):
        def swiglu(self, x, norm, gate_up):
            hidden = super().swiglu(x, norm, gate_up)
            hidden[:, -1] = 0
            return hidden

    (failed,) = failures(random_checkpoint(selfcheck.SMALL, lambda name: "Q4_K"), Broken)
    assert failed.name == "swiglu Q4_K+Q4_K"


@pytest.mark.parametrize("kind", TYPES[3:10])
def test_repacking_keeps_the_files_integers(kind):
    tensor = random_tensor("w", kind, (5, 512))
    matrix = repack.repack([tensor], mx.float32)
    assert relative_error(matrix.rows(mx.arange(5)), tensor.dequantize()) < 1e-6
    assert matrix.weight.nbytes + 2 * matrix.scales.nbytes == repack.repacked_bytes(tensor, mx.float32)


def test_a_matrix_past_float16_stays_in_float32():
    tensor = Tensor.of("w", np.full((2, 32), 1e5), "BF16")
    assert np.array(repack.repack([tensor], mx.float16).weight).max() == tensor.dequantize().max() > 65504
