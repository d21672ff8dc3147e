"""Timing answers to prompts, with and without drafts in turn. Every engine's speculative arms come from here."""

import time
from collections.abc import Callable, Generator, Mapping, Set
from contextlib import closing
from dataclasses import dataclass, replace

from metal_decode.bench.speculative.dataset import BenchPrompt, PromptSet
from metal_decode.errors import InputError
from metal_decode.results.record import Answer, Arm
from metal_decode.runtime.speculative import DraftStats
from metal_decode.utils import progress

_WARM_UP_TOKENS = 8


# An engine that has read a prompt. Given a drafter's name, or None, and a count, it makes ready to answer.
Primed = Callable[[str | None, int, DraftStats], Generator[int, None, None]]


@dataclass(frozen=True)
class _Timed:
    tokens: list[int]
    tally: DraftStats
    ns: int


def _timed(primed: Primed, name: str | None, count: int, end_tokens: Set[int]) -> _Timed:
    """From the prompt's logits to the last token. All that a drafter does is on the clock, its reading included."""
    tokens, stats, elapsed_ns = [], DraftStats(), 0
    with closing(primed(name, count, stats)) as answer:
        start_ns = time.perf_counter_ns()
        for token in answer:
            elapsed_ns = time.perf_counter_ns() - start_ns
            tokens.append(token)
            if token in end_tokens:
                break
    return _Timed(tokens, stats, elapsed_ns)


def measure(
    prompt_set: PromptSet,
    prime: Callable[[BenchPrompt], Primed],
    arms: Mapping[str | None, Arm],
    end_tokens: Set[int],
    pipelined: bool = False,
) -> list[Arm]:
    """Fill in the arms, which are by drafter. One under None gets the plain answers.

    A `pipelined` plain loop queues a step before it sees the end token, so such an answer is timed again.
    """
    names = list(dict.fromkeys([None, *arms]))
    found: dict[str | None, list[tuple[Answer, int]]] = {name: [] for name in arms}
    first = prompt_set.prompts[0].index  # So that rounds of one prompt alternate too.
    with progress.task("Timing answers", len(prompt_set.prompts)) as advance:
        for number, prompt in enumerate(prompt_set.prompts):
            primed = prime(prompt)
            for name in names * (number == 0):
                _timed(primed, name, min(_WARM_UP_TOKENS, prompt_set.max_tokens), end_tokens)
            order = names[:: -1 if (first + number) % 2 else 1]
            timed = {name: _timed(primed, name, prompt_set.max_tokens, end_tokens) for name in order}
            if pipelined and len(timed[None].tokens) < prompt_set.max_tokens:
                timed[None] = _timed(primed, None, len(timed[None].tokens), end_tokens)
            if min(len(each.tokens) for each in timed.values()) < 2:
                raise InputError(
                    f"the answer to prompt {prompt.index + 1} is empty; give --prompts that the model answers"
                )
            for name in arms:
                found[name].append((_answer(prompt, timed[name], timed[None]), timed[name].ns))
            advance(1)
    return [
        replace(
            arm,
            mode="speculative",
            n_gen=prompt_set.max_tokens,
            prompts=prompt_set.title,
            answers=[answer for answer, _ in found[name]],
            samples_ns=[sample_ns for _, sample_ns in found[name]],
        )
        for name, arm in arms.items()
    ]


def _answer(prompt: BenchPrompt, own: _Timed, plain: _Timed) -> Answer:
    return Answer(
        prompt=prompt.index,
        category=prompt.category,
        tokens=len(own.tokens) - 1,
        passes=len(own.tokens) - 1 - own.tally.accepted,
        drafted=own.tally.drafted,
        accepted=own.tally.accepted,
        plain_tokens=len(plain.tokens) - 1,
        plain_ns=plain.ns,
        same_tokens=own.tokens == plain.tokens,
    )
