"""Check a model's logits against the `reference` kernels, another engine's trace, or llama.cpp's known answers."""

import logging
import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, cycle, islice

import mlx.core as mx
import numpy as np

from metal_decode import engine
from metal_decode.engine import Engine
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

# The known answers carry llama.cpp's rounding, so a token passes within this logit margin and this rank.
NEAR_TIE, _NEAR_RANK = 0.25, 4


@dataclass(frozen=True)
class Divergence:
    position: int
    expected: int
    got: int
    margin: float  # The gap between the two tokens' logits. A small gap is a near-tie.
    expected_text: str | None  # None without a tokenizer.
    got_text: str | None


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
    """The overall result. Its figures are the worst among `parts`, not counting the known answers."""

    passed: bool
    mean_kl: float | None
    top1_agreement: float
    positions: int
    first_divergence: Divergence | None
    kl_limit: float | None
    ran: str
    parts: list[Agreement]


class _AgreementCounter:
    """Accumulates an `Agreement` one position at a time, to avoid keeping (positions, vocab_size) logits."""

    def __init__(self, checkpoint: Checkpoint, name: str, start: int = 0) -> None:
        self._checkpoint, self._name, self._start = checkpoint, name, start
        self._positions = self._equal = 0
        self._first: Divergence | None = None
        self._kls: list[float] = []

    def add(self, expected: int, got: int, logits: np.ndarray) -> None:
        if expected != got and not self._first:
            margin = abs(float(logits[expected] - logits[got]))
            texts: Sequence[str | None] = None, None
            with suppress(ModelError):  # The model has no usable tokenizer.
                texts = list(map(Tokenizer(self._checkpoint.vocabulary).token_text, (expected, got)))
            self._first = Divergence(self._start + self._positions, expected, got, margin, *texts)
        self._positions += 1
        self._equal += expected == got

    def compare(self, exact: np.ndarray, got: np.ndarray) -> None:
        self.add(int(exact.argmax()), int(got.argmax()), exact)
        self._kls.append(kl(exact, got))

    @property
    def mean_kl(self) -> float:
        return statistics.fmean(self._kls)

    def result(self, passed: bool) -> Agreement:
        mean = self.mean_kl if self._kls else None
        return Agreement(self._name, passed, self._positions, self._equal / self._positions, self._first, mean)


def _replay(loaded: Engine, name: str, prompt: Sequence[int], tokens: Sequence[int], near_ties: bool) -> Agreement:
    """Feed another engine's tokens, and check that each is our top token or, with `near_ties`, a close runner-up."""
    config = loaded.checkpoint.config
    decode_loop.require_prompt(config, [*prompt, *tokens[:-1]])
    decode_loop.require_prompt(config, tokens[-1:])
    sequence, passed = loaded.model.sequence(), True
    counter = _AgreementCounter(loaded.checkpoint, name, len(prompt) - 1)
    first = np.array(decode_loop.prefill(loaded.model, sequence, prompt))
    logits = chain([first], decode_loop.sync_steps(loaded.model, sequence, tokens[:-1]))
    with progress.task("Running single steps", len(tokens)) as advance:
        for token, (row,) in zip(tokens, logits, strict=True):
            counter.add(token, best := int(row.argmax()), row)
            close = row[best] - row[token] <= NEAR_TIE and (row >= row[token]).sum() <= _NEAR_RANK
            passed &= token == best or (near_ties and bool(close))
            advance(1)
    return counter.result(passed)


def _summary(loaded: Engine, parts: list[Agreement], known: list[Agreement], kl_limit: float | None) -> Verification:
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


def against_reference(loaded: Engine, positions: int | None, text: Iterable[str] | None = None) -> Verification:
    """Compare `loaded` with the `reference` kernels, on the tokens of `text` or else on a fixed sequence."""
    checkpoint, limit = loaded.checkpoint, loaded.kl_limit
    context, is_explicit = checkpoint.config.context_length, positions is not None
    default_positions = min(POSITIONS, context)
    if positions is None:
        positions = default_positions
    if not 1 <= positions <= context:
        raise InputError(f"-n is {positions}; give a number from 1 to the context length, {context}")
    enough = max(positions, default_positions)  # A check never fails on fewer positions than this.
    loaded.require_room(2 * enough)  # One KV cache for prefill, and one for single steps.
    if text is None:
        tokens = fixed_sequence(checkpoint, enough)
    else:
        tokenizer = Tokenizer(checkpoint.vocabulary)
        text_ids = list(islice(tokenizer.encode_stream(text), enough))
        if text_ids == tokenizer.prefix or (is_explicit and len(text_ids) < positions):
            remedy = "give a longer one, or lower -n" if is_explicit else "give a longer one"
            raise InputError(f"the text has only {len(text_ids)} tokens; {remedy}")
        tokens, positions = list(islice(cycle(text_ids), enough)), min(positions, len(text_ids))
    reference = engine.load(checkpoint, "reference")
    with apple.exact_float32():
        parts = _compare_prefill_and_decode(loaded, reference, tokens[:positions])
        if positions < enough and not all(part.passed for part in parts):
            _log.warning("%d positions are too few to fail on the mean KL. Running %d.", positions, enough)
            parts = _compare_prefill_and_decode(loaded, reference, tokens)
        answers = openchat.KNOWN_ANSWERS if _is_openchat(checkpoint) else ()
        known = [_replay(loaded, f"known answer {n}", *answer, near_ties=True) for n, answer in enumerate(answers, 1)]
    return _summary(loaded, parts, known, limit)


def _compare_prefill_and_decode(loaded: Engine, reference: Engine, tokens: Sequence[int]) -> list[Agreement]:
    """Compare both a batched prefill and single decode steps with `reference`."""
    exact_kv, batched_kv, stepped_kv = (e.model.sequence() for e in (reference, loaded, loaded))
    batched, stepped = (_AgreementCounter(loaded.checkpoint, name) for name in ("prefill", "single steps"))
    with progress.task("Running reference, prefill and single steps", len(tokens)) as advance:
        for start in range(0, len(tokens), POSITIONS):
            chunk = tokens[start : start + POSITIONS]
            exact = decode_loop.prefill_logits(reference.model, exact_kv, chunk)
            for rows in zip(exact, decode_loop.prefill_logits(loaded.model, batched_kv, chunk), strict=True):
                batched.compare(*rows)
            for row, (got,) in zip(exact, decode_loop.sync_steps(loaded.model, stepped_kv, chunk), strict=True):
                stepped.compare(row, got)
                advance(1)
            mx.clear_cache()  # Each pass's attention scores have a new size, and MLX would cache every buffer.
    return [counter.result(counter.mean_kl <= loaded.kl_limit) for counter in (batched, stepped)]


def _is_openchat(checkpoint: Checkpoint) -> bool:
    """Match by size and then by name or SHA-256: the published digest has only one source, so it may be wrong."""
    path = checkpoint.paths[0]
    if checkpoint.synthetic or checkpoint.file_bytes != openchat.FILE_BYTES:
        return False
    return path.name == openchat.FILE_NAME or cache.sha256(path) == openchat.SHA256


def against_trace(loaded: Engine, trace: Trace, prompt: Sequence[int] | None = None) -> Verification:
    """Check that greedy decoding gives every token of `trace`. The prompt defaults to the trace's own, then BOS."""
    prompt, tokens = list(prompt or trace.prompt or []), trace.tokens
    if not prompt:
        if trace.first_step:
            raise InputError(f"the trace starts at step {trace.first_step} and has no prompt; give it with -T")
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
        agreement = _replay(loaded, f"trace, after a prompt of {len(prompt)}", prompt, tokens, near_ties=False)
        return _summary(loaded, [agreement], known=[], kl_limit=None)
