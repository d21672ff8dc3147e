"""Parity on the user's own machine: against `reference`, against another engine's trace, and known answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np
from scipy.special import log_softmax

from metal_decode import decode, engine, progress
from metal_decode.catalog import cache, openchat
from metal_decode.errors import InputError, ModelError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels import apple
from metal_decode.model import Cache
from metal_decode.text.tokenizer import Tokenizer
from metal_decode.text.trace import Trace

# In logits. The known answers come from llama.cpp's own rounding, so so close a second choice may be its first.
NEAR_TIE = 0.25

_TEXT = (
    "The lighthouse stood at the end of a long stone pier, and every evening the keeper climbed its one hundred "
    "and twelve steps to light the lamp. She kept a notebook of the ships that passed: their names, the time, and "
    "the direction of the wind. In winter there were few, and she read books about mathematics instead. A prime "
    "number, she learned, is a whole number greater than one that cannot be divided by any smaller number except "
    "one. The first five are 2, 3, 5, 7 and 11. One night a storm broke the window of the lamp room, and the rain "
    'put out the flame. "We need another light," she said to her son, who ran to the village and came back with '
    "twenty neighbours, each of them carrying a lantern. They stood on the pier until morning, and no ship was lost."
)


@dataclass(frozen=True)
class Divergence:
    position: int
    expected: int
    got: int
    margin: float  # In logits, between the two tokens: a small one is a near-tie.


@dataclass(frozen=True)
class Part:
    name: str
    passed: bool
    positions: int
    top1_agreement: float
    first_divergence: Divergence | None
    mean_kl: float | None = None


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The figures are those of the worst part, known answers aside."""

    passed: bool
    mean_kl: float | None
    top1_agreement: float
    positions: int
    first_divergence: Divergence | None
    kl_limit: float | None = None
    ran: str
    parts: list[Part] = field(default_factory=list)


def fixed_sequence(checkpoint: Checkpoint, positions: int) -> list[int]:
    """English where there is a tokenizer, so that predictions are as sharp as in use; else seeded ids."""
    try:
        tokenizer = Tokenizer(checkpoint.vocabulary)
        return list(islice(cycle(tokenizer.encode(_TEXT)), positions))
    except (ModelError, InputError):
        return np.random.default_rng(0).integers(0, checkpoint.config.vocab_size, positions).tolist()


def mean_kl(exact: np.ndarray, got: np.ndarray) -> float:
    total = 0.0
    for exact_row, row in zip(exact, got, strict=True):
        p, q = log_softmax(exact_row.astype(np.float64)), log_softmax(row.astype(np.float64))
        total += float(np.exp(p) @ (p - q))
    return max(0.0, total / len(exact))


def _agreement(
    expected: np.ndarray, got: np.ndarray, logits: np.ndarray, start: int
) -> tuple[float, Divergence | None]:
    wrong = np.flatnonzero(expected != got)
    if not wrong.size:
        return 1.0, None
    at = wrong[0]
    margin = abs(float(logits[at, expected[at]] - logits[at, got[at]]))
    return 1 - wrong.size / len(got), Divergence(start + int(at), int(expected[at]), int(got[at]), margin)


def _stepped(loaded: engine.Engine, prompt: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
    """The logits after the prompt, and after each of the tokens as a single step."""
    kv = Cache(loaded.kernels)
    rows = [np.array(decode.prefill(loaded.model, kv, prompt))]
    with progress.task("Running single steps", len(tokens)) as advance:
        for logits in decode.sync_steps(loaded.model, kv, tokens):
            rows.append(logits)
            advance(1)
    return np.concatenate(rows)


def _followed(loaded: engine.Engine, name: str, prompt: Sequence[int], tokens: Sequence[int], allowed: float) -> Part:
    """Feed another engine's tokens, and see whether each is our first choice, or within `allowed` of it."""
    config = loaded.checkpoint.config
    decode.require_prompt(config, [*prompt, *tokens[:-1]])
    decode.require_prompt(config, tokens[-1:])
    logits, expected = _stepped(loaded, prompt, tokens[:-1]), np.array(tokens)
    margins = logits.max(axis=1) - logits[np.arange(len(tokens)), expected]
    agreement, divergence = _agreement(expected, logits.argmax(axis=1), logits, len(prompt) - 1)
    return Part(name, bool(margins.max() <= allowed), len(tokens), agreement, divergence)


def _summary(loaded: engine.Engine, parts: list[Part], known: list[Part], kl_limit: float | None) -> Verification:
    worst = min(parts, key=lambda part: part.top1_agreement)
    return Verification(
        passed=all(part.passed for part in parts + known),
        mean_kl=max((part.mean_kl for part in parts if part.mean_kl is not None), default=None),
        top1_agreement=worst.top1_agreement,
        positions=worst.positions,
        first_divergence=worst.first_divergence,
        kl_limit=kl_limit,
        ran=loaded.description,
        parts=parts + known,
    )


def against_reference(loaded: engine.Engine, positions: int) -> Verification:
    checkpoint, limit = loaded.checkpoint, loaded.kernels.kl_limit
    if not 1 <= positions <= checkpoint.config.context_length:
        raise InputError(
            f"-n is {positions}; give a number from 1 to the context length, {checkpoint.config.context_length}"
        )
    tokens, reference = fixed_sequence(checkpoint, positions), engine.load(checkpoint, "reference")
    with apple.exact_float32():
        with progress.task("Running reference, then prefill", 2) as advance:
            exact = decode.prefill_logits(reference.model, Cache(reference.kernels), tokens)
            advance(1)
            batched = decode.prefill_logits(loaded.model, Cache(loaded.kernels), tokens)
        parts = []
        for name, got in (("prefill", batched), ("single steps", _stepped(loaded, tokens[:1], tokens[1:]))):
            kl = mean_kl(exact, got)
            parts.append(Part(name, kl <= limit, positions, *_agreement(exact.argmax(1), got.argmax(1), exact, 0), kl))
        answers = openchat.KNOWN_ANSWERS if _is_openchat(checkpoint) else ()
        known = [_followed(loaded, f"known answer {n}", *answer, NEAR_TIE) for n, answer in enumerate(answers, 1)]
    return _summary(loaded, parts, known, limit)


def _is_openchat(checkpoint: Checkpoint) -> bool:
    """By name and size too, because the published digest has a single source."""
    path = checkpoint.paths[0]
    if checkpoint.synthetic or checkpoint.file_bytes != openchat.FILE_BYTES:
        return False
    return path.name == openchat.FILE_NAME or cache.sha256(path) == openchat.SHA256


def against_trace(loaded: engine.Engine, trace: Trace, prompt: Sequence[int] | None = None) -> Verification:
    """Passes only if every id is equal. The prompt is the one given, else the trace's own, else BOS."""
    prompt, tokens = list(prompt or trace.prompt or []), trace.tokens
    if not prompt:
        if trace.first_step > 1:
            raise InputError(
                f"the trace starts at step {trace.first_step} and does not hold its prompt; give it with -T"
            )
        vocabulary = loaded.checkpoint.vocabulary
        prompt = [1 if vocabulary is None or vocabulary.bos is None else vocabulary.bos]
    if trace.first_step == 0 and len(tokens) >= len(prompt) and tokens[: len(prompt) - 1] == prompt[1:]:
        tokens = tokens[len(prompt) - 1 :]  # Like llama2.c, the other engine also listed the prompt's steps.
    with apple.exact_float32():
        return _summary(
            loaded,
            [_followed(loaded, f"trace, after a prompt of {len(prompt)}", prompt, tokens, allowed=0.0)],
            [],
            None,
        )
