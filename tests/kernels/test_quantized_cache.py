"""The q8_0 KV cache: its rounding, its size, and that it changes no token between ways of running a text."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from scipy.linalg import hadamard

import metal_decode
from metal_decode import engine, hub
from metal_decode.engine import memory, selftest
from metal_decode.engine.selftest.attention import check_attention
from metal_decode.errors import CheckError
from metal_decode.formats.layers import AttentionSpec, Rope
from metal_decode.formats.synthetic import random_checkpoint
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.cache_type import Q8_0
from metal_decode.kernels.metal import MetalKernels
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.model import Model
from metal_decode.runtime import decode_loop
from tests import families
from tests.models import BLOCKY, write_endless, write_gguf
from tests.sets import FACTORIES, TOLERANCES, logits_of
from tests.support import cli, cli_json, refusal, relative_error, tool

TOKENS = np.random.default_rng(0).integers(0, 131, 290).tolist()


def quantized(name):
    return FACTORIES[name]().with_cache_type("q8_0")


def small(**changes):
    return random_checkpoint(replace(selftest.SMALL, context_length=512, **changes), lambda name: "F32")


def spec_of(gqa, head_dim, window=None):
    return AttentionSpec(2 * gqa, 2, head_dim, head_dim**-0.5, Rope((), False), window)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_endless(tmp_path_factory.mktemp("q8") / "model.gguf", BLOCKY, "Q8_0")


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_values_are_rotated_and_then_rounded_to_the_nearest_of_255_steps(size):
    heads = np.random.default_rng(0).standard_normal((2, 3, 5, 96), np.float32) * size
    groups = heads.reshape(-1, 32) @ hadamard(32) / 32**0.5
    stored = np.array(Q8_0.decode(Q8_0.encode(mx.array(heads)), mx.float32)).reshape(-1, 32)
    errors = np.abs(stored - groups) / (np.abs(groups).max(axis=1, keepdims=True) / 127)
    assert 0.45 < errors.max() < 0.501


def test_each_set_is_close_to_exact_arithmetic_and_really_rounds(fast_set):
    checkpoint = small(layers=1)
    exact, halves, bytes_ = (
        logits_of(Model.load(checkpoint, kernels), TOKENS[:20], steps=3)
        for kernels in (FACTORIES["reference"](), FACTORIES[fast_set](), quantized(fast_set))
    )
    assert relative_error(halves, exact) < relative_error(bytes_, exact) < 1e-2


def test_an_outlier_in_the_keys_does_not_drown_their_other_values(fast_set):
    """Without the rotation, the error here is about 6e-2. No query reads the outlier, and RoPE leaves it in place."""
    checkpoint = small(layers=1, rope_base=1e12)
    tensors, norm = dict(checkpoint.tensors), checkpoint.tensors["blk.0.attn_norm.weight"]
    for name, factor in (("blk.0.attn_q.weight", 0), ("blk.0.attn_k.weight", 60)):
        weights = tensors[name].dequantize().copy()
        weights[30::32] *= factor
        weights[31::32] *= factor > 0
        tensors[name] = type(norm).of(name, weights)
    checkpoint = replace(checkpoint, tensors=tensors)
    sets = quantized(fast_set), FACTORIES["reference"]()
    assert relative_error(*(logits_of(Model.load(checkpoint, each), TOKENS[:12], steps=4) for each in sets)) < 3e-2


@pytest.mark.slow(except_ids="^cpu-")
@pytest.mark.parametrize("family", ["gemma4", "gpt-oss", "qwen35"])
def test_shared_caches_windows_sinks_and_gates_work_with_it(fast_set, family, tmp_path):
    like = hub.open_checkpoint(families.write(family, tmp_path / "m.gguf"))
    assert selftest.check_steps(quantized(fast_set), like).error < TOLERANCES[fast_set]


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 4, 64), (6, 2, 96), (8, 1, 32)])
def test_cpu_logits_have_the_same_bits_at_any_width_and_after_a_rewind_or_a_fork(native, heads, kv_heads, head_dim):
    model = Model.load(small(heads=heads, kv_heads=kv_heads, head_dim=head_dim), quantized("cpu"))
    steps = np.concatenate(list(decode_loop.sync_steps(model, model.sequence(), TOKENS)))
    sequence = model.sequence()
    assert np.array_equal(decode_loop.prefill_logits(model, sequence, TOKENS), steps)
    for length in (253, 37):
        sequence.rewind(length)
        model((sequence, [1] * 9))
        sequence.rewind(length)
        assert np.array_equal(
            model((sequence.fork(), TOKENS[length : length + 7]), all_logits=True), steps[length:][:7]
        )


@pytest.mark.metal
@pytest.mark.slow(except_ids="^4-128")
@pytest.mark.parametrize("disabled", [(), ("attention",)], ids=["ours", "MLX's"])
@pytest.mark.parametrize(("gqa", "head_dim", "window"), [(4, 128, None), (1, 96, 40), (7, 128, None), (8, 256, None)])
def test_the_first_run_check_of_attention_passes_on_metal(gpu, gqa, head_dim, window, disabled):
    kernels = MetalKernels(Tuning(frozenset(disabled))).with_cache_type("q8_0")
    assert check_attention(kernels, spec_of(gqa, head_dim, window), has_sinks=bool(window)).passed


@pytest.mark.metal
def test_metal_rounds_as_mlx_does_and_has_the_same_bits_at_any_width(gpu):
    random, spec = np.random.default_rng(0), spec_of(2, 64)
    q, kv = (mx.array(random.standard_normal(shape, np.float32)) for shape in ((1, 4, 8, 64), (2, 2, 8, 64)))
    wide, stepped = (quantized("metal").cache(spec) for _ in range(2))
    wide.reserve(8)
    stepped.reserve(20)
    steps = [stepped.attend(q[:, :, t : t + 1], kv[:, :, t : t + 1], Batch.of_positions(t, 1)) for t in range(8)]
    assert np.array_equal(wide.attend(q, kv, Batch.of_positions(0, 8)), mx.concatenate(steps, axis=2))
    assert (np.array(wide.storage) == np.array(Q8_0.encode(kv))).mean() > 0.995


@pytest.mark.parametrize("factor", [1e7, np.nan])
def test_a_value_that_the_cache_cannot_hold_is_an_error(fast_set, factor):
    checkpoint = small(layers=1)
    values = checkpoint.tensors["blk.0.attn_v.weight"]
    tensors = {**checkpoint.tensors, values.name: type(values).of(values.name, values.dequantize() * factor)}
    with pytest.raises(CheckError, match="finite"):
        logits_of(Model.load(replace(checkpoint, tensors=tensors), quantized(fast_set)), TOKENS[:2])


def test_it_takes_17_bytes_for_16_values_and_the_estimate_says_so(native, path):
    loaded = engine.load(hub.open_checkpoint(path), "cpu", cache_type="q8_0")
    sequence, config = loaded.model.sequence(), loaded.checkpoint.config
    sequence.reserve(1024)
    expected = 2 * config.layers * config.kv_heads * config.head_dim * 1024 * 17 // 16
    assert sequence.state_bytes == memory.sequence_bytes(loaded.checkpoint, loaded.kernels, 1024) == expected


def test_speculation_and_prefix_caching_change_no_token(native, path):
    prompt = [1, *range(260, 270)] * 3
    plain, fast = (metal_decode.load(path, draft=draft, cache_type="q8_0") for draft in ("off", "lookup"))
    fast.generate([*prompt[:20], 300], max_tokens=5).read()
    answers = [llm.generate(prompt, max_tokens=60) for llm in (plain, fast)]
    assert answers[0].read() == answers[1].read()
    assert (answers[1].timings["cache_n"], answers[1].timings["draft_n"] > 0) == (20, True)
    assert not np.array_equal(plain.logits(prompt), metal_decode.load(path).logits(prompt))


@pytest.mark.slow
def test_every_command_that_runs_a_model_uses_it_and_says_so(native, path, tmp_path):
    (text := tmp_path / "text.txt").write_text("the cat sat on the mat. " * 20)
    option = "--cache-type", "q8_0"
    for command in (["generate", path, "a", "-n", 2], ["chat", path, "a", "-n", 2]):
        assert "q8_0 KV cache" in cli(*command, *option).stderr
    for command in (["verify", path, "-n", 8], ["perplexity", path, "-f", text, "-c", 16], ["profile", path]):
        assert "q8_0 KV cache" in cli_json(*command, *option)["ran"]
    default, record = (cli_json("bench", path, "-n", 2, "-r", 2, "-d", 99, *more) for more in ((), option))
    assert {arm["cache_type"] for arm in record["arms"]} == {"q8_0"}
    assert record["arms"][0]["kv_bytes_per_token"] * 32 == default["arms"][0]["kv_bytes_per_token"] * 17
    assert "--cache-type q8_0" in " ".join(record["command"])


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["llama-bench", pytest.param("llama-cpp-python", marks=pytest.mark.llama_cpp_python)])
def test_compare_gives_llama_cpp_the_same_type_with_the_flash_attention_that_it_needs(native, path, peer, tmp_path):
    pytest.importorskip("llama_cpp") if peer == "llama-cpp-python" else tool("llama-bench")
    options = "-n", 2, "-r", 2, "-t", 1, "--rounds", 2, "-ctk", "q8_0", "-ctv", "q8_0", "-o", tmp_path / "run.json"
    ours, theirs = cli_json("compare", path, "--peer", peer, *options)["arms"]
    assert (ours["cache_type"], theirs["cache_type"], theirs["flash_attention"]) == ("q8_0", "q8_0", True)


def test_what_cannot_have_it_is_refused_with_the_reason(native, path, tmp_path):
    option = "--cache-type", "q8_0"
    assert "multiple of 32, and model has 16" in refusal("generate", write_gguf(tmp_path / "model.gguf"), "a", *option)
    assert "reference kernels are exact" in refusal("generate", path, "a", "--kernels", "reference", *option)
    assert "mlx-lm has no q8_0" in refusal("compare", path, "--peer", "mlx-lm", "-t", 1, *option)
    with pytest.raises(metal_decode.InputError, match="no KV cache type 'q4_0'"):
        metal_decode.load(path, cache_type="q4_0")
