"""The speculative mode of bench and compare."""

import csv
import io
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats as scipy_stats

import metal_decode
from metal_decode import hub
from metal_decode.bench.speculative import dataset, timing
from metal_decode.results import render, storage
from metal_decode.results.record import Answer
from metal_decode.results.render import seal
from metal_decode.runtime import speculative
from tests.models import write_gguf
from tests.records import arm, record, saved
from tests.support import cli, cli_json, refusal, validate, warning_codes

LINES = [{"prompt": "the dog", "category": "pets"}, {"prompt": "a cat", "category": "pets"}, {"prompt": "to be"}]


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "own.jsonl").write_text("".join(json.dumps(line) + "\n" for line in LINES))
    return path


@pytest.fixture
def mode(prompts):
    return "--mode", "speculative", "--prompts", prompts, "-t", "1"


@pytest.mark.slow
def test_bench_times_each_drafter_against_plain_answers(native, target, junior, mode, no_clock, tmp_path):
    result = cli_json("bench", target, *mode, "--draft", "lookup", "--draft", junior, "-o", tmp_path / "r.json")
    validate(result)
    assert [each["draft"] for each in result["arms"]] == ["lookup", "junior.gguf"]
    assert " ".join(result["command"]).endswith(
        "-n 128 -r 1 -t 1 --kernels auto --mode speculative --draft lookup --draft junior.gguf --prompts own.jsonl"
    )
    for each in result["arms"]:
        assert (each["same_tokens"], each["gb_per_s"], each["gmac_per_s"]) == (True, None, None)
        assert {name: gains["prompts"] for name, gains in each["categories"].items()} == {"pets": 2, "other": 1}
        assert each["ms_per_token"] == pytest.approx(sum(each["samples_ns"]) / (3 * 127) / 1e6)
        assert each["tokens_per_pass"] > 1
        assert each["checks"]
    assert storage.to_data(storage.load([tmp_path / "r.json"])[0]) == result
    for form in render.FORMATS:
        text = cli("report", tmp_path / "r.json", "--format", form).stdout
        assert "junior.gguf" in text and seal.is_sealed(text)


def test_the_built_in_set_is_balanced_and_labelled(native, target):
    (only,) = metal_decode.benchmark(target, modes=["speculative"], n_gen=3, repetitions=1)["arms"]
    assert "model-written" in only["prompts"]
    assert list(Counter(answer["category"] for answer in only["answers"]).values()) == [3] * 7


@pytest.mark.slow
def test_the_step_modes_never_speculate(native, target, mode, monkeypatch):
    both = cli_json("bench", target, *mode, "--mode", "sync", "-n", "4", "-r", "2")["arms"]
    assert [(each["mode"], each["draft"], len(each["samples_ns"])) for each in both] == [
        ("sync", None, 2),
        ("speculative", "lookup", 6),
    ]
    monkeypatch.setattr("metal_decode.runtime.speculative.speculator.Planner", None)
    assert "--draft has no effect" in cli("bench", target, "-n", "4", "-r", "1", "--draft", "lookup").stderr


@pytest.mark.slow
def test_a_changed_token_voids_the_run_where_none_may_change(native, target, mode, monkeypatch):
    verify = speculative._Passes.verify
    monkeypatch.setattr(speculative._Passes, "verify", lambda self, token, draft: verify(self, 265, draft))
    assert "changed the answer" in refusal("bench", target, *mode, "-n", "8")
    loose = cli_json("bench", target, *mode, "-n", "8", "--kernels", "reference")
    assert loose["arms"][0]["same_tokens"] is False
    assert warning_codes(loose) >= {"near_ties", "other_tokens"}


def test_the_order_of_plain_and_drafted_answers_alternates(target, prompts):
    order = []

    def primed(name, count, stats):
        order.extend([name] if count == 9 else [])
        yield from range(count)

    work = dataset.prepare(hub.open_checkpoint(target), prompts, (), 9)
    timing.measure(work, lambda prompt: primed, {"lookup": arm([1.0])}, set())
    assert order == [None, "lookup", "lookup", None, None, "lookup"]


@pytest.mark.slow
def test_compare_deals_the_prompts_out_over_its_rounds(native, target, mode):
    result = cli_json("compare", target, *mode, "-n", "6", "--peer", "metal-decode", "--rounds", "2")
    for each in result["arms"]:
        assert ([answer["prompt"] for answer in each["answers"]], each["rounds"]) == ([0, 2, 1], [0, 0, 1])
    assert [(pair["reason"], bool(pair["interval"])) for pair in result["comparisons"]] == [(None, True)]


@pytest.mark.parametrize("rounds", [1, 2, 3, 7])
def test_every_round_has_a_prompt_and_every_prompt_an_equal_share(target, prompts, rounds):
    work = dataset.prepare(hub.open_checkpoint(target), prompts, ())
    shares = [work.for_round(number, rounds).prompts for number in range(rounds)]
    counts = Counter(prompt.index for share in shares for prompt in share)
    assert (all(shares), len(counts), len(set(counts.values()))) == (True, 3, 1)


@pytest.mark.llama_cpp_python
def test_llama_cpp_python_answers_plainly_and_with_its_lookup(native, endless, mode):
    result = cli_json("compare", endless, *mode, "-n", "40", "--peer", "llama-cpp-python", "--rounds", "1")
    theirs = result["arms"][1:]
    assert [each["draft"] for each in theirs] == ["off", "lookup of 2"] * 2
    assert (theirs[1]["same_tokens"], theirs[1]["tokens_per_pass"] > 1, len(result["comparisons"])) == (True, True, 1)


@pytest.mark.parametrize("peer", ["llama-bench", "mlx-lm"])
def test_a_peer_that_takes_no_prompts_is_refused(target, mode, peer):
    assert f"{peer} cannot take prompts" in refusal("compare", target, *mode, "--peer", peer)


def test_models_that_cannot_answer_are_refused(target, tiny, mode, monkeypatch, tmp_path):
    assert "no chat template" in refusal("bench", tiny, *mode)
    short = write_gguf(tmp_path / "short.gguf", keys={"tokenizer.chat_template": "{{ messages[0].content }}"})
    assert "prompt 1 of" in refusal("bench", short, *mode)
    assert "-n at least 2" in refusal("bench", target, *mode, "-n", "1")
    synthetic = replace(hub.open_checkpoint(target), synthetic=True)
    monkeypatch.setattr(hub, "open_checkpoint", lambda *given: synthetic)
    assert "synthetic weights" in refusal("bench", target, *mode)


@pytest.mark.parametrize(
    "data",
    [
        "\r\n\r\n".join(map(json.dumps, LINES)).encode("utf-8-sig"),
        "\n".join(map(json.dumps, LINES)).encode("utf-16"),
        json.dumps(LINES, indent=2).encode(),
        ",\n".join(json.dumps(line | {"id": 1}, indent=1) for line in LINES).encode(),
    ],
)
def test_prompts_are_read_as_people_save_them(target, prompts, data):
    checkpoint = hub.open_checkpoint(target)
    expected = dataset.prepare(checkpoint, prompts, ())
    prompts.write_bytes(data)
    assert dataset.prepare(checkpoint, prompts, ()) == expected


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "no prompts"),
        ('{"prompt": "a"}\nWrite a poem', "line 2 of"),
        ('{"prompt": "a"}\n\n{"turns": ["a"]}', "line 3 of"),
        ('{"prompt": 5}', "has no prompt"),
        ('{"prompt": "a", "category": ["x"]}', "not one name"),
    ],
)
def test_bad_prompts_are_refused_by_line(target, prompts, mode, text, named):
    prompts.write_text(text)
    assert named in refusal("bench", target, *mode)


def answering(ms, plain_ms, tokens, engine="metal-decode", draft="lookup", same=True, **changes):
    fields = {"category": "all", "passes": 1, "drafted": 0, "accepted": 0, "same_tokens": same}
    timed = [
        Answer(prompt=index, tokens=count, plain_tokens=count, plain_ns=round(plain * count * 1e6), **fields)
        for index, (plain, count) in enumerate(zip(plain_ms, tokens, strict=True))
    ]
    samples = [round(each * count * 1e6) for each, count in zip(ms, tokens, strict=True)]
    return arm(ms, engine, mode="speculative", draft=draft, answers=timed, samples_ns=samples, **changes)


def test_the_speed_up_is_of_total_times_and_its_interval_is_a_bootstraps():
    random = np.random.default_rng(0)
    tokens, ms, plain = random.integers(5, 128, 200), random.uniform(4, 12, 200), random.normal(10, 1, 200)
    (only,) = record(answering(ms.tolist(), plain.tolist(), tokens.tolist())).arms
    assert only.speedup_over_plain == pytest.approx((plain @ tokens) / (ms @ tokens))
    drawn = scipy_stats.bootstrap(
        (plain * tokens, ms * tokens), lambda a, b, axis: a.sum(axis) / b.sum(axis), paired=True, random_state=random
    )
    assert only.speedup_interval == pytest.approx(drawn.confidence_interval, rel=4e-3)


def test_each_drafter_meets_the_peers_best_arm(tmp_path):
    def each(ms, **how):
        return answering([ms] * 3, [12.0] * 3, [10, 50, 90], **how)

    peers = [each(12.0, engine="peer", draft="off"), each(9.0, engine="peer"), each(15.0, engine="peer", draft="x")]
    made = record(each(6.0), each(3.0, draft="junior"), each(1.0, draft="loose", same=False), *peers)
    pairs = [(pair.arm, pair.peer, round(pair.speedup, 6), pair.verdict) for pair in made.comparisons]
    assert pairs == [(0, 4, 1.5, "faster"), (1, 4, 3.0, "faster"), (2, 4, 9.0, "invalid")]
    rows = csv.DictReader(io.StringIO(cli("report", saved(tmp_path, made), "--format", "csv").stdout))
    assert [row["our_draft"] for row in rows if row["metal_decode_verdict"]] == ["lookup", "junior", "loose"]


def test_a_record_whose_answers_do_not_match_its_times_is_damaged(tmp_path):
    data = storage.to_data(record(answering([1.0, 2.0], [1.0, 2.0], [5, 5])))
    del data["arms"][0]["answers"][0]
    assert "one answer for each time" in refusal("report", saved(tmp_path, data))


def test_a_pipelined_answer_is_not_charged_for_the_step_past_its_end(target, prompts, monkeypatch):
    now = [0]

    def primed(name, count, stats):
        for token in range(count):
            now[0] += (10 if token > 0 else 0) + (7 if name is None and token == 4 < count - 1 else 0)
            yield token

    monkeypatch.setattr(timing.time, "perf_counter_ns", lambda: now[0])
    work = dataset.prepare(hub.open_checkpoint(target), prompts, (), 9)
    (only,) = timing.measure(work, lambda prompt: primed, {"lookup": arm([1.0])}, {4}, pipelined=True)
    assert [answer.plain_ns for answer in only.answers] == only.samples_ns == [40] * 3


def test_two_drafters_of_one_name_are_refused(target, junior, mode, tmp_path):
    (tmp_path / junior.name).write_bytes(target.read_bytes())
    assert "same name" in refusal("bench", target, *mode, "--draft", junior, "--draft", tmp_path / junior.name)


@pytest.mark.slow
def test_a_category_stays_the_text_that_was_given(native, target, prompts, mode):
    names = ["/code/easy", "/math/easy", "a\u2028b"]
    prompts.write_text("".join(json.dumps({"prompt": "a", "category": name}) + "\n" for name in names))
    result = cli_json("compare", target, *mode, "-n", "3", "--peer", "metal-decode", "--rounds", "1")
    assert [answer["category"] for answer in result["arms"][0]["answers"]] == names
