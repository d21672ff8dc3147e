"""Perplexity, in llama-perplexity's chunks and with its scoring; and the distance from another file of the model."""

import math
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

import mlx.core as mx
import numpy as np

from metal_decode import engine
from metal_decode.engine.kl import POSITIONS, kl, log_probabilities
from metal_decode.errors import InputError, ModelError
from metal_decode.formats import vocabulary
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels import apple
from metal_decode.model import Model
from metal_decode.runtime import decode_loop
from metal_decode.tokenizer import Tokenizer
from metal_decode.utils import progress

_LEAST_CONTEXT = 5  # It scores two tokens, which a standard error needs.


@dataclass(frozen=True, kw_only=True)
class Perplexity:
    perplexity: float
    standard_error: float
    tokens: int  # Those that were scored.
    chunks: int
    context: int
    ran: str
    base: str | None = None
    base_perplexity: float | None = None
    base_standard_error: float | None = None
    mean_kl: float | None = None  # From the base's predictions.
    kl_standard_error: float | None = None
    top1_agreement: float | None = None


class _RunningMean:
    def __init__(self) -> None:
        self.count, self.value, self._squares = 0, 0.0, 0.0

    def add(self, value: float) -> None:
        self.count += 1
        offset = value - self.value
        self.value += offset / self.count
        self._squares += offset * (value - self.value)

    @property
    def standard_error(self) -> float:
        return math.sqrt(self._squares / (self.count - 1) / self.count)

    def exponential(self) -> tuple[float, float]:
        """With its standard error."""
        if self.value > 600:
            raise ModelError("the perplexity is past any number, so the file is damaged; download the model again")
        return math.exp(self.value), math.exp(self.value) * self.standard_error


def measure(
    checkpoint: Checkpoint,
    text: Iterable[str],
    context: int,
    most_chunks: int | None,
    base: Checkpoint | None,
    kernels: str,
    threads: int | None,
) -> Perplexity:
    """The ids wait in a temporary file, so the text is checked before anything loads, and memory does not grow."""
    _require_usable(checkpoint, context, most_chunks, base)
    with tempfile.TemporaryFile() as ids:
        chunks = _write_chunks(Tokenizer(checkpoint.vocabulary), text, context, most_chunks, ids)
        ids.seek(0)
        loaded = engine.log_summary(engine.load(checkpoint, kernels, threads, context))
        other = engine.log_summary(engine.load_alongside(loaded, base, context)) if base else None
        each_chunk = (np.frombuffer(ids.read(4 * context), np.uint32).tolist() for _ in range(chunks))
        with apple.exact_float32():
            return _scored(loaded, other, each_chunk, chunks, context)


def _require_usable(checkpoint: Checkpoint, context: int, most_chunks: int | None, base: Checkpoint | None) -> None:
    longest = min(each.config.context_length for each in (checkpoint, base) if each)
    if not _LEAST_CONTEXT <= context <= longest:
        raise InputError(f"-c is {context}; give a number from {_LEAST_CONTEXT} to the context length, {longest}")
    if most_chunks is not None and most_chunks < 1:
        raise InputError(f"--chunks is {most_chunks}; give at least 1, or leave it out for the whole text")
    if base and (difference := vocabulary.difference(base, checkpoint)):
        raise ModelError(
            f"{base.name} cannot be the base of {checkpoint.name}, because its vocabulary differs ({difference}); "
            "give another file of the same model"
        )


def _write_chunks(tokenizer: Tokenizer, text: Iterable[str], context: int, most: int | None, ids: IO[bytes]) -> int:
    """Each starts with BOS in place of its first token, if the model takes one. What is left over is dropped."""
    tokens, chunks = tokenizer.encode_pieces(_without_last_newline(text)), 0
    with progress.task("Reading the text", 1):
        while chunks != most and len(chunk := list(islice(tokens, context))) == context:
            ids.write(array("I", tokenizer.prefix + chunk[len(tokenizer.prefix) :]))
            chunks += 1
    if not chunks:
        raise InputError(
            f"the text has {len(chunk)} tokens and a chunk takes {context}; give a longer one, or lower -c"
        )
    return chunks


def _without_last_newline(pieces: Iterable[str]) -> Iterator[str]:
    """As llama.cpp reads a file."""
    held = ""
    for piece in pieces:
        yield held
        held = piece
    yield held.removesuffix("\n")


def _predictions(model: Model, chunk: Sequence[int]) -> Iterator[np.ndarray]:
    """The logits from the chunk's middle on. Its first half is only context."""
    sequence, first = model.sequence(), len(chunk) // 2
    sequence.reserve(len(chunk))
    decode_loop.prefill(model, sequence, chunk[:first])
    for start in range(first, len(chunk) - 1, POSITIONS):
        yield from decode_loop.prefill_logits(model, sequence, chunk[start : min(start + POSITIONS, len(chunk) - 1)])


def _scored(
    loaded: engine.Engine, base: engine.Engine | None, each_chunk: Iterable[list[int]], chunks: int, context: int
) -> Perplexity:
    engines = [each for each in (loaded, base) if each]
    surprises, distance, agreement = [_RunningMean() for _ in engines], _RunningMean(), _RunningMean()
    size = min(each.checkpoint.config.vocab_size for each in engines)  # They may differ in padding.
    with progress.task(f"Scoring {chunks} chunk{'s' * (chunks > 1)}", chunks * (context - 1 - context // 2)) as advance:
        for chunk in each_chunk:
            decode_loop.require_prompt(
                min((each.checkpoint.config for each in engines), key=lambda c: c.vocab_size), chunk
            )
            predicted = (_predictions(each.model, chunk) for each in engines)
            for token, *rows in zip(chunk[context // 2 + 1 :], *predicted, strict=True):
                for surprise, row in zip(surprises, rows, strict=True):
                    surprise.add(-float(log_probabilities(row)[token]))
                if base:
                    distance.add(kl(rows[1][:size], rows[0][:size]))
                    agreement.add(float(rows[0].argmax() == rows[1].argmax()))
                advance(1)
            mx.clear_cache()
    value, error = surprises[0].exponential()
    result = Perplexity(
        perplexity=value,
        standard_error=error,
        tokens=surprises[0].count,
        chunks=chunks,
        context=context,
        ran=loaded.description,
    )
    if not base:
        return result
    value, error = surprises[1].exponential()
    return replace(
        result,
        base=base.description,
        base_perplexity=value,
        base_standard_error=error,
        mean_kl=distance.value,
        kl_standard_error=distance.standard_error,
        top1_agreement=agreement.value,
    )
