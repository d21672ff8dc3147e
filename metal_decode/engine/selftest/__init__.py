"""The self-test: checks a kernel set against `reference` on tiny random models, so it needs no model file."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from metal_decode.engine.selftest import tiny_model
from metal_decode.engine.selftest.ops import check_operations, measure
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
    """Return the type that a Q4_K_S file gives to this tensor."""
    return "Q6_K" if name == "output.weight" else "Q5_K" if "attn_v" in name or "ffn_down" in name else "Q4_K"


def hybrid() -> Checkpoint:
    """Make a tiny model with the layers that have their own kernels: Gated DeltaNet, QK-norm and MoE."""
    ssm = {"conv_kernel": 4, "state_size": 64, "group_count": 2, "time_step_rank": 4, "inner_size": 256}
    keys = {f"ssm.{name}": value for name, value in ssm.items()}
    keys |= {"rope.dimension_sections": 8, "full_attention_interval": 2, "expert_count": 4, "expert_used_count": 1}
    config = replace(SMALL, architecture="qwen35moe")
    return random_checkpoint(config, mixed_type, tensor_map=tensor_map_of(config, keys=keys))


def check_type(kernels: Kernels, kind: str, passes: tuple[int, ...] = ()) -> list[Check]:
    checkpoint = random_checkpoint(SMALL, lambda name: kind)
    return check_operations(checkpoint, kernels, load_weights(checkpoint, kernels), passes)


def check_steps(kernels: Kernels, like: Checkpoint | None = None) -> Check:
    """Check a prefill and decode steps, run as generation runs them, on a tiny version of `like` or else of Llama.

    Along the way a token is rewound, the KV cache grows, and any sliding window's ring buffer wraps around.
    """
    checkpoint = tiny_model.of(like) if like else random_checkpoint(SMALL, mixed_type)
    model, reference = Model.load(checkpoint, kernels), Model.load(checkpoint, ReferenceKernels())
    specs = [attn.spec for attn in checkpoint.tensor_map.stateful_attention if isinstance(attn, Attention)]
    n_prompt = max((size - 2 for size in map(kernels.swa_cache_size, specs) if size), default=_PROMPT_TOKENS)
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, checkpoint.config.vocab_size, n_prompt + _WIDE_TOKENS + _STEPS).tolist()
    expected = decode_loop.prefill_logits(reference, reference.sequence(), tokens)[n_prompt - _PROMPT_TOKENS :]
    sequence = model.sequence(growth=len(tokens) - 2)
    try:
        with apple.exact_float32():
            prompt = decode_loop.prefill_logits(model, sequence, tokens[:n_prompt])[-_PROMPT_TOKENS:]
            wide = decode_loop.prefill_logits(model, sequence, [*tokens[n_prompt:-_STEPS], 0])[:-1]
            sequence.rewind(n_prompt + _WIDE_TOKENS)
            got = np.concatenate([prompt, wide, *decode_loop.sync_steps(model, sequence, tokens[-_STEPS:])])
    except CheckError:
        got = np.full_like(expected, np.nan)
    return measure("whole steps of a small model", got, expected, kernels.tolerance)


def require_passed(name: str, checks: Iterable[Check]) -> None:
    if bad := next((check for check in checks if not check.passed), None):
        problem = "is not finite" if bad.error is None else f"is off by {bad.error:.2g} (limit {bad.tolerance:g})"
        raise CheckError(f"the {name} kernels failed their check: {bad.name} {problem}")
