"""Each family gives llama.cpp's logits, or for Gemma mlx-lm's, on every set; and each of its features matters."""

from dataclasses import fields, is_dataclass, replace
from functools import cache

import numpy as np
import pytest

from metal_decode import engine, hub
from metal_decode.engine import selftest
from metal_decode.formats.layers import (
    Attention,
    AttentionSpec,
    Gemma4Extras,
    Mlp,
    MlpBlock,
    Network,
    OutProj,
    Rope,
    Router,
)
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.model import Model
from metal_decode.runtime import decode_loop
from tests import families
from tests.recorded import gemma, seeded
from tests.sets import FACTORIES, TOLERANCES, load_model, logits_of
from tests.support import relative_error


@cache
def expected(name):
    tokens, logits = seeded.recorded(name)
    if name not in gemma.SETTINGS:
        return tokens, logits
    theirs = seeded.sampled(gemma.logits(name, tokens))
    assert np.abs(theirs - logits).max() < 1e-2, "the two oracles run the same model"
    return tokens, theirs


def logits(model, tokens):
    """A prompt, a wide pass and steps, past a window's end and across two growths of the cache."""
    sequence = model.sequence(growth=9)
    assert len(tokens) > 3 * families.WINDOW
    passes = [decode_loop.prefill_logits(model, sequence, part) for part in (tokens[:9], tokens[9:13])]
    return seeded.sampled(np.concatenate([*passes, *decode_loop.sync_steps(model, sequence, tokens[13:])]))


@pytest.mark.parametrize("name", families.FAMILIES)
def test_reference_is_within_1e_3_of_the_oracle(name, tmp_path):
    tokens, right = expected(name)
    assert np.abs(logits(load_model(seeded.write(name, tmp_path), "reference"), tokens) - right).max() < 1e-3


@pytest.mark.parametrize("name", families.MAIN)
def test_each_fast_set_gives_the_oracles_logits(fast_set, name, tmp_path):
    tokens, right = expected(name)
    assert (
        relative_error(logits(load_model(seeded.write(name, tmp_path), fast_set), tokens), right) < TOLERANCES[fast_set]
    )


@pytest.mark.slow(except_ids="^(cpu|mlx)-(?!gpu)")
@pytest.mark.parametrize("name", families.MAIN)
def test_each_fast_set_passes_its_checks_on_quantized_weights(fast_set, name, tmp_path):
    checkpoint = hub.open_checkpoint(families.write(name, tmp_path / "m.gguf", "Q8_0"))
    loaded = engine.Engine(checkpoint, Model.load(checkpoint, FACTORIES[fast_set]()), ())
    assert max(check.error for check in loaded.self_test()) < TOLERANCES[fast_set]
    if fast_set == "metal":
        assert ("unfused" in loaded.detail) == (name in ("phi3 long", "llama with every bias"))


@pytest.mark.parametrize("name", ["gemma4", "qwen35moe", "gpt-oss"])
def test_a_prompts_last_logits_are_the_same_when_only_they_are_asked_for(kernel_set, name, tmp_path):
    model, tokens = load_model(seeded.write(name, tmp_path), kernel_set), expected(name)[0]
    last = model((model.sequence(), tokens), (model.sequence(), tokens[:11]))
    assert relative_error(seeded.sampled(np.array(last)), expected(name)[1][[-1, 10]]) < TOLERANCES[kernel_set]


def without(part, kind, changes):
    if isinstance(part, tuple):
        return tuple(without(item, kind, changes) for item in part)
    if not is_dataclass(part):
        return part
    part = replace(part, **{field.name: without(getattr(part, field.name), kind, changes) for field in fields(part)})
    return replace(part, **changes) if isinstance(part, kind) else part


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("qwen3moe", Router, {"top_k": 3}),
        ("qwen35moe", Mlp, {"shared_expert_gate": None}),
        ("gemma3", AttentionSpec, {"window": None}),
        ("gemma3", AttentionSpec, {"window": families.WINDOW + 1}),
        ("gemma3", OutProj, {"norm": None}),
        ("gemma3", Mlp, {"activation": "silu"}),
        ("gemma3", Network, {"embed_scale": 1.0}),
        ("gemma3 27b", AttentionSpec, {"scale": 8**-0.5}),
        ("gemma4", AttentionSpec, {"value_epsilon": None}),
        ("gemma4", Gemma4Extras, {"per_layer_input": None}),
        ("gemma4", Gemma4Extras, {"output_scale": None}),
        ("gemma4", Network, {"logit_softcap": None}),
        ("gemma4 with experts", Router, {"logit_scale": 1.0}),
        ("gemma4 with experts", Router, {"scales": None}),
        ("gemma4 with experts", MlpBlock, {"post_norm": None}),
        ("gpt-oss", Attention, {"sinks": None}),
        ("gpt-oss", Router, {"bias": None}),
        ("gpt-oss", Mlp, {"activation": "gelu"}),
        *((name, kind, {"bias": None}) for name in ("gpt-oss", "llama with every bias") for kind in (Mlp, OutProj)),
        *((name, Rope, {"attn_factor": 1.0}) for name in ("llama with yarn", "mistral3", "phi3 short")),
        ("mistral3", AttentionSpec, {"query_scale_by_position": None}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else getattr(value, "__name__", None),
)
def test_the_oracle_notices_a_missing_feature(name, kind, changes, tmp_path):
    (tokens, right), checkpoint = expected(name), hub.open_checkpoint(seeded.write(name, tmp_path))
    model = Model.load(
        replace(checkpoint, tensor_map=without(checkpoint.tensor_map, kind, changes)), ReferenceKernels()
    )
    assert np.abs(seeded.sampled(logits_of(model, tokens)) - right).max() > 1e-2


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen35", {"rope.dimension_count": 32}),
        ("qwen35 with still pairs", {"rope.dimension_sections": [2, 1, 1, 0]}),
        ("gemma3", {"rope.freq_base_swa": 100.0}),
        ("gemma3", {"rope.scaling.factor": None}),
        ("qwen3 with yarn", {"rope.scaling.type": "linear"}),
        ("qwen3 with yarn", {"rope.scaling.original_context_length": None}),
        *(("mistral3", {f"rope.scaling.yarn_{key}": None}) for key in ("beta_slow", "log_multiplier")),
        ("phi3 long", {"context_length": 128}),
        *(("granite", {key: None}) for key in ("embedding_scale", "attention.scale", "residual_scale")),
        ("granite", {"logit_scale": 1.0}),
        ("granite", {"attention.layer_norm_rms_epsilon": 0.01 * 0.25**2}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_the_oracle_notices_a_key_that_is_not_heeded(name, keys, tmp_path):
    (tokens, right), model = (
        expected(name),
        load_model(families.write(name, tmp_path / "m.gguf", keys=keys), "reference"),
    )
    assert np.abs(seeded.sampled(logits_of(model, tokens)) - right).max() > 1e-2


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("gemma3", AttentionSpec, {"window": None}),
        ("gemma4", Gemma4Extras, {"output_scale": None}),
        ("gemma4", Gemma4Extras, {"per_layer_input": None}),
        ("gemma4", Network, {"logit_softcap": None}),
        ("gemma4 with experts", MlpBlock, {"post_norm": None}),
        ("qwen35moe", Mlp, {"shared_expert_gate": None}),
        ("mistral3", AttentionSpec, {"query_scale_by_position": None}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else getattr(value, "__name__", None),
)
def test_the_check_before_timing_runs_the_models_own_kinds_of_layer(native, name, kind, changes, tmp_path, monkeypatch):
    checkpoint, load = hub.open_checkpoint(families.write(name, tmp_path / "m.gguf", "Q8_0")), Model.load

    def faulty(small, kernels):
        return load(
            replace(small, tensor_map=without(small.tensor_map, kind, changes)) if kernels.name == "cpu" else small,
            kernels,
        )

    monkeypatch.setattr(Model, "load", faulty)
    assert not selftest.check_steps(FACTORIES["cpu"](), checkpoint).passed
    assert selftest.check_steps(FACTORIES["cpu"]()).passed
