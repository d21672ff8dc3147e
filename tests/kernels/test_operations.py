"""Every operation of every set, held to `reference`."""

import re
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from metal_decode import hub
from metal_decode.engine import selftest
from metal_decode.engine.selftest.ops import check_operations
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.layers import Norm, OutProj
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.synthetic import random_checkpoint, random_tensor
from metal_decode.kernels import codebooks, repack
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.model import Model
from metal_decode.model.weights import load_weights
from tests.models import BLOCKY, TINY, write_gguf
from tests.sets import FACTORIES, TOLERANCES, logits_of
from tests.support import ROOT, relative_error

TYPES = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]
TYPES += ["Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "MXFP4"]


def failures(checkpoint, kernels, **options):
    checks = check_operations(checkpoint, kernels, load_weights(checkpoint, kernels), **options)
    assert len(checks) >= 6
    return [check for check in checks if check.error is None or check.error > TOLERANCES[kernels.name]]


@pytest.mark.slow(except_ids="^cpu-|^mlx-(?!.*IQ[123])|Q4_K")
@pytest.mark.parametrize("kind", [*TYPES, *codebooks.TYPES])
def test_each_operation_matches_reference_on_each_type(fast_set, kind):
    assert failures(random_checkpoint(selftest.SMALL, lambda name: kind), FACTORIES[fast_set]()) == []


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3"])
def test_biases_head_norms_and_half_rotation_match_reference(fast_set, architecture, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", replace(BLOCKY, architecture=architecture), "Q4_K")
    assert failures(hub.open_checkpoint(path), FACTORIES[fast_set]()) == []


def test_matrices_that_share_an_input_may_all_differ_in_type(fast_set):
    types = {"attn_q": "Q4_K", "attn_k": "Q8_0", "attn_v": "Q6_K", "ffn_gate": "Q5_K", "ffn_up": "F16"}
    checkpoint = random_checkpoint(selftest.SMALL, lambda name: types.get(name.split(".")[-2], "Q4_K"))
    assert failures(checkpoint, FACTORIES[fast_set]()) == []


def test_whole_steps_match_reference_across_a_growth_of_the_cache(fast_set):
    assert selftest.check_steps(FACTORIES[fast_set]()).error < TOLERANCES[fast_set]


def test_the_products_limits_are_those_that_the_docs_state(kernel_set):
    kernels = FACTORIES[kernel_set]()
    (documented,) = re.findall(
        rf"^\| `{kernel_set}` \| (\S+) \| (\S+) \|$", (ROOT / "docs/verify.md").read_text(), re.M
    )
    assert (kernels.tolerance, kernels.kl_limit) == tuple(map(float, documented))
    assert kernels.tolerance == TOLERANCES[kernel_set]


def test_a_projection_uses_every_matrix_of_its_group(kernel_set):
    kernels, random = FACTORIES[kernel_set](), np.random.default_rng(0)
    tensors = [random_tensor(kind, kind, (rows, 256)) for kind, rows in (("Q4_K", 8), ("Q8_0", 5))]
    x, residual = random.standard_normal((1, 256), np.float32), random.standard_normal((1, 13), np.float32)
    product, matrix = x @ np.concatenate([tensor.dequantize() for tensor in tensors]).T, kernels.load(*tensors)
    added = kernels.out_proj_add(mx.array(x), OutProj(matrix), mx.array(residual))
    normed = kernels.norm_linear(mx.array(x), matrix, Norm(mx.ones(256), 0.0))
    assert relative_error(added, product + residual) < TOLERANCES[kernel_set]
    assert relative_error(normed, product / np.sqrt(np.square(x).mean())) < TOLERANCES[kernel_set]


def test_each_layer_has_its_own_geometry(fast_set):
    other = replace(selftest.SMALL, architecture="qwen3", heads=8, kv_heads=1, head_dim=32, intermediate_size=512)
    tensor_map, other = tensor_map_of(selftest.SMALL), tensor_map_of(replace(other, rope_base=50.0, norm_epsilon=0.5))
    tensor_map = replace(tensor_map, layers=(tensor_map.layers[0], other.layers[1]))
    checkpoint, tokens = random_checkpoint(selftest.SMALL, lambda name: "Q8_0", tensor_map=tensor_map), list(range(6))
    got, expected = (logits_of(Model.load(checkpoint, FACTORIES[n]()), tokens, 2) for n in (fast_set, "reference"))
    assert relative_error(got, expected) < TOLERANCES[fast_set]


RAGGED = [
    (replace(TINY, hidden_size=36, intermediate_size=172, heads=6, kv_heads=1, head_dim=6, vocab_size=19), kind)
    for kind in ("F32", "F16", "BF16")
]
RAGGED += [
    (replace(TINY, hidden_size=96, intermediate_size=160, heads=16, head_dim=26, vocab_size=33), k)
    for k in [*TYPES[3:8], *TYPES[-2:]]
]
RAGGED += [
    (replace(BLOCKY, intermediate_size=768, heads=32, kv_heads=32, head_dim=8, vocab_size=17), k) for k in TYPES[8:-2]
]


@pytest.mark.parametrize(("config", "kind"), RAGGED, ids=[kind for _, kind in RAGGED])
def test_cpu_kernels_take_ragged_shapes(native, instruction_set, config, kind):
    kernels = FACTORIES["cpu"](threads=3, instruction_set=instruction_set)
    checkpoint = random_checkpoint(replace(config, layers=1), lambda name: kind)
    assert failures(checkpoint, kernels, passes=(257, 1, 7, 1)) == []


def test_one_wrong_row_fails_the_check():
    class Broken(MlxKernels):
        def glu(self, x, mlp, route=None):
            hidden = super().glu(x, mlp)
            hidden[:, -1] = 0
            return hidden

    (failed,) = failures(random_checkpoint(selftest.SMALL, lambda name: "Q4_K"), Broken())
    assert (failed.name, failed.passed) == ("swiglu Q4_K+Q4_K", False)


@pytest.mark.parametrize("kind", [*TYPES[3:10], "MXFP4"])
def test_repacking_keeps_the_files_integers(kind):
    tensor = random_tensor("w", kind, (5, 512))
    matrix = repack.repack([tensor], mx.float32)
    assert relative_error(matrix.embed(mx.arange(5)), tensor.dequantize()) < 1e-6
    assert matrix.weight.nbytes + 2 * matrix.scales.nbytes == repack.repacked_bytes(tensor, mx.float32)


def test_a_matrix_past_float16_stays_in_float32():
    tensor = Tensor.of("w", np.full((2, 32), 1e5), "BF16")
    assert np.array(repack.repack([tensor], mx.float16).weight).max() == tensor.dequantize().max() > 65504


def test_repacking_holds_a_matrix_once():
    tensor = random_tensor("w", "Q4_K", (8192, 2048))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    repack.repack([tensor], mx.float16)
    assert mx.get_peak_memory() - before < 1.3 * repack.repacked_bytes(tensor, mx.float16)
