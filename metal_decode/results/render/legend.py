"""A report's legend: the key to its terms, and its caveats."""

import re
from collections.abc import Iterable, Sequence

from metal_decode.results.record import Record
from metal_decode.utils.diagnostics import Notice

# A term is explained if it appears in any column header, or in the name of a row.
_TERMS = {
    "test": "As in llama-bench: tgN decodes N tokens, ppN prefills N, and @ dN starts with N tokens in the KV cache.",
    "pipelined": "Greedy generation, which queues each step ahead. Other rows wait for each step, like llama-bench.",
    "width": "The tokens in each forward pass, as when a batch or draft tokens are decoded.",
    "draft": "The drafter of speculative decoding. lookup is prompt lookup (n-gram), and auto uses it where it pays.",
    "control": "llama-bench on one thread, which shows how much its other threads help.",
    "interval": "The 95% confidence interval. A verdict names a winner only if the ratio's interval excludes 1.",
    "speed-up": "The other engine's time for the same work, divided by metal-decode's. Above 1, metal-decode wins.",
    "CoV": "Coefficient of variation: the standard deviation of the times divided by their mean.",
    "GB/s": "The file's weight bytes per step, divided by the step's time. The byte count is the same for all engines.",
    "GMAC/s": "Billions of multiply-adds a second.",
    "share of memory bandwidth": "GB/s divided by the rate at which this machine was measured to read memory.",
    "share of peak bandwidth": "GB/s divided by the chip's published memory bandwidth.",
    "orchestration": "The host's work to build and submit a step, as opposed to the kernels' arithmetic.",
    "tokens/pass": "Tokens generated per forward pass of the target model, accepted draft tokens included.",
    "first token ms": "The mean time from sending a new prompt to the first text, by the client's clock.",
    "warm first token": "The same time in the later turns of a conversation, whose start the server may have cached.",
    "total tokens/s": "Throughput: the generated tokens of all streams, divided by the wall time, prefill included.",
    "KL": "The mean KL divergence from exact float32 arithmetic on the same file. 0 means identical.",
    "peak MB": (
        "Peak resident memory, or on a GPU MLX's peak plus the process's own. Resident memory counts mapped pages of "
        "the file, which the system could reclaim, and may miss GPU buffers, so compare engines with care."
    ),
    "smallest slowdown": "The smallest slowdown that would have been statistically significant with these samples.",
}

# The warning codes under each heading of the caveats.
_KINDS = {
    "The comparison": "invalid not_interleaved too_few_rounds incomplete other_host skipped no_samples imprecise",
    "The other engine": "unpinned no_gpu unknown_instructions peer_bytes peer_args peer_model unchecked peer_failed",
    "The model": "synthetic zero_tensors requantized",
    "Greedy text": "not_reproducible",
    "Speculation": "near_ties other_tokens draft_model draft_off",
    "The machine": "loaded_host swapping battery low_power thermal",
    "Noise": "high_cov outliers drift",
}
_MEANINGS = {  # What a warning means for the figures, by code.
    "synthetic": "They have a real model's shapes and types, so they show its speed but not its quality.",
    "no_samples": "Only llama-bench's -o json output has samples.",
    "no_gpu": "These are not GPU figures.",
    "unpinned": "The pinned build's speed may differ.",
    "loaded_host": "Every time here may be too long.",
    "swapping": "Some times may be too long.",
}
# Many arms can have these warnings, so each is summarized in one line.
_NOISE = {
    "high_cov": "Repetitions varied by more than 5%",
    "outliers": "Some repetitions lay far from the rest",
    "drift": "Speed changed by more than 5% during the run",
}


def key(headers: Iterable[str]) -> list[tuple[str, str]]:
    text = "\n".join(headers)
    return [(term, meaning) for term, meaning in _TERMS.items() if re.search(rf"\b{term}", text)]


def _fact(notice: Notice) -> str:
    """Keep a warning's first sentence, which says what happened. The rest is advice for whoever ran the benchmark."""
    first = re.split(r"(?<=\.) ", notice.message, maxsplit=1)[0]
    return f"{first} {_MEANINGS[notice.code]}" if notice.code in _MEANINGS else first


def _noise(record: Record, notices: Sequence[Notice]) -> list[str]:
    timed = sum(bool(arm.samples_ns) for arm in record.arms)
    counts = {text: sum(notice.code == code for notice in notices) for code, text in _NOISE.items()}
    lines = [f"{text} in {count} of {timed} timings." for text, count in counts.items() if count]
    if not any(arm.tokens_per_s_low for arm in record.arms):
        return lines
    return [*lines, "The intervals include this noise, so rely on them rather than on any single time."]


def caveats(record: Record) -> list[tuple[str, list[str]]]:
    kinds = {code: kind for kind, codes in _KINDS.items() for code in codes.split()}
    groups: dict[str, list[Notice]] = {kind: [] for kind in (*_KINDS, "Our engine")}
    is_cpu_run = all(arm.device == "cpu" for arm in record.arms) and any(arm.is_ours for arm in record.arms)
    for notice in (notice for notice in record.warnings if not (is_cpu_run and notice.code == "no_gpu")):
        groups[kinds.get(notice.code, "Our engine")].append(notice)
    return [
        (kind, _noise(record, notices) if kind == "Noise" else list(dict.fromkeys(map(_fact, notices))))
        for kind, notices in groups.items()
        if notices
    ]
