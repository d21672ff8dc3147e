"""Windows and recurrent states keep the promises of a plain cache: the same bits, rewinds, prefixes and drafts."""

import gc
from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import metal_decode
from metal_decode.engine.autotune import search
from metal_decode.model.sequence import SNAPSHOTS
from metal_decode.runtime import decode_loop
from metal_decode.runtime.speculative.cost_model import PassCosts
from tests import families
from tests.sets import TOLERANCES, load_model, logits_of
from tests.speculative.test_same_tokens import SAMPLINGS, finished, foretell
from tests.support import cli_json, refusal, relative_error

FORGETFUL = ["qwen35moe", "gemma4", "gpt-oss"]
TEXT = np.random.default_rng(0).integers(259, families.VOCAB - 1, 700).tolist()
# Its history leaves out how it opened an answer, as Qwen's does.
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end_of_turn|>{% endfor %}assistant:think"


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    @cache
    def write(name, kind="Q8_0", window=None):
        output = np.random.default_rng(0).standard_normal((families.VOCAB, families.W))
        output[:259] = 0  # No end token wins.
        keys, words = window and {"attention.sliding_window": window}, {"tokenizer.chat_template": TEMPLATE}
        return families.write(
            name, tmp_path_factory.mktemp("states") / "m.gguf", kind, keys, {"output.weight": output}, words
        )

    return write


@cache
def stepped(path):
    model = load_model(path, "cpu", threads=1)
    return load_model(path, "cpu", threads=3), np.concatenate(
        list(decode_loop.sync_steps(model, model.sequence(), TEXT))
    )


moves = st.integers(1, 8) | st.integers(1, 128) | st.integers(-8, -1) | st.integers(-400, -1) | st.just(0)


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize(("name", "window"), [*((name, None) for name in families.MAIN), ("gemma4", 300)])
@settings(max_examples=8, phases=[Phase.generate])
@given(moves=st.lists(moves, min_size=20, max_size=40), max_rollback=st.sampled_from([1, 8]))
def test_on_cpu_any_passes_snapshots_and_rewinds_give_the_bits_of_single_steps(
    path_of, name, window, moves, max_rollback
):
    model, expected = stepped(path_of(name, window=window))
    sequence, other = model.sequence(), model.sequence()
    sequence.max_rollback = max_rollback
    for move in [128, 128, 128, *moves]:
        start = sequence.length
        if move == 0:
            sequence.snapshot()
        elif move < 0:
            assert sequence.rewind(max(start + move, 0)) <= max(start + move, 0)
        elif tokens := TEXT[start : start + move]:
            got = model((other, [TEXT[other.length]]), (sequence, tokens), all_logits=True)
            assert np.array_equal(
                got, np.concatenate([expected[other.length - 1][None], expected[start : sequence.length]])
            )
        assert sequence.tokens == TEXT[: sequence.length]


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss"])
def test_a_window_stops_growing_and_wraps_around(fast_set, path_of, name):
    path = path_of(name, "F32")
    model, text = load_model(path, fast_set), TEXT[:600] if fast_set == "cpu" else TEXT[:90]
    model.kernels.prefill_chunk = min(model.kernels.prefill_chunk, 128 if fast_set == "cpu" else 11)
    sequence, sizes = model.sequence(growth=8), []
    for end in (len(text) // 2, len(text) - 20):
        decode_loop.prefill(model, sequence, text[sequence.length : end])
        sizes.append([state.arrays[0].nbytes for state in sequence.states])
    assert (sizes[1][0] == sizes[0][0], sizes[1][1] > sizes[0][1]) == (True, True)
    got = np.concatenate(list(decode_loop.sync_steps(model, sequence, text[-20:], width=5)))
    assert relative_error(got, logits_of(load_model(path, "reference"), text)[-20:]) < TOLERANCES[fast_set]


@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_part_of_a_pass_is_rewound_and_a_fork_goes_on_alone(kernel_set, path_of, name):
    model, text = load_model(path_of(name, "F32"), kernel_set), TEXT[:16]
    sequence = model.sequence()
    decode_loop.prefill(model, sequence, text[:11])
    model((sequence, [*text[11:13], 1, 2]), all_logits=True)
    twin = sequence.fork()
    assert (sequence.rewind(14), sequence.rewind(13)) == (14, 13)
    decode_loop.prefill(model, sequence, [3] * 4)
    assert twin.rewind(13) == 13
    got = decode_loop.prefill_logits(model, twin, text[13:])
    assert (
        relative_error(got, logits_of(load_model(path_of(name, "F32"), "reference"), text)[13:])
        < TOLERANCES[kernel_set]
    )


@pytest.mark.parametrize("name", FORGETFUL)
def test_snapshots_are_bounded_and_a_rewind_returns_to_the_latest_that_fits(native, path_of, name):
    model = load_model(path_of(name), "cpu")
    sequence = model.sequence()
    sequence.snapshot_lengths = {10, 20, 30}
    decode_loop.prefill(model, sequence, TEXT)
    assert SNAPSHOTS == 2
    assert [sequence.fork().rewind(length) for length in (35, 29, 19)] == [30, 20, 0]


@pytest.mark.parametrize("name", FORGETFUL)
def test_a_pass_that_is_interrupted_among_its_layers_leaves_the_sequence_as_it_was(native, path_of, name, monkeypatch):
    model, expected = stepped(path_of(name))
    sequence = model.sequence()
    decode_loop.prefill(model, sequence, TEXT[:400])

    def interrupt(*given):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(model.kernels), "mlp_block", interrupt)
        model((sequence, [1] * 100))
    assert np.array_equal(model((sequence, TEXT[400:401])), expected[400:401])


@pytest.mark.parametrize("name", FORGETFUL)
def test_a_chat_reuses_all_but_the_end_of_its_last_prompt(native, path_of, name):
    llm, messages, earlier = metal_decode.load(path_of(name)), [], None
    for turn in ("the dog " * 40, "the fox", "the end"):
        messages += [{"role": "user", "content": turn}]
        answer, fresh = (each.chat(messages, max_tokens=270) for each in (llm, metal_decode.load(path_of(name))))
        assert (answer.read(), answer.tokens) == (fresh.read(), fresh.tokens)
        assert np.array_equal(answer._state.first_logits, fresh._state.first_logits)
        assert answer._state.cached_tokens >= (len(earlier.prompt_tokens) - 16 if earlier else 0)
        messages, earlier = [*messages, {"role": "assistant", "content": answer.text}], answer


def test_a_start_that_two_prompts_shared_is_kept_for_the_third(native, path_of):
    llm = metal_decode.load(path_of("qwen35"))
    runs = [finished(llm, [*TEXT[:100], *TEXT[at : at + 50]], max_tokens=2)._state for at in (200, 300, 400, 500)]
    assert [run.cached_tokens for run in runs] == [0, 0, 100, 100]


@pytest.mark.parametrize("name", FORGETFUL)
@pytest.mark.parametrize("drafter", ["model", "seer"])
def test_speculation_gives_the_tokens_of_plain_decoding_and_reads_nothing_twice(
    native, path_of, name, drafter, monkeypatch
):
    monkeypatch.setattr(PassCosts, "observe", lambda *given: None)
    monkeypatch.setattr("metal_decode.runtime.speculative.draft_model.ModelDrafter.cost", lambda self: 0.0)
    options = {"prompt": TEXT[:240], "max_tokens": 60, "sampling": SAMPLINGS[drafter == "seer"]}
    plain = finished(metal_decode.load(path_of(name), draft="off"), **options)
    if drafter == "seer":
        foretell(monkeypatch, plain.prompt_tokens + plain.tokens)
    llm = metal_decode.load(path_of(name), draft=path_of(name, "Q4_0") if drafter == "model" else "lookup")
    prefills, prefill = [], decode_loop.prefill
    monkeypatch.setattr(decode_loop, "prefill", lambda *given: prefills.append(len(given[2])) or prefill(*given))
    drafted = finished(llm, **options)
    assert drafted.tokens == plain.tokens
    assert 10 < drafted._state.draft_stats.accepted < drafted._state.draft_stats.drafted
    assert len(prefills) == 1 + (drafter == "model")
    assert llm._session._completion.sequences[-1].tokens == [*plain.prompt_tokens, *plain.tokens[:-1]]


@pytest.mark.slow
@pytest.mark.metal
@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_on_metal_wide_passes_and_rewinds_give_the_bits_of_single_steps(gpu, path_of, name, monkeypatch):
    monkeypatch.setattr(search, "WIDTHS", (1, 3))
    path = families.write(name, path_of(name).with_name("own.gguf"), "Q8_0")
    assert search.batch_invariant_widths(load_model(path, "metal"), 300) == [1, 3]


@pytest.mark.slow
@pytest.mark.parametrize("name", FORGETFUL)
def test_each_repetition_of_a_benchmark_starts_at_its_depth(native, path_of, name, monkeypatch):
    starts, sync_steps = [], decode_loop.sync_steps

    def noting(model, sequence, tokens, *rest):
        starts.append((len(tokens), sequence.length))
        return sync_steps(model, sequence, tokens, *rest)

    monkeypatch.setattr(decode_loop, "sync_steps", noting)
    cli_json("bench", path_of(name), "-d", "300", "-n", "270", "-r", "2", "-p", "20")
    assert [start for count, start in starts if count == 270] == [300, 300]


def test_a_pass_too_wide_for_a_window_is_refused(native, path_of):
    assert "at most 128 tokens" in refusal("bench", path_of("gemma4"), "--width", "300", "--mode", "sync")


def test_a_delta_net_holds_no_more_states_than_are_counted_for_it(native, path_of):
    model, size = load_model(path_of("qwen35"), "cpu"), 2 * 4 * (6 * 16 * 16 + 3 * 160)
    sequence = model.sequence()
    sequence.reserve(60)
    gc.collect()
    mx.synchronize()
    before, sequence.snapshot_lengths = mx.get_active_memory(), {10, 20, 30}
    decode_loop.prefill(model, sequence, TEXT[:60])
    mx.synchronize()
    assert 3 * size < mx.get_active_memory() - before < 4.5 * size
