"""Prefill, and the two step loops."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import cast

import mlx.core as mx
import numpy as np

from metal_decode.errors import CheckError, ContextError, InputError
from metal_decode.formats.config import Config
from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence
from metal_decode.runtime.sampling import Sampler
from metal_decode.runtime.timer import StepTimer
from metal_decode.utils.progress import Advance


def require_prompt(config: Config, tokens: Sequence[int]) -> None:
    if len(tokens) == 0:
        raise InputError("the prompt is empty, and this model starts with no BOS token; give some text")
    if len(tokens) > config.context_length:
        raise ContextError(
            f"the prompt has {len(tokens)} tokens and the model's context holds {config.context_length}; shorten it"
        )
    require_ids(config, tokens)


def require_ids(config: Config, tokens: Iterable[int]) -> None:
    for token in tokens:
        if not 0 <= token < config.vocab_size:
            raise InputError(
                f"token id {token} is outside the vocabulary of {config.vocab_size}; "
                f"use ids from 0 to {config.vocab_size - 1}"
            )


def finite(logits: mx.array | np.ndarray) -> np.ndarray:
    """The logits, once they are ready, without a copy."""
    if isinstance(logits, mx.array):
        mx.eval(logits)
    values = np.asarray(logits)
    # Either finds a NaN. They cost a step less than a ufunc does, whose code is by then out of the CPU's caches.
    if not (math.isfinite(values.item(values.argmax())) and math.isfinite(values.item(values.argmin()))):
        raise CheckError(
            "the logits are not finite, so the file is damaged or a value overflowed; "
            "if --kernels reference fails too, download the model again"
        )
    return values


def _passes(
    model: Model, sequence: TokenSequence, tokens: Sequence[int], all_logits: bool, advance: Advance | None = None
) -> Iterator[mx.array]:
    sequence.reserve(sequence.length + len(tokens))
    first, size = sequence.length, model.kernels.prefill_chunk
    marks = {mark - first for mark in sequence.snapshot_lengths if first < mark <= first + len(tokens)}
    for start, end in pairwise(sorted({0, *marks, len(tokens)})):
        for at in range(start, end, size):
            piece = tokens[at : min(at + size, end)]
            logits = model((sequence, piece), all_logits=all_logits)
            finite(logits)
            if advance:
                advance(len(piece))
            yield logits
        if end in marks:
            sequence.snapshot()


def prefill(model: Model, sequence: TokenSequence, tokens: Sequence[int], advance: Advance | None = None) -> mx.array:
    """Add tokens to the sequence in batches, and return the logits after the last."""
    return deque(_passes(model, sequence, tokens, False, advance), maxlen=1)[0]


def prefill_logits(model: Model, sequence: TokenSequence, tokens: Sequence[int]) -> np.ndarray:
    """The same, for the logits at every position."""
    return np.concatenate([np.asarray(logits) for logits in _passes(model, sequence, tokens, all_logits=True)])


def sync_steps(
    model: Model, sequence: TokenSequence, tokens: Sequence[int], timer: StepTimer | None = None, width: int = 1
) -> Iterator[np.ndarray]:
    """Feed given tokens `width` at a time. All of a pass's logits are ready before the next starts."""
    timer = timer or StepTimer(model.kernels)
    for start in range(0, len(tokens), width):
        logits = model((sequence, tokens[start : start + width]), all_logits=True)
        timer.built()
        mx.async_eval(logits)
        timer.submitted()
        mx.eval(logits)
        timer.finished()
        yield finite(logits)


def pipelined_steps(
    model: Model,
    sequence: TokenSequence,
    logits: mx.array,
    sampler: Sampler,
    count: int,
    timer: StepTimer | None = None,
) -> Iterator[int]:
    """Generate `count` tokens. The step that takes a token is queued before that token is read."""
    timer = timer or StepTimer(model.kernels)
    token = sampler(logits)
    mx.async_eval(token)
    for remaining in reversed(range(count)):
        current, its_logits = token, logits
        if remaining:
            logits = model((sequence, current))
            token = sampler(logits)
        timer.built()
        mx.async_eval(token)
        timer.submitted()
        value = cast(int, current.item())
        timer.finished()
        finite(its_logits)
        yield value
