import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import metal_decode
from metal_decode import hub
from metal_decode.engine import kl
from metal_decode.eval import verify
from metal_decode.hub import openchat
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.tokenizer import Tokenizer
from tests.models import TINY, TOKENS, write_gguf, write_scripted
from tests.recorded.seeded import greedy_cases
from tests.support import cli, cli_json, refusal

CASES = greedy_cases()


def test_mean_kl_equals_scipys():
    exact, got = np.random.default_rng(0).standard_normal((2, 5, 30))
    expected = stats.entropy(special.softmax(exact, 1), special.softmax(got, 1), axis=1).mean()
    assert kl.mean_kl(exact, got) == pytest.approx(expected)


@pytest.mark.slow
def test_working_kernels_pass_on_real_weights(smollm2):
    result = cli_json("verify", "smollm2")
    assert (result["passed"], result["positions"]) == (True, 128)
    assert 0 < result["mean_kl"] <= 7e-3
    assert result["top1_agreement"] > 0.9


@pytest.mark.parametrize("broken_in", ["prefill", "single steps"])
def test_a_kernel_broken_on_either_path_fails(endless, monkeypatch, broken_in):
    rope = MlxKernels.rope

    def broken(self, x, spec, at):
        return x if (at.n_tokens > 1) == (broken_in == "prefill") else rope(self, x, spec, at)

    monkeypatch.setattr(MlxKernels, "rope", broken)
    result = cli_json("verify", endless, "--kernels", "mlx", status=1)
    assert [part["name"] for part in result["parts"] if not part["passed"]] == [broken_in]
    assert result["first_divergence"]["margin"] > 0
    assert not result["passed"]


def write_trace(path, tokens, first=0):
    lines = [f"[info] step={step} token={token} dt=3ms\r\nother output" for step, token in enumerate(tokens, first)]
    path.write_text("\r\n".join(lines), encoding="utf-16", newline="")
    return path


def test_another_engines_trace_passes_until_an_id_differs(endless, tmp_path):
    tokens = CASES[0]["tokens"][:64]
    result = cli_json("verify", endless, "--trace", write_trace(tmp_path / "t", tokens))
    assert (result["passed"], result["positions"], result["top1_agreement"]) == (True, 64, 1)
    result = cli_json("verify", endless, "--trace", write_trace(tmp_path / "t", [*tokens[:40], 7]), status=1)
    assert [result["first_divergence"][key] for key in ("position", "expected", "got")] == [40, 7, tokens[40]]


def test_a_trace_may_list_its_prompt_hold_it_or_leave_it_to_an_option(endless, tmp_path):
    prompt, tokens, path = CASES[1]["prompt"], CASES[1]["tokens"][:20], tmp_path / "t"
    ids = ",".join(map(str, prompt))
    assert cli_json("verify", endless, "-T", ids, "--trace", write_trace(path, prompt[1:] + tokens))["positions"] == 20
    assert cli_json("verify", endless, "-T", ids, "--trace", write_trace(path, tokens, len(prompt) - 1))["passed"]
    assert "give it with -T" in refusal("verify", endless, "--trace", path)
    cli_json("generate", endless, "-T", ids, "-n", "20", "--trace", path, "--force")
    assert cli_json("verify", endless, "--trace", path)["positions"] == 20
    path.write_text(
        "".join(line for line in path.read_text().splitlines(True) if f"step={len(prompt) - 1} " not in line)
    )
    assert "give the whole trace" in refusal("verify", endless, "--trace", path)


@pytest.mark.parametrize(("text", "named"), [("hello", "no `step="), ("step=0 token=5\nstep=2 token=5", "step 1")])
def test_a_damaged_trace_is_refused(tiny, tmp_path, text, named):
    (tmp_path / "t").write_text(text)
    assert named in refusal("verify", tiny, "--trace", tmp_path / "t")


@pytest.mark.parametrize(("choice", "status"), [("first", 0), ("near tie", 0), ("distant", 1)])
def test_known_answers_allow_near_ties_only(endless, monkeypatch, choice, status):
    """The real file cannot be had here, so a seeded one stands in for it."""
    tokens = CASES[0]["tokens"]
    logits = metal_decode.load(endless, kernels="reference").logits([1, *tokens])
    ranked = np.sort(logits, axis=1)
    at = int(np.argmin(ranked[:, -1] - ranked[:, -2]))
    last = np.argsort(logits[at])[{"first": -1, "near tie": -2, "distant": 0}[choice]]
    monkeypatch.setattr(openchat, "FILE_BYTES", endless.stat().st_size)
    monkeypatch.setattr(openchat, "FILE_NAME", endless.name)
    monkeypatch.setattr(openchat, "KNOWN_ANSWERS", [([1], [*tokens[:at], int(last)])])
    known = cli_json("verify", endless, "-n", "8", "--kernels", "reference", status=status)["parts"][-1]
    assert (known["name"], known["top1_agreement"] == 1) == ("known answer 1", choice == "first")


def test_the_known_answers_read_as_their_published_prompts(openchat_header):
    tokenizer = Tokenizer(hub.describe(openchat_header).vocabulary)
    texts = [b"".join(map(tokenizer.piece, prompt + answer)) for prompt, answer in openchat.KNOWN_ANSWERS]
    assert texts[0].startswith(b" The capital of France is known for its rich history")
    assert texts[1].startswith(b" def fibonacci(n):\n    if n <= 0:")


def test_logits_that_tie_pass_neither_a_trace_nor_a_known_answer(tmp_path, monkeypatch):
    flat = write_gguf(tmp_path / "flat.gguf", tensors={"output_norm.weight": np.zeros(64)})
    assert not cli_json("verify", flat, "--trace", write_trace(tmp_path / "t", [111, 222]), status=1)["passed"]
    monkeypatch.setattr(verify, "_is_openchat", lambda checkpoint: True)
    monkeypatch.setattr(openchat, "KNOWN_ANSWERS", [([1], [111, 222])])
    assert not cli_json("verify", flat, "-n", "4", status=1)["parts"][-1]["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("positions", [1, 2, 4])
def test_a_few_positions_do_not_fail_healthy_kernels(smollm2, positions):
    assert cli_json("verify", "smollm2", "-n", positions)["passed"]


@pytest.mark.slow
def test_memory_does_not_grow_with_positions_times_vocabulary(tmp_path):
    config = replace(TINY, layers=1, vocab_size=8000, context_length=1024)
    path, peaks = write_gguf(tmp_path / "wide.gguf", config), []
    for positions in (256, 1024):
        tracemalloc.start()
        assert cli_json("verify", path, "-n", positions)["positions"] == positions
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 256 * 8000 * 4


def test_a_text_takes_the_place_of_the_fixed_sequence(endless, tmp_path, monkeypatch):
    (text := tmp_path / "t.txt").write_text("the dog ran")
    fed, both_paths = [], verify._compare_prefill_and_decode
    monkeypatch.setattr(
        verify, "_compare_prefill_and_decode", lambda *given: fed.append(given[2]) or both_paths(*given)
    )
    result = cli_json("verify", endless, "-f", text)
    assert fed == [metal_decode.load(endless).tokenize("the dog ran")]
    assert result["positions"] == len(fed[0])
    assert "has only" in refusal("verify", endless, "-f", text, "-n", "99")
    text.write_text("")
    assert "has only" in refusal("verify", endless, "-f", text)


def test_tokens_that_differ_are_shown_as_text(tmp_path):
    model = write_scripted(tmp_path / "m.gguf", ["▁the"])
    words = ("verify", model, "--trace", write_trace(tmp_path / "t", [TOKENS.index("<|end_of_turn|>")]))
    assert f"' the' ({TOKENS.index('▁the')}) for '<|end_of_turn|>'" in cli(*words, status=1).stdout
    assert cli_json(*words, status=1)["first_divergence"]["got_text"] == " the"
