"""Log-probabilities from the model's raw logits, before any temperature, penalty or grammar."""

from typing import NamedTuple

import numpy as np

MAX_TOP_LOGPROBS = 1024


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]  # The likeliest first.


def log_sum_exp(logits: np.ndarray) -> float:
    """Subtract this from a logit to get its log-probability. The exponentials have the precision of `logits`."""
    peak = logits.max()
    return float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))


def token_logprob(logits: np.ndarray, token: int, top_logprobs: int) -> TokenLogprob:
    log_sum, count = log_sum_exp(logits), min(top_logprobs, len(logits))
    likeliest = np.argpartition(logits, -count)[-count:].tolist() if count else []
    top = sorted(((other, float(logits[other]) - log_sum) for other in likeliest), key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprob(token, float(logits[token]) - log_sum, top)
