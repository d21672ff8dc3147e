"""Each engine's distance from `reference`, on the path that is timed. It is measured once, after the timing."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from metal_decode import engine
from metal_decode.engine.kl import POSITIONS, fixed_sequence, mean_kl
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.results.record import Arm
from metal_decode.runtime import decode_loop
from metal_decode.utils import files, progress

_LEAST_POSITIONS = 16


@dataclass(frozen=True)
class ReferenceLogits:
    tokens: tuple[int, ...]
    path: bytes  # Of the logits after each.

    @classmethod
    def of(cls, checkpoint: Checkpoint, timed_tokens: int, folder: Path) -> "ReferenceLogits":
        """For no more positions than are timed, so that a short run of a slow engine stays short."""
        count = min(max(timed_tokens, _LEAST_POSITIONS), POSITIONS, checkpoint.config.context_length)
        return cls(tuple(fixed_sequence(checkpoint, count)), bytes(folder / "logits.npy"))

    def compute(self, checkpoint: Checkpoint) -> None:
        with progress.task("Running reference, for each engine's accuracy", 1):
            model = engine.load(checkpoint, "reference").model
            logits = decode_loop.prefill_logits(model, model.sequence(), self.tokens)
        with files.replacing(Path(os.fsdecode(self.path))) as scratch, scratch.open("wb") as file:
            np.save(file, logits)
        mx.clear_cache()


def with_kl(
    arms: Sequence[Arm], exact: ReferenceLogits | None, single_steps: Callable[[Sequence[int]], Iterable[np.ndarray]]
) -> list[Arm]:
    if exact is None:
        return list(arms)
    kl = mean_kl(np.load(os.fsdecode(exact.path)), map(decode_loop.finite, single_steps(exact.tokens)))
    return [replace(arm, mean_kl=kl, kl_positions=len(exact.tokens)) for arm in arms]
