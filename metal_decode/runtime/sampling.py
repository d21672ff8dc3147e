"""Sampling the next token: temperature, top-k, top-p, min-p, penalties, logit bias and grammar masks."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import cast

import mlx.core as mx
import numpy as np

from metal_decode.errors import InputError
from metal_decode.formats.checkpoint import Checkpoint

_log = logging.getLogger(__name__)
_EXTREME = 1e30  # Past this, and below its inverse, a sampler's float32 arithmetic would overflow or give 0.
_MAX_PENALTY = 1e6
PENALTY_WINDOW = 64  # Penalties apply to this many recent tokens, including the prompt's.
_ADVICE_KEYS = {
    "temp": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}

# Logits of shape (1, vocabulary) -> a token of shape (1,).
Sampler = Callable[[mx.array], mx.array]
# The tokens sampled so far -> a mask over the vocabulary of the tokens that may come next.
Allowed = Callable[[Sequence[int]], np.ndarray]


def greedy(logits: mx.array) -> mx.array:
    return mx.argmax(logits, axis=-1)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How the next token is chosen. A temperature of 0 is greedy; each filter and penalty is off at its default."""

    temp: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        in_range = 0 <= self.temp < float("inf") and self.top_k >= 0 and 0 < self.top_p <= 1 and 0 <= self.min_p <= 1
        if not in_range or not 0 <= (self.seed or 0) < 2**64:
            raise InputError(
                f"{self} is out of range; use temp, top-k and seed >= 0, 0 < top-p <= 1 and 0 <= min-p <= 1"
            )
        limit, additive = _MAX_PENALTY, (self.presence_penalty, self.frequency_penalty)
        if not (1 / limit <= self.repeat_penalty <= limit and all(abs(penalty) <= limit for penalty in additive)):
            raise InputError(f"a penalty is out of range; use a size up to {limit:,.0f}, and a repeat penalty above 0")


def advised(checkpoint: Checkpoint) -> Sampling:
    """Return the sampling that the model's file advises. Without a temperature, its filters apply at 1."""
    advice, known = checkpoint.advised_sampling, {}
    for key, value in advice.items():
        if key in _ADVICE_KEYS and isinstance(value, int | float):
            known[_ADVICE_KEYS[key]] = max(int(value), 0) if key == "top_k" else round(value, 6)
        elif value and (key, value) != ("penalty_last_n", PENALTY_WINDOW):
            _log.warning("The model advises general.sampling.%s, which metal-decode does not have.", key[:40])
    if not known:
        raise InputError(f"{checkpoint.name} advises no sampling settings; leave out --sampling, and give --temp")
    return Sampling(**{"temp": 1.0} | known)  # type: ignore[arg-type]


def warn_if_filters_unused(sampling: Sampling) -> None:
    if sampling.temp == 0 and (sampling.top_k or sampling.min_p or sampling.top_p < 1 or sampling.seed is not None):
        _log.warning("A temperature of 0 is greedy, so top-k, top-p, min-p and the seed have no effect. Raise it.")


def seeded(sampling: Sampling) -> Sampling:
    """Return `sampling` with a seed, drawn from MLX's global state if it needs one and has none."""
    if sampling.seed is not None or sampling.temp == 0:
        return sampling
    return replace(sampling, seed=cast(int, mx.random.randint(0, 2**31 - 1).item()))


def make_sampler(
    sampling: Sampling, prompt: Sequence[int], chosen: Sequence[int], bias: Mapping[int, float], allowed: Allowed | None
) -> Sampler:
    """Return a sampler for the tokens after `chosen`. With a seed, it continues the same random stream."""
    sampler = greedy if sampling.temp < 1 / _EXTREME else _random(sampling, len(chosen))
    if allowed:
        sampler = _masked(sampler, allowed, chosen)
    if (sampling.repeat_penalty, sampling.presence_penalty, sampling.frequency_penalty) != (1, 0, 0):
        sampler = _penalized(sampler, sampling, [*prompt[-PENALTY_WINDOW:], *chosen[-PENALTY_WINDOW:]])
    return _biased(sampler, bias) if bias else sampler


def _random(sampling: Sampling, first_index: int) -> Sampler:
    token_indices = count(first_index)

    def sampler(logits: mx.array) -> mx.array:
        key = np.random.SeedSequence(sampling.seed, spawn_key=[next(token_indices)]).generate_state(2)
        logprobs = _filtered(logits - mx.logsumexp(logits, axis=-1, keepdims=True), sampling)
        return mx.random.categorical(logprobs * (1 / min(sampling.temp, _EXTREME)), key=mx.array(key))

    return sampler


def _biased(inner: Sampler, bias: Mapping[int, float]) -> Sampler:
    tokens, amounts = mx.array([list(bias)]), mx.array([list(bias.values())], mx.float32)
    return lambda logits: inner(
        mx.put_along_axis(logits, tokens, mx.take_along_axis(logits, tokens, axis=1) + amounts, axis=1)
    )


def _penalized(inner: Sampler, sampling: Sampling, history: Sequence[int]) -> Sampler:
    """Apply llama.cpp's penalties. The recent tokens stay in a lazy array, so decode steps remain pipelined."""
    recent = mx.array([list(history[-PENALTY_WINDOW:])], mx.uint32)

    def sampler(logits: mx.array) -> mx.array:
        nonlocal recent
        scores, counts = mx.take_along_axis(logits, recent, axis=1), mx.equal(recent, recent.T).sum(axis=0)
        scores = mx.where(scores > 0, scores / sampling.repeat_penalty, scores * sampling.repeat_penalty)
        scores = scores - (counts * float(sampling.frequency_penalty) + sampling.presence_penalty)
        token = inner(mx.put_along_axis(logits, recent, scores, axis=1))
        recent = mx.concatenate([recent, token[None]], axis=1)[:, -PENALTY_WINDOW:]
        return token

    return sampler


def _masked(inner: Sampler, allowed: Allowed, chosen: Sequence[int]) -> Sampler:
    """Constrained decoding. The mask depends on the previous token, so each call waits for that token."""
    tokens, latest = list(chosen), list[mx.array]()

    def sampler(logits: mx.array) -> mx.array:
        tokens.extend(cast(int, token.item()) for token in latest)
        # An allowed token stays finite even if a logit bias bans it, because the grammar may allow nothing else.
        latest[:] = [inner(mx.where(mx.array(allowed(tokens)), mx.maximum(logits, -_EXTREME), -mx.inf))]
        return latest[0]

    return sampler


def _filtered(logprobs: mx.array, sampling: Sampling) -> mx.array:
    """Apply top-p, min-p and top-k, in mlx-lm's order. A dropped token gets -inf."""
    if sampling.top_p < 1:
        ascending = mx.sort(logprobs, axis=-1)
        probabilities = mx.exp(ascending)
        likelier = mx.cumsum(probabilities, axis=-1, reverse=True, inclusive=False)  # The mass of all likelier tokens.
        target_mass = max(sampling.top_p, 1 / _EXTREME) * (likelier[:, :1] + probabilities[:, :1])
        threshold = mx.take_along_axis(ascending, (likelier >= target_mass).sum(axis=-1, keepdims=True), axis=-1)
        logprobs = mx.where(logprobs < threshold, -mx.inf, logprobs)
    if sampling.min_p:
        threshold = logprobs.max(axis=-1, keepdims=True) + math.log(sampling.min_p)
        logprobs = mx.where(logprobs < threshold, -mx.inf, logprobs)
    if 0 < sampling.top_k < logprobs.shape[-1]:
        dropped = mx.argpartition(-logprobs, sampling.top_k - 1, axis=-1)[:, sampling.top_k :]
        logprobs = mx.put_along_axis(logprobs, dropped, mx.array(-mx.inf), axis=-1)
    return logprobs
