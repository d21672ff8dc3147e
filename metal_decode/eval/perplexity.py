"""Perplexity, chunked and scored as in llama-perplexity, and KL divergence from a base file of the same model."""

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

_MIN_CONTEXT = 5  # The shortest chunk that scores two tokens, which a standard error needs.


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    standard_error: float
    tokens: int  # The number of scored tokens.
    chunks: int
    context: int
    ran: str
    base: str | None = None
    base_perplexity: float | None = None
    base_standard_error: float | None = None
    mean_kl: float | None = None  # KL divergence from the base model's predictions.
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
        """Return exp(mean) and its standard error."""
        if self.value > 600:
            raise ModelError("the perplexity is past any number, so the file is damaged; download the model again")
        return math.exp(self.value), math.exp(self.value) * self.standard_error


def measure(
    checkpoint: Checkpoint,
    text: Iterable[str],
    context: int,
    max_chunks: int | None,
    base: Checkpoint | None,
    kernels: str,
    threads: int | None,
    cache_type: str = "f16",
) -> Perplexity:
    """Tokenize into a temporary file first, so that a bad text fails before a model loads and memory stays flat."""
    _require_usable(checkpoint, context, max_chunks, base)
    with tempfile.TemporaryFile() as ids:
        chunks = _write_chunks(Tokenizer(checkpoint.vocabulary), text, context, max_chunks, ids)
        ids.seek(0)
        loaded = engine.log_summary(engine.load(checkpoint, kernels, threads, context, cache_type=cache_type))
        base_engine = engine.log_summary(engine.load_alongside(loaded, base, context)) if base else None
        chunk_ids = (np.frombuffer(ids.read(4 * context), np.uint32).tolist() for _ in range(chunks))
        with apple.exact_float32():
            return _score_chunks(loaded, base_engine, chunk_ids, chunks, context)


def _require_usable(checkpoint: Checkpoint, context: int, max_chunks: int | None, base: Checkpoint | None) -> None:
    longest = min(model.config.context_length for model in (checkpoint, base) if model)
    if not _MIN_CONTEXT <= context <= longest:
        raise InputError(f"-c is {context}; give a number from {_MIN_CONTEXT} to the context length, {longest}")
    if max_chunks is not None and max_chunks < 1:
        raise InputError(f"--chunks is {max_chunks}; give at least 1, or leave it out for the whole text")
    if base and (difference := vocabulary.difference(base, checkpoint)):
        raise ModelError(
            f"{base.name} cannot be the base of {checkpoint.name}, because its vocabulary differs ({difference}); "
            "give another file of the same model"
        )


def _write_chunks(tokenizer: Tokenizer, text: Iterable[str], context: int, limit: int | None, ids: IO[bytes]) -> int:
    """Write whole chunks and return their count. BOS replaces each chunk's first token, if the model takes a BOS."""
    tokens, chunks = tokenizer.encode_stream(_without_last_newline(text)), 0
    with progress.task("Reading the text", 1):
        while chunks != limit and len(chunk := list(islice(tokens, context))) == context:
            ids.write(array("I", tokenizer.prefix + chunk[len(tokenizer.prefix) :]))
            chunks += 1
    if not chunks:
        raise InputError(f"the text has {len(chunk)} tokens and a chunk takes {context}; give more text, or lower -c")
    return chunks


def _without_last_newline(pieces: Iterable[str]) -> Iterator[str]:
    """Drop the text's final newline, as llama.cpp does when it reads a file."""
    previous = ""
    for piece in pieces:
        yield previous
        previous = piece
    yield previous.removesuffix("\n")


def _predictions(model: Model, chunk: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the logits for the chunk's second half. The first half is only context."""
    sequence, first = model.sequence(), len(chunk) // 2
    sequence.reserve(len(chunk))
    decode_loop.prefill(model, sequence, chunk[:first])
    for start in range(first, len(chunk) - 1, POSITIONS):
        yield from decode_loop.prefill_logits(model, sequence, chunk[start : min(start + POSITIONS, len(chunk) - 1)])


def _score_chunks(
    loaded: engine.Engine, base: engine.Engine | None, chunk_ids: Iterable[list[int]], chunks: int, context: int
) -> Perplexity:
    engines = [loaded, base] if base else [loaded]
    nlls = [_RunningMean() for _ in engines]  # Each engine's negative log-likelihood.
    divergence, agreement = _RunningMean(), _RunningMean()
    # The two vocabularies may differ in padding, so use the smaller one.
    config = min((e.checkpoint.config for e in engines), key=lambda c: c.vocab_size)
    description = f"Scoring {chunks} chunks" if chunks > 1 else "Scoring 1 chunk"
    with progress.task(description, chunks * (context - 1 - context // 2)) as advance:
        for chunk in chunk_ids:
            decode_loop.require_prompt(config, chunk)
            predicted = (_predictions(e.model, chunk) for e in engines)
            for token, *rows in zip(chunk[context // 2 + 1 :], *predicted, strict=True):
                for nll, row in zip(nlls, rows, strict=True):
                    nll.add(-float(log_probabilities(row)[token]))
                if base:
                    divergence.add(kl(rows[1][: config.vocab_size], rows[0][: config.vocab_size]))
                    agreement.add(float(rows[0].argmax() == rows[1].argmax()))
                advance(1)
            mx.clear_cache()
    value, error = nlls[0].exponential()
    result = Perplexity(value, error, tokens=nlls[0].count, chunks=chunks, context=context, ran=loaded.description)
    if not base:
        return result
    value, error = nlls[1].exponential()
    return replace(
        result,
        base=base.description,
        base_perplexity=value,
        base_standard_error=error,
        mean_kl=divergence.value,
        kl_standard_error=divergence.standard_error,
        top1_agreement=agreement.value,
    )
