"""One run of text generation."""

import time
from collections import deque
from collections.abc import Generator, Mapping, Set
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal

import mlx.core as mx
import numpy as np

from metal_decode import progress
from metal_decode.kernels.mlx_threads import claim_mlx
from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence
from metal_decode.runtime import steps
from metal_decode.runtime.prefixes import Prefixes
from metal_decode.runtime.sampling import Allowed, Sampler, Sampling, make_sampler, seeded
from metal_decode.runtime.scores import Score, score
from metal_decode.runtime.speculation import Speculation, Tally, speculative_steps
from metal_decode.text.stream import TextStream

Stop = Literal["eos", "length", "context", "stop"]
Pieces = Generator[str, None, None]

_LONG_PROMPT = 64  # Tokens. Reading more shows its progress.


@dataclass(frozen=True, kw_only=True)
class Rules:
    sampling: Sampling
    count: int  # The most tokens to generate,
    at_count: Stop  # and what it means to reach that.
    end_tokens: Set[int]
    bias: Mapping[int, float]
    allowed: Allowed | None
    alternatives: int | None  # For each token's score. None keeps no scores.
    stream: TextStream | None  # None where there is no tokenizer.


@dataclass
class Transcript:
    """The run so far. It holds nothing of MLX's, so any thread may make it or read it."""

    prompt_tokens: list[int]
    rules: Rules
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    stop: Stop | None = None
    chosen: list[int] = field(default_factory=list)  # With the end token,
    scores: list[Score] = field(default_factory=list)  # as these are.
    first_logits: np.ndarray | None = None
    reused: int = 0  # Prompt tokens that were not computed again.
    prefill_s: float = 0.0
    decode_s: float = 0.0
    tally: Tally = field(default_factory=Tally)

    @property
    def has_text(self) -> bool:
        return self.rules.stream is not None

    @property
    def passes(self) -> int:
        """Those that gave the tokens after the first, which is the prompt's."""
        return max(len(self.chosen) - 1 - self.tally.accepted, 0)


class Writer:
    """It chooses a run's tokens, and writes those that are kept into the transcript."""

    def __init__(self, run: Transcript) -> None:
        run.rules = replace(run.rules, sampling=seeded(run.rules.sampling))
        self._run, self._start_s = run, 0.0
        self.resume()

    def resume(self) -> None:
        """Forget any token that was chosen ahead."""
        run, rules, rows = self._run, self._run.rules, deque[mx.array]()
        sampler = make_sampler(rules.sampling, run.prompt_tokens, run.chosen, rules.bias, rules.allowed)

        def keeping(logits: mx.array) -> mx.array:
            rows.append(logits)
            return sampler(logits)

        self._rows = rows
        self.sampler: Sampler = sampler if rules.alternatives is None else keeping

    def start_prompt(self) -> None:
        self._start_s = time.perf_counter()

    def end_prompt(self) -> None:
        self._run.prefill_s = time.perf_counter() - self._start_s
        if not self._run.rules.count:
            self._run.stop = self._run.rules.at_count

    def write(self, token: int) -> str:
        """The text that it completes, which may be none."""
        run, rules, piece = self._run, self._run.rules, ""
        run.decode_s = time.perf_counter() - self._start_s - run.prefill_s
        run.chosen.append(token)
        if rules.alternatives is not None:
            run.scores.append(score(np.asarray(self._rows.popleft())[0], token, rules.alternatives))
        if token in rules.end_tokens:
            run.stop = "eos"
        else:
            run.tokens.append(token)
            piece = rules.stream.push(token) if rules.stream else ""
            if rules.stream and rules.stream.stopped:
                run.stop = "stop"
            elif len(run.chosen) == rules.count:
                run.stop = rules.at_count
        if run.stop and rules.stream:
            piece += rules.stream.finish()
        run.text += piece
        return piece


def decode(
    model: Model,
    sequence: TokenSequence,
    logits: mx.array,
    sampler: Sampler,
    count: int,
    speculation: Speculation | None,
    tally: Tally,
) -> Generator[int, None, None]:
    """Generate `count` tokens. However it ends, the sequence then holds those that were yielded, but for the last."""
    if speculation:
        tokens = speculative_steps(model, sequence, logits, sampler, count, speculation, tally)
    else:
        tokens = steps.pipelined_steps(model, sequence, logits, sampler, count)
    length = start = sequence.length
    try:
        for token in tokens:
            length += 1
            yield token
    finally:
        sequence.rewind(max(length - 1, start))


def generate(model: Model, prefixes: Prefixes, speculation: Speculation | None, run: Transcript) -> Pieces:
    """Yield the text that each token completes, which may be none, and keep `run` up to date."""
    claim_mlx()
    writer = Writer(run)
    with prefixes.lend(run.prompt_tokens) as sequence:
        run.reused, new = sequence.length, run.prompt_tokens[sequence.length :]
        with progress.task("Reading the prompt", len(new)) if len(new) > _LONG_PROMPT else nullcontext() as advance:
            writer.start_prompt()
            logits = steps.prefill(model, sequence, new, advance)
        run.first_logits = np.array(logits)[0]
        writer.end_prompt()
        with closing(
            decode(model, sequence, logits, writer.sampler, run.rules.count, speculation, run.tally)
        ) as tokens:
            for token in tokens:
                piece = writer.write(token)
                if run.stop:
                    break
                yield piece
                claim_mlx()
    if run.chosen:
        yield piece
