"""A long comparison says early what will spoil it, and shows its figures as it goes. Python can run it too."""

import re

import pytest

import metal_decode
from metal_decode.bench import host
from metal_decode.profiler import doctor
from tests.fakes import fake_llama_bench
from tests.support import cli, validate

pytestmark = pytest.mark.usefixtures("no_workers", "native")
QUICK = ("-n", 2, "-r", 1, "-t", 1, "--rounds", 2)


@pytest.mark.parametrize(
    ("fake", "options", "reason"),
    [
        ({}, [], None),
        ({"log": "warning: asserts enabled, performance may be affected"}, [], "is a debug build"),
        ({}, ["--peer-args", "-t 2"], "CPU thread count differs"),
        ({}, ["--peer-args", "-ctk q8_0"], "cache type differs"),
    ],
)
def test_what_will_make_a_pair_invalid_is_said_before_the_first_round(tiny, tmp_path, fake, options, reason):
    errors = cli("compare", tiny, *QUICK, "--llama-bench", fake_llama_bench(tmp_path, tiny, **fake), *options).stderr
    before, _, after = errors.partition("Round 1")
    assert reason in before if reason else "invalid" not in errors
    assert re.search(r"After round 1, with about \d+ s left:\n  metal-decode: tg2 [\d.]+ tokens/s", after)


def test_missing_instruction_sets_are_said_early_and_by_doctor(tiny, tmp_path, monkeypatch):
    binary = fake_llama_bench(tmp_path, tiny)
    monkeypatch.setattr(host, "vector_instructions", lambda: ["AVX9"])
    errors = cli("compare", tiny, *QUICK, "--llama-bench", binary).stderr
    assert "without this CPU's AVX9. Build it natively." in errors.partition("Round 1")[0]
    (server := tmp_path / "llama-server").write_text("#!/bin/sh\necho 'system_info: SSE3 = 1'\n")
    server.chmod(0o755)
    monkeypatch.setenv("LLAMA_BENCH", str(binary))
    assert "without this CPU's AVX9" in doctor._llama_bench()


def test_python_runs_a_comparison(tiny, tmp_path):
    binary = fake_llama_bench(tmp_path, tiny)
    validate(record := metal_decode.compare(tiny, llama_bench=binary, n_gen=2, repetitions=1, threads=1, rounds=2))
    assert [pair["reason"] for pair in record["comparisons"]] == [None]
    assert "| tg2 |" in metal_decode.report(record, "short")


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda path: metal_decode.benchmark(path, n_gen=[4, 8]), "n_gen"),
        (lambda path: metal_decode.benchmark(path, depths=16), "depths"),
        (lambda path: metal_decode.benchmark(metal_decode.load(path)), "model"),
        (lambda path: metal_decode.load(path).generate(["a", "b"]), "prompt"),
        (lambda path: metal_decode.compare(path, peers="mlx-lm"), "peers"),
        (lambda path: metal_decode.compare(path, peers=["ollama"]), "no peer 'ollama'"),
        (lambda path: metal_decode.compare(path, concurrency=[4]), "concurrency has no effect"),
        (lambda path: metal_decode.compare(path, precision=3), "out of range"),
        (lambda path: metal_decode.report(42), "records"),
        (lambda path: metal_decode.report({"a": 1}), "neither"),
        (lambda path: metal_decode.report(path, "pdf"), "no format"),
    ],
)
def test_a_wrong_argument_is_an_input_error(tiny, call, named):
    with pytest.raises(metal_decode.InputError, match=named):
        call(tiny)


def test_an_arm_without_the_builds_default_flash_attention_says_so(tiny, tmp_path):
    binary = fake_llama_bench(tmp_path, tiny, commit="abcdef1", flash=-1)
    record = metal_decode.compare(tiny, llama_bench=binary, n_gen=2, repetitions=1, threads=1, rounds=2)
    assert [arm["label"].endswith(" -fa 0") for arm in record["arms"][1:]] == [False, True]
