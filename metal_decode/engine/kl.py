"""The KL divergence between two models' predictions, and a fixed text to measure it on."""

import statistics
from collections.abc import Iterable
from itertools import cycle, islice

import numpy as np

from metal_decode.errors import InputError, ModelError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.runtime.logprobs import log_sum_exp
from metal_decode.tokenizer import Tokenizer

POSITIONS = 128  # The default count of positions, the size of one forward pass, and the fewest that can fail a check.

_TEXT = (
    "The lighthouse stood at the end of a long stone pier, and every evening the keeper climbed its one hundred "
    "and twelve steps to light the lamp. She kept a notebook of the ships that passed: their names, the time, and "
    "the direction of the wind. In winter there were few, and she read books about mathematics instead. A prime "
    "number, she learned, is a whole number greater than one that cannot be divided by any smaller number except "
    "one. The first five are 2, 3, 5, 7 and 11. One night a storm broke the window of the lamp room, and the rain "
    'put out the flame. "We need another light," she said to her son, who ran to the village and came back with '
    "twenty neighbours, each of them carrying a lantern. They stood on the pier until morning, and no ship was lost."
)


def fixed_sequence(checkpoint: Checkpoint, positions: int) -> list[int]:
    """Return tokens of English, which give realistically sharp predictions. With no tokenizer, return random ids."""
    try:
        return list(islice(cycle(Tokenizer(checkpoint.vocabulary).encode(_TEXT)), positions))
    except (ModelError, InputError):
        return np.random.default_rng(0).integers(0, checkpoint.config.vocab_size, positions).tolist()


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    """The log-softmax of one position's logits, in float64."""
    precise = logits.astype(np.float64)
    return precise - log_sum_exp(precise)


def kl(expected: np.ndarray, got: np.ndarray) -> float:
    p, q = log_probabilities(expected), log_probabilities(got)
    return max(0.0, float((np.exp(p) * (p - q)).sum()))  # Not `@`, which would leave BLAS's threads spinning.


def mean_kl(expected: Iterable[np.ndarray], got: Iterable[np.ndarray]) -> float:
    return statistics.fmean(kl(*rows) for rows in zip(expected, got, strict=True))
