"""Each kind of model file that users bring gives llama.cpp's logits, on every kernel set."""

import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

from metal_decode import engine, hub
from metal_decode.formats.checkpoint import READABLE_TYPES, Tensor
from tests import oracles
from tests.models import BLOCKY, write_gguf
from tests.recorded import seeded
from tests.sets import TOLERANCES, load_model, logits_of
from tests.support import relative_error, run_tool


def assert_matches(path, name, variant="plain"):
    tokens, expected = seeded.recorded(variant)
    assert len(tokens) >= 16
    got = seeded.sampled(logits_of(load_model(path, name), tokens, steps=2))
    assert relative_error(got, expected) < TOLERANCES[name]


@pytest.mark.slow(except_ids="^(reference|cpu|mlx)-")
@pytest.mark.parametrize("variant", [*seeded.VARIANTS, *seeded.TYPES])
def test_each_variant_and_tensor_type_gives_llama_cpps_logits(variant, kernel_set, tmp_path):
    assert_matches(seeded.write(variant, tmp_path), kernel_set, variant)


@pytest.mark.parametrize("given", [1, 2, 3])
def test_any_shard_of_a_split_file_loads_them_all(tmp_path, given):
    write_gguf(tmp_path / "model.gguf", split_max_tensors=8)
    assert_matches(tmp_path / f"model-{given:05}-of-00003.gguf", "reference")


def test_llama_cpps_own_shards_load_and_the_first_may_hold_no_tensors(tiny, tmp_path):
    run_tool("llama-gguf-split", "--no-tensor-first-split", "--split-max-tensors", "12", tiny, tmp_path / "m")
    assert_matches(tmp_path / "m-00002-of-00003.gguf", "reference")


@pytest.mark.parametrize("alignment", [64, 4096])
def test_other_alignments_and_version_2_load(tmp_path, alignment):
    path = write_gguf(tmp_path / "model.gguf", alignment=alignment)
    path.write_bytes(b"GGUF\x02" + path.read_bytes()[5:])
    assert_matches(path, "reference")


def test_a_file_is_known_by_its_content_whatever_its_path(tiny, tmp_path, monkeypatch):
    blob = shutil.copy(tiny, tmp_path / "sha256-0a1b")
    (tmp_path / "mes modèles").mkdir()
    (tmp_path / "mes modèles" / "été.bin").symlink_to(blob)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_matches("~/mes modèles/été.bin", "reference")


@pytest.mark.slow
def test_every_type_that_llama_quantize_writes_gives_its_logits(tmp_path):
    source, importance = (
        write_gguf(tmp_path / "m.gguf", replace(BLOCKY, layers=1, intermediate_size=256)),
        tmp_path / "i.gguf",
    )
    (tmp_path / "text").write_text(oracles.TEXT * 8)
    options = ("-f", tmp_path / "text", "-c", "32", "--process-output", "--no-ppl", "-t", "1")
    run_tool("llama-imatrix", "-m", source, "-o", importance, *options)
    for kind in sorted(READABLE_TYPES - {"NVFP4"}):  # It has no way to write that.
        path, options = tmp_path / f"{kind}.gguf", ("--imatrix", importance, "--tensor-type", f"ffn_.*={kind.lower()}")
        run_tool("llama-quantize", *options, source, path, "Q8_0")
        assert hub.describe(path).tensor_types[kind] >= 3
        tokens, expected = oracles.llama_cpp_logits(oracles.as_f32(path))
        assert relative_error(logits_of(load_model(path, "reference"), tokens), expected) < 1e-4, kind


def test_a_type_with_no_kernel_gets_a_warning_that_gives_the_cost(tmp_path):
    (notice,) = engine.load(hub.open_checkpoint(seeded.write("Q2_K", tmp_path)), "mlx").notices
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
