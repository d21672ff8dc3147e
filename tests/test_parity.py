"""The model against llama2.c, mlx-lm and llama.cpp; and proof that these tests notice a wrong model."""

import inspect
import textwrap
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from metal_decode import catalog, verify
from metal_decode.catalog import hub
from metal_decode.catalog import smollm2 as smollm2_source
from metal_decode.errors import CheckError
from metal_decode.formats import llama2c
from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.kernels import base
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.kernels.weights import load_weights
from metal_decode.model import Model
from metal_decode.text.tokenizer import Tokenizer
from tests import oracles
from tests.models import TINY, scaled, write_gguf, write_llama2c
from tests.sets import greedy_ids, load_model, logits_of
from tests.support import cli, cli_json, data_file, relative_error, run_tool


def test_64_greedy_ids_equal_llama2c(kernel_set, stories, story_cases):
    assert greedy_ids(load_model(stories[0], kernel_set), [1], 64) == story_cases[0]["tokens"][:64]


@pytest.mark.parametrize("index", range(3))
def test_prompt_ids_generated_ids_and_stop_equal_llama2c(stories, story_cases, index):
    case = story_cases[index]
    got = cli_json("generate", *stories, "-p", case["prompt"], "--kernels", "reference")
    assert [got[key] for key in ("prompt_tokens", "tokens", "stop")] == [
        case[key] for key in ("prompt_tokens", "tokens", "stop")
    ]


def test_the_text_equals_llama2c(stories):
    text = cli("generate", *stories, "-T", "1", "-n", "200", "--kernels", "reference").stdout
    assert text.removesuffix("\n") == data_file("llama2c/stories260K.greedy200.txt").read_text().removesuffix("\n")


def plant(monkeypatch, owner, name, old, new):
    """Replace a function with a copy of its source that has one fault."""
    function = getattr(owner, name)
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    scope = dict(function.__globals__)
    exec(source.replace(old, new), scope)
    monkeypatch.setattr(owner, name, scope[name])


ACROSS_HEADS = """
    config, size = self.config, x.shape[1] * x.shape[3]
    frequencies = config.rope_base ** (-mx.arange(0, size, 2) / size).reshape(x.shape[1], 1, -1)
    angles = (at.start + mx.arange(at.count))[:, None] * frequencies
    cos, sin = mx.cos(angles), mx.sin(angles)"""


@pytest.mark.parametrize(
    "fault",
    [
        (base.Kernels, "rms_norm", "mx.square(x).mean(axis=-1, keepdims=True)", "mx.square(x).sum(-1, True) / 288"),
        (base.Kernels, "swiglu", "* up", "* up * (mx.arange(half) < 128)"),
        (base.Kernels, "attend", "self.config.head_size**-0.5", "48**-0.5"),
        (base.Kernels, "rope", "\n    cos, sin = at.rotation", ACROSS_HEADS),
    ],
    ids=["literal width", "literal FFN size", "literal head size", "RoPE across heads"],
)
def test_the_golden_story_notices_a_planted_fault(monkeypatch, stories, story_cases, fault):
    plant(monkeypatch, *fault)
    assert greedy_ids(load_model(stories[0], "reference"), [1], 64) != story_cases[0]["tokens"][:64]


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    """Attention scores in the hundreds, past what exp can hold; and llama.cpp's result for them."""
    tensors = {"blk.0.attn_q.weight": scaled("q", (64, 64), 100)}
    path = write_gguf(tmp_path_factory.mktemp("sharp") / "sharp.gguf", tensors=tensors)
    return path, *oracles.llama_cpp_logits(path)


def test_huge_attention_scores_match_llama_cpp(kernel_set, sharp):
    path, tokens, expected = sharp
    model = load_model(path, kernel_set)
    assert relative_error(logits_of(model, tokens, steps=3), expected) < (1e-4 if kernel_set == "reference" else 3e-2)


def test_that_test_notices_softmax_without_its_shift(monkeypatch, sharp):
    plant(monkeypatch, base.Kernels, "attend", " - scores.max(axis=-1, keepdims=True)", "")
    with pytest.raises(CheckError, match="not finite"):
        logits_of(load_model(sharp[0], "reference"), sharp[1])


@pytest.mark.parametrize("shared_classifier", [True, False])
def test_stories15m_layout_matches_llama_cpp(tmp_path, shared_classifier):
    config = replace(TINY, width=288, ffn_width=768, layers=6, heads=6, kv_heads=6, head_size=48, vocab_size=32000)
    path = write_llama2c(tmp_path / "stories.bin", replace(config, context_length=256), shared_classifier)
    tokenizer, converted = data_file("llama2c/tokenizer.bin"), tmp_path / "stories.gguf"
    options = ("--copy-vocab-from-model", tokenizer, "--llama2c-model", path, "--llama2c-output-model", converted)
    run_tool("llama-convert-llama2c-to-ggml", *options)
    with oracles.llama_server(converted) as greedy:
        expected = greedy([1], 64)
    assert len(expected) == 64
    assert len(set(expected)) > 4
    trace = tmp_path / "llama.trace"
    trace.write_text("".join(f"step={step} token={token}\n" for step, token in enumerate(expected)))
    result = cli_json("verify", path, "--tokenizer", tokenizer, "--trace", trace)
    assert (result["positions"], result["top1_agreement"]) == (64, 1.0)


def test_the_documented_stories15m_prompt_is_tokenized_as_llama2c_does():
    tokenizer = Tokenizer(llama2c.read_tokenizer(data_file("llama2c/tokenizer.bin")))
    assert tokenizer.encode("faraway", add_bos=False) == [2215, 21694]


@pytest.fixture(scope="module")
def alice(smollm2):
    text = data_file("text/alice.txt").read_text(encoding="utf-8-sig")[2000:6000]
    return Tokenizer(catalog.open_checkpoint(smollm2).vocabulary).encode(text)


def test_reference_is_within_1e_3_of_mlx_lm_on_smollm2(alice):
    from mlx_lm.utils import load_model as load_mlx_lm

    theirs, _ = load_mlx_lm(hub.download(smollm2_source.REPOSITORY, "model.safetensors").parent)
    theirs.set_dtype(mx.float32)
    config, weights = smollm2_source.read_source()
    tensors = {name: Tensor.of(name, np.array(array.astype(mx.float32))) for name, array in weights.items()}
    kernels = ReferenceKernels(config)
    ours = Model(kernels, load_weights(Checkpoint("smollm2", (), config, tensors), kernels))
    difference = np.abs(logits_of(ours, alice[:32], steps=2) - np.array(theirs(mx.array([alice[:32]]))[0])).max()
    print(f"largest difference from mlx-lm: {difference:.2e}")
    assert difference < 1e-3


@pytest.mark.parametrize(
    ("name", "needs", "positions", "limit"),
    [("cpu", "native", 256, 7e-3), ("mlx", None, 64, 1e-3), ("mlx", "gpu", 64, 1e-3)],
)
def test_mean_kl_on_real_q4_k_s_weights(request, real_q4_k_s, alice, name, needs, positions, limit):
    if needs:
        request.getfixturevalue(needs)
    tokens = alice[:positions]
    got = logits_of(load_model(real_q4_k_s, name), tokens, steps=positions // 2 if name == "cpu" else 2)
    divergence = verify.mean_kl(logits_of(load_model(real_q4_k_s, "reference"), tokens), got)
    print(f"mean KL of {name} ({needs}): {divergence:.2e}")
    assert divergence <= limit


def test_reference_gives_llama_cpps_64_greedy_ids_on_real_q4_k_s_weights(real_q4_k_s):
    """If each of llama.cpp's ids is our first choice after the ones before it, greedy decoding gives them all."""
    tokenizer = Tokenizer(catalog.open_checkpoint(real_q4_k_s).vocabulary)
    prompts = [tokenizer.encode(t) for t in ("Once upon a time", "def fibonacci(n):\n", "The Roman Empire was")]
    with oracles.llama_server(oracles.as_f32(real_q4_k_s)) as greedy:
        answers = [greedy(prompt, 64) for prompt in prompts]
    model = load_model(real_q4_k_s, "reference")
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer) == 64
        assert logits_of(model, prompt + answer[:-1])[len(prompt) - 1 :].argmax(axis=1).tolist() == answer
