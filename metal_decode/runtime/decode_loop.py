"""Chunked prefill, and the decode loops of the sync and pipelined modes."""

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
    if len(tokens) > (limit := config.context_length):
        raise ContextError.of(f"{len(tokens)} tokens", limit)
    require_ids(config, tokens)


def require_ids(config: Config, tokens: Iterable[int]) -> None:
    size = config.vocab_size
    for token in tokens:
        if not 0 <= token < size:
            raise InputError(f"token id {token} is outside the vocabulary of {size}; use ids from 0 to {size - 1}")


def require_finite(logits: mx.array | np.ndarray) -> np.ndarray:
    """Wait for the logits, check that they are finite, and return them as a NumPy view."""
    if isinstance(logits, mx.array):
        mx.eval(logits)
    values = np.asarray(logits)
    # argmax and argmin both find a NaN. They are cheaper than a ufunc, whose code is cache-cold after a step.
    if not (math.isfinite(values.item(values.argmax())) and math.isfinite(values.item(values.argmin()))):
        raise CheckError(
            "the logits are not finite, so the file is damaged or a value overflowed; "
            "if --kernels reference fails too, download the model again"
        )
    return values


def _run_chunks(
    model: Model, sequence: TokenSequence, tokens: Sequence[int], all_logits: bool, advance: Advance | None = None
) -> Iterator[mx.array]:
    sequence.reserve(sequence.length + len(tokens))
    first, size = sequence.length, model.kernels.prefill_chunk
    snapshot_offsets = {n - first for n in sequence.snapshot_lengths if first < n <= first + len(tokens)}
    for start, end in pairwise(sorted({0, *snapshot_offsets, len(tokens)})):
        for offset in range(start, end, size):
            chunk = tokens[offset : min(offset + size, end)]
            logits = model((sequence, chunk), all_logits=all_logits)
            require_finite(logits)
            if advance:
                advance(len(chunk))
            yield logits
        if end in snapshot_offsets:
            sequence.snapshot()


def prefill(model: Model, sequence: TokenSequence, tokens: Sequence[int], advance: Advance | None = None) -> mx.array:
    """Append tokens to the sequence in chunks, and return the logits of the last token."""
    return deque(_run_chunks(model, sequence, tokens, False, advance), maxlen=1)[0]


def prefill_logits(model: Model, sequence: TokenSequence, tokens: Sequence[int]) -> np.ndarray:
    """Append tokens to the sequence in chunks, and return the logits at every position."""
    return np.concatenate([np.asarray(logits) for logits in _run_chunks(model, sequence, tokens, all_logits=True)])


def sync_steps(
    model: Model,
    sequence: TokenSequence,
    tokens: Sequence[int],
    timer: StepTimer | None = None,
    width: int = 1,
    all_logits: bool = True,
) -> Iterator[np.ndarray]:
    """Feed `tokens`, `width` at a time. Each forward pass finishes before the next starts."""
    timer = timer or StepTimer(model.kernels)
    for start in range(0, len(tokens), width):
        logits = model((sequence, tokens[start : start + width]), all_logits=all_logits)
        timer.built()
        mx.async_eval(logits)
        timer.submitted()
        mx.eval(logits)
        timer.finished()
        yield require_finite(logits)


def pipelined_steps(
    model: Model,
    sequence: TokenSequence,
    logits: mx.array,
    sampler: Sampler,
    count: int,
    timer: StepTimer | None = None,
) -> Iterator[int]:
    """Generate `count` tokens. Each decode step is queued before the host reads the token that is its input."""
    timer = timer or StepTimer(model.kernels)
    token = sampler(logits)
    mx.async_eval(token)
    for remaining in reversed(range(count)):
        current, current_logits = token, logits
        if remaining:
            logits = model((sequence, current))
            token = sampler(logits)
        timer.built()
        model.submit(token, sequence)
        timer.submitted()
        value = cast(int, current.item())
        timer.finished()
        require_finite(current_logits)
        yield value
