"""Choosing the next token."""

import importlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import mlx.core as mx
import numpy as np

from metal_decode.errors import InputError

_log = logging.getLogger(__name__)
_EXTREME = 1e30  # Past this, and below its inverse, a sampler's float32 arithmetic would overflow or give 0.

# Logits of shape (1, vocabulary) -> a token of shape (1,).
Sampler = Callable[[mx.array], mx.array]


def greedy(logits: mx.array) -> mx.array:
    return mx.argmax(logits, axis=-1)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How the next token is chosen. A temperature of 0 is greedy; each filter is off at its default."""

    temp: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        in_range = 0 <= self.temp < float("inf") and self.top_k >= 0 and 0 < self.top_p <= 1 and 0 <= self.min_p <= 1
        if not in_range or not 0 <= (self.seed or 0) < 2**64:
            raise InputError(
                f"{self} is out of range; temp, top-k and seed start at 0, and top-p (above 0) and min-p end at 1"
            )


def suppressing(sampler: Sampler, tokens: Sequence[int]) -> Sampler:
    """One that never chooses these."""
    if not tokens:
        return sampler

    @cache
    def barred(size: int) -> mx.array:
        return mx.array(np.isin(np.arange(size), tokens).tolist())

    return lambda logits: sampler(mx.where(barred(logits.shape[-1]), -mx.inf, logits))


def make_sampler(sampling: Sampling) -> Sampler:
    """It owns its random key. Without a seed, that is drawn from MLX's global state."""
    if sampling.temp == 0 and sampling != Sampling():
        _log.warning("A temperature of 0 is greedy, so top-k, top-p, min-p and the seed have no effect. Raise it.")
    if sampling.temp < 1 / _EXTREME:
        return greedy
    filters = sampling.top_k or sampling.min_p or sampling.top_p < 1
    if filters:
        importlib.import_module("mlx_lm.sample_utils")  # It takes seconds, so not within a step.
    key = (
        mx.random.randint(0, 2**31 - 1, (2,)).astype(mx.uint32)
        if sampling.seed is None
        else mx.random.key(sampling.seed)
    )

    def sampler(logits: mx.array) -> mx.array:
        nonlocal key
        key, own = mx.split(mx.random.split(key).reshape(-1), 2)
        kept = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        if filters:
            kept = _filtered(kept, sampling)
        return mx.random.categorical(kept * (1 / min(sampling.temp, _EXTREME)), key=own)

    return sampler


def _filtered(log_probabilities: mx.array, sampling: Sampling) -> mx.array:
    """mlx-lm's filters, in its order."""
    from mlx_lm import sample_utils

    with _compiled_only_on_gpu():
        if sampling.top_p < 1:
            log_probabilities = sample_utils.apply_top_p(log_probabilities, max(sampling.top_p, 1 / _EXTREME))
        if sampling.min_p:
            log_probabilities = sample_utils.apply_min_p(log_probabilities, sampling.min_p)
        if 0 < sampling.top_k < log_probabilities.shape[-1]:
            log_probabilities = sample_utils.apply_top_k(log_probabilities, sampling.top_k)
    return log_probabilities


@contextmanager
def _compiled_only_on_gpu() -> Iterator[None]:
    """mlx-lm compiles its samplers. On a CPU that runs g++ for about eight seconds, and gains nothing."""
    if mx.metal.is_available():
        yield
        return
    mx.disable_compile()
    try:
        yield
    finally:
        mx.enable_compile()
