"""Times each prompt's answer with and without speculative decoding, in turn. Every engine uses this loop."""

import time
from collections.abc import Callable, Generator, Mapping, Set
from contextlib import closing
from dataclasses import dataclass, replace

from metal_decode.bench.speculative.dataset import BenchPrompt, PromptSet
from metal_decode.errors import InputError
from metal_decode.results.record import Answer, Arm
from metal_decode.runtime.speculative.speculator import DraftStats
from metal_decode.utils import progress

_WARM_UP_TOKENS = 8

TokenStream = Generator[int, None, None]
# Starts an answer to a prefilled prompt. It takes the drafter's name (None for plain decoding) and the token limit.
StartAnswer = Callable[[str | None, int, DraftStats], TokenStream]


@dataclass(frozen=True)
class _Timed:
    tokens: list[int]
    stats: DraftStats
    ns: int


def _timed(start: StartAnswer, name: str | None, count: int, end_tokens: Set[int]) -> _Timed:
    """Time from the prompt's logits to the last token. All the drafter's work counts, its own prefill included."""
    tokens, stats, elapsed_ns = [], DraftStats(), 0
    with closing(start(name, count, stats)) as answer:
        start_ns = time.perf_counter_ns()
        for token in answer:
            elapsed_ns = time.perf_counter_ns() - start_ns
            tokens.append(token)
            if token in end_tokens:
                break
    return _Timed(tokens, stats, elapsed_ns)


def measure(
    prompt_set: PromptSet,
    prefill: Callable[[BenchPrompt], StartAnswer],
    arms: Mapping[str | None, Arm],
    end_tokens: Set[int],
    pipelined: bool = False,
) -> list[Arm]:
    """Fill in `arms`, which are keyed by drafter name. An arm under None gets the answers without drafts.

    A `pipelined` engine queues an extra step before it sees the end token. A plain answer that ends early is therefore
    timed again, with its length as the limit.
    """
    names = list(dict.fromkeys([None, *arms]))
    max_tokens = prompt_set.max_tokens
    results = {
        name: replace(arm, mode="speculative", n_gen=max_tokens, prompts=prompt_set.title, answers=[], samples_ns=[])
        for name, arm in arms.items()
    }
    first_index = prompt_set.prompts[0].index  # Makes the order alternate even if each round has one prompt.
    with progress.task("Timing answers", len(prompt_set.prompts)) as advance:
        for number, prompt in enumerate(prompt_set.prompts):
            start = prefill(prompt)
            if number == 0:
                for name in names:
                    _timed(start, name, min(_WARM_UP_TOKENS, max_tokens), end_tokens)
            order = names[:: -1 if (first_index + number) % 2 else 1]
            timed = {name: _timed(start, name, max_tokens, end_tokens) for name in order}
            if pipelined and len(timed[None].tokens) < max_tokens:
                timed[None] = _timed(start, None, len(timed[None].tokens), end_tokens)
            if min(len(answer.tokens) for answer in timed.values()) < 2:
                raise InputError(f"the answer to prompt {prompt.index + 1} is empty; give other --prompts")
            for name, arm in results.items():
                arm.answers.append(_answer(prompt, timed[name], timed[None]))
                arm.samples_ns.append(timed[name].ns)
            advance(1)
    return list(results.values())


def _answer(prompt: BenchPrompt, timed: _Timed, plain: _Timed) -> Answer:
    return Answer(
        prompt=prompt.index,
        category=prompt.category,
        tokens=len(timed.tokens) - 1,
        passes=len(timed.tokens) - 1 - timed.stats.accepted,
        drafted=timed.stats.drafted,
        accepted=timed.stats.accepted,
        plain_tokens=len(plain.tokens) - 1,
        plain_ns=plain.ns,
        same_tokens=timed.tokens == plain.tokens,
    )
