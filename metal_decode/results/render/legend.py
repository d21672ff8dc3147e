"""What a reader needs beside the figures: a key to the terms, and the caveats."""

import re
from collections.abc import Iterable, Sequence

from metal_decode.results.record import Record
from metal_decode.utils.diagnostics import Notice

# By a word of a column's header.
_TERMS = {
    "arm": "One engine at one setting. In sync, each step waits for the last; pipelined queues the next one ahead.",
    "interval": "Where the true figure lies, with 95% confidence. A verdict names a winner only if it excludes 1.",
    "speed-up": "The peer's time over ours, for the same work.",
    "CoV": "The standard deviation over the mean: how much the repetitions varied.",
    "GB/s": "The file's bytes that one step must read, over its time. It is counted alike for every engine.",
    "GMAC/s": "Billions of multiply-adds a second.",
    "of read": "GB/s as a share of the rate at which this machine was measured to read memory.",
    "of peak": "GB/s as a share of the chip's published bandwidth.",
    "orchestration": "The host's work to build and submit a step, as opposed to the kernels' arithmetic.",
    "tokens/pass": "Tokens gained from each read of the weights, when guessed tokens are verified together.",
    "KL": "How far the predictions are from those of exact arithmetic on the same file. 0 is identical.",
    "peak MB": (
        "The process's resident peak, or for MLX on a GPU its peak allocation. Resident memory counts mapped pages of "
        "the file, which the system could reclaim, and may miss GPU buffers: compare engines with care."
    ),
    "smallest slowdown": "The least loss of speed that these samples could have shown to be real.",
}

# The codes of each kind of warning, and what some mean for the figures.
_KINDS = {
    "The comparison": "invalid not_interleaved too_few_rounds incomplete other_host skipped no_samples",
    "The peer": "unpinned no_gpu unknown_instructions peer_bytes",
    "The model": "synthetic zero_tensors requantized",
    "Speculation": "near_ties other_tokens draft_model draft_off",
    "The machine": "loaded_host swapping battery low_power thermal",
    "Noise": "high_cov outliers drift",
}
_MEANINGS = {
    "synthetic": "They have a real model's shapes and types, so they show its speed and nothing of its quality.",
    "no_samples": "Only its output with -o json has them.",
    "no_gpu": "These are not GPU figures.",
    "unpinned": "The pinned build's speed may differ.",
    "loaded_host": "Every time here may be too long.",
    "swapping": "Some times may be too long.",
}
# Many arms can have these, so each is told once.
_NOISE = {
    "high_cov": "Repetitions varied by more than 5%",
    "outliers": "Some repetitions lay far from the rest",
    "drift": "Speed changed by more than 5% during the run",
}


def key(headers: Iterable[str]) -> list[tuple[str, str]]:
    text = "\n".join(headers)
    return [(term, meaning) for term, meaning in _TERMS.items() if term in text]


def _fact(notice: Notice) -> str:
    """A warning's first sentence says what happened. The rest is advice to whoever ran it."""
    first = re.split(r"(?<=\.) ", notice.message, maxsplit=1)[0]
    return f"{first} {_MEANINGS[notice.code]}" if notice.code in _MEANINGS else first


def _noise(record: Record, notices: Sequence[Notice]) -> list[str]:
    timed = sum(bool(arm.samples_ns) for arm in record.arms)
    counts = {text: sum(notice.code == code for notice in notices) for code, text in _NOISE.items()}
    lines = [f"{text} in {count} of {timed} arms." for text, count in counts.items() if count]
    return [*lines, "The intervals include this noise, so they say more than any single time does."]


def caveats(record: Record) -> list[tuple[str, list[str]]]:
    kinds = {code: kind for kind, codes in _KINDS.items() for code in codes.split()}
    groups: dict[str, list[Notice]] = {kind: [] for kind in (*_KINDS, "Our engine")}
    for notice in record.warnings:
        groups[kinds.get(notice.code, "Our engine")].append(notice)
    return [
        (kind, _noise(record, notices) if kind == "Noise" else list(dict.fromkeys(map(_fact, notices))))
        for kind, notices in groups.items()
        if notices
    ]
