"""Statistics from raw samples, the same for every engine: means, CoV, speed-ups and confidence intervals."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from metal_decode.results.record import Answer, Arm, Gains, Host, ModelFacts, Phase, Request

CONFIDENCE = 0.95


def cov(values: Sequence[float]) -> float | None:
    """Return the coefficient of variation: the sample standard deviation (n - 1) divided by the mean."""
    if len(values) < 2 or not any(values):
        return None
    return statistics.stdev(values) / statistics.fmean(values)


def _mean_ms(values_ns: Sequence[float]) -> float | None:
    return statistics.fmean(values_ns) / 1e6 if values_ns else None


def _ratio(numerator: float | None, denominator: float | None, scale: float = 1.0) -> float | None:
    return numerator / denominator * scale if numerator is not None and denominator else None


def summarize(arm: Arm, model: ModelFacts, host: Host) -> Arm:
    """Fill in an arm's derived fields. Rates come from the mean time, never from a mean of rates."""
    if arm.samples_ns:
        low, high = speed(arm).interval or (None, None)
        arm = replace(arm, tokens_per_s_low=low, tokens_per_s_high=high)
    if arm.answers:
        return _summarize_answers(arm)
    if arm.requests:
        return _summarize_requests(arm)
    model = arm.peer_model or model
    ms_per_token = _ratio(_mean_ms(arm.samples_ns), arm.n_gen)
    gb_per_s = _ratio(model.weight_bytes_per_token, ms_per_token, 1e-6 / arm.width)  # A pass reads the weights once.
    first_token_ms = _mean_ms(arm.prefill_samples_ns)
    steps = [step.total_ns for step in arm.steps]
    orchestration = [step.orchestration_ns for step in arm.split_steps]
    device = [step.device_ns for step in arm.split_steps]
    host_gb_per_s = None if arm.ranks else gb_per_s  # `host` describes only rank 0.
    return replace(
        arm,
        ms_per_token=ms_per_token,
        tokens_per_s=_ratio(1000, ms_per_token),
        cov=cov(arm.samples_ns),
        gb_per_s=gb_per_s,
        gmac_per_s=_ratio(model.macs_per_token, ms_per_token, 1e-6),
        read_bandwidth_share=_ratio(host_gb_per_s, dict(host.read_by_threads).get(arm.threads, host.read_gb_per_s)),
        peak_bandwidth_share=_ratio(host_gb_per_s, host.peak_gb_per_s),
        prefill_tokens_per_s=_ratio(arm.n_prompt, first_token_ms, 1000),
        first_token_ms=first_token_ms,
        step_cov=cov(steps),
        step_p50_ms=float(np.percentile(steps, 50)) / 1e6 if steps else None,
        step_p99_ms=float(np.percentile(steps, 99)) / 1e6 if steps else None,
        orchestration_ms=_mean_ms(orchestration),
        orchestration_cov=cov(orchestration),
        device_ms=_mean_ms(device),
        device_cov=cov(device),
        wire_ms=_mean_ms(arm.wire_ns),
        ranks=[replace(rank, device_ms=_mean_ms(rank.device_ns)) for rank in arm.ranks],
    )


def _summarize_answers(arm: Arm) -> Arm:
    """A speculative arm has no GB/s, because a pass yields several tokens, and no CoV, because its answers differ."""
    timed = list(zip(arm.answers, arm.samples_ns, strict=True))
    names = dict.fromkeys(answer.category for answer in sorted(arm.answers, key=lambda answer: answer.prompt))
    overall = _gains(timed)
    return replace(
        arm,
        ms_per_token=overall.ms_per_token,
        tokens_per_s=1000 / overall.ms_per_token,
        plain_ms_per_token=overall.plain_ms_per_token,
        tokens_per_pass=overall.tokens_per_pass,
        speedup_over_plain=overall.speedup_over_plain,
        speedup_interval=overall.speedup_interval,
        same_tokens=overall.same_tokens,
        categories={name: _gains([(answer, ns) for answer, ns in timed if answer.category == name]) for name in names},
    )


def _summarize_requests(arm: Arm) -> Arm:
    """A served arm has no GB/s and no CoV, for the same reasons as a speculative one."""
    counted = [request for request in arm.requests if _is_under_load(arm, request)]
    reported = [(r.cached_tokens, r.prompt_tokens) for r in counted if r.cached_tokens is not None and r.prompt_tokens]
    return replace(
        arm,
        ms_per_token=1000 / speed(arm).value,
        tokens_per_s=speed(arm).value,
        total_tokens_per_s=speed(arm, "throughput").value,
        first_token_ms=_mean_ms(arm.samples("prefill")),
        cached_first_token_ms=_mean_ms(arm.samples("cached prefill")),
        longest_gap_ms=max(request.longest_gap_ns for request in counted) / 1e6,
        cached_share=_ratio(sum(cached for cached, _ in reported), sum(total for _, total in reported)),
    )


def _is_under_load(arm: Arm, request: Request) -> bool:
    """The agent mode's first request runs alone, whatever the concurrency, so only its first token counts."""
    return arm.mode != "agent" or request.turn > 0


def request_samples(arm: Arm, phase: Phase) -> list[tuple[int, int, int]]:
    """Return a served arm's (round, ns, count) samples. The count is of tokens, or 1 for a time to first token."""
    timed = list(zip(arm.rounds, arm.requests, arm.samples_ns, strict=True))
    if phase in ("prefill", "cached prefill"):
        return [(unit, r.first_token_ns, 1) for unit, r, _ in timed if (phase == "prefill") != bool(r.turn)]
    timed = [(unit, request, ns) for unit, request, ns in timed if _is_under_load(arm, request)]
    if phase == "decode":
        return [(unit, ns, request.timed_tokens) for unit, request, ns in timed if request.timed_tokens]
    spans = defaultdict(list)
    for unit, request, ns in timed:
        spans[unit].append((request.start_ns, request.start_ns + request.first_token_ns + ns, request.tokens))
    columns = {unit: zip(*rows, strict=True) for unit, rows in spans.items()}
    return [(unit, max(ends) - min(starts), sum(tokens)) for unit, (starts, ends, tokens) in columns.items()]


def has_request_times(arm: Arm) -> bool:
    """Return whether every round of a served arm has a positive time in each of its mode's phases."""
    phases = [phase for phase in get_args(Phase) if phase != "cached prefill" or arm.mode == "agent"]
    units = ({unit for unit, ns, count in request_samples(arm, phase) if ns and count} for phase in phases)
    return bool(arm.requests) and all(rounds == set(arm.rounds) for rounds in units)


def _gains(timed: Sequence[tuple[Answer, int]]) -> Gains:
    """Each prompt is one statistical unit, so the interval covers variation between prompts as well as noise."""
    ours = _unit_times_ms((answer.prompt, sample_ns, answer.tokens) for answer, sample_ns in timed)
    plain = _unit_times_ms((answer.prompt, answer.plain_ns, answer.plain_tokens) for answer, _ in timed)
    speedup, tokens = paired(ours, plain), sum(answer.tokens for answer, _ in timed)
    return Gains(
        prompts=len(ours),
        tokens=tokens,
        ms_per_token=statistics.fmean(ours.values()),
        plain_ms_per_token=statistics.fmean(plain.values()),
        tokens_per_pass=tokens / sum(answer.passes for answer, _ in timed),
        speedup_over_plain=speedup.value,
        speedup_interval=speedup.interval,
        same_tokens=all(answer.same_tokens for answer, _ in timed),
    )


def _unit_times_ms(samples: Iterable[tuple[int, int, int]]) -> dict[int, float]:
    """Turn (unit, ns, tokens) samples into ms per token for each unit, such that the mean is total time / total tokens.

    A unit's deviation from that mean is weighted by its tokens, which gives the ratio's variance (the delta method).
    """
    totals: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for unit, sample_ns, tokens in samples:
        totals[unit] += sample_ns / 1e6, tokens
    mean_ms, mean_tokens = np.mean(list(totals.values()), axis=0)
    per_token = mean_ms / mean_tokens
    return {unit: float(per_token + (ms - per_token * tokens) / mean_tokens) for unit, (ms, tokens) in totals.items()}


def token_times_ms(arm: Arm, phase: Phase) -> dict[int, float]:
    """Return ms per token for each independent unit: a round if there were rounds, else a repetition or a prompt."""
    if arm.requests:
        return _unit_times_ms(request_samples(arm, phase))
    samples = arm.samples(phase)
    if arm.answers:
        unit_ids = arm.rounds or [answer.prompt for answer in arm.answers]
        return _unit_times_ms(zip(unit_ids, samples, (answer.tokens for answer in arm.answers), strict=True))
    units = defaultdict(list)
    for unit, sample_ns in zip(arm.rounds or range(len(samples)), samples, strict=False):
        units[unit].append(sample_ns / arm.tokens(phase) / 1e6)
    return {unit: statistics.fmean(times) for unit, times in units.items()}


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None


def t_quantile(freedom: float, confidence: float) -> float:
    """Return the half-width of a two-sided Student's t interval, in standard errors."""
    from scipy.special import stdtrit  # Slow to import, and a single sample needs no interval.

    return float(stdtrit(freedom, (1 + confidence) / 2))


def _estimate(value: float, relative_variance: float | None, freedom: float) -> Estimate:
    """Add a Student's t interval on log(value), whose variance is the value's relative variance (the delta method)."""
    if relative_variance is None:
        return Estimate(value, None)
    factor = math.exp(t_quantile(freedom, CONFIDENCE) * math.sqrt(relative_variance))
    return Estimate(value, (value / factor, value * factor))


def _variance_of_mean(values: np.ndarray) -> float | None:
    return float(values.var(ddof=1)) / len(values) if len(values) > 1 else None


def mean(values: Sequence[float]) -> Estimate:
    """Estimate the mean of positive values."""
    average = statistics.fmean(values)
    return _estimate(average, _variance_of_mean(np.array(values) / average), len(values) - 1)


def speed(arm: Arm, phase: Phase = "decode") -> Estimate:
    """Estimate tokens per second."""
    times = np.array(list(token_times_ms(arm, phase).values()))
    return _estimate(1000 / float(times.mean()), _variance_of_mean(times / times.mean()), len(times) - 1)


def figure(arm: Arm, phase: Phase) -> tuple[Estimate, str]:
    """Return the estimate that reports show for this phase, and its unit."""
    if arm.requests and phase in ("prefill", "cached prefill"):
        return mean(list(token_times_ms(arm, phase).values())), "ms to the first token"
    return speed(arm, phase), "tokens/s in total" if phase == "throughput" else "tokens/s"


def paired_speedup(arm: Arm, peer: Arm, phase: Phase) -> Estimate:
    """Divide the peer's mean time by the arm's. Noise that hits both in the same round cancels out of the interval."""
    return paired(token_times_ms(arm, phase), token_times_ms(peer, phase))


def paired(our_times: Mapping[int, float], peer_times: Mapping[int, float]) -> Estimate:
    ours, theirs = np.array([(our_times[unit], peer_times[unit]) for unit in our_times if unit in peer_times]).T
    differences = theirs / theirs.mean() - ours / ours.mean()
    return _estimate(float(theirs.mean() / ours.mean()), _variance_of_mean(differences), len(ours) - 1)


def unpaired_speedup(arm: Arm, peer: Arm, phase: Phase) -> Estimate:
    """Divide the peer's mean time by the arm's, for runs made at different times. The interval is Welch's."""
    ours, theirs = (np.array(list(token_times_ms(side, phase).values())) for side in (arm, peer))
    ratio = float(theirs.mean() / ours.mean())
    a, b = (_variance_of_mean(times / times.mean()) for times in (ours, theirs))
    if a is None or b is None:
        return Estimate(ratio, None)
    freedom = (a + b) ** 2 / (a**2 / (len(ours) - 1) + b**2 / (len(theirs) - 1)) if a + b else 1
    return _estimate(ratio, a + b, freedom)
