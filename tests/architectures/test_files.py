"""What is said of each family's files, and what is counted."""

from dataclasses import replace

import numpy as np
import pytest

from metal_decode import formats, hub
from metal_decode.errors import ModelError
from metal_decode.formats.tensor_map import RowSlice
from tests import families
from tests.families import EXPERTS, VOCAB, W
from tests.models import TINY, write_gguf
from tests.support import cli, cli_json, refusal


def test_a_token_costs_only_the_chosen_experts(tmp_path):
    facts = cli_json("inspect", families.write("qwen3moe", tmp_path / "m.gguf"))
    attention, router, expert, norms = W * (64 + 32 + 32 + 64), EXPERTS * W, 3 * 32 * W, 2 * W + 2 * 16
    assert facts["macs_per_token"] == 2 * (attention + router + 2 * expert) + VOCAB * W
    assert facts["weight_bytes_per_token"] == 4 * (facts["macs_per_token"] + 2 * norms + W + W)
    assert (facts["experts"], facts["experts_used"], facts["cannot_run"]) == (EXPERTS, 2, None)


def test_what_no_step_reads_is_not_counted(tmp_path):
    plain, longer = (
        cli_json("inspect", families.write(n, tmp_path / "m.gguf")) for n in ("qwen35", "qwen35 with a predictor")
    )
    for key in ("layers", "weight_bytes_per_token", "macs_per_token"):
        assert plain[key] == longer[key]
    assert plain["kv_bytes_per_position"] == 2 * 2 * 32 * 2  # Of its one layer of attention.
    gemma = cli_json("inspect", families.write("gemma4", tmp_path / "m.gguf"))
    unread, table = 2 * 32 * W + 32, VOCAB * 4 * 32
    assert gemma["weight_bytes_per_token"] == gemma["tensor_bytes"] + 4 * (W + 4 * 32 - table - unread)
    assert (gemma["kv_bytes_per_position"], gemma["window"]) == (2 * (16 + 32) * 2, families.WINDOW)


@pytest.mark.parametrize("rows", [RowSlice(0, 32, 64), RowSlice(32, 64, 64), RowSlice(3, 5, 8)])
def test_a_part_of_a_tensor_reads_its_own_rows_from_anywhere(tmp_path, rows):
    whole = hub.describe(families.write("qwen35moe fused", tmp_path / "m.gguf", "Q8_0")).tensors[
        "blk.0.ffn_gate_up_exps.weight"
    ]
    expected = whole.dequantize().reshape(-1, rows.period, W)[:, rows.start : rows.stop].reshape(EXPERTS, -1, W)
    part = whole.slice_rows(rows)
    assert np.array_equal(part.dequantize(), expected)
    assert np.array_equal(part.take(slice(1, 47)).dequantize(), expected.reshape(-1, W)[1:47])
    assert np.array_equal(part.expert(3).dequantize(), expected[3])


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("granite", {"rope.scaling.finetuned": False}, "without RoPE"),
        ("granite", {"logit_scale": None}, "logit_scale is missing"),
        ("qwen35", {"ssm.state_size": None}, "qwen35.ssm.state_size is missing"),
        ("qwen35", {"ssm.inner_size": 64}, "inner_size is 64.*96"),
        ("qwen35", {"ssm.group_count": 4}, "group_count is 4.*divisor"),
        ("qwen35", {"rope.dimension_sections": [0, 0, 0, 0]}, "dimension_sections"),
        ("qwen35", {"full_attention_interval": 3}, "lacks the tensor blk.1.ssm_conv1d"),
        ("qwen35", {"nextn_predict_layers": 3}, "nextn_predict_layers is 3"),
        ("gemma4", {"attention.sliding_window_pattern": [True]}, "list of 4"),
        ("gemma4", {"attention.sliding_window_pattern": [False, True, True, False]}, "layer 2 can read the cache of 0"),
        ("gemma4", {"attention.shared_kv_layers": 3}, "shared_kv_layers is 3"),
        ("gemma4", {"feed_forward_length": [32, 0, 64, 64]}, "feed_forward_length"),
        ("gpt-oss", {"attention.sliding_window": None}, "sliding_window is missing"),
        ("gemma3", {"rope.global.freq_base": 1e6}, "Ollama's own conversion.*owner/repo"),
    ],
)
def test_a_header_that_we_would_misread_is_refused(tmp_path, name, keys, named):
    with pytest.raises(ModelError, match=named):
        formats.read_checkpoint(families.write(name, tmp_path / "m.gguf", keys=keys))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"config": replace(TINY, architecture="mamba")}, "architecture mamba"),
        ({"keys": {"llama.rope.scaling.type": "dynamic"}}, "scaling dynamic"),
        ({"tensors": {"blk.0.novel.weight": np.ones(3)}}, "blk.0.novel.weight"),
    ],
)
def test_inspect_describes_a_file_that_we_cannot_run(tiny, tmp_path, changes, named):
    path = write_gguf(tmp_path / "m.gguf", **changes)
    facts, usual = cli_json("inspect", path), cli_json("inspect", tiny)
    assert facts.keys() == usual.keys()
    assert all(facts[key] == usual[key] for key in ("width", "layers", "heads", "kv_heads", "vocab_size", "tokenizer"))
    assert (named in facts["cannot_run"], facts["file_bytes"]) == (True, path.stat().st_size)
    shown = cli("inspect", path)
    assert ("F32" in shown.stdout, named in shown.stderr) == (True, True)
    assert named in refusal("generate", path, "-T", "1")


def test_ollamas_conversion_is_told_by_its_tensors_and_not_by_keys_that_googles_files_have_too(tmp_path):
    keys = {"mm.tokens_per_image": 256, "vision.block_count": 27}
    assert cli_json("inspect", families.write("gemma3", tmp_path / "m.gguf", keys=keys))["cannot_run"] is None
    path = families.write("gemma3", tmp_path / "m.gguf", keys=keys, tensors={"v.blk.0.attn_q.weight": np.ones(4)})
    assert "Ollama's own" in cli_json("inspect", path)["cannot_run"]


@pytest.mark.parametrize("options", [(), ("--temp", "1", "--seed", "1", "--top-k", "3")])
def test_tokens_that_the_header_suppresses_are_never_chosen(tmp_path, options):
    def tokens(words, *more):
        path = families.write("gemma4", tmp_path / "m.gguf", words=words)
        return cli_json("generate", path, "-T", "1,270", "-n", "30", *options, *more)["tokens"]

    usual = sorted(set(tokens({})))
    words = {"tokenizer.ggml.suppress_tokens": [*usual, 2, VOCAB - 1, 99999]}
    assert (len(tokens(words)), set(tokens(words)) & set(usual)) == (30, set())
    assert tokens(words) == tokens(words, "--draft", "off")
