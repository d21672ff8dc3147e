"""Each kind of model file that users bring gives llama.cpp's logits, on every kernel set."""

import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

from metal_decode import catalog, engine
from metal_decode.formats.checkpoint import READABLE_TYPES, Tensor
from tests import oracles
from tests.models import BLOCKY, TINY, scaled, write_gguf
from tests.sets import load_model, logits_of
from tests.support import relative_error, run_tool

MIXED = {"attn_v": "Q5_K", "output": "Q6_K", "ffn_up": "Q8_0"}
VARIANTS = {
    "plain": {},
    "qwen2": {"config": replace(TINY, architecture="qwen2")},
    "qwen3": {"config": replace(TINY, architecture="qwen3", head_size=32)},
    "quantized qwen2": {"config": replace(BLOCKY, architecture="qwen2"), "kind": "Q4_K"},
    "quantized qwen3": {"config": replace(BLOCKY, architecture="qwen3"), "kind": "Q4_K"},
    "llama with biases": {
        "tensors": {f"blk.0.attn_{n}.bias": np.linspace(-1, 1, s) for n, s in (("q", 64), ("v", 32))}
    },
    "four heads to a KV head": {"config": replace(TINY, heads=8, head_size=8)},
    "no KV head count": {"config": replace(TINY, kv_heads=4), "keys": {"llama.attention.head_count_kv": None}},
    "explicit head size": {"config": replace(TINY, head_size=32)},
    "tied embeddings": {"tensors": {"output.weight": None}},
    "llama 3 RoPE factors": {"tensors": {"rope_freqs.weight": np.array([1, 2, 4, 8, 8, 32, 32, 32])}},
    "linear scaling": {"keys": {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 8.0}},
    "old linear scaling": {"keys": {"llama.rope.scale_linear": 4.0}},
    "scaling turned off": {"keys": {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 8.0}},
    "another base and epsilon": {"config": replace(TINY, rope_base=100.0, norm_epsilon=0.1)},
    "no optional keys": {"keys": {"llama.rope.freq_base": None, "tokenizer.ggml.scores": None}},
    "mixed types": {"config": BLOCKY, "kind": lambda name: MIXED.get(name.split(".")[-2], "Q4_K")},
    "width 576": {"config": replace(TINY, width=576, heads=9, kv_heads=3, head_size=64), "kind": "Q8_0"},
    "FFN 172": {"config": replace(TINY, ffn_width=172), "kind": "F16"},
    "32,002 rows": {"config": replace(TINY, vocab_size=32002)},
    "BF16 weights past float16": {"tensors": {"blk.0.ffn_down.weight": scaled("w", (64, 96), 1e6, "BF16")}},
    "a residual past float16": {"tensors": {"blk.0.ffn_down.weight": scaled("w", (64, 96), 1e5, "Q8_0")}},
}


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    path = write_gguf(tmp_path_factory.mktemp("variant") / "model.gguf", **VARIANTS[request.param])
    return path, *oracles.llama_cpp_logits(oracles.as_f32(path))


def assert_matches(path, name, tokens, expected):
    model = load_model(path, name)
    assert relative_error(logits_of(model, tokens, steps=2), expected) < model.kernels.tolerance


def test_a_variant_gives_llama_cpps_logits(variant, kernel_set):
    assert len(variant[1]) >= 16
    assert_matches(variant[0], kernel_set, *variant[1:])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    path = write_gguf(tmp_path_factory.mktemp("plain") / "model.gguf")
    return path, *oracles.llama_cpp_logits(path)


@pytest.mark.parametrize("given", [1, 2, 3])
def test_any_shard_of_a_split_file_loads_them_all(plain, tmp_path, given):
    run_tool("llama-gguf-split", "--split-max-tensors", "8", plain[0], tmp_path / "model")
    assert_matches(tmp_path / f"model-{given:05}-of-00003.gguf", "reference", *plain[1:])


def test_a_first_shard_may_hold_no_tensors(plain, tmp_path):
    run_tool("llama-gguf-split", "--no-tensor-first-split", "--split-max-tensors", "99", plain[0], tmp_path / "m")
    assert_matches(tmp_path / "m-00002-of-00002.gguf", "reference", *plain[1:])


@pytest.mark.parametrize("alignment", [64, 4096])
def test_other_alignments_and_version_2_load(plain, tmp_path, alignment):
    path = write_gguf(tmp_path / "model.gguf", alignment=alignment)
    path.write_bytes(b"GGUF\x02" + path.read_bytes()[5:])
    assert_matches(path, "reference", *plain[1:])


def test_a_file_is_known_by_its_content_whatever_its_path(plain, tmp_path, monkeypatch):
    blob = shutil.copy(plain[0], tmp_path / "sha256-0a1b")
    (tmp_path / "mes modèles").mkdir()
    (tmp_path / "mes modèles" / "été.bin").symlink_to(blob)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_matches("~/mes modèles/été.bin", "reference", *plain[1:])


@pytest.fixture(scope="module")
def quantizable(tmp_path_factory):
    """An F32 file, and the importance matrix that the smallest types need."""
    folder = tmp_path_factory.mktemp("types")
    path = write_gguf(folder / "model.gguf", replace(BLOCKY, layers=1, ffn_width=256))
    (folder / "text").write_text(oracles.TEXT * 8)
    options = ("-f", folder / "text", "-c", "32", "--process-output", "--no-ppl", "-t", "1")
    run_tool("llama-imatrix", "-m", path, "-o", folder / "importance.gguf", *options)
    return path, folder / "importance.gguf"


def quantized(quantizable, kind):
    source, importance = quantizable
    path = source.with_name(f"{kind}.gguf")
    if not path.exists():
        options = ("--imatrix", importance, "--tensor-type", f"ffn_.*={kind.lower()}")
        run_tool("llama-quantize", *options, source, path, "Q8_0")
    assert catalog.describe(path).tensor_types[kind] >= 3
    return path


# llama-quantize has no way to write NVFP4.
@pytest.mark.parametrize("kind", sorted(READABLE_TYPES - {"NVFP4"}))
def test_every_type_that_llama_quantize_writes_gives_its_logits(quantizable, kind, kernel_set):
    path = quantized(quantizable, kind)
    assert_matches(path, kernel_set, *oracles.llama_cpp_logits(oracles.as_f32(path)))


def test_a_type_with_no_kernel_gets_a_warning_that_gives_the_cost(quantizable):
    (notice,) = engine.load(catalog.open_checkpoint(quantized(quantizable, "Q2_K")), "mlx").notices
    assert notice.code == "requantized"
    assert "Q2_K" in notice.message
    assert "0.2 MB instead of 0.1" in notice.message


@pytest.mark.parametrize("kind", gguf.GGMLQuantizationType)
def test_the_readable_types_are_those_that_gguf_dequantizes(kind):
    values, size = gguf.GGML_QUANT_SIZES[kind]
    try:
        readable = Tensor("w", kind.name, (1, values), np.zeros(size, np.uint8)).dequantize().shape == (1, values)
    except NotImplementedError:
        readable = False
    assert readable == (kind.name in READABLE_TYPES)
