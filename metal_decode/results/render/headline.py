"""The sentences that open a report: the least favourable results of decoding, speculation and prefill."""

import re
from collections import Counter
from collections.abc import Sequence

from metal_decode.results import stats
from metal_decode.results.comparison import PHASES, verdict_of
from metal_decode.results.record import OURS, Arm, Comparison, Gains, Phase, Record
from metal_decode.results.render.tables import device_text

_VERBS = {"decode": "decodes", "prefill": "prefills", "cached prefill": "starts a later turn", "throughput": "serves"}
_OBJECTS = {"prefill": "a prompt", "cached prefill": "of a conversation", "throughput": "all requests"}
_VERDICTS = {
    "faster": "which is faster",
    "slower": "which is slower",
    "inconclusive": "which shows no clear difference",
}


def _interval(interval: tuple[float, float] | None) -> str:
    return "(95% interval {:.2f} to {:.2f})".format(*interval) if interval else "(too few samples for an interval)"


def _is_rival(peer: Arm) -> bool:
    return peer.engine != OURS or peer.is_other_install or peer.is_variant


def _valid(record: Record, phase: Phase, ours: int | None = None) -> list[Comparison]:
    """Return the valid comparisons, least favourable first. A run against itself counts only if no rival ran."""
    pairs = [c for c in record.comparisons if c.phase == phase and not c.reason and ours in (None, c.arm)]
    with_others = [pair for pair in pairs if _is_rival(record.arms[pair.peer])]
    return sorted(with_others or pairs, key=lambda pair: (pair.verdict != "slower", pair.speedup))


def worst(record: Record, phase: Phase, ours: int | None = None) -> Comparison | None:
    """Return the least favourable valid comparison of the record, or only of the arm with index `ours`."""
    return next(iter(_valid(record, phase, ours)), None)


def leading_arms(record: Record) -> list[int]:
    """Return the indexes of our arms, or of all arms if none is ours."""
    return [index for index, arm in enumerate(record.arms) if arm.is_ours] or list(range(len(record.arms)))


def parameters_text(count: int) -> str:
    return f"{count / 1e9:.2f} B" if count >= 1e9 else f"{count / 1e6:.2f} M"


def model_name(record: Record) -> str:
    """Return the model's name, with its size and type where the name lacks them."""
    model, name = record.model, record.model.name.upper()
    has_size = re.search(r"\d[BM](?![A-Z])", name)
    size = "" if has_size or not model.parameters else parameters_text(model.parameters)
    kind = "" if (model.quantization or "") in name else model.quantization
    details = ", ".join(filter(None, [size, kind, "synthetic weights" if model.synthetic else ""]))
    return f"{model.name} ({details})" if details else model.name


def _where(record: Record, arm: Arm) -> str:
    depth = "" if arm.answers or arm.requests else f" at depth {arm.depth}"
    return f"{model_name(record)}{depth} on the {arm.device.upper()}"


def _figures(arms: Sequence[Arm]) -> str:
    """Give each arm's ms/token, GB/s, CoV and threads in one sentence."""

    def of_arm(arm: Arm) -> str:
        parts = [f"{arm.ms_per_token:.2f} ms/token", f"{arm.gb_per_s:.1f} GB/s" if arm.gb_per_s else ""]
        parts += ["" if arm.cov is None else f"CoV {arm.cov:.1%}", device_text(arm)]
        return f"{arm.label or arm.engine}: {', '.join(filter(None, parts))}"

    return "; ".join(map(of_arm, arms)) + "."


def _left_out(records: Sequence[Record], phase: Phase) -> str:
    count = sum(pair.phase == phase and bool(pair.reason) for record in records for pair in record.comparisons)
    return f"; {count} invalid comparison{' is' if count == 1 else 's are'} left out" if count else ""


def _name(arm: Arm) -> str:
    name = arm.label or arm.engine
    return name if arm.series == name else f"{name} ({arm.series.removeprefix(f'{name}, ')})"


def _compared(record: Record, where: str, pairs: Sequence[Comparison]) -> str:
    pair = pairs[0]
    arm, peer = record.arms[pair.arm], record.arms[pair.peer]
    (ours, unit), (theirs, _) = (stats.figure(side, pair.phase) for side in (arm, peer))
    ratio = f"{pair.speedup:.2f} times as fast as {_name(peer)} {_interval(pair.interval)}"
    remarks = [f"at {ours.value:.1f} against {theirs.value:.1f} {unit}", _VERDICTS[pair.verdict]]
    if peer.peer_model:
        remarks.append("as a ratio of files, " + ("not of engines" if peer.engine == OURS else "and of engines too"))
    if not pair.interleaved:
        remarks.append("in runs that were not interleaved")
    text = f"{_name(arm)} {_VERBS[pair.phase]} {where} {ratio}, {', '.join(remarks)}"
    if len(pairs) > 1:
        text += f"; that is the least favourable of {len(pairs)} comparisons"
    if pair.verdict == "faster" and (unclear := sum(other.verdict == "inconclusive" for other in pairs)):
        text += f", and there is no clear difference in {unclear} of them"
    if (losses := sum(other.verdict == "slower" for other in pairs)) > 1:
        text += f", and {OURS} is slower in {losses} of them"
    return f"{text}{_left_out([record], pair.phase)}."


def _gain(gains: Arm | Gains) -> str:
    verdict = verdict_of(stats.Estimate(gains.speedup_over_plain or 1, gains.speedup_interval))
    ratio = f"{gains.speedup_over_plain:.2f} times as fast as without drafts"
    return f"{ratio} {_interval(gains.speedup_interval)}, {_VERDICTS[verdict]}"


def _speculating(record: Record, where: str, arms: Sequence[Arm]) -> str:
    """Describe the drafter that gains least."""
    arm = min(arms, key=lambda arm: arm.speedup_over_plain or 0)
    text = f"{_name(arm)} decodes {where} {_gain(arm)}"
    if len(arms) > 1:
        text += f"; that is the smallest gain of {len(arms)} drafters"
    if len(arm.categories) > 1:
        name, gains = min(arm.categories.items(), key=lambda item: item[1].speedup_over_plain)
        text += f". In its worst category, {name}, it is {_gain(gains)}"
    return f"{text}."


def _alone(record: Record, where: str, arm: Arm, phase: Phase) -> str:
    estimate, unit = stats.figure(arm, phase)
    text = f"{_name(arm)} {_VERBS[phase]} {where} at {estimate.value:.2f} {unit} {_interval(estimate.interval)}"
    if (count := sum(bool(record.arms[index].samples(phase)) for index in leading_arms(record))) > 1:
        text += f", in the first of {count} settings"
    if reasons := [pair.reason for pair in record.comparisons if pair.phase == phase and pair.reason]:
        text += f"; no comparison is valid, because {reasons[0]}" if phase == "decode" else "; no comparison is valid"
    return f"{text}."


def of_record(record: Record) -> str:
    timed, sentences = [arm for arm in record.arms if arm.samples_ns], []
    if pairs := _valid(record, "decode"):
        arm, peer = record.arms[pairs[0].arm], record.arms[pairs[0].peer]
        sentences += [_compared(record, _where(record, arm), pairs), _figures([arm, peer])]
    elif timed and (not timed[0].answers or record.comparisons):
        sentences += [_alone(record, _where(record, timed[0]), timed[0], "decode"), _figures(timed[:1])]
    if speculating := [arm for arm in timed if arm.is_ours and arm.answers]:
        sentences.append(
            _speculating(record, "the prompts' answers" if sentences else _where(record, timed[0]), speculating)
        )
    for phase in PHASES[1:]:
        pairs = _valid(record, phase)
        candidates = [record.arms[pair.arm] for pair in pairs] or [a for a in record.arms if a.samples(phase)]
        if arm_of_phase := next(iter(candidates), None):
            where = _OBJECTS[phase] if arm_of_phase.requests else f"{arm_of_phase.n_prompt} tokens"
            where += f" at depth {arm_of_phase.depth}" if sentences and arm_of_phase.depth else ""
            where += "" if sentences else f" of {_where(record, arm_of_phase)}"
            sentences.append(_compared(record, where, pairs) if pairs else _alone(record, where, arm_of_phase, phase))
    return " ".join(sentences) or f"There are no samples for {record.model.name}, so there is no interval."


def _range(estimates: Sequence[stats.Estimate]) -> str:
    ordered = sorted(estimates, key=lambda estimate: estimate.value)
    low, high = (f"{end.value:.2f} {_interval(end.interval)}" for end in (ordered[0], ordered[-1]))
    return low if low == high else f"{low} to {high}"


def _speedups_of(records: Sequence[Record], phase: Phase) -> str | None:
    """Describe the range of the runs' least favourable speed-ups over another engine."""
    worst_pairs = ((record, worst(record, phase)) for record in records)
    if not (runs := [(record, pair) for record, pair in worst_pairs if pair and _is_rival(record.arms[pair.peer])]):
        return None
    ends = _range([stats.Estimate(pair.speedup, pair.interval) for _, pair in runs])
    weights = ", some on synthetic weights" if any(record.model.synthetic for record, _ in runs) else ""
    counts = Counter(pair.verdict for _, pair in runs)
    return (
        f"In the {len(runs)} of {len(records)} runs with a valid comparison of {phase}{weights}, "
        f"{OURS} {_VERBS[phase]} {'from ' if len(runs) > 1 else ''}{ends} times as fast as the closest rival: "
        f"it is faster in {counts['faster']}, slower in {counts['slower']}, "
        f"and not clearly different in {counts['inconclusive']}{_left_out(records, phase)}."
    )


def of_records(records: Sequence[Record]) -> str:
    decode, *others = (_speedups_of(records, phase) for phase in PHASES)
    return " ".join(filter(None, [decode or _speeds_of(records), *others]))


def _speeds_of(records: Sequence[Record]) -> str:
    start = f"Across these {len(records)} runs"
    weights = ", some on synthetic weights" if any(record.model.synthetic for record in records) else ""
    arms = (record.arms[index] for record in records for index in leading_arms(record))
    if not (speeds := [stats.speed(arm) for arm in arms if arm.samples_ns]):
        return f"{start}, there are no decode samples."
    return f"{start}{weights}, the decode speed is {_range(speeds)} tokens/s{_left_out(records, 'decode')}."
