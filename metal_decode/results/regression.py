"""Our arms against an earlier record's, or against another install's, to catch a slowdown."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from metal_decode.errors import InputError
from metal_decode.results import stats
from metal_decode.results.comparison import PHASES, verdict_of
from metal_decode.results.record import OURS, Arm, Phase, Record, Verdict

Outcome = Literal["passed", "cannot tell", "slower"]
_WORST_FIRST: tuple[Outcome, ...] = ("slower", "cannot tell", "passed")
_STRAINS = {  # By the code of the record's warning.
    "loaded_host": "other programs kept the host loaded",
    "swapping": "the host swapped",
    "thermal": "the host was under thermal pressure",
}


@dataclass(frozen=True, kw_only=True)
class Change:
    title: str
    record: int | None = None
    arm: int | None = None
    phase: Phase
    outcome: Outcome
    reason: str | None = None  # Why the gate cannot tell.
    # These are None where nothing can be compared.
    speedup: float | None = None  # The old time over the new.
    interval: tuple[float, float] | None = None
    verdict: Verdict | None = None
    smallest_slowdown: float | None = None  # The least loss of speed that would have been significant.


@dataclass(frozen=True, kw_only=True)
class Gate:
    against: str
    tolerance: float
    strict: bool
    outcome: Outcome  # The worst.
    passed: bool
    changes: list[Change]


@dataclass(frozen=True)
class _Timing:
    """One phase of one of our arms."""

    record: Record
    record_index: int
    arm_index: int
    phase: Phase

    @property
    def arm(self) -> Arm:
        return self.record.arms[self.arm_index]

    @property
    def title(self) -> str:
        return f"{self.record.model.name}, {self.arm.title}, {self.phase}"

    @property
    def work(self) -> Hashable:
        """It is equal for timings of equal work, whatever the model."""
        arm, phase = self.arm, self.phase
        where = arm.device, arm.threads, len(arm.ranks)
        width = arm.width if phase == "decode" else 1
        return phase, arm.mode, width, arm.depth, arm.tokens(phase), where, arm.draft, arm.prompts

    def has_file_of(self, other: "_Timing") -> bool:
        own, theirs = self.record.model, other.record.model
        if own.sha256 and theirs.sha256:
            return own.sha256 == theirs.sha256
        return (own.name, own.tensor_bytes) == (theirs.name, theirs.tensor_bytes)

    def untold(self, reason: str) -> Change:
        record, arm = self.record_index, self.arm_index
        return Change(title=self.title, record=record, arm=arm, phase=self.phase, outcome="cannot tell", reason=reason)


def _timings(records: Sequence[Record]) -> list[_Timing]:
    return [
        _Timing(record, record_index, arm_index, phase)
        for (record_index, record), phase in product(enumerate(records), PHASES)
        for arm_index, arm in enumerate(record.arms)
        if arm.is_ours and arm.samples(phase)
    ]


def _has_warning(record: Record, code: str) -> bool:
    return any(notice.code == code for notice in record.warnings)


def _change(new: _Timing, estimate: stats.Estimate, tolerance: float) -> Change:
    """It passes only if the whole interval is at or above 1 minus the tolerance."""
    verdict, interval = verdict_of(estimate), estimate.interval
    change = replace(
        new.untold(
            f"its interval allows a slowdown of {1 - interval[0]:.1%}" if interval else "one side has one sample"
        ),
        speedup=estimate.value,
        interval=interval,
        verdict=verdict,
        smallest_slowdown=1 - estimate.value / interval[1] if interval else None,
    )
    if verdict == "slower" and estimate.value < 1 - tolerance:
        return replace(change, outcome="slower", reason=None)
    return replace(change, outcome="passed", reason=None) if interval and interval[0] >= 1 - tolerance else change


def _obstacles(new: _Timing, old: _Timing) -> Iterator[str]:
    """The reasons why a difference between these timings would say nothing about the code."""
    if not new.has_file_of(old):
        model = old.record.model
        digest = f", with sha256 {model.sha256[:8]}" if model.sha256 else ""
        yield f"the baseline ran another file ({model.file or model.name}{digest})"
    if new.arm.draft_sha256 != old.arm.draft_sha256:
        yield "the baseline ran another file as its draft model"
    if new.record.host.chip != old.record.host.chip:
        yield f"the baseline ran on another chip ({old.record.host.chip}, not {new.record.host.chip})"
    for timing, name in ((old, "the baseline"), (new, "this run")):
        host, arm = timing.record.host, timing.arm
        yield from (f"{what} during {name}" for code, what in _STRAINS.items() if _has_warning(timing.record, code))
        if arm.device == "cpu" and host.cores and arm.threads > host.cores:
            yield f"{name} had more threads than cores"
        if not all(check.passed for check in arm.checks):
            yield f"{name} failed its correctness check"
    if any(_has_warning(old.record, code) != _has_warning(new.record, code) for code in ("battery", "low_power")):
        yield "only one side ran on battery or in Low Power Mode"


def _against_baseline(new: _Timing, same_work: Sequence[_Timing], tolerance: float) -> Change:
    def distance(old: _Timing) -> tuple[int, ...]:
        other_setting = old.arm.n_gen != new.arm.n_gen, old.arm.n_prompt != new.arm.n_prompt
        return not new.has_file_of(old), len(list(_obstacles(new, old))), *other_setting

    if not same_work:
        return new.untold("the baseline has no timing of the same work")
    old = min(reversed(same_work), key=distance)  # Of equals, the latest.
    if obstacles := list(_obstacles(new, old)):
        return new.untold(", and ".join(obstacles))
    change = _change(new, stats.unpaired_speedup(new.arm, old.arm, new.phase), tolerance)
    then, now = (f"the {arm.kernels} kernels with an {arm.cache_type} cache" for arm in (old.arm, new.arm))
    if then == now or change.outcome == "slower":  # A fallback to slower kernels is a real slowdown.
        return change
    return replace(change, outcome="cannot tell", reason=f"the baseline ran {then}, and this run {now}")


def _by_work(timings: Sequence[_Timing]) -> defaultdict[Hashable, list[_Timing]]:
    found = defaultdict(list)
    for timing in timings:
        found[timing.work].append(timing)
    return found


def _against_baselines(records: Sequence[Record], baselines: Sequence[Record], tolerance: float) -> list[Change]:
    now, before = _timings(records), _timings(baselines)
    new_by_work, old_by_work = _by_work(now), _by_work(before)
    if new_by_work.keys().isdisjoint(old_by_work):
        raise InputError(
            "the baseline has no metal-decode arm with the same mode, depth, token count, device, threads and ranks; "
            "make both records with the same command"
        )

    def is_gone(old: _Timing) -> bool:
        """The baseline's only timing of some work is not gone if it met another file: that has its own reason."""
        same_work = new_by_work[old.work]
        return not any(map(old.has_file_of, same_work)) and not (same_work and len(old_by_work[old.work]) == 1)

    gone = [replace(old.untold("it is only in the baseline"), record=None, arm=None) for old in filter(is_gone, before)]
    return [_against_baseline(new, old_by_work[new.work], tolerance) for new in now] + gone


def _against_twins(records: Sequence[Record], tolerance: float) -> list[Change]:
    changes = []
    for index, record in enumerate(records):
        for pair in (pair for pair in record.comparisons if record.arms[pair.peer].engine == OURS):
            timing, estimate = _Timing(record, index, pair.arm, pair.phase), stats.Estimate(pair.speedup, pair.interval)
            changes.append(timing.untold(pair.reason) if pair.reason else _change(timing, estimate, tolerance))
    judged = {change.record for change in changes}
    others = (timing for timing in _timings(records) if judged and timing.record_index not in judged)
    return changes + [timing.untold("its record has no --peer metal-decode") for timing in others]


def _missing_parts(records: Sequence[Record]) -> list[Change]:
    """A slowdown may be in the part of a file or a run that is missing."""
    messages = (notice.message for record in records for notice in record.warnings if notice.code == "incomplete")
    return [
        Change(title="The rest of the run", phase="decode", outcome="cannot tell", reason=message.rstrip("."))
        for message in dict.fromkeys(messages)
    ]


def has_other_install(records: Sequence[Record]) -> bool:
    """Such a record shows its gate unasked."""
    return any(arm.is_other_install for record in records for arm in record.arms)


def judge(records: Sequence[Record], baselines: Sequence[Record] | None, tolerance: float, strict: bool) -> Gate | None:
    """Without baselines, against the records' own --peer metal-decode. None if they have none."""
    if baselines is None:
        changes = _against_twins(records, tolerance)
    else:
        changes = _against_baselines(records, baselines, tolerance)
    if not changes:
        return None
    changes += _missing_parts([*records, *(baselines or [])])
    outcome = min((change.outcome for change in changes), key=_WORST_FIRST.index)
    return Gate(
        against="the baseline" if baselines else "--peer metal-decode",
        tolerance=tolerance,
        strict=strict,
        outcome=outcome,
        passed=outcome == "passed" or (outcome == "cannot tell" and not strict),
        changes=changes,
    )
