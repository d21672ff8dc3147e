"""The model against llama2.c, mlx-lm and llama.cpp; and proof that these tests notice a wrong model."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from metal_decode import hub
from metal_decode.engine import kl
from metal_decode.formats import llama2c
from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.formats.models import tensor_map_of
from metal_decode.hub import convert
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.model import Model
from metal_decode.tokenizer import Tokenizer
from tests import oracles
from tests.models import SMOLLM2, TINY, write_llama2c
from tests.recorded import seeded
from tests.sets import greedy_ids, load_model, logits_of
from tests.support import cli, cli_json, data_file, relative_error, run_tool


def test_64_greedy_ids_equal_llama2c(kernel_set, stories, story_cases):
    assert greedy_ids(load_model(stories[0], kernel_set), [1], 64) == story_cases[0]["tokens"][:64]


@pytest.mark.slow
@pytest.mark.parametrize("index", range(3))
def test_prompt_ids_generated_ids_and_stop_equal_llama2c(stories, story_cases, index):
    case = story_cases[index]
    got = cli_json("generate", *stories, "-p", case["prompt"], "--kernels", "reference")
    assert [got[key] for key in ("prompt_tokens", "tokens", "stop")] == [
        case[key] for key in ("prompt_tokens", "tokens", "stop")
    ]


@pytest.mark.slow
def test_the_text_equals_llama2c(stories):
    text = cli("generate", *stories, "-T", "1", "-n", "200", "--kernels", "reference").stdout
    assert text.removesuffix("\n") == data_file("llama2c/stories260K.greedy200.txt").read_text().removesuffix("\n")


def test_greedy_ids_equal_llama_cpps_on_a_seeded_model(kernel_set, endless):
    for case in seeded.greedy_cases():
        assert len(set(case["tokens"][:24])) > 8
        assert greedy_ids(load_model(endless, kernel_set), case["prompt"], 24) == case["tokens"][:24]


class LiteralWidth(ReferenceKernels):
    def rms_norm(self, x, norm):
        return x * mx.rsqrt(mx.square(x).sum(axis=-1, keepdims=True) / 288 + norm.epsilon) * norm.weight


class LostFfnColumns(ReferenceKernels):
    def glu(self, x, mlp, route=None):
        hidden = super().glu(x, mlp)
        return hidden * (mx.arange(hidden.shape[1]) < 0.75 * hidden.shape[1])


class LiteralHeadSize(ReferenceKernels):
    def cache(self, spec):
        return super().cache(replace(spec, scale=48**-0.5))


class OtherPairing(ReferenceKernels):
    def rope(self, x, rope, at):
        return super().rope(x, replace(rope, neox=True), at)


@pytest.mark.parametrize("faulty", [LiteralWidth, LostFfnColumns, LiteralHeadSize, OtherPairing])
def test_the_greedy_ids_notice_a_wrong_model(endless, faulty):
    model, case = Model.load(hub.open_checkpoint(endless), faulty()), seeded.greedy_cases()[0]
    assert greedy_ids(model, case["prompt"], 24) != case["tokens"][:24]


def test_attention_scores_past_what_exp_can_hold_match_llama_cpp(kernel_set, tmp_path):
    tokens, expected = seeded.recorded(seeded.SHARP)
    got = seeded.sampled(logits_of(load_model(seeded.write(seeded.SHARP, tmp_path), kernel_set), tokens, steps=3))
    assert relative_error(got, expected) < (1e-4 if kernel_set == "reference" else 3e-2)


@pytest.mark.slow
@pytest.mark.parametrize("shared_classifier", [True, False])
def test_stories15m_layout_matches_llama_cpp(tmp_path, shared_classifier):
    config = replace(
        TINY, hidden_size=288, intermediate_size=768, layers=6, heads=6, kv_heads=6, head_dim=48, vocab_size=32000
    )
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
    return Tokenizer(hub.open_checkpoint(smollm2).vocabulary).encode(text)


@pytest.mark.slow
def test_reference_is_within_1e_3_of_mlx_lm_on_smollm2(alice):
    from mlx_lm.utils import load_model as load_mlx_lm

    theirs, _ = load_mlx_lm(SMOLLM2.file("model.safetensors").parent)
    theirs.set_dtype(mx.float32)
    config, weights = convert.read(SMOLLM2)
    tensors = {name: Tensor.of(name, np.array(array.astype(mx.float32))) for name, array in weights.items()}
    ours = Model.load(Checkpoint("smollm2", (), config, tensor_map_of(config, tied=True), tensors), ReferenceKernels())
    difference = np.abs(logits_of(ours, alice[:32], steps=2) - np.array(theirs(mx.array([alice[:32]]))[0])).max()
    print(f"largest difference from mlx-lm: {difference:.2e}")
    assert difference < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "needs", "positions", "limit"),
    [("cpu", "native", 256, 7e-3), ("mlx", None, 64, 1e-3), ("mlx", "gpu", 64, 1e-3)],
)
def test_mean_kl_on_real_q4_k_s_weights(request, real_q4_k_s, alice, name, needs, positions, limit):
    if needs:
        request.getfixturevalue(needs)
    tokens = alice[:positions]
    got = logits_of(load_model(real_q4_k_s, name), tokens, steps=positions // 2 if name == "cpu" else 2)
    divergence = kl.mean_kl(logits_of(load_model(real_q4_k_s, "reference"), tokens), got)
    print(f"mean KL of {name} ({needs}): {divergence:.2e}")
    assert divergence <= limit


@pytest.mark.slow
def test_reference_gives_llama_cpps_64_greedy_ids_on_real_q4_k_s_weights(real_q4_k_s):
    """If each of llama.cpp's ids is our first choice after the ones before it, greedy decoding gives them all."""
    tokenizer = Tokenizer(hub.open_checkpoint(real_q4_k_s).vocabulary)
    prompts = [tokenizer.encode(t) for t in ("Once upon a time", "def fibonacci(n):\n", "The Roman Empire was")]
    with oracles.llama_server(oracles.as_f32(real_q4_k_s)) as greedy:
        answers = [greedy(prompt, 64) for prompt in prompts]
    model = load_model(real_q4_k_s, "reference")
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer) == 64
        assert logits_of(model, prompt + answer[:-1])[len(prompt) - 1 :].argmax(axis=1).tolist() == answer
