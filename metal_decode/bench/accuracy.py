"""Accuracy: the mean KL divergence of each engine's decode logits from `reference`'s, measured after the timing."""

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

_MIN_POSITIONS = 16


@dataclass(frozen=True)
class ReferenceLogits:
    tokens: tuple[int, ...]
    path: bytes  # A .npy file with the logits after each token.

    @classmethod
    def of(cls, checkpoint: Checkpoint, timed_tokens: int, folder: Path) -> "ReferenceLogits":
        """Pick no more positions than are timed, so that a short run of a slow engine stays short."""
        count = min(max(timed_tokens, _MIN_POSITIONS), POSITIONS, checkpoint.config.context_length)
        return cls(tuple(fixed_sequence(checkpoint, count)), bytes(folder / "logits.npy"))

    def compute(self, checkpoint: Checkpoint) -> None:
        with progress.task("Computing reference logits, to measure each engine's accuracy", 1):
            model = engine.load(checkpoint, "reference").model
            logits = decode_loop.prefill_logits(model, model.sequence(), self.tokens)
        with files.replacing(Path(os.fsdecode(self.path))) as scratch, scratch.open("wb") as file:
            np.save(file, logits)
        mx.clear_cache()


def with_kl(
    arms: Sequence[Arm], reference: ReferenceLogits | None, decode: Callable[[Sequence[int]], Iterable[np.ndarray]]
) -> list[Arm]:
    """Fill in the arms' mean KL. `decode` feeds the engine one token a step, and yields the logits of each step."""
    if reference is None:
        return list(arms)
    kl = mean_kl(np.load(os.fsdecode(reference.path)), map(decode_loop.require_finite, decode(reference.tokens)))
    return [replace(arm, mean_kl=kl, kl_positions=len(reference.tokens)) for arm in arms]
