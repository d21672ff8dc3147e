"""Checks of a kernel set that need no model file: they make small random ones."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from metal_decode.engine.selftest import tiny_model
from metal_decode.engine.selftest.ops import PASSES, check_operations, measure
from metal_decode.errors import CheckError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.config import Config
from metal_decode.formats.layers import Attention
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.synthetic import random_checkpoint
from metal_decode.kernels import apple
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.model import Model
from metal_decode.model.weights import load_weights
from metal_decode.runtime import decode_loop
from metal_decode.utils.diagnostics import Check

SMALL = Config(
    architecture="llama",
    hidden_size=256,
    intermediate_size=256,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=64,
    vocab_size=131,
    context_length=64,
    norm_epsilon=1e-5,
    rope_base=10000.0,
)
_PROMPT_TOKENS, _WIDE_TOKENS, _STEPS = 10, 3, 4


def mixed_type(name: str) -> str:
    """Types as a Q4_K_S file mixes them."""
    return "Q6_K" if name == "output.weight" else "Q5_K" if "attn_v" in name or "ffn_down" in name else "Q4_K"


def hybrid() -> Checkpoint:
    """With the kinds of layer that have kernels of their own: a delta net, normed heads and experts."""
    keys = {
        "ssm.conv_kernel": 4,
        "ssm.state_size": 64,
        "ssm.group_count": 2,
        "ssm.time_step_rank": 4,
        "ssm.inner_size": 256,
    }
    keys |= {"rope.dimension_sections": 8, "full_attention_interval": 2, "expert_count": 4, "expert_used_count": 1}
    config = replace(SMALL, architecture="qwen35moe")
    return random_checkpoint(config, mixed_type, tensor_map=tensor_map_of(config, keys=keys))


def check_type(kernels: Kernels, kind: str, passes: tuple[int, ...] = PASSES) -> list[Check]:
    checkpoint = random_checkpoint(SMALL, lambda name: kind)
    return check_operations(checkpoint, kernels, load_weights(checkpoint, kernels), passes)


def check_steps(kernels: Kernels, like: Checkpoint | None = None) -> Check:
    """Whole steps, in the form that decoding runs them, through a model's own kinds of layer, or else Llama's.

    On the way a token is taken back, the cache grows, and any window's ring wraps around.
    """
    checkpoint = tiny_model.of(like) if like else random_checkpoint(SMALL, mixed_type)
    model, exact = Model.load(checkpoint, kernels), Model.load(checkpoint, ReferenceKernels())
    rings = (
        kernels.swa_cache_size(attn.spec)
        for attn in checkpoint.tensor_map.stateful_attention
        if isinstance(attn, Attention)
    )
    first = max((ring - 2 for ring in rings if ring), default=_PROMPT_TOKENS)
    tokens = np.random.default_rng(0).integers(0, checkpoint.config.vocab_size, first + _WIDE_TOKENS + _STEPS).tolist()
    expected = decode_loop.prefill_logits(exact, exact.sequence(), tokens)[first - _PROMPT_TOKENS :]
    sequence = model.sequence(growth=len(tokens) - 2)
    try:
        with apple.exact_float32():
            prompt = decode_loop.prefill_logits(model, sequence, tokens[:first])[-_PROMPT_TOKENS:]
            wide = decode_loop.prefill_logits(model, sequence, [*tokens[first:-_STEPS], 0])[:-1]
            sequence.rewind(first + _WIDE_TOKENS)
            got = np.concatenate([prompt, wide, *decode_loop.sync_steps(model, sequence, tokens[-_STEPS:])])
    except CheckError:
        got = np.full_like(expected, np.nan)
    return measure("whole steps of a small model", got, expected, kernels.tolerance)


def require_passed(name: str, checks: Iterable[Check]) -> None:
    for check in checks:
        if not check.passed:
            found = (
                "is not finite" if check.error is None else f"is off by {check.error:.2g} (limit {check.tolerance:g})"
            )
            raise CheckError(f"the {name} kernels failed their check: {check.name} {found}")
