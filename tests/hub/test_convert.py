"""Safetensors models, which mlx-lm and `tokenizers` make here and then judge."""

import importlib
import json

import mlx.core as mx
import numpy as np
import pytest
import tokenizers
from mlx.utils import tree_flatten
from tokenizers import normalizers, pre_tokenizers, processors, trainers

import metal_decode
from metal_decode import hub
from metal_decode.hub import convert
from metal_decode.hub.source import SafetensorsModel
from metal_decode.runtime.sampling import Sampling, advised
from tests.sets import load_model, logits_of
from tests.support import cli_json, refusal, relative_error

pytestmark = pytest.mark.usefixtures("empty_cache")

CONFIG = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 420}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128, "rms_norm_eps": 1e-5}
CONFIG |= {"rope_theta": 500.0, "tie_word_embeddings": False, "eos_token_id": [1, 2], "bos_token_id": 0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
GRANITE = {"model_type": "granite", "embedding_multiplier": 3.0, "attention_multiplier": 0.1, "logits_scaling": 4.0}
GRANITE |= {"residual_multiplier": 0.3, "attention_bias": False, "mlp_bias": False}
GRANITE_4 = GRANITE | {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2}
GRANITE_4 |= {"position_embedding_type": "rope", "shared_intermediate_size": 96, "num_local_experts": 0}
TEXT = "The lighthouse stood at the end of 12345 piers; she'd climb them (twice!) each évening.\n\n  Then the rest."
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def write_source(folder, shards=1, **changes):
    config = CONFIG | changes
    family = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    model = family.Model(family.ModelArgs.from_dict(config))
    model.apply(lambda array: array * (3 if array.ndim == 2 else mx.random.uniform(0.5, 1.5, array.shape)))
    arrays = dict(tree_flatten(model.parameters()))
    for up in [name for name in arrays if name.endswith("up_proj.weight") and "granitemoe" in config["model_type"]]:
        gate, down = (arrays.pop(up.replace("up_proj", part)) for part in ("gate_proj", "down_proj"))
        stem = up.removesuffix("up_proj.weight").replace("switch_mlp.", "").replace(".mlp.", ".shared_mlp.")
        arrays[f"{stem}input_linear.weight"] = mx.concatenate([gate, arrays.pop(up)], -2)  # As IBM stores them.
        arrays[f"{stem}output_linear.weight"] = down
    arrays = list(arrays.items())
    names = [f"model-{index}.safetensors" for index in range(shards)] if shards > 1 else ["model.safetensors"]
    folder.mkdir(exist_ok=True)
    for index, name in enumerate(names):
        mx.save_safetensors(str(folder / name), dict(arrays[index::shards]))
    weight_map = {key: names[index % shards] for index, (key, _) in enumerate(arrays)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize(
    "changes",
    [
        {"shards": 3},
        {"tie_word_embeddings": True, "attention_bias": False, "head_dim": 32},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"model_type": "qwen2", "intermediate_size": 100},
        {"model_type": "qwen3", "head_dim": 32},
        GRANITE,
        GRANITE | {"model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 2},
        GRANITE_4,
        GRANITE_4 | {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 64},
    ],
    ids=[
        "shards",
        "tied",
        "llama 3",
        "linear",
        "qwen2",
        "qwen3",
        "granite",
        "granitemoe",
        "granite 4",
        "shared expert",
    ],
)
def test_a_converted_model_gives_mlx_lms_logits(tmp_path, changes):
    theirs, tokens = write_source(tmp_path / "model", **changes), list(range(5, 29))
    expected = np.array(theirs(mx.array([tokens]))[0])
    convert.write(SafetensorsModel(tmp_path / "model"), tmp_path / "f16.gguf", "F16")
    assert relative_error(logits_of(load_model(tmp_path / "f16.gguf", "reference"), tokens), expected) < 5e-3
    assert relative_error(metal_decode.load(tmp_path / "model", kernels="reference").logits(tokens), expected) < 1e-1


def trained_tokenizer(kind):
    special, pieces = ["<|begin|>", "<|stop|>", "<|halt|>"], kind == "pieces"
    model = tokenizers.models.BPE(byte_fallback=pieces, ignore_merges=kind == "llama-bpe")
    tokenizer, alphabet = tokenizers.Tokenizer(model), (pre_tokenizers.ByteLevel.alphabet() if not pieces else [])
    if pieces:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "smollm":
        parts = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(parts)
    else:
        pattern = WORDS.replace("DIGITS", {"llama-bpe": "{1,3}", "qwen2": "", "unknown": "{1,2}"}[kind])
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"), to_bytes]
        )
    size = 70 if pieces else 300
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    if kind in ("pieces", "llama-bpe"):
        tokenizer.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 0)])
    return tokenizer


@pytest.mark.parametrize("kind", ["smollm", "qwen2", "llama-bpe", "pieces"])
def test_a_converted_vocabulary_gives_the_publishers_ids(tmp_path, kind):
    write_source(tmp_path / "model")
    (theirs := trained_tokenizer(kind)).save(str(tmp_path / "model/tokenizer.json"))
    (tmp_path / "model/chat_template.jinja").write_text("{{ messages[0].content }}")
    assert cli_json("tokenize", tmp_path / "model", TEXT) == theirs.encode(TEXT).ids
    checkpoint = hub.describe(tmp_path / "model")
    assert (checkpoint.end_tokens, checkpoint.vocabulary.pre_tokenizer or "pieces") == ({1, 2}, kind)
    assert checkpoint.vocabulary.chat_template == "{{ messages[0].content }}"


def test_an_unknown_pre_tokenizer_is_not_guessed(tmp_path):
    write_source(tmp_path / "model")
    trained_tokenizer("unknown").save(str(tmp_path / "model/tokenizer.json"))
    assert "pre-tokenizer unknown" in refusal("tokenize", tmp_path / "model", "a")


def test_a_folder_is_converted_once_and_again_when_it_changes(tmp_path, empty_cache):
    write_source(tmp_path / "model")
    first = hub.resolve(tmp_path / "model")
    assert hub.resolve(tmp_path / "model").stat().st_ino == first.stat().st_ino
    write_source(tmp_path / "model", num_hidden_layers=1)
    facts = cli_json("inspect", tmp_path / "model")
    assert (facts["name"], facts["layers"], len(list(empty_cache.glob("*.gguf")))) == ("model-Q8_0", 1, 1)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma"}, "model type gemma"),
        (GRANITE_4 | {"layer_types": ["attention", "mamba"]}, "model type granitemoehybrid"),
        ({"quantization": {"bits": 4}}, "quantized already"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "RoPE scaling yarn"),
        ({"model_type": "mistral", "sliding_window": 8}, "sliding window"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"num_hidden_layers": 3}, "blk.2.attn_k.weight is missing"),
        ({"num_hidden_layers": 10**9}, "out of range"),
        ({"intermediate_size": 32}, "misshapen"),
        ({"hidden_size": None}, "cannot be read"),
    ],
)
def test_a_model_that_we_would_misread_is_refused(tmp_path, empty_cache, changes, named):
    write_source(tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps(CONFIG | changes))
    assert named in refusal("inspect", tmp_path / "model")
    assert not list(empty_cache.glob("*.gguf"))


def test_a_cut_off_safetensors_file_is_refused(tmp_path):
    write_source(tmp_path / "model")
    path = tmp_path / "model/model.safetensors"
    path.write_bytes(path.read_bytes()[:-999])
    assert "damaged" in refusal("inspect", tmp_path / "model")


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC(), normalizers.Sequence([normalizers.NFKC()])])
@pytest.mark.parametrize("kind", ["qwen2", "smollm"])
def test_a_converted_vocabulary_normalizes_as_its_publisher_does(tmp_path, kind, normalizer):
    write_source(tmp_path / "model")
    theirs, text = trained_tokenizer(kind), "each e\u0301vening \ufb01"
    theirs.normalizer = normalizer
    theirs.save(str(tmp_path / "model/tokenizer.json"))
    assert cli_json("tokenize", tmp_path / "model", text) == theirs.encode(text).ids


def test_another_normalizer_is_not_dropped(tmp_path):
    write_source(tmp_path / "model")
    (theirs := trained_tokenizer("qwen2")).normalizer = normalizers.Lowercase()
    theirs.save(str(tmp_path / "model/tokenizer.json"))
    assert "normalizer Lowercase" in refusal("tokenize", tmp_path / "model", "A")


def test_every_end_token_and_the_templates_that_transformers_uses_are_kept(tmp_path):
    write_source(folder := tmp_path / "model")
    trained_tokenizer("smollm").save(str(folder / "tokenizer.json"))
    named = [{"name": name, "template": f"{{{{ '{name}' }}}}"} for name in ("tool_use", "default")]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7, 8, 9]}))
    checkpoint = hub.describe(folder)
    assert checkpoint.end_tokens == {1, 2, 7, 8, 9}
    assert [checkpoint.vocabulary.tool_template, checkpoint.vocabulary.chat_template] == [n["template"] for n in named]
    (folder / "chat_template.jinja").write_text("{{ 'new' }}", "utf-8-sig")
    assert hub.describe(folder).vocabulary.chat_template == "{{ 'new' }}"


def test_a_conversion_keeps_the_publishers_sampling_settings(tmp_path):
    write_source(tmp_path)
    qwen = {"do_sample": True, "repetition_penalty": 1.1, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": None}
    (tmp_path / "generation_config.json").write_text(json.dumps(qwen))
    assert advised(hub.describe(tmp_path)) == Sampling(temp=0.7, top_k=20, top_p=0.8, repeat_penalty=1.1)


def test_weights_that_are_not_finite_are_named(tmp_path):
    write_source(tmp_path / "model")
    path = tmp_path / "model/model.safetensors"
    path.write_bytes(path.read_bytes()[:-64] + b"\xff" * 64)
    assert "not finite" in refusal("models", "pull", tmp_path / "model")


def test_a_conversion_by_an_earlier_converter_is_made_again(tmp_path, monkeypatch):
    write_source(tmp_path / "model")
    written, write = [], convert.write
    monkeypatch.setattr(convert, "write", lambda *given: written.append(write(*given)))
    for version in (0, 1, 1):
        monkeypatch.setattr(hub, "_CONVERTER_VERSION", version)
        hub.resolve(tmp_path / "model")
    assert len(written) == 2
