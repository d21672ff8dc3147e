"""Sequences and generations that share one model keep out of each other's way, on every set."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import metal_decode
from metal_decode import engine
from metal_decode.engine.select_kernels import KernelSelection
from metal_decode.runtime import decode_loop
from tests.models import BLOCKY, write_endless
from tests.sets import FACTORIES, TOLERANCES, load_model, logits_of
from tests.support import relative_error

ASK = [{"role": "user", "content": "the dog"}]
PROMPT = [1, 270, 280, 290]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    config = replace(BLOCKY, layers=1, intermediate_size=256)
    return write_endless(tmp_path_factory.mktemp("sequences") / "m.gguf", config, "Q8_0")


@pytest.fixture
def llm(path, kernel_set, monkeypatch):
    monkeypatch.setattr(engine, "select_kernels", lambda *given: KernelSelection(FACTORIES[kernel_set]()))
    return metal_decode.load(path)


def interrupt(logits):
    raise KeyboardInterrupt


@pytest.mark.parametrize("how", ["dropped", "held", "interrupted", "never started"])
def test_an_unfinished_chat_keeps_the_cache(llm, how, monkeypatch):
    earlier = llm.chat(ASK, max_tokens=3)
    expected = earlier.read()
    first = llm.chat(ASK, max_tokens=3)
    if how != "never started":
        next(first)
    if how == "dropped":
        del first
    if how == "interrupted":
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(decode_loop, "require_finite", interrupt)
            first.read()
    second = llm.chat([*ASK, {"role": "assistant", "content": "no"}, *ASK], max_tokens=2)
    second.read()
    assert second._state.cached_tokens >= len(earlier.prompt_tokens)
    if how == "held":
        assert first.read() == expected


def test_two_seeded_generations_may_alternate(llm):
    def start(seed):
        return llm.generate(PROMPT, max_tokens=5, sampling=metal_decode.Sampling(temp=30.0, seed=seed))

    alone, both = [start(seed).read() for seed in (1, 2)], [start(1), start(2)]
    for _ in zip(*both, strict=False):
        mx.eval(mx.random.uniform())
    assert [each.read() for each in both] == alone
    assert alone[0] != alone[1]


def test_sequences_of_different_capacity_are_each_compiled_once(path, kernel_set, monkeypatch):
    model, compiled, compile_ = load_model(path, kernel_set), [], mx.compile
    monkeypatch.setattr(mx, "compile", lambda function: compiled.append(function) or compile_(function))
    small, large = model.sequence(growth=32), model.sequence(growth=64)
    for token in PROMPT:
        assert relative_error(model((small, [token])), model((large, [token]))) < 1e-3
    assert len(compiled) == (2 if model.kernels.device == "gpu" else 0)


def test_a_fork_of_a_sequence_does_not_change_with_the_original(path, kernel_set):
    model = load_model(path, kernel_set)
    original = model.sequence()
    decode_loop.prefill(model, original, PROMPT)
    twin = original.fork()
    original.rewind(1)
    decode_loop.prefill(model, original, [300, 301, 302, 303])
    assert twin.tokens == PROMPT
    assert np.array_equal(model((twin, [265])), logits_of(model, [*PROMPT, 265], steps=1)[-1:])


def test_a_fork_of_a_start_is_only_as_large_as_that(path, kernel_set):
    model = load_model(path, kernel_set)
    whole = model.sequence(growth=32)
    whole.reserve(96)
    decode_loop.prefill(model, whole, [*PROMPT, 300, 301, 302, 303])
    twin = whole.fork(len(PROMPT))
    assert {state.arrays[0].shape[2] for state in twin.states} == {32}
    assert relative_error(model((twin, [265])), logits_of(model, [*PROMPT, 265])[-1:]) < TOLERANCES[kernel_set]


@pytest.mark.parametrize("feeds", [([265], [266], [267]), ([265, 266, 267], [268], [269, 270])], ids=["steps", "mixed"])
def test_several_sequences_may_share_a_pass(path, kernel_set, feeds):
    model, prompts = load_model(path, kernel_set), [PROMPT, [1], PROMPT[:2]]
    sequences = [model.sequence(growth) for growth in (32, 32, 64)]
    for sequence, prompt in zip(sequences, prompts, strict=True):
        decode_loop.prefill(model, sequence, prompt)
    got = model(*zip(sequences, feeds, strict=True))
    whole = [prompt + feed for prompt, feed in zip(prompts, feeds, strict=True)]
    assert relative_error(got, [logits_of(model, tokens)[-1] for tokens in whole]) < TOLERANCES[kernel_set]
    assert [sequence.tokens for sequence in sequences] == whole


def test_a_failed_chat_leaves_nothing_behind(path, monkeypatch):
    llm = metal_decode.load(path, kernels="reference")
    with monkeypatch.context() as patch, pytest.raises(metal_decode.CheckError):
        patch.setattr(FACTORIES["reference"], "rms_norm", lambda self, x, norm: x * np.nan)
        llm.chat(ASK).read()
    assert llm.chat(ASK, max_tokens=2).read()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("at", [0, 700, 1999])
def test_one_logit_that_is_not_finite_is_noticed(bad, at):
    values = np.random.default_rng(0).standard_normal(2000, np.float32) * 1e37
    assert np.array_equal(decode_loop.require_finite(mx.array(values).reshape(2, -1)).ravel(), values)
    values[at] = bad
    with pytest.raises(metal_decode.CheckError):
        decode_loop.require_finite(mx.array(values).reshape(2, -1))
