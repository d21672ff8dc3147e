"""Speculative decoding. Every token is sampled from the target model's logits, so drafts never change the output."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import cast

import mlx.core as mx
import numpy as np

from metal_decode.model import Model, TraceKey
from metal_decode.model.sequence import TokenSequence
from metal_decode.runtime import decode_loop
from metal_decode.runtime.sampling import Sampler, greedy
from metal_decode.runtime.speculative.cost_model import PassCosts
from metal_decode.runtime.speculative.speculator import Speculator

_INITIAL_GAIN = 0.05  # The gain is the expected speed-up from drafts, minus 1.
_GAIN_SMOOTHING = 0.1  # The weight of the latest pass in the gain's moving average.


class _Passes:
    """Runs and times the verification passes of one generation."""

    def __init__(self, model: Model, sequence: TokenSequence, sampler: Sampler, costs: PassCosts) -> None:
        self._model, self._sequence, self._sampler, self.costs = model, sequence, sampler, costs
        costs.forget_step()
        self.pipelining_gain = 0.0  # The fraction of a step that pipelining would hide.
        self._host_fractions: deque[float] = deque([0.0], maxlen=5)
        self._traced: set[TraceKey] = set()

    def verify(self, token: int, draft: Sequence[int]) -> tuple[list[int], np.ndarray]:
        """Run the token and the draft. Return the accepted draft tokens plus one more token, and the logits."""
        length, start_s = self._sequence.length, time.perf_counter()
        logits = self._model((self._sequence, [token, *draft]), all_logits=True)
        build_s = time.perf_counter() - start_s
        # A sampler other than `greedy` may have state, which rejected draft tokens must not advance.
        chosen = cast(list[int], self._sampler(logits if self._sampler is greedy else logits[:1]).tolist())
        self._observe(len(draft) + 1, build_s, time.perf_counter() - start_s)
        n_accepted = 0
        while n_accepted < len(draft) and chosen[n_accepted] == draft[n_accepted]:
            n_accepted += 1
            if n_accepted == len(chosen):
                chosen.append(cast(int, self._sampler(logits[n_accepted : n_accepted + 1]).item()))
        if n_accepted < len(draft):
            self._sequence.rewind(length + 1 + n_accepted)
        return chosen[: n_accepted + 1], np.asarray(logits)

    def _observe(self, width: int, build_s: float, seconds: float) -> None:
        kernels = self._model.kernels
        if kernels.compiles:  # The sequence already holds the pass's tokens.
            key = self._model.trace_key([self._sequence], (0,))._replace(query_lens=(width,))
            if key not in self._traced:
                self._traced.add(key)
                return
        self.costs.observe(width, seconds)
        if (step_s := self.costs.step_s) and self._model.is_lazy:
            # A GPU also idles until the first command buffer is encoded, and while the host wakes.
            self._host_fractions.append(build_s * (2 if kernels.device == "gpu" else 1) / step_s)
            self.pipelining_gain = min(self._host_fractions)  # Pipelined steps go untimed, so an outlier would persist.


def speculative_steps(
    model: Model, sequence: TokenSequence, logits: mx.array, sampler: Sampler, count: int, speculator: Speculator
) -> Iterator[int]:
    """Generate the same tokens as `pipelined_steps`, verifying drafts where that is faster.

    Drafting needs the latest token, but pipelining queues the next step before that token is known. So this loop waits
    for each token while recent drafts gain more than pipelining would, and otherwise runs ahead.
    """
    passes, gain = _Passes(model, sequence, sampler, speculator.config.costs), _INITIAL_GAIN
    is_fixed, stats = bool(speculator.config.length), speculator.stats
    token, remaining = sampler(logits), count
    row: mx.array | np.ndarray = logits
    while remaining:
        current, current_row = token, row
        if runs_ahead := model.is_lazy and not is_fixed and remaining > 1 and gain <= passes.pipelining_gain:
            row = model((sequence, current))
            token = sampler(row)
            model.submit(token, sequence)
        value, remaining = cast(int, current.item()), remaining - 1
        decode_loop.require_finite(current_row)
        speculator.append(value)
        yield value
        if not remaining:
            return
        may_draft = is_fixed or not (runs_ahead or passes.costs.needs_step)
        passes.costs.decay()
        plan = speculator.plan(speculator.width_costs(), run_draft_model=may_draft)
        gain += _GAIN_SMOOTHING * (plan.speedup - 1 - gain)
        if runs_ahead:
            continue
        draft = plan.draft if may_draft else []
        (*accepted, last), rows = passes.verify(value, draft)
        stats.drafted += len(draft)
        for value, current_row in zip(accepted, rows, strict=False):
            decode_loop.require_finite(current_row)
            speculator.append(value)
            stats.accepted += 1
            yield value
        token, row, remaining = mx.array([last], mx.uint32), rows[len(accepted)], remaining - len(accepted)
