"""Checks of a kernel set that need no model file: they make small random ones."""

from collections.abc import Iterable

import numpy as np

from metal_decode.engine.check import PASSES, check_operations, measure
from metal_decode.errors import CheckError
from metal_decode.findings import Check
from metal_decode.formats.config import Config
from metal_decode.formats.synthetic import random_checkpoint
from metal_decode.kernels import apple
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.model import Model
from metal_decode.model.weights import load_weights
from metal_decode.runtime import steps

SMALL = Config(
    architecture="llama",
    width=256,
    ffn_width=256,
    layers=2,
    heads=4,
    kv_heads=2,
    head_size=64,
    vocab_size=131,
    context_length=64,
    norm_epsilon=1e-5,
    rope_base=10000.0,
)
_PROMPT_TOKENS, _WIDE_TOKENS, _STEPS, _CACHE_GROWTH = 10, 3, 4, 15  # The cache grows in the middle of the steps.


def mixed_type(name: str) -> str:
    """Types as a Q4_K_S file mixes them."""
    return "Q6_K" if name == "output.weight" else "Q5_K" if "attn_v" in name or "ffn_down" in name else "Q4_K"


def check_type(kernels: Kernels, kind: str, passes: tuple[int, ...] = PASSES) -> list[Check]:
    checkpoint = random_checkpoint(SMALL, lambda name: kind)
    return check_operations(checkpoint, kernels, load_weights(checkpoint, kernels), passes)


def check_steps(kernels: Kernels) -> Check:
    """Whole steps, in the form that decoding runs them, across a growth of the cache."""
    checkpoint = random_checkpoint(SMALL, mixed_type)
    model, exact = Model.load(checkpoint, kernels), Model.load(checkpoint, ReferenceKernels())
    tokens = np.random.default_rng(0).integers(0, SMALL.vocab_size, _PROMPT_TOKENS + _WIDE_TOKENS + _STEPS).tolist()
    expected, sequence = steps.prefill_logits(exact, exact.sequence(), tokens), model.sequence(_CACHE_GROWTH)
    try:
        with apple.exact_float32():
            prompt = steps.prefill_logits(model, sequence, tokens[:_PROMPT_TOKENS])
            wide = steps.prefill_logits(model, sequence, tokens[_PROMPT_TOKENS:-_STEPS])
            got = np.concatenate([prompt, wide, *steps.sync_steps(model, sequence, tokens[-_STEPS:])])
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
