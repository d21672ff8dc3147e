"""The IQ1, IQ2 and IQ3 types, which `cpu` and `metal` read at the size that they have in the file."""

import mlx.core as mx
import numpy as np
import pytest

from metal_decode import engine, hub
from metal_decode.engine.selftest import SMALL
from metal_decode.engine.selftest.ops import check_operations
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.synthetic import random_checkpoint, random_tensor
from metal_decode.kernels import codebooks
from metal_decode.model import Model
from metal_decode.model.weights import load_weights
from tests.models import BLOCKY, write_gguf
from tests.sets import FACTORIES
from tests.support import cli_json, relative_error, run_tool

each_type = pytest.mark.parametrize("kind", codebooks.TYPES)
each_set = pytest.mark.parametrize("name", ["cpu", pytest.param("metal", marks=pytest.mark.metal)])


@pytest.fixture
def kernels(name, request):
    request.getfixturevalue("native" if name == "cpu" else "gpu")
    return FACTORIES[name]()


@pytest.mark.slow(except_ids="cpu")
@each_type
@each_set
def test_every_value_equals_that_of_gguf_quants(kernels, kind):
    """These 32,768 or more random indexes reach every entry of the largest codebook."""
    tensor = random_tensor("w", kind, (129, 2048))
    assert np.array_equal(kernels.load(tensor).embed(mx.arange(129, dtype=mx.uint32)), tensor.dequantize())


@each_type
@each_set
def test_a_step_streams_only_the_files_bytes(kernels, kind, tmp_path):
    checkpoint = hub.open_checkpoint(write_gguf(tmp_path / "m.gguf", BLOCKY, kind))
    loaded = engine.Engine(checkpoint, Model.load(checkpoint, kernels), ())
    assert kind in checkpoint.tensor_types
    assert loaded.streamed_bytes_per_token == checkpoint.weight_bytes_per_token


@pytest.mark.slow
def test_verify_passes_on_a_file_that_llama_quantize_made_with_an_importance_matrix(native, tmp_path):
    source, text = write_gguf(tmp_path / "f32.gguf", BLOCKY), tmp_path / "text.txt"
    text.write_text("the cat sat on a mat, and then the dog sat on the cat. " * 20)
    run_tool("llama-imatrix", "-m", source, "-f", text, "-c", 32, "-t", 1, "-o", tmp_path / "imatrix.gguf")
    tensors = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    types = [f"{name}={kind.lower()}" for name, kind in zip(tensors, codebooks.TYPES, strict=True)]
    options = ["--imatrix", tmp_path / "imatrix.gguf", *(word for each in types for word in ("--tensor-type", each))]
    run_tool("llama-quantize", *options, source, tmp_path / "iq.gguf", "Q8_0", 1)
    assert hub.open_checkpoint(tmp_path / "iq.gguf").tensor_types.keys() >= set(codebooks.TYPES)
    assert cli_json("verify", tmp_path / "iq.gguf", "--kernels", "cpu")["passed"]


@pytest.mark.parametrize("kind", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"])
def test_the_coarsest_types_get_their_inputs_to_about_16_bits_at_any_width(native, kind):
    """One 8-bit term would leave an error of about 5e-3. The float matrix beside them must count each input once."""
    kernels, x = FACTORIES["cpu"](), np.random.default_rng(0).standard_normal((37, 512), np.float32)
    tensors = random_tensor("a", kind, (70, 512)), random_tensor("b", "F32", (5, 512))
    matrix = kernels.load(*tensors)
    whole = np.array(matrix(mx.array(x)))
    assert relative_error(whole, x @ np.concatenate([tensor.dequantize() for tensor in tensors]).T) < 1e-4
    assert all(np.array_equal(matrix(mx.array(x[3 : 3 + count])), whole[3 : 3 + count]) for count in (1, 2, 7))


def test_a_model_that_is_mostly_of_those_types_splits_the_inputs_of_its_other_matrices_and_its_experts(native):
    def type_of(name):
        return "IQ1_S" if "gate_exps" in name or "up_exps" in name else "Q4_K"

    tensor_map = tensor_map_of(SMALL, keys={"expert_count": 8, "expert_used_count": 2})
    checkpoint, kernels = random_checkpoint(SMALL, type_of, tensor_map=tensor_map), FACTORIES["cpu"]()
    checks = check_operations(checkpoint, kernels, load_weights(checkpoint, kernels))
    errors = {check.name: check.error for check in checks}
    assert max(errors["swiglu_exps IQ1_S+IQ1_S"], errors["ffn_down_exps Q4_K"], errors["output Q4_K"]) < 1e-4
