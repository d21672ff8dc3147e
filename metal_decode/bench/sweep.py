"""Expands the options of `bench`, `compare` and `benchmark()` into workloads."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from metal_decode.bench.speculative import dataset
from metal_decode.bench.workload import MODES, Workload
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.results.record import Mode


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The constructor validates every option that needs no model, because opening a model may start a download."""

    modes: Collection[str]
    n_gen: Sequence[int] | None  # None means each mode's own default.
    repetitions: int | None  # None means each mode's own default.
    n_prompt: Sequence[int]
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    threads: Sequence[int | None]
    kernels: str
    cache_type: str
    drafts: tuple[str | os.PathLike[str], ...]
    prompts: Path | None

    def __post_init__(self) -> None:
        self._step_workloads()

    @property
    def _step_modes(self) -> tuple[Mode, ...]:
        return cast(tuple[Mode, ...], tuple(mode for mode in self.modes if mode != "speculative"))

    def unused_options(self) -> dict[str, str]:
        """Map each option that is set but has no effect in these modes to the reason, as in "in the ... mode"."""
        if "speculative" not in self.modes:
            is_set = {"drafts": bool(self.drafts), "prompts": bool(self.prompts)}
            return {name: "without the speculative mode" for name in is_set if is_set[name]}
        is_set = {"n_prompt": any(self.n_prompt), "depths": any(self.depths), "widths": self.widths != (1,)}
        return {name: "in the speculative mode" for name in is_set if is_set[name] and not self._step_modes}

    def _step_workloads(self) -> list[Workload]:
        """Return one workload for each combination. Only the first arm times prefill, so a further -p runs only it."""
        base = Workload(kernels=self.kernels, cache_type=self.cache_type, modes=MODES)
        if self.repetitions is not None:
            base = replace(base, repetitions=self.repetitions)
        prompt_sizes: Sequence[int] = [0]
        if self._step_modes or "speculative" not in self.modes:
            base = replace(base, modes=self._step_modes, depths=self.depths, widths=self.widths)
            prompt_sizes = self.n_prompt
        first_arm = replace(base, modes=base.modes[:1], widths=base.widths[:1] if base.modes[0] == "sync" else (1,))
        sizes = [(n_gen, n_prompt) for n_gen in self.n_gen or [base.n_gen] for n_prompt in prompt_sizes]
        sizes = [pair for pair in sizes if any(pair)] or sizes  # As in llama-bench, -n 0 with -p 0 is no test.
        return [
            replace(
                base if n_gen and n_prompt == prompt_sizes[0] else first_arm,
                threads=threads,
                n_gen=n_gen,
                n_prompt=n_prompt,
            )
            for threads in self.threads
            for n_gen, n_prompt in sizes
        ]

    def workloads(self, checkpoint: Checkpoint) -> list[Workload]:
        workloads = self._step_workloads()
        if "speculative" not in self.modes:
            return workloads

        def with_prompts(workload: Workload) -> Workload:
            max_tokens = workload.n_gen if self.n_gen else dataset.ANSWER_TOKENS
            repetitions = self.repetitions or dataset.ANSWER_REPETITIONS
            prompt_set = dataset.prepare(checkpoint, self.prompts, self.drafts, max_tokens, repetitions)
            return replace(workload, modes=self._step_modes, prompt_set=prompt_set)

        return [with_prompts(w) if w.n_prompt == workloads[0].n_prompt else w for w in workloads]
