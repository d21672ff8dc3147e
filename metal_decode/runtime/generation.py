"""One run of text generation."""

import time
from collections.abc import Generator, Iterator, Set
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

import mlx.core as mx
import numpy as np

from metal_decode import machine
from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence
from metal_decode.runtime import steps
from metal_decode.runtime.prefixes import Prefixes
from metal_decode.runtime.sampling import Sampler, Sampling, make_sampler, suppressing
from metal_decode.runtime.speculation import Speculation, Tally, speculative_steps
from metal_decode.text.stream import TextStream

Stop = Literal["eos", "length", "context", "stop"]


@dataclass(frozen=True, kw_only=True)
class Rules:
    sampling: Sampling
    count: int  # The most tokens to generate,
    at_count: Stop  # and what it means to reach that.
    end_tokens: Set[int]
    suppressed: tuple[int, ...]
    stream: TextStream | None  # None where there is no tokenizer.
    speculation: Speculation | None


@dataclass
class Transcript:
    """The run so far."""

    prompt_tokens: list[int]
    has_text: bool
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    stop: Stop | None = None
    chosen: list[int] = field(default_factory=list)  # With the end token.
    first_logits: np.ndarray | None = None
    reused: int = 0  # Prompt tokens that were not computed again.
    prefill_s: float = 0.0
    decode_s: float = 0.0
    tally: Tally = field(default_factory=Tally)

    @property
    def passes(self) -> int:
        """Those that gave the tokens after the first, which is the prompt's."""
        return max(len(self.chosen) - 1 - self.tally.accepted, 0)

    def say(self, piece: str) -> str:
        self.text += piece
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


def generate(model: Model, prefixes: Prefixes, rules: Rules, run: Transcript) -> Iterator[str]:
    """Yield the text that each token completes, which may be none, and keep `run` up to date."""
    machine.claim_mlx()
    sampler, stream = suppressing(make_sampler(rules.sampling), rules.suppressed), rules.stream
    stop = rules.at_count
    with prefixes.lend(run.prompt_tokens) as sequence:
        run.reused, start = sequence.length, time.perf_counter()
        logits = steps.prefill(model, sequence, run.prompt_tokens[run.reused :])
        run.first_logits, run.prefill_s = np.array(logits)[0], time.perf_counter() - start
        with closing(decode(model, sequence, logits, sampler, rules.count, rules.speculation, run.tally)) as tokens:
            for token in tokens:
                run.decode_s = time.perf_counter() - start - run.prefill_s
                run.chosen.append(token)
                if token in rules.end_tokens:
                    stop = "eos"
                    break
                run.tokens.append(token)
                yield run.say(stream.push(token) if stream else "")
                machine.claim_mlx()
                if stream and stream.stopped:
                    stop = "stop"
                    break
    run.stop = stop
    if stream:
        yield run.say(stream.finish())
