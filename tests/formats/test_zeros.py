"""The zeros of an unfinished download are refused, and those that a model has on purpose are not."""

from dataclasses import replace

import numpy as np
import pytest

from metal_decode import hub
from metal_decode.errors import ModelError
from metal_decode.formats import zeros
from tests.models import TINY, write_gguf
from tests.support import cli_json, refusal, warning_codes


def with_gap(source, path, start, end):
    data = bytearray(source.read_bytes())
    first, last = int(start * len(data)), int(end * len(data))
    data[first:last] = bytes(last - first)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(("start", "end"), [(0.3, 1), (0.7, 1), (0.95, 1), (0.995, 1), (0.3, 0.5), (0.5, 0.9)])
def test_an_unfinished_download_does_not_run_but_can_be_inspected(tiny, tmp_path, start, end):
    path = with_gap(tiny, tmp_path / "m.gguf", start, end)
    assert "unfinished download" in refusal("generate", path, "-T", "1")
    assert cli_json("inspect", path)["layers"] == 2


def test_an_unfinished_draft_model_is_refused(tiny, tmp_path):
    draft = with_gap(tiny, tmp_path / "m.gguf", 0.7, 1)
    assert "unfinished download" in refusal("generate", tiny, "-T", "1", "--draft", draft)


def test_a_gap_inside_one_large_matrix_is_found(tmp_path):
    whole = write_gguf(
        tmp_path / "whole.gguf", replace(TINY, layers=1, hidden_size=256, head_dim=64, intermediate_size=4096)
    )
    zeros.require_downloaded(hub.describe(whole))
    with pytest.raises(ModelError, match="ffn_up"):
        zeros.require_downloaded(hub.describe(with_gap(whole, tmp_path / "m.gguf", 0.45, 0.56)))


def test_a_gap_inside_an_embedding_table_is_found(tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf", replace(TINY, layers=1, vocab_size=16000))
    zeros.require_downloaded(hub.describe(whole))
    with pytest.raises(ModelError, match="token_embd"):
        zeros.require_downloaded(hub.describe(with_gap(whole, tmp_path / "m.gguf", 0.11, 0.4)))


def test_pruned_neurons_are_no_gap(tmp_path):
    pruned = np.random.default_rng(0).standard_normal((96, 64))
    pruned[[0, 5, 95]] = 0
    tensors = {
        "blk.0.ffn_gate.weight": pruned,
        "blk.0.ffn_up.weight": pruned,
        "blk.0.ffn_down.weight": np.zeros((64, 96)),
    }
    assert cli_json("generate", write_gguf(tmp_path / "m.gguf", tensors=tensors), "-T", "1", "-n", "1")["tokens"]


def test_an_unfinished_shard_is_found_though_the_last_is_whole(tmp_path):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=12)
    first = tmp_path / "m-00001-of-00002.gguf"
    assert "00001-of-00002.gguf looks like an unfinished" in refusal(
        "generate", with_gap(first, first, 0.9, 1), "-T", "1"
    )


def test_a_merged_models_zero_matrices_and_a_tables_padding_rows_run(tmp_path):
    config = replace(TINY, vocab_size=TINY.vocab_size + 8)
    output = np.random.default_rng(0).standard_normal((config.vocab_size, 64))
    output[-8:] = 0
    blank = {"blk.1.attn_output.weight": np.zeros((64, 64)), "blk.1.ffn_down.weight": np.zeros((64, 96))}
    path = write_gguf(tmp_path / "m.gguf", config, tensors=blank | {"output.weight": output})
    assert "zero_tensors" in warning_codes(cli_json("bench", path, "-n", "2", "-r", "1"))
