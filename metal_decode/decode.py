"""Prefill, the two step loops, their timing, and sampling."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import mlx.core as mx
import numpy as np

from metal_decode.errors import CheckError, InputError
from metal_decode.formats.checkpoint import Config
from metal_decode.kernels.base import Kernels
from metal_decode.model import Cache, Model
from metal_decode.results.record import Step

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


def make_sampler(sampling: Sampling, vocab_size: int) -> Sampler:
    if sampling.temp == 0 and sampling != Sampling():
        _log.warning("A temperature of 0 is greedy, so top-k, top-p, min-p and the seed have no effect. Raise it.")
    if sampling.temp < 1 / _EXTREME:
        return greedy
    from mlx_lm import sample_utils  # Importing it takes seconds.

    if sampling.seed is not None:
        mx.random.seed(sampling.seed)
    top_k = sampling.top_k if sampling.top_k < vocab_size else 0
    sample = sample_utils.make_sampler(
        min(sampling.temp, _EXTREME), top_p=max(sampling.top_p, 1 / _EXTREME), min_p=sampling.min_p, top_k=top_k
    )

    def sampler(logits: mx.array) -> mx.array:
        with _compiled_only_on_gpu():
            return sample(logits - mx.logsumexp(logits, axis=-1, keepdims=True))

    return sampler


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


class StepTimer:
    """Cuts time into steps with no gaps between them: whatever the host does counts towards the next build."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.steps: list[Step] = []
        self._busy_ns = self._kernels.busy_ns()
        self._cpu_ns = time.thread_time_ns()
        self._start_ns = self._built_ns = self._submitted_ns = time.perf_counter_ns()

    def built(self) -> None:
        self._built_ns = time.perf_counter_ns()

    def submitted(self) -> None:
        self._submitted_ns = time.perf_counter_ns()

    def finished(self) -> None:
        now_ns, busy_ns, cpu_ns = time.perf_counter_ns(), self._kernels.busy_ns(), time.thread_time_ns()
        step = Step(
            build_ns=self._built_ns - self._start_ns,
            submit_ns=self._submitted_ns - self._built_ns,
            wait_ns=now_ns - self._submitted_ns,
            host_cpu_ns=cpu_ns - self._cpu_ns,
            kernel_ns=None if busy_ns is None or self._busy_ns is None else busy_ns - self._busy_ns,
        )
        self.steps.append(step)
        self._start_ns, self._busy_ns, self._cpu_ns = now_ns, busy_ns, cpu_ns


def require_prompt(config: Config, tokens: Sequence[int]) -> None:
    if len(tokens) == 0:
        raise InputError("the prompt is empty, and this model starts with no BOS token; give some text")
    if len(tokens) > config.context_length:
        raise InputError(
            f"the prompt has {len(tokens)} tokens and the model's context holds {config.context_length}; shorten it"
        )
    for token in tokens:
        if not 0 <= token < config.vocab_size:
            raise InputError(
                f"token id {token} is outside the vocabulary of {config.vocab_size}; "
                f"use ids from 0 to {config.vocab_size - 1}"
            )


def finite(logits: mx.array) -> np.ndarray:
    """The logits, once they are ready, without a copy."""
    mx.eval(logits)
    values = np.asarray(logits)
    if not np.isfinite(values).all():
        raise CheckError(
            "the logits are not finite, so the file is damaged or a value overflowed; "
            "if --kernels reference fails too, download the model again"
        )
    return values


def _checked(model: Model, logits: mx.array) -> np.ndarray:
    mx.eval(logits)
    for file in model.weights.files:
        file.require_intact()
    return finite(logits)


def passes(model: Model, cache: Cache, tokens: Sequence[int], every_position: bool) -> Iterator[mx.array]:
    cache.reserve(cache.length + len(tokens))
    size = model.kernels.prefill_tokens
    for start in range(0, len(tokens), size):
        logits = model(mx.array(list(tokens[start : start + size]), mx.uint32), cache, every_position)
        _checked(model, logits)
        yield logits


def prefill(model: Model, cache: Cache, tokens: Sequence[int]) -> mx.array:
    """Add tokens to the cache in batches, and return the logits after the last."""
    return deque(passes(model, cache, tokens, every_position=False), maxlen=1)[0]


def prefill_logits(model: Model, cache: Cache, tokens: Sequence[int]) -> np.ndarray:
    """The same, for the logits at every position."""
    return np.concatenate([np.asarray(logits) for logits in passes(model, cache, tokens, every_position=True)])


def sync_steps(
    model: Model, cache: Cache, tokens: Sequence[int], timer: StepTimer | None = None
) -> Iterator[np.ndarray]:
    """Feed given tokens one at a time. Each step's logits are ready before the next step starts."""
    timer = timer or StepTimer(model.kernels)
    for token in tokens:
        logits = model(mx.array([token], mx.uint32), cache)
        timer.built()
        mx.async_eval(logits)
        timer.submitted()
        mx.eval(logits)
        timer.finished()
        yield _checked(model, logits)


def pipelined_steps(
    model: Model, cache: Cache, logits: mx.array, sampler: Sampler, count: int, timer: StepTimer | None = None
) -> Iterator[int]:
    """Generate `count` tokens. The step that takes a token is queued before that token is read."""
    timer = timer or StepTimer(model.kernels)
    token = sampler(logits)
    mx.async_eval(token)
    for remaining in reversed(range(count)):
        current, its_logits = token, logits
        if remaining:
            logits = model(current, cache)
            token = sampler(logits)
        timer.built()
        mx.async_eval(token)
        timer.submitted()
        value = cast(int, current.item())
        timer.finished()
        _checked(model, its_logits)
        yield value
