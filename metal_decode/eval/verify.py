"""Parity on the user's own machine: against `reference`, against another engine's trace, and known answers."""

import logging
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice

import mlx.core as mx
import numpy as np

from metal_decode import engine
from metal_decode.engine.kl import POSITIONS, fixed_sequence, kl
from metal_decode.errors import InputError, ModelError
from metal_decode.eval.trace import Trace
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.hub import cache, openchat
from metal_decode.kernels import apple
from metal_decode.runtime import decode_loop
from metal_decode.tokenizer import Tokenizer
from metal_decode.utils import progress

_log = logging.getLogger(__name__)

# In logits. The known answers come from llama.cpp's own rounding, so so close a second choice may be its first.
NEAR_TIE, _NEAR_RANK = 0.25, 4


@dataclass(frozen=True)
class Divergence:
    position: int
    expected: int
    got: int
    margin: float  # In logits, between the two tokens: a small one is a near-tie.
    expected_text: str | None = None  # None without a tokenizer.
    got_text: str | None = None


@dataclass(frozen=True)
class Agreement:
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
    parts: list[Agreement] = field(default_factory=list)


class _AgreementCounter:
    """Agreement, a position at a time: keeping the logits would take positions x vocabulary."""

    def __init__(self, name: str, start: int = 0) -> None:
        self._name, self._start = name, start
        self._positions = self._equal = 0
        self._first: Divergence | None = None
        self._kls: list[float] = []

    def add(self, expected: int, got: int, logits: np.ndarray) -> None:
        if expected != got and not self._first:
            margin = abs(float(logits[expected] - logits[got]))
            self._first = Divergence(self._start + self._positions, expected, got, margin)
        self._positions += 1
        self._equal += expected == got

    def compare(self, exact: np.ndarray, got: np.ndarray) -> None:
        self.add(int(exact.argmax()), int(got.argmax()), exact)
        self._kls.append(kl(exact, got))

    @property
    def mean_kl(self) -> float:
        return statistics.fmean(self._kls)

    def part(self, passed: bool) -> Agreement:
        mean = self.mean_kl if self._kls else None
        return Agreement(self._name, passed, self._positions, self._equal / self._positions, self._first, mean)


def _followed(
    loaded: engine.Engine, name: str, prompt: Sequence[int], tokens: Sequence[int], near_ties: bool
) -> Agreement:
    """Feed another engine's tokens, and see whether each is our first choice, or with `near_ties` a close second."""
    config = loaded.checkpoint.config
    decode_loop.require_prompt(config, [*prompt, *tokens[:-1]])
    decode_loop.require_prompt(config, tokens[-1:])
    kv, tally, passed = loaded.model.sequence(), _AgreementCounter(name, len(prompt) - 1), True
    first = np.array(decode_loop.prefill(loaded.model, kv, prompt))
    with progress.task("Running single steps", len(tokens)) as advance:
        for token, (row,) in zip(
            tokens, chain([first], decode_loop.sync_steps(loaded.model, kv, tokens[:-1])), strict=True
        ):
            tally.add(token, best := int(row.argmax()), row)
            close = row[best] - row[token] <= NEAR_TIE and (row >= row[token]).sum() <= _NEAR_RANK
            passed &= token == best or (near_ties and bool(close))
            advance(1)
    return tally.part(passed)


def _spelled(part: Agreement, checkpoint: Checkpoint) -> Agreement:
    if not (first := part.first_divergence):
        return part
    try:
        tokenizer = Tokenizer(checkpoint.vocabulary)
    except ModelError:
        return part
    expected, got = map(tokenizer.spelling, (first.expected, first.got))
    return replace(part, first_divergence=replace(first, expected_text=expected, got_text=got))


def _summary(
    loaded: engine.Engine, parts: list[Agreement], known: list[Agreement], kl_limit: float | None
) -> Verification:
    parts, known = ([_spelled(part, loaded.checkpoint) for part in some] for some in (parts, known))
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


def against_reference(loaded: engine.Engine, positions: int | None, text: Iterable[str] | None = None) -> Verification:
    """`text`, in pieces, takes the place of the fixed sequence."""
    checkpoint, limit = loaded.checkpoint, loaded.kernels.kl_limit
    context, is_given = checkpoint.config.context_length, positions is not None
    usual = min(POSITIONS, context)
    if positions is None:
        positions = usual
    if not 1 <= positions <= context:
        raise InputError(f"-n is {positions}; give a number from 1 to the context length, {context}")
    enough = max(positions, usual)
    loaded.require_room(2 * enough)  # A cache for each path.
    if text is None:
        tokens = fixed_sequence(checkpoint, enough)
    else:
        tokenizer = Tokenizer(checkpoint.vocabulary)
        own = list(islice(tokenizer.encode_pieces(text), enough))
        if own == tokenizer.prefix or (is_given and len(own) < positions):
            raise InputError(f"the text has only {len(own)} tokens; give a longer one{', or lower -n' * is_given}")
        tokens, positions = list(islice(cycle(own), enough)), min(positions, len(own))
    reference = engine.load(checkpoint, "reference")
    with apple.exact_float32():
        parts = _both_paths(loaded, reference, tokens[:positions])
        if positions < enough and not all(part.passed for part in parts):
            _log.warning(
                "The limit is on a mean, and %d positions are too few to fail on. Running %d.", positions, enough
            )
            parts = _both_paths(loaded, reference, tokens)
        answers = openchat.KNOWN_ANSWERS if _is_openchat(checkpoint) else ()
        known = [_followed(loaded, f"known answer {n}", *answer, near_ties=True) for n, answer in enumerate(answers, 1)]
    return _summary(loaded, parts, known, limit)


def _both_paths(loaded: engine.Engine, reference: engine.Engine, tokens: Sequence[int]) -> list[Agreement]:
    exact_kv, batched_kv, stepped_kv = (each.model.sequence() for each in (reference, loaded, loaded))
    batched, stepped = _AgreementCounter("prefill"), _AgreementCounter("single steps")
    with progress.task("Running reference, prefill and single steps", len(tokens)) as advance:
        for start in range(0, len(tokens), POSITIONS):
            some = tokens[start : start + POSITIONS]
            exact = decode_loop.prefill_logits(reference.model, exact_kv, some)
            for rows in zip(exact, decode_loop.prefill_logits(loaded.model, batched_kv, some), strict=True):
                batched.compare(*rows)
            for row, (got,) in zip(exact, decode_loop.sync_steps(loaded.model, stepped_kv, some), strict=True):
                stepped.compare(row, got)
                advance(1)
            mx.clear_cache()  # Each pass's scores have a new size, and MLX would keep them all.
    return [tally.part(tally.mean_kl <= loaded.kernels.kl_limit) for tally in (batched, stepped)]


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
        if trace.first_step:
            raise InputError(
                f"the trace starts at step {trace.first_step} and does not hold its prompt; give it with -T"
            )
        vocabulary = loaded.checkpoint.vocabulary
        prompt = [1 if vocabulary is None or vocabulary.bos is None else vocabulary.bos]
    if trace.first_step not in (0, len(prompt) - 1):
        raise InputError(
            f"the trace starts at step {trace.first_step}, but the first step after its prompt is {len(prompt) - 1}; "
            "give the whole trace, with the prompt that it was made from"
        )
    if trace.first_step == 0 and len(tokens) >= len(prompt) and tokens[: len(prompt) - 1] == prompt[1:]:
        tokens = tokens[len(prompt) - 1 :]  # Like llama2.c, the other engine also listed the prompt's steps.
    with apple.exact_float32():
        return _summary(
            loaded,
            [_followed(loaded, f"trace, after a prompt of {len(prompt)}", prompt, tokens, near_ties=False)],
            [],
            None,
        )
