"""Qwen's MTP block and Gemma 4's assistant draft what llama.cpp's do, and change no token."""

import json
import re

import mlx.core as mx
import numpy as np
import pytest

import metal_decode
from metal_decode import engine, hub
from metal_decode.engine import draft_setup
from metal_decode.runtime import decode_loop, speculative
from tests import families, oracles
from tests.server.test_scheduler import Bench, words
from tests.sets import FACTORIES
from tests.speculative import heads
from tests.speculative.test_same_tokens import SAMPLINGS, finished
from tests.support import cli, cli_json, refusal, relative_error, until

RECORDED = json.loads(heads.RECORDED.read_text())
each_head = pytest.mark.parametrize("head", ["mtp", "assistant"])
pytestmark = pytest.mark.usefixtures("no_clock")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The target and the value of --draft, by the kind of head."""
    paths = heads.write_all(tmp_path_factory.mktemp("heads"))
    return paths | {"mtp": (paths["mtp"][0], "mtp")}


@pytest.fixture
def drafts(monkeypatch):
    seen, verify = [], speculative._Passes.verify
    monkeypatch.setattr(
        speculative._Passes, "verify", lambda s, token, draft: seen.append(draft) or verify(s, token, draft)
    )
    return seen


def with_head(path, draft, kernel_set):
    checkpoint = hub.open_checkpoint(path)
    loaded = engine.Engine(checkpoint, engine.Model.load(checkpoint, FACTORIES[kernel_set]()), ())
    return draft_setup.load(loaded, draft_setup.resolve(draft, checkpoint)).model


def head_logits(model, sequence, tokens):
    """The head's logits after each of these tokens, which follow the sequence."""
    sequence.reserve(sequence.length + len(tokens))
    hidden, rows = sequence.states[-1].arrays[0], []
    for index, token in enumerate(tokens):
        logits, hidden = model.head.step(model.kernels, sequence.states, sequence.length, index, token, hidden)
        rows.append(np.array(logits)[0])
    return np.array(rows)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [["--draft", "mtp", "--draft-length", "3"], []])
def test_an_mtp_block_that_is_always_right_has_every_draft_token_accepted(native, tmp_path, seed, options):
    command = "generate", heads.write_cycle(tmp_path / "m.gguf", seed), "-T", "1,259", "-n", "33"
    drafted = cli_json(*command, *options)
    assert drafted["tokens"] == cli_json(*command, "--draft", "off")["tokens"]
    assert drafted["accepted"] == drafted["drafted"] >= (24 if options else 16)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["dense", "experts", "half right"])
def test_mtp_drafts_llama_servers_tokens(tmp_path, weights, drafts):
    """Where the block is only half right, the KV cache must replace what accepted and rejected draft tokens wrote."""
    path, prompt = tmp_path / "m.gguf", [1, *range(270, 281)]
    if weights == "half right":
        heads.write_cycle(path, 0, noise=8)
    else:
        # This build of llama-server takes hidden states from before their norm. With these norms, that is the same.
        ones = dict.fromkeys(("output_norm.weight", "blk.3.nextn.shared_head_norm.weight"), np.ones(families.W))
        heads.write_mtp(path, moe=weights == "experts", tensors=ones)
    options = "--spec-type", "draft-mtp", "--spec-draft-n-max", "3", "--spec-draft-p-min", "0", "-v"
    options += "-ctkd", "f32", "-ctvd", "f32"
    with (tmp_path / "log").open("wb") as log, oracles.llama_server(path, *options, log=log) as greedy:
        tokens = greedy(prompt, 40, ignore_eos=True)
        until(lambda: b"done request: POST" in (tmp_path / "log").read_bytes())  # Another thread writes the log.
    theirs = re.findall(r"draft candidate +0, pos +\d+: +(\d+)", (tmp_path / "log").read_text(errors="replace"))
    llm = metal_decode.load(path, kernels="reference", draft="mtp", draft_length=3)
    generation = finished(llm, prompt, max_tokens=40)
    ours = [token for draft in drafts if len(draft) == 3 for token in draft]
    assert generation.tokens == tokens
    assert (ours, len(ours) > 30) == (list(map(int, theirs[: len(ours)])), True)
    assert weights != "half right" or 5 < generation._state.draft_stats.accepted < len(ours) - 5


@each_head
def test_a_head_gives_llama_cpps_logits(files, head, kernel_set):
    model = with_head(*files[head], kernel_set)
    exact = 1e-3 if head == "assistant" else 1e-4  # llama.cpp's GELU is a table of float16 values.
    for prompt, expected in zip(heads.PROMPTS, RECORDED[head], strict=True):
        decode_loop.prefill(model, sequence := model.sequence(), prompt)
        logits = head_logits(model, sequence, expected["tokens"][:-1])
        assert relative_error(logits[:, ::8], expected["logits"]) < (exact if kernel_set == "reference" else 1e-2)


@each_head
def test_a_head_drafts_llama_cpps_tokens(native, files, head, drafts):
    llm = metal_decode.load(files[head][0], draft=files[head][1], draft_length=heads.STEPS)
    for prompt, expected in zip(heads.PROMPTS, RECORDED[head], strict=True):
        drafts.clear()
        assert [finished(llm, prompt, max_tokens=5).tokens[0], *drafts[0]] == expected["tokens"]


@pytest.mark.llama_cpp_python
@each_head
def test_the_recording_is_what_llama_cpp_gives(tmp_path, head):
    for new, old in zip(heads.llama_cpp_drafts(*heads.write_all(tmp_path)[head]), RECORDED[head], strict=True):
        assert (new["tokens"], relative_error(new["logits"], old["logits"]) < 1e-4) == (old["tokens"], True)


@pytest.mark.parametrize("sampling", SAMPLINGS[:2])
@each_head
def test_a_head_changes_no_token(native, files, head, sampling):
    path, draft = files[head]
    options = {"prompt": words(0, 240), "max_tokens": 40, "sampling": sampling}  # Past a growth of the caches.
    plain = finished(metal_decode.load(path, draft="off"), **options)
    for length in (None, 7):
        drafted = finished(metal_decode.load(path, draft=draft, draft_length=length), **options)
        assert (drafted.tokens, drafted._state.draft_stats.drafted > 0) == (plain.tokens, True)


@each_head
def test_a_heads_states_follow_forks_rewinds_snapshots_and_batches(native, files, head):
    model, text = with_head(*files[head], "cpu"), words(0, 300)

    def prefilled(tokens):
        (sequence := model.sequence()).snapshot_lengths = {40}
        decode_loop.prefill(model, sequence, tokens)
        return sequence

    def agrees(sequence):
        expected = head_logits(model, prefilled(sequence.tokens), [270, 271])
        return np.array_equal(head_logits(model, sequence, [270, 271]), expected)

    sequence = prefilled(text)
    fork = sequence.fork(50)
    decode_loop.prefill(model, fork, words(1, 5))
    assert (fork.length, agrees(fork), agrees(sequence)) == (45 if head == "mtp" else 55, True, True)
    mx.eval(model((sequence, words(2, 4)), (fork, words(3, 3)), all_logits=True))
    assert (sequence.rewind(302), agrees(sequence), agrees(fork)) == (302, True, True)


@each_head
def test_requests_in_one_batch_each_draft_with_the_head(native, files, head):
    bench = Bench(files[head][0], draft=files[head][1], draft_length=2)
    jobs = [bench.add(words(seed, 9), 12) for seed in range(2)]
    bench.step()
    assert min(job.state.draft_stats.drafted for job in jobs) > 10
    bench.assert_as_alone()


@pytest.mark.slow
@pytest.mark.metal
def test_mtp_runs_in_compiled_passes_on_metal(emulated_gpu, tmp_path):
    path, rows = heads.write_mtp(tmp_path / "m.gguf", kind="Q8_0"), []
    for model in (with_head(path, "mtp", "metal"), with_head(path, "mtp", "reference")):
        decode_loop.prefill(model, sequence := model.sequence(), words(0, 9))
        mx.eval(model((sequence, words(1, 3)), all_logits=True))
        sequence.rewind(11)
        rows.append(head_logits(model, sequence, [270, 271]))
    assert relative_error(*rows) < 2e-2


def test_an_mtp_file_beside_the_model_is_found_by_name_and_drafts_the_same(native, files, tmp_path, drafts):
    target = families.write("qwen35", tmp_path / "Qwen-Tiny-F32.gguf", words=heads.WORDS)
    assert "has no MTP block; put its mtp-*.gguf" in refusal("generate", target, "-p", "a", "--draft", "mtp")
    own = heads.write_mtp(tmp_path / "mtp-Qwen-Tiny-Q8_0.gguf", alone=True)
    heads.write_mtp(tmp_path / "mtp-Another-Q8_0.gguf", alone=True, moe=True)
    assert "Speculation: mtp-Qwen-Tiny-Q8_0 and lookup" in cli("generate", target, "-p", "a", "-n", "1").stderr
    for path, draft in (files["mtp"], (target, "mtp"), (target, own)):
        finished(metal_decode.load(path, draft=draft, draft_length=2), max_tokens=8)
    assert drafts == drafts[: len(drafts) // 3] * 3
    assert "is a draft head and not a model" in refusal("generate", own, "-p", "a")

    own.unlink()
    reason = "made for another model (its architecture is qwen35moe, and not qwen35)"
    assert reason in refusal("generate", target, "-p", "a", "--draft", "mtp")
    notes = cli("generate", target, "-p", "a", "-n", "1").stderr
    assert (reason in notes, "Speculation: lookup" in notes) == (True, True)


def test_the_block_in_the_models_own_file_shares_its_embedding_and_lm_head(native, files):
    model = with_head(*files["mtp"], "cpu")
    assert (model.head.weights.embed, model.head.weights.output) == (model.weights.embed, model.weights.output)


@pytest.mark.parametrize(
    ("target", "changes", "reason"),
    [
        ("gemma3", {}, "its architecture is gemma4, and not gemma3"),
        ("gemma4", {"target_size": 96}, "hidden size is 96, and not 64"),
        ("gemma4", {"keys": {"attention.sliding_window": 9}}, "sliding attention's window is 9, and not 6"),
        ("gemma4", {"keys": {"attention.head_count_kv": [2, 1, 1]}}, "number of KV heads is 2, and not 1"),
        ("gemma4", {"keys": {"rope.freq_base": 50.0}}, "RoPE base is 50.0, and not 100.0"),
        ("gemma4 with experts", {}, "sliding attention's number of KV heads is 1, and not 2"),
    ],
)
def test_an_assistant_of_another_model_is_refused_with_the_reason(tmp_path, target, changes, reason):
    path, assistant = families.write(target, tmp_path / "m.gguf"), heads.write_assistant(tmp_path / "a.gguf", **changes)
    assert reason in refusal("generate", path, "-p", "a", "--draft", assistant)


def test_mtp_is_refused_for_a_family_that_has_none(target):
    assert "needs Qwen 3.5 or later" in refusal("generate", target, "-p", "a", "--draft", "mtp")


@pytest.mark.parametrize(
    ("tensor", "value", "warning"),
    [("nextn.eh_proj", np.nan, "are not finite"), ("nextn.shared_head_norm", 0.0, "unfinished download")],
)
def test_a_damaged_mtp_block_costs_only_its_drafts(native, tmp_path, tensor, value, warning):
    shape = (families.W, 2 * families.W) if "proj" in tensor else (families.W,)
    path = heads.write_mtp(tmp_path / "m.gguf", tensors={f"blk.3.{tensor}.weight": np.full(shape, value)})
    command = "generate", path, "-T", "1,270", "-n", "20", "--json"
    damaged = cli(*command)
    assert warning in damaged.stderr
    assert json.loads(damaged.stdout)["tokens"] == cli_json(*command, "--draft", "off")["tokens"]
