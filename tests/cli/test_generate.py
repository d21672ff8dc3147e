import os
import pty
import signal

import pytest

import metal_decode
from metal_decode.tokenizer import Tokenizer
from tests.models import TOKENS, write_scripted
from tests.recorded.seeded import greedy_cases
from tests.support import cli, cli_json, refusal, start

CASE = greedy_cases()[0]


@pytest.mark.slow
def test_smollm2_knows_the_capital_of_france(smollm2):
    result = cli("generate", "smollm2", "--chat", "-p", "What is the capital of France?")
    assert "Paris" in result.stdout
    assert "tokens/s" in result.stderr
    assert "end token" in result.stderr


@pytest.mark.parametrize("ids", ["1,{}", "1, {}", "[1,{}]", " 1 {} ", "[1, {},]"])
def test_ids_are_read_as_people_type_them(endless, ids):
    first, *rest = CASE["tokens"][:6]
    result = cli_json("generate", endless, "-T", ids.format(first), "-n", "5", "--temp", "0")
    assert (result["prompt_tokens"], result["tokens"], result["stop"]) == ([1, first], rest, "length")


def test_the_prompt_may_come_from_a_file_or_stdin(endless, tmp_path):
    (tmp_path / "prompt").write_text("Tom and")
    expected = cli_json("generate", endless, "-n", "5", "-p", "Tom and")
    assert cli_json("generate", endless, "-n", "5", "-f", tmp_path / "prompt") == expected
    assert cli_json("generate", endless, "-n", "5", stdin="Tom and") == expected


def test_a_stop_string_ends_the_text_before_it(tmp_path):
    path = write_scripted(tmp_path / "m.gguf", ["a", "th", "e", "n", "</s>"])
    result = cli_json("generate", path, "-T", "1", "--stop", "never", "--stop", "he")
    assert (result["text"], result["stop"]) == ("at", "stop")


def test_the_context_comes_from_the_header_and_not_from_n(tmp_path):
    path = write_scripted(tmp_path / "m.gguf", list("abcde"))
    result = cli_json("generate", path, "-T", ",".join(["1"] * 62), "-n", "9999")
    assert (result["text"], result["stop"]) == ("abc", "context")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["-T", "1,317"], "id 317 is outside the vocabulary of 316"),
        (["-T", "-1"], "id -1 is outside"),
        (["-T", "1,two"], "'two' is not a token id"),
        (["-T", ",".join("1" * 65)], "65 tokens, which exceeds the available context size of 64"),
        (["-p", "a", "-n", "-3"], "limit is -3"),
        (["-p", "a", "--top-p", "2"], "out of range"),
        (["-p", "a", "--chat", "--template", "chatmm"], "no template chatmm"),
        (["-f", "/nowhere"], "cannot read /nowhere"),
    ],
)
def test_a_bad_prompt_or_option_is_refused(tiny, options, named):
    assert named in refusal("generate", tiny, *options)


def test_a_seed_repeats_a_sample_and_each_filter_can_make_it_greedy(endless):
    def sample(*options):
        return cli_json("generate", endless, "-T", "1", "-n", "24", "--temp", "9", *options)["tokens"]

    assert sample("--seed", "1") == sample("--seed", "1", "--top-k", "9999") != sample("--seed", "2")
    for option in (("--top-k", "1"), ("--top-p", "0.001"), ("--min-p", "1")):
        assert sample(*option) == CASE["tokens"][:24]


def test_the_trace_has_each_step_and_llama2cs_first_logits(stories, story_cases, tmp_path):
    cli("generate", *stories, "-T", "1", "-n", "3", "--kernels", "reference", "--trace", tmp_path / "trace")
    prompt, logits, *steps = (tmp_path / "trace").read_text().splitlines()
    assert (prompt, steps) == ("prompt=1", ["step=0 token=403", "step=1 token=407", "step=2 token=261"])
    values = [float(value) for value in logits.removeprefix("logits=").split(",")]
    assert values[:8] == pytest.approx(story_cases[0]["first_logits"], abs=1e-4)


def test_a_trace_replaces_a_trace_but_no_other_file(tiny, tmp_path):
    for _ in range(2):
        cli("generate", tiny, "-T", "1", "-n", "1", "--trace", tmp_path / "trace")
    assert "--force" in refusal("generate", tiny, "-T", "1", "--trace", tiny)


def test_the_cache_starts_small_and_grows_with_use(endless):
    llm = metal_decode.load(endless)
    llm.chat([{"role": "user", "content": "a"}], max_tokens=265).read()
    assert llm._session._conversation.sequences[-1].capacity == 512


def test_a_chat_that_reuses_its_cache_answers_as_a_fresh_one(endless):
    llm, messages = metal_decode.load(endless, kernels="reference"), [{"role": "user", "content": "the dog"}]
    messages += [{"role": "assistant", "content": llm.chat(messages, max_tokens=6).read()}, messages[0]]
    reused, fresh = (
        each.chat(messages, max_tokens=12) for each in (llm, metal_decode.load(endless, kernels="reference"))
    )
    assert reused.read() == fresh.read()
    assert (reused._state.cached_tokens > 20, fresh._state.cached_tokens) == (True, 0)


def test_a_conversation_on_a_terminal_keeps_its_cache(endless):
    keyboard, terminal = pty.openpty()
    with start("generate", endless, "--chat", "--system", "be brief", "-n", "4", stdin=terminal, text=True) as process:
        os.write(keyboard, b"hello\n\nagain\n\x04")
        output, errors = process.communicate(timeout=120)
    os.close(keyboard)
    os.close(terminal)
    turns = [line for line in errors.splitlines() if line.startswith("Prompt")]
    assert (process.returncode, ["cached" in turn for turn in turns]) == (0, [False, True])
    assert output.count("> ") == 4


@pytest.mark.parametrize(
    ("end", "status"),
    [(lambda process: process.send_signal(signal.SIGINT), 130), (lambda process: process.stdout.close(), 0)],
    ids=["Ctrl-C", "closed pipe"],
)
def test_generation_ends_cleanly(endless, end, status):
    with start("generate", endless, "-p", "a") as process:
        assert process.stdout.read(1)
        end(process)
        errors = process.stderr.read()
    assert process.returncode == status
    assert b"Traceback" not in errors
    assert b"Exception" not in errors


def test_extreme_settings_of_a_sampler_keep_their_meaning(endless):
    def sample(*options):
        return cli_json("generate", endless, "-T", "1", "-n", "12", "--seed", "1", *options)["tokens"]

    greedy = sample()
    for options in (["--temp", "1e-39"], ["--temp", "1e300", "--top-k", "1"], ["--temp", "9", "--top-p", "1e-300"]):
        assert sample(*options) == greedy
    assert sample("--temp", "9") != greedy


def test_ids_are_printed_where_there_is_no_text(tmp_path):
    path = write_scripted(tmp_path / "m.gguf", ["a", "b", "</s>"], keys={"tokenizer.ggml.model": "novel"})
    assert cli("generate", path, "-T", "1").stdout == f"{TOKENS.index('a')},{TOKENS.index('b')}\n"


@pytest.mark.parametrize(
    ("stop", "text"), [("<|tool|>", "a"), ("a<|tool|>b", ""), ("<|tool|>c", "abc"), ("tool", "abc"), ("ab", "")]
)
def test_a_stop_string_may_spell_a_control_token(tmp_path, stop, text):
    path = write_scripted(tmp_path / "m.gguf", ["a", "<|tool|>", "b", "c", "</s>"], extra=["<|tool|>"])
    result = cli_json("generate", path, "-p", "x", "--stop", stop)
    assert (result["text"], result["stop"]) == (text, "eos" if text == "abc" else "stop")


@pytest.mark.parametrize("chat", [[], ["--chat"]])
def test_a_huge_prompt_is_refused_before_it_is_tokenized(endless, monkeypatch, chat):
    encoded, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *a, **k: encoded.append(len(a[1])) or encode(*a, **k))
    assert "context size of 131072" in refusal("generate", endless, *chat, stdin="the quick fox " * 3_000_000)
    assert sum(encoded) < 1_000_000
