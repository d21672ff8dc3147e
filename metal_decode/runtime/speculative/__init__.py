"""Decoding with drafts. Every token is the sampler's own choice from the target's logits, so a draft changes none."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import cast

import mlx.core as mx
import numpy as np

from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence
from metal_decode.runtime import decode_loop
from metal_decode.runtime.sampling import Sampler, greedy
from metal_decode.runtime.speculative.cost_model import PassCosts
from metal_decode.runtime.speculative.draft_model import DraftModel, ModelDrafter
from metal_decode.runtime.speculative.planner import Drafter, Planner
from metal_decode.runtime.speculative.prompt_lookup import PromptLookupDrafter
from metal_decode.runtime.speculative.verify_sizes import VerifySizes

_FIRST_GAIN = 0.05
_RECENT = 0.1  # The weight of the latest pass in a running mean.


@dataclass(frozen=True)
class SpeculativeConfig:
    verify_sizes: VerifySizes
    draft: DraftModel | None = None  # Beside lookup.


@dataclass
class DraftStats:
    drafted: int = 0
    accepted: int = 0  # Tokens that needed no pass of their own.


class _Passes:
    """One generation's passes, and what their timing has shown."""

    def __init__(self, model: Model, sequence: TokenSequence, sampler: Sampler, widths: VerifySizes) -> None:
        self._model, self._sequence, self._sampler, self._widths = model, sequence, sampler, widths
        self.costs = PassCosts(widths.costs)
        self.exposed = 0.0  # The share of a step that a pipeline would hide.
        self._builds: deque[float] = deque([0.0], maxlen=5)
        self._traced: set[tuple[int, int]] = set()

    def choices(self, most: int) -> dict[int, float]:
        """The cost of each width that the next pass may have. The cache must grow where single steps would grow it."""
        sequence = self._sequence
        sequence.reserve(sequence.length + 1)
        most, allowed = min(most, sequence.capacity - sequence.length), self._widths.allowed(self._model, sequence)
        self.costs.decay()
        return {width: cost for width, cost in self.costs.curve().items() if width <= most and width in allowed}

    def verify(self, token: int, draft: Sequence[int]) -> tuple[list[int], np.ndarray]:
        """Feed the token and the draft. Return what is chosen, up to the first that differs from it, and the logits."""
        length, start_s = self._sequence.length, time.perf_counter()
        logits = self._model((self._sequence, [token, *draft]), all_logits=True)
        build_s = time.perf_counter() - start_s
        # Any other sampler has a state, which only the tokens that are kept may advance.
        chosen = cast(list[int], self._sampler(logits if self._sampler is greedy else logits[:1]).tolist())
        self._observe(len(draft) + 1, build_s, time.perf_counter() - start_s)
        kept = 0
        while kept < len(draft) and chosen[kept] == draft[kept]:
            kept += 1
            if kept == len(chosen):
                chosen.append(cast(int, self._sampler(logits[kept : kept + 1]).item()))
        if kept < len(draft):
            self._sequence.rewind(length + 1 + kept)
        return chosen[: kept + 1], np.asarray(logits)

    def _observe(self, width: int, build_s: float, seconds: float) -> None:
        kernels, shape = self._model.kernels, (width, self._sequence.capacity)
        if kernels.compiles and shape not in self._traced:
            self._traced.add(shape)
            return
        self.costs.observe(width, seconds)
        if (step_s := self.costs.step_s) and self._model.is_lazy:
            # A GPU also idles until the first command buffer is encoded, and while the host wakes.
            self._builds.append(build_s * (1 + (kernels.device == "gpu")) / step_s)
            self.exposed = min(self._builds)  # Only a pass that waits is timed, so a stall here would last for ever.


def speculative_steps(
    model: Model,
    sequence: TokenSequence,
    logits: mx.array,
    sampler: Sampler,
    count: int,
    speculation: SpeculativeConfig,
    stats: DraftStats,
) -> Iterator[int]:
    """The tokens of `pipelined_steps`.

    A draft needs the latest token, and a pipeline queues the next step before that is known. So it waits for each token
    while drafts have lately gained more than the pipeline would, and otherwise runs ahead.
    """
    passes, gain = _Passes(model, sequence, sampler, speculation.verify_sizes), _FIRST_GAIN
    planner, prompt_length = None, sequence.length
    token, left = sampler(logits), count
    row: mx.array | np.ndarray = logits
    with ExitStack() as borrowed:
        while left:
            current, its_row = token, row
            if runs_ahead := model.is_lazy and left > 1 and gain <= passes.exposed:
                row = model((sequence, current))
                token = sampler(row)
                mx.async_eval(token)
            value, left = cast(int, current.item()), left - 1
            decode_loop.finite(its_row)
            yield value
            if not left:
                return
            if planner is None:  # Only now, so that the first token does not wait for it.
                prompt = sequence.tokens[:prompt_length]
                planner = Planner(_drafters(speculation, prompt, count, passes.costs, borrowed))
            planner.append(value)
            drafts = not (runs_ahead or passes.costs.needs_step)
            plan = planner.plan(passes.choices(left), run_draft_model=drafts)
            gain += _RECENT * (plan.speedup - 1 - gain)
            if runs_ahead:
                continue
            draft = plan.draft * drafts
            (*accepted, last), rows = passes.verify(value, draft)
            stats.drafted += len(draft)
            for value, its_row in zip(accepted, rows, strict=False):
                decode_loop.finite(its_row)
                yield value
                planner.append(value)
                stats.accepted += 1
            token, row, left = mx.array([last], mx.uint32), rows[len(accepted)], left - len(accepted)


def _drafters(
    speculation: SpeculativeConfig, prompt: Sequence[int], count: int, costs: PassCosts, borrowed: ExitStack
) -> list[Drafter]:
    drafters: list[Drafter] = [PromptLookupDrafter(prompt)]
    if draft := speculation.draft:
        drafters.append(
            ModelDrafter(draft, borrowed.enter_context(draft.prefix_cache.acquire(prompt)), prompt, count, costs)
        )
    return drafters
