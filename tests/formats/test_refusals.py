"""Bad files get one line with the cause and the remedy."""

import struct
import tracemalloc
from dataclasses import replace

import gguf
import numpy as np
import pytest

from metal_decode import formats
from metal_decode.errors import ModelError
from metal_decode.utils import machine
from tests.models import TINY, write_gguf, write_llama2c
from tests.support import cli_json, data_file, refusal


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


ONE_KEY = header(keys=1) + string(b"big")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "empty file"),
        (b"GG", "truncated: 2 bytes found"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html><title>404</title>", "HTML page"),
        (struct.pack("<Q", 40) + b'{"a":{"dtype":"F32"}}'.ljust(40), "safetensors"),
        (b"tjgg" + bytes(60), "old GGML"),
        (b"PK\x03\x04" + bytes(60), "PyTorch"),
        (b'{\n  "error": "not found"}', "JSON"),
        (b"24ka" + bytes(300), "--version 0"),
        (bytes(300), "only zeros"),
        (b"some notes that are not a model at all", "neither a GGUF nor"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (header(version=1), "version 1"),
        (header(version=4), "version 4"),
        (header(tensors=2**40), "tensor count is 1,099,511,627,776, past the limit of 65,536"),
        (header(keys=2**40), "metadata count is 1,099,511,627,776, past the limit of 16,384"),
        (header(keys=1) + struct.pack("<Q", 2**40), "metadata key is 1,099,511,627,776, past the limit"),
        (ONE_KEY + struct.pack("<IQ", 8, 2**40), "length of big is 1,099,511,627,776, past the limit of 67,108,864"),
        (ONE_KEY + struct.pack("<IIQ", 9, 8, 2**40), "length of big is 1,099,511,627,776, past the limit of 4,194,304"),
        (ONE_KEY + struct.pack("<IIQ", 9, 8, 4_000_000), "truncated"),
        (ONE_KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 9999, "nest deeper than the limit of 4"),
        (header(tensors=1) + string(b"t") + struct.pack("<IQ", 1, 2**40), "a dimension of t"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, named):
    path = tmp_path / "model.gguf"
    path.write_bytes(content)
    assert named in refusal("inspect", path)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError):
            formats.read_checkpoint(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_folder_points_to_the_file_in_it(tiny):
    assert f"is a folder; give the file itself, such as {tiny}" in refusal("inspect", tiny.parent)


def test_a_cut_off_download_gives_both_sizes():
    assert "735,247 bytes found, 4,140,385,376 expected" in refusal("inspect", data_file("openchat/header.gguf"))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"config": replace(TINY, architecture="gemma")}, "gemma, which is not supported.*llama, qwen2, qwen3"),
        ({"keys": {"llama.expert_count": 8}}, "expert_used_count is missing"),
        ({"keys": {"llama.expert_count": 8, "llama.expert_used_count": 9}}, "expert_used_count is 9.*to 8"),
        ({"keys": {"llama.expert_count": 8, "llama.expert_used_count": 2}}, "lacks the tensor blk.0.ffn_gate_exps"),
        ({"keys": {"llama.rope.scaling.type": "dynamic"}}, "dynamic.*none, linear, yarn"),
        ({"keys": {"llama.rope.dimension_count": 18}}, "dimension_count is 18.*16"),
        ({"keys": {"llama.rope.dimension_count": 7}}, "dimension_count is 7.*even"),
        ({"keys": {"llama.attention.head_count_kv": 3}}, "head_count_kv is 3"),
        ({"keys": {"llama.attention.head_count_kv": [2, 1]}}, "head_count_kv"),
        ({"keys": {"llama.block_count": None}}, "block_count is missing"),
        ({"keys": {"llama.block_count": "two"}}, "block_count is two"),
        ({"keys": {"llama.block_count": 1}}, "blk.1.attn_norm.weight, which our llama would ignore"),
        ({"tensors": {"blk.0.ffn_norm.bias": np.ones(64)}}, "blk.0.ffn_norm.bias, which our llama would ignore"),
        ({"tensors": {"blk.1.attn_k.weight": None}}, "lacks the tensor blk.1.attn_k.weight"),
        (
            {"tensors": {"blk.1.attn_k.weight": np.ones((64, 64))}},
            r"attn_k.weight has the shape \(64, 64\).*\(32, 64\)",
        ),
    ],
)
def test_a_model_that_we_would_misread_is_refused(tmp_path, changes, named):
    with pytest.raises(ModelError, match=named):
        formats.read_checkpoint(write_gguf(tmp_path / "model.gguf", **changes))


def test_a_missing_shard_is_named(tmp_path):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=12)
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    assert "m-00002-of-00002.gguf" in refusal("inspect", tmp_path / "m-00001-of-00002.gguf")


def test_an_unknown_type_stops_a_run_but_not_inspect(tmp_path):
    path = write_gguf(tmp_path / "model.gguf")
    entry = string(b"blk.0.ffn_up.weight") + struct.pack("<IQQ", 2, 64, 96)
    path.write_bytes(path.read_bytes().replace(entry + bytes(4), entry + struct.pack("<I", 99)))
    assert "blk.0.ffn_up.weight has a type that cannot be read (unknown id 99)" in refusal("bench", path)
    assert cli_json("inspect", path)["tensor_types"] == {"F32": 20, "unknown id 99": 1}


def test_an_unknown_pre_tokenizer_stops_only_text(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", keys={"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "novel"})
    assert "pre-tokenizer novel" in refusal("generate", path, "-p", "hello")
    assert len(cli_json("generate", path, "-T", "1,5", "-n", "3")["tokens"]) == 3
    assert cli_json("bench", path, "-n", "2", "-r", "1")["arms"]


def test_weights_that_are_not_finite_void_a_run(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", tensors={"blk.1.ffn_down.weight": np.full((64, 96), np.nan)})
    assert "not finite" in refusal("bench", path, "-n", "2")
    assert "not finite" in refusal("generate", path, "-T", "1")


def test_a_model_larger_than_memory_gives_both_sizes(openchat_header, monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 2_000_000_000)
    monkeypatch.setattr("metal_decode.kernels.apple.working_set_bytes", lambda: 2_000_000_000)
    message = refusal("generate", openchat_header, "-T", "1", "--kernels", "mlx")
    assert "needs" in message
    assert "2.00 GB" in message


def test_a_llama2c_checkpoint_takes_the_tokenizer_beside_it_if_it_fits(tmp_path):
    path = write_llama2c(tmp_path / "model.bin", replace(TINY, vocab_size=512))
    assert "--tokenizer" in refusal("tokenize", path, "hello")
    assert "32,000 tokens" in refusal("tokenize", path, "hello", "--tokenizer", data_file("llama2c/tokenizer.bin"))
    (tmp_path / "tokenizer.bin").write_bytes(data_file("llama2c/tok512.bin").read_bytes())
    assert cli_json("tokenize", path, "Tom and his dog") == [1, 274, 287, 269, 345, 400, 428]


def test_the_header_reads_as_the_gguf_package_reads_it(mixed):
    ours, theirs = formats.read_checkpoint(mixed), gguf.GGUFReader(mixed)
    assert [(t.name, t.type, t.data.tobytes()) for t in ours.tensors.values()] == [
        (t.name, t.tensor_type.name, t.data.tobytes()) for t in theirs.tensors
    ]
    assert ours.vocabulary.tokens == theirs.fields["tokenizer.ggml.tokens"].contents()
