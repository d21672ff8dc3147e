"""A report's result, in one sentence."""

from collections.abc import Sequence

from metal_decode.results import stats
from metal_decode.results.record import OURS, Arm, Comparison, Record


def _interval(interval: tuple[float, float] | None) -> str:
    return "(95% interval {:.2f} to {:.2f})".format(*interval) if interval else "(too few samples for an interval)"


def closest(record: Record, ours: int | None = None) -> list[Comparison]:
    """The valid comparisons of decoding, the least favourable first. Controls count only if there is nothing else."""
    pairs = [c for c in record.comparisons if c.phase == "decode" and not c.reason and ours in (None, c.arm)]
    return sorted([c for c in pairs if not record.arms[c.peer].control] or pairs, key=lambda pair: pair.speedup)


def leading_arms(record: Record) -> list[int]:
    """Ours, or if there are none, all."""
    return [index for index, arm in enumerate(record.arms) if arm.is_ours] or list(range(len(record.arms)))


def _left_out(records: Sequence[Record]) -> str:
    count = sum(pair.phase == "decode" and bool(pair.reason) for record in records for pair in record.comparisons)
    return f"; {count} invalid comparison{' is' if count == 1 else 's are'} left out" * bool(count)


def _name(record: Record, arm: Arm) -> str:
    alone = sum(each.is_ours == arm.is_ours and each.label == arm.label for each in record.arms) == 1
    name = arm.label or arm.engine
    return name if alone and not arm.draft else f"{name} ({arm.title.removeprefix(f'{name}, ')})"


def _compared(record: Record, where: str, pairs: Sequence[Comparison]) -> str:
    pair = pairs[0]
    arm, peer = record.arms[pair.arm], record.arms[pair.peer]
    ratio = f"{pair.speedup:.2f} times as fast as {_name(record, peer)} {_interval(pair.interval)}"
    remarks = [f"at {arm.tokens_per_s:.1f} against {peer.tokens_per_s:.1f} tokens/s"]
    remarks += ["which shows no clear difference"] * (pair.verdict == "inconclusive")
    remarks += ["in runs that were not interleaved"] * (not pair.interleaved)
    least = f"; that is the least favourable of {len(pairs)} comparisons" * (len(pairs) > 1)
    return f"{_name(record, arm)} decodes {where} {ratio}, {', '.join(remarks)}{least}{_left_out([record])}."


def _alone(record: Record, where: str, arm: Arm) -> str:
    if arm.answers and arm.is_ours:
        speed = f"{arm.speedup_over_plain:.2f} times as fast as without drafts {_interval(arm.speedup_interval)}"
        worst = min(arm.categories.items(), key=lambda item: item[1].speedup_over_plain)
        speed += f", and {worst[1].speedup_over_plain:.2f} times in its worst category, {worst[0]}" * (
            len(arm.categories) > 1
        )
    else:
        estimate = stats.speed(arm)
        speed = f"at {estimate.value:.2f} tokens/s {_interval(estimate.interval)}"
    count = sum(bool(record.arms[index].samples_ns) for index in leading_arms(record))
    speed += f", as the first of {count} arms" * (count > 1)
    invalid = any(pair.phase == "decode" for pair in record.comparisons)
    return f"{_name(record, arm)} decodes {where} {speed}{'; no comparison with a peer is valid' * invalid}."


def of_record(record: Record) -> str:
    timed = [arm for arm in record.arms if arm.samples_ns]
    if not timed:
        return f"There are no samples of decoding {record.model.name} here, and so no interval."
    weights = " (synthetic weights)" * record.model.synthetic
    where = f"{record.model.name}{weights} on the {timed[0].device.upper()}"
    return _compared(record, where, pairs) if (pairs := closest(record)) else _alone(record, where, timed[0])


def of_records(records: Sequence[Record]) -> str:
    start = f"Across these {len(records)} runs"
    weights = ", some on synthetic weights" * any(record.model.synthetic for record in records)
    pairs = [pair for record in records for pair in closest(record)[:1] if record.arms[pair.peer].engine != OURS]
    if pairs:
        ends = " to ".join(dict.fromkeys(f"{pair.speedup:.2f} {_interval(pair.interval)}" for pair in _ends(pairs)))
        start = f"In the {len(pairs)} of {len(records)} runs with a valid comparison{weights}, {OURS} decodes"
        return f"{start} {'from ' * (len(pairs) > 1)}{ends} times as fast as the closest peer{_left_out(records)}."
    arms = (each.arms[index] for each in records for index in leading_arms(each))
    speeds = sorted((stats.speed(arm) for arm in arms if arm.samples_ns), key=lambda speed: speed.value)
    if not speeds:
        return f"{start}, there are no samples of decoding."
    low, high = (f"{speed.value:.2f} {_interval(speed.interval)}" for speed in (speeds[0], speeds[-1]))
    return f"{start}{weights}, decoding goes at {' to '.join(dict.fromkeys([low, high]))} tokens/s{_left_out(records)}."


def _ends(pairs: Sequence[Comparison]) -> tuple[Comparison, Comparison]:
    return min(pairs, key=lambda pair: pair.speedup), max(pairs, key=lambda pair: pair.speedup)
