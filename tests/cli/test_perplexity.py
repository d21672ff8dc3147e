import subprocess
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import metal_decode
from metal_decode import hub
from metal_decode.tokenizer import Tokenizer
from metal_decode.utils import files
from tests.models import BLOCKY, TINY, TOKENS, write_gguf
from tests.oracles import as_f32
from tests.support import cli, cli_json, data_file, refusal, tool

WORDS = ["the", "dog", "ran", "to", "a", "fox,", "and\n", "then", " slept.", "été", "<s>"]


def prose(count):
    return " ".join(np.random.default_rng(0).choice(WORDS, count)) + "\n"


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(prose(150))
    return path


def llama_perplexity(model, text, context, chunks):
    """Its running figures after so many chunks. The text must go on long after: at exit it drops its latest output."""
    options = ("-c", context, "-b", context, "-t", 1, "--ppl-output-type", 1)
    command = list(map(str, [tool("llama-perplexity"), "-m", model, "-f", text, *options]))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            rows = (line.split() for line in process.stdout)
            _, value, _, relative = map(float, next(row for row in rows if row[:1] == [str((chunks - 1) * context)]))
        finally:
            process.kill()
    return value, value * relative


@pytest.mark.parametrize("adds_bos", [True, False])
def test_it_equals_llama_perplexitys_on_a_seeded_file(tmp_path, text, adds_bos):
    model = write_gguf(tmp_path / "m.gguf", keys={"tokenizer.ggml.add_bos_token": adds_bos})
    result = cli_json("perplexity", model, "-f", text, "-c", "32")
    text.write_text(text.read_text() + prose(50_000))
    expected = llama_perplexity(model, text, 32, result["chunks"])
    assert (result["perplexity"], result["standard_error"]) == pytest.approx(expected, rel=1e-3)
    assert result["tokens"] == 15 * result["chunks"] > 150


@pytest.mark.slow
def test_it_equals_llama_perplexitys_on_trained_weights(native, smollm2, tmp_path):
    (tmp_path / "m.gguf").symlink_to(smollm2)
    model, alice = as_f32(tmp_path / "m.gguf"), data_file("text/alice.txt")
    result = cli_json("perplexity", model, "-f", alice, "-c", "96", "--chunks", "2")
    expected = llama_perplexity(model, alice, 96, 2)
    model.unlink()
    assert (result["perplexity"], result["standard_error"]) == pytest.approx(expected, rel=2e-3)


def test_a_base_gives_scipys_kl_and_the_share_of_equal_top_tokens(tmp_path, text):
    paths = [write_gguf(tmp_path / f"{kind}.gguf", BLOCKY, kind) for kind in ("Q4_0", "Q8_0")]
    words = ("perplexity", paths[0], "-f", text, "-c", "40", "--chunks", "1", "--kernels", "reference", "--base")
    own, base = (metal_decode.load(path, kernels="reference") for path in paths)
    tokens = own.tokenize(text.read_text(), special=False)[:40]
    q, p = (special.softmax(llm.logits(tokens)[20:39].astype(np.float64), axis=1) for llm in (own, base))
    result = cli_json(*words, paths[1])
    assert result["mean_kl"] == pytest.approx(stats.entropy(p, q, axis=1).mean(), rel=1e-3)
    assert result["top1_agreement"] == pytest.approx((p.argmax(1) == q.argmax(1)).mean())
    assert result["base_perplexity"] == pytest.approx(1 / stats.gmean(p[range(19), tokens[21:]]), rel=1e-3)
    assert "Top tokens equal: 100.00%" in cli(*words, paths[0]).stdout


@pytest.mark.parametrize("model", ["tiny", "smollm2"])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(model, request, tmp_path):
    tokenizer, whole = Tokenizer(hub.describe(request.getfixturevalue(model)).vocabulary), prose(30_000)
    (tmp_path / "t").write_bytes(whole.replace("\n", "\r\n").encode("utf-16"))
    assert list(tokenizer.encode_stream(files.read_pieces(tmp_path / "t"))) == tokenizer.encode(whole, special=False)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_text(tiny, text, monkeypatch):
    """The scoring is cut short, but all of the text is read."""
    monkeypatch.setattr(
        "metal_decode.eval.perplexity._score_chunks", lambda loaded, base, each, chunks, c: sum(1 for _ in each)
    )

    def peak(count):
        text.write_text(prose(count))
        tracemalloc.start()
        chunks = cli_json("perplexity", tiny, "-f", text, "-c", "64")
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop() or chunks

    peak(1000)
    (small, few), (large, many) = peak(20_000), peak(300_000)
    assert (many > 14 * few, large < small + 200_000) == (True, True)


def test_stdin_gives_the_same_and_progress_shows(tiny, text, monkeypatch):
    monkeypatch.setattr("metal_decode.cli.console._QUIET_S", -1)
    piped = cli("perplexity", tiny, "-f", "-", "-c", "32", stdin=text.read_bytes())
    assert piped.stdout == cli("perplexity", tiny, "-f", text, "-c", "32").stdout
    assert "chunks: 100%" in piped.stderr


def test_bad_input_is_refused(tiny, text, tmp_path):
    words = ("perplexity", tiny, "-f", text)
    assert "to the context length, 64" in refusal(*words)
    assert "--chunks is 0" in refusal(*words, "-c", "32", "--chunks", "0")
    assert "cannot read" in refusal("perplexity", tiny, "-f", tmp_path / "absent")
    other = write_gguf(tmp_path / "other.gguf", replace(TINY, vocab_size=len(TOKENS) + 1))
    assert "vocabulary differs" in refusal(*words, "-c", "32", "--base", other)
    for data, named in [
        (b"", "has 1 tokens"),
        (b"a dog", "a chunk takes 32"),
        (b"a " * 20_000 + b"\xe9t", "not UTF-8"),
    ]:
        text.write_bytes(data)
        assert named in refusal(*words, "-c", "32")
