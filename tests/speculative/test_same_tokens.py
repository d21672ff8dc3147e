"""Speculation changes no token, and leaves the cache as plain decoding does."""

import logging
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import metal_decode
from metal_decode import Sampling, engine
from metal_decode.engine.autotune import first_run
from metal_decode.engine.select_kernels import KernelSelection
from metal_decode.kernels.cpu import CpuKernels
from metal_decode.kernels.kv_cache import KVCache
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.model import Model
from metal_decode.runtime import decode_loop, speculative
from metal_decode.runtime.speculative import speculator
from metal_decode.runtime.speculative.answer_history import AnswerHistory
from metal_decode.runtime.speculative.cost_model import PassCosts
from metal_decode.runtime.speculative.planner import DraftToken
from metal_decode.serving.input_processor import InputProcessor
from tests import families
from tests.models import BLOCKY, TINY, TOKENS, TYPES, write_endless, write_gguf, write_scripted
from tests.sets import logits_of
from tests.support import cli, cli_json, refusal

pytestmark = pytest.mark.usefixtures("no_clock")
OBSERVE = PassCosts.observe
PROMPT = [1, 270, 280, 290, 270, 280]
SAMPLINGS = [
    Sampling(),
    Sampling(temp=8.0, seed=1),
    Sampling(temp=30.0, top_k=3, seed=2),
    Sampling(temp=5.0, top_p=0.8, min_p=0.01, seed=3),
]


def foretell(monkeypatch, text, wrong_every=5):
    """Lookup gives way to a drafter that knows the text, but for some places."""

    class Seer:
        accuracy = 0.99

        def __init__(self, prompt):
            self.length = len(prompt)

        def append(self, token):
            self.length += 1

        def cost(self):
            return 0.0

        def propose(self, ahead):
            at = self.length + len(ahead)
            return DraftToken(text[at] if at < len(text) and at % wrong_every else 265, object(), 0.99)

    monkeypatch.setattr(speculator, "PromptLookupDrafter", Seer)
    monkeypatch.setattr(AnswerHistory, "add", lambda *given: None)


def finished(llm, prompt=PROMPT, **options):
    generation = llm.generate(prompt, **options)
    generation.read()
    return generation


def outcome(generation):
    return generation.tokens, generation.text, generation.stop


def held(llm):
    return llm._session._completion.sequences[-1]


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("drafter", ["lookup", "model", "seer"])
def test_any_sampler_gives_the_tokens_of_plain_decoding(native, target, junior, drafter, sampling, monkeypatch):
    options = {"max_tokens": 270, "sampling": sampling}  # Past a growth of the cache.
    plain = finished(metal_decode.load(target, draft="off"), **options)
    if drafter == "seer":
        foretell(monkeypatch, PROMPT + plain.tokens)
    drafted = finished(metal_decode.load(target, draft=junior if drafter == "model" else "lookup"), **options)
    assert outcome(drafted) == outcome(plain)
    run = drafted._state
    assert run.draft_stats.drafted > run.draft_stats.accepted > (150 if drafter == "seer" else 0)
    assert (run.passes + run.draft_stats.accepted, plain._state.passes) == (269, 269)


@pytest.mark.parametrize("at", range(3, 12))
@pytest.mark.parametrize("end", ["length", "stop", "eos", "context", "dropped", "interrupted"])
def test_however_it_ends_the_cache_holds_the_text(native, target, end, at, monkeypatch):
    sampling, llms = SAMPLINGS[1], [metal_decode.load(target, draft=draft) for draft in ("off", "lookup")]
    tokens = finished(llms[0], max_tokens=20, sampling=sampling).tokens
    foretell(monkeypatch, PROMPT + tokens, wrong_every=100)
    options = {"max_tokens": at if end == "length" else 20, "sampling": sampling}
    if end == "stop":
        options["stop"] = finished(llms[0], max_tokens=at, sampling=sampling).text[-4:]
    results = []
    for llm in llms:
        session = llm._session
        if end == "eos":
            session.input_processor = InputProcessor(
                replace(session.engine.checkpoint, end_tokens=frozenset([tokens[at]])), None
            )
        if end == "context":
            session.input_processor.context_length = len(PROMPT) + at
        generation = llm.generate(PROMPT, **options)
        if end in ("dropped", "interrupted"):
            while len(generation.tokens) < at:
                next(generation)
        if end == "interrupted":
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(decode_loop, "require_finite", lambda logits: (_ for _ in ()).throw(KeyboardInterrupt))
                generation.read()
        elif end != "dropped":
            generation.read()
            assert generation.stop == end
        results.append(outcome(generation))
        chosen = generation._state.sampled
        del generation
        assert held(llm).tokens == PROMPT + chosen[:-1]
        model = session.engine.model
        assert np.array_equal(model((held(llm), chosen[-1:]))[0], logits_of(model, PROMPT + chosen)[-1])
    assert results[0] == results[1]


def test_no_draft_reaches_past_the_context(native, tmp_path, monkeypatch):
    llm, lengths, call = metal_decode.load(write_scripted(tmp_path / "m.gguf", ["a"])), [], Model.__call__
    foretell(monkeypatch, [])
    monkeypatch.setattr(
        Model,
        "__call__",
        lambda self, feed, **how: lengths.append(feed[0].length + len(feed[1])) or call(self, feed, **how),
    )
    assert (finished(llm).stop, max(lengths)) == ("context", 64)


def test_with_nothing_to_draft_each_step_is_queued_before_its_token_is_read(native, target, monkeypatch):
    monkeypatch.setattr(PassCosts, "observe", OBSERVE)
    monkeypatch.setattr(AnswerHistory, "add", lambda *given: None)
    llm, fed, call = metal_decode.load(target), [], Model.__call__
    monkeypatch.setattr(speculator.PromptLookupDrafter, "propose", lambda self, ahead: None)
    monkeypatch.setattr(
        Model,
        "__call__",
        lambda self, feed, **how: fed.append(isinstance(feed[1], mx.array)) or call(self, feed, **how),
    )
    expected = finished(llm, max_tokens=150).tokens
    assert all(fed[-50:]), "a token that is still an array has not been waited for"

    foretell(monkeypatch, PROMPT + expected, wrong_every=1000)
    guess = speculator.PromptLookupDrafter.propose
    monkeypatch.setattr(
        speculator.PromptLookupDrafter, "propose", lambda s, ahead: guess(s, ahead) if s.length > 100 else None
    )
    monkeypatch.setattr(PassCosts, "curve", lambda self: dict.fromkeys(range(1, 9), 1.0))
    late = finished(llm, max_tokens=150)
    assert (late.tokens, late._state.draft_stats.accepted > 30) == (expected, True), (
        "and it waits again once there are drafts"
    )


def test_generate_reports_its_passes(native, target):
    plain, drafted = (cli_json("generate", target, "-p", "a", "-n", "60", *more) for more in (["--draft", "off"], []))
    assert (plain["passes"], plain["drafted"], plain["accepted"]) == (59, 0, 0)
    assert drafted["tokens"] == plain["tokens"]
    assert 59 - drafted["passes"] == drafted["accepted"] > 0
    assert "Drafted: " in cli("generate", target, "-p", "a", "-n", "60").stderr


@pytest.mark.slow
def test_real_text_is_the_same(native, smollm2):
    ask = [{"role": "user", "content": "Repeat this exactly: the quick brown fox jumps over the lazy dog, twice."}]
    plain, drafted = (metal_decode.load(smollm2, draft=draft).chat(ask, max_tokens=48) for draft in ("off", "auto"))
    assert plain.read() == drafted.read()
    assert drafted._state.draft_stats.accepted > 3


def with_words(path, tokens, types):
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    return write_gguf(path, replace(TINY, layers=1, vocab_size=len(tokens)), "Q8_0", keys)


def test_another_vocabulary_is_refused_by_name(target, tmp_path):
    other = with_words(tmp_path / "other.gguf", [*TOKENS[:-2], "cat", TOKENS[-1]], TYPES)
    line = refusal("generate", target, "-p", "a", "--draft", other)
    assert all(word in line for word in ("other", "target", "vocabulary", "'cat'"))
    longer = with_words(tmp_path / "longer.gguf", [*TOKENS, "cat"], [*TYPES, 1])
    assert f"{len(TOKENS) + 1} tokens against" in refusal("generate", target, "-p", "a", "--draft", longer)
    assert "auto, off, lookup, mtp or a model" in refusal("generate", target, "-p", "a", "--draft", "lookpu")


def test_a_draft_may_have_other_padding_and_a_shorter_context(native, target, tmp_path):
    padded = with_words(tmp_path / "padded.gguf", [*TOKENS, *(f"[PAD{i}]" for i in range(300))], TYPES + [5] * 300)
    words = ("generate", target, "-p", "a", "-n", "100", "--json")
    drafted, plain = cli(*words, "--draft", padded), cli(*words, "--draft", "off")
    assert drafted.stdout.partition('"passes"')[0] == plain.stdout.partition('"passes"')[0]
    assert "Past 64 positions" in drafted.stderr


def test_a_damaged_draft_model_is_named(native, target, tmp_path):
    damaged = write_gguf(
        tmp_path / "damaged.gguf", replace(TINY, layers=1), "Q8_0", tensors={"output_norm.weight": np.full(64, np.nan)}
    )
    assert "draft model damaged" in refusal("generate", target, "-p", "a", "-n", "9", "--draft", damaged)


@pytest.mark.parametrize("kernels", ["reference", "mlx"])
def test_where_the_bits_are_not_known_auto_is_off_and_a_named_draft_warns(endless, kernels):
    words = ("generate", endless, "-p", "a a a a", "-n", "30", "--kernels", kernels)
    auto, named = cli(*words).stderr, cli(*words, "--draft", "lookup").stderr
    assert ("Speculation: off" in auto, "Drafted" in auto, "near-ties" in auto) == (True, False, False)
    assert ("Drafted" in named, "near-ties may differ" in named) == (True, True)


def test_auto_is_off_where_wide_passes_do_not_pay(native, target, monkeypatch):
    monkeypatch.setattr(engine, "select_kernels", lambda *given: KernelSelection(CpuKernels(1, "portable")))
    assert "not known to be faster" in cli("generate", target, "-p", "a", "-n", "2").stderr
    assert "near-ties" not in cli("generate", target, "-p", "a", "-n", "2", "--draft", "lookup").stderr


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    config = replace(BLOCKY, layers=1, intermediate_size=256)
    return write_endless(tmp_path_factory.mktemp("mac") / "small.gguf", config, "Q8_0")


def after_a_first_run(monkeypatch, each_token, same_bits, *disabled):
    costs = first_run.PassTimings({width: 10 + each_token * (width - 1) for width in range(1, 9)}, same_bits)
    outcome = first_run.TuningResult(tuning=Tuning(frozenset(disabled)), costs={"metal": costs})
    monkeypatch.setattr(first_run, "load_or_tune", lambda *given, **how: outcome)


def widths_of(monkeypatch):
    widths, replay = [], Model._run_compiled
    monkeypatch.setattr(
        Model, "_run_compiled", lambda self, at, *rest: widths.append(at.n_tokens) or replay(self, at, *rest)
    )
    return widths


@pytest.mark.slow
@pytest.mark.metal
@pytest.mark.parametrize("sampling", SAMPLINGS[:2])
def test_a_mac_speculates_at_the_widths_that_its_first_run_check_passed(small, emulated_gpu, sampling, monkeypatch):
    after_a_first_run(monkeypatch, each_token=1, same_bits=[1, 2, 4])
    prompt = PROMPT * 41  # The cache grows after ten more.
    plain = finished(metal_decode.load(small, draft="off"), prompt, max_tokens=16, sampling=sampling)
    foretell(monkeypatch, prompt + plain.tokens, wrong_every=11)
    llm, widths, call = metal_decode.load(small), widths_of(monkeypatch), Model.__call__

    def within_the_cache(self, feed, **how):
        assert feed[0].length // 256 == (feed[0].length + len(feed[1]) - 1) // 256
        return call(self, feed, **how)

    monkeypatch.setattr(Model, "__call__", within_the_cache)
    assert (llm.kernels, finished(llm, prompt, max_tokens=16, sampling=sampling).tokens) == ("metal", plain.tokens)
    assert 4 in widths and set(widths) <= {1, 2, 4}


@pytest.mark.slow
@pytest.mark.metal
def test_a_mac_drafts_with_a_model(small, junior, emulated_gpu, monkeypatch):
    after_a_first_run(monkeypatch, each_token=0.2, same_bits=list(range(1, 9)))
    plain, drafted = (finished(metal_decode.load(small, draft=draft), max_tokens=6) for draft in ("off", junior))
    assert (drafted.tokens, drafted._state.draft_stats.drafted > 0) == (plain.tokens, True)


@pytest.mark.slow
@pytest.mark.metal
def test_a_width_whose_attention_sums_in_another_order_is_dropped(small, emulated_gpu, monkeypatch, caplog):
    after_a_first_run(monkeypatch, 1, [1, 2, 4], "attention")
    foretell(monkeypatch, [])
    attend = KVCache.attend
    monkeypatch.setattr(
        KVCache,
        "attend",
        lambda self, q, kv, at, sinks=None: attend(self, q, kv, at) * (1 + (2e-7 if at.n_tokens > 2 else 0)),
    )
    widths = widths_of(monkeypatch)
    with caplog.at_level(logging.INFO, "metal_decode"):
        finished(metal_decode.load(small), max_tokens=6)
    assert max(widths) == 2
    assert "only widths [1, 2] are batch-invariant" in caplog.text


@pytest.mark.metal
@pytest.mark.parametrize(
    ("each_token", "same_bits", "warns"), [(1, [1], True), (9, [1, 2, 3], True), (9, list(range(1, 9)), False)]
)
def test_a_mac_whose_wide_passes_differ_or_do_not_pay_does_not_speculate_unasked(
    small, emulated_gpu, each_token, same_bits, warns, monkeypatch
):
    after_a_first_run(monkeypatch, each_token, same_bits)
    assert "Speculation: off" in cli("generate", small, "-p", "a", "-n", "1").stderr
    assert ("near-ties" in cli("generate", small, "-p", "a", "-n", "1", "--draft", "lookup").stderr) == warns


def test_one_stall_of_the_host_does_not_end_speculation(native, target, monkeypatch):
    monkeypatch.setattr(AnswerHistory, "add", lambda *given: None)
    llm, builds, observe = metal_decode.load(target), iter([1e-5, 40.0]), speculative._Passes._observe
    foretell(monkeypatch, PROMPT + finished(llm, max_tokens=100).tokens)
    monkeypatch.setattr(PassCosts, "step_s", 0.01)
    monkeypatch.setattr(speculative._Passes, "_observe", lambda s, w, _, t: observe(s, w, next(builds, 1e-5), t))
    assert finished(llm, max_tokens=100)._state.draft_stats.accepted > 60


@pytest.mark.metal
@pytest.mark.parametrize("fault", ["order past 200 keys", "refused in float16"])
def test_the_check_of_attention_fills_the_cache_and_loses_only_the_width_that_fails(
    small, emulated_gpu, fault, monkeypatch
):
    after_a_first_run(monkeypatch, 1, [1, 2, 4], "attention")
    llm, attend = metal_decode.load(small), KVCache.attend

    def faulty(self, q, kv, at, sinks=None):
        if at.n_tokens > 2 and fault == "refused in float16" and q.dtype == mx.float16:
            raise RuntimeError("Maximum threads per threadgroup")
        seen = (self.storage[0, 0, : at.positions[0].item(), 0] != 0).sum().item()
        return attend(self, q, kv, at) * (
            1 + (2e-7 if at.n_tokens > 2 and seen > 200 and fault.startswith("order") else 0)
        )

    monkeypatch.setattr(KVCache, "attend", faulty)
    model = llm._session.engine.model
    (sequence := model.sequence()).reserve(1)
    assert llm._session.draft_setup.speculation.verify_widths.allowed(model, sequence) == {1, 2}


@pytest.mark.parametrize("draft", [None, False])
def test_a_draft_that_is_no_name_is_refused(target, draft):
    with pytest.raises(metal_decode.InputError, match='"off"'):
        metal_decode.load(target, draft=draft)


@pytest.mark.parametrize("length", [1, 4, 7])
def test_a_fixed_draft_length_is_drafted_whatever_it_costs(native, target, junior, length):
    words = "generate", target, "-p", "a", "-n", "40"
    drafted = cli_json(*words, "--draft", junior, "--draft-length", length)
    assert drafted["tokens"] == cli_json(*words, "--draft", "off")["tokens"]
    assert length * (drafted["passes"] - length) <= drafted["drafted"] <= length * drafted["passes"]


def test_a_draft_length_that_cannot_apply_is_refused_or_named(endless):
    assert "leave out one" in refusal("generate", endless, "-p", "a", "--draft", "off", "--draft-length", "2")
    words = "generate", endless, "-p", "a", "-n", "1", "--kernels", "reference", "--draft-length", "2"
    assert "The draft length has no effect" in cli(*words).stderr
    with pytest.raises(metal_decode.InputError, match="from 1 to 7"):
        metal_decode.load(endless, draft_length=8)


@pytest.mark.parametrize(("family", "widest"), [("gemma3", 32), ("qwen35", 8)])
def test_a_long_run_is_copied_in_wider_passes_unless_the_model_is_recurrent(
    native, tmp_path, family, widest, monkeypatch
):
    llm, widths, verify = metal_decode.load(families.write(family, tmp_path / "m.gguf")), [], speculative._Passes.verify
    options = {"max_tokens": 250, "sampling": Sampling(temp=30.0, seed=1)}
    first = finished(llm, **options)
    monkeypatch.setattr(
        speculative._Passes, "verify", lambda s, t, draft: widths.append(len(draft) + 1) or verify(s, t, draft)
    )
    assert (finished(llm, **options).tokens, max(widths)) == (first.tokens, widest)
