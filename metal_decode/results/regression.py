"""The regression gate: compares our arms with a baseline record or another install, to catch a slowdown.

It also fails on a clear loss of accuracy or growth of memory.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from metal_decode.errors import InputError
from metal_decode.results import stats
from metal_decode.results.comparison import PHASES, verdict_of
from metal_decode.results.record import OURS, Arm, Phase, Record, Verdict

Outcome = Literal["passed", "cannot tell", "slower", "more memory", "less accurate"]
_WORST_FIRST: tuple[Outcome, ...] = ("less accurate", "slower", "more memory", "cannot tell", "passed")
TOLERANCE = 0.03
# A limit is a factor of the old value, plus a margin. One position can dominate a mean KL divergence, so its margin is
# wider if the positions differ. A GPU's peak includes MLX's buffer pool, which varies more than resident memory.
_KL_FACTOR, _KL_MARGIN, _KL_MARGIN_ON_OTHER_TEXT = 3, 5e-3, 5e-2
_MEMORY_FACTOR, _MEMORY_MARGIN_BYTES = 1.2, {"cpu": 64e6, "gpu": 256e6}
_DISTURBANCES = {  # Keyed by warning code.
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
    # The remaining fields are None if there is nothing to compare with.
    speedup: float | None = None  # The old time over the new.
    interval: tuple[float, float] | None = None
    verdict: Verdict | None = None
    smallest_slowdown: float | None = None  # The smallest slowdown that would have been statistically significant.
    one_process: bool = False  # Whether either side's samples all come from one process.
    old_tokens_per_s: float | None = None  # For a server's first token, these count requests and not tokens.
    new_tokens_per_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Limit:
    """A figure other than speed, which must not grow past a limit."""

    title: str
    figure: Literal["mean_kl", "peak_memory_bytes"]
    old: float
    new: float
    limit: float
    outcome: Outcome


@dataclass(frozen=True, kw_only=True)
class Gate:
    against: str
    tolerance: float
    strict: bool
    outcome: Outcome  # The worst outcome among the changes and the limits.
    passed: bool
    old_build: str
    new_build: str
    changes: list[Change]
    limits: list[Limit]

    @property
    def exceeded(self) -> Limit | None:
        """The limit that decided the outcome, if one did."""
        return next((limit for limit in self.limits if limit.outcome == self.outcome != "passed"), None)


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
    def settings(self) -> dict[str, object]:
        arm, is_decode = self.arm, self.phase in ("decode", "throughput")
        return {
            "the phase": self.phase,
            "--mode": arm.mode,
            "-n" if is_decode else "-p": arm.tokens(self.phase),
            "-d": arm.depth,
            "--width": arm.width if is_decode else 1,
            "the device": arm.device,
            "-t": arm.threads,
            "--cache-type": "f16" if arm.cache_type == "f32" else arm.cache_type,  # f32 comes with the kernel set.
            "the number of ranks": len(arm.ranks) or 1,
            "--draft": arm.draft,
            "--prompts": arm.prompts,
            "--concurrency": arm.concurrency,
        }

    @property
    def work(self) -> Hashable:
        """A key that is equal for timings of the same workload, whatever the model."""
        return tuple(self.settings.items())

    def nearest_difference(self, others: Sequence["_Timing"]) -> str:
        """Say how the most similar of the baseline's timings differs from this one."""
        ours, differences = self.settings, []
        for theirs in (other.settings for other in others if other.phase == self.phase):
            differences.append(
                [f"{key} is {ours[key]} here and {theirs[key]} there" for key in ours if ours[key] != theirs[key]]
            )
        nearest = min(differences or [[f"it has no {self.phase}"]], key=len)
        return ", and ".join(nearest)

    def same_file(self, other: "_Timing") -> bool:
        model, other_model = self.record.model, other.record.model
        if model.sha256 and other_model.sha256:
            return model.sha256 == other_model.sha256
        return (model.name, model.tensor_bytes) == (other_model.name, other_model.tensor_bytes)

    def cannot_tell(self, reason: str) -> Change:
        title = f"{self.record.model.name}, {self.arm.title}, {self.phase}"
        record, arm = self.record_index, self.arm_index
        return Change(title=title, record=record, arm=arm, phase=self.phase, outcome="cannot tell", reason=reason)


def _timings(records: Sequence[Record]) -> list[_Timing]:
    return [
        _Timing(record, record_index, arm_index, phase)
        for (record_index, record), phase in product(enumerate(records), PHASES)
        for arm_index, arm in enumerate(record.arms)
        if arm.is_ours and arm.samples(phase)
    ]


def _has_warning(record: Record, code: str) -> bool:
    return any(notice.code == code for notice in record.warnings)


def _limits(new: _Timing, old: Arm) -> Iterator[Limit]:
    """Call this only for arms that ran the same file on the same kind of device."""
    arm, title = new.arm, f"{new.record.model.name}, {new.arm.title}"
    if arm.mean_kl is not None and old.mean_kl is not None:
        limit = _KL_FACTOR * old.mean_kl + (
            _KL_MARGIN if arm.kl_positions == old.kl_positions else _KL_MARGIN_ON_OTHER_TEXT
        )
        outcome: Outcome = "less accurate" if arm.mean_kl > limit else "passed"
        yield Limit(title=title, figure="mean_kl", old=old.mean_kl, new=arm.mean_kl, limit=limit, outcome=outcome)
    before, now = old.peak_memory_bytes, arm.peak_memory_bytes
    if before and now and (arm.n_gen, arm.n_prompt) == (old.n_gen, old.n_prompt):
        limit = _MEMORY_FACTOR * before + _MEMORY_MARGIN_BYTES.get(arm.device, 0)
        outcome = "more memory" if now > limit else "passed"
        yield Limit(title=title, figure="peak_memory_bytes", old=before, new=now, limit=limit, outcome=outcome)


def _change(new: _Timing, old: Arm, estimate: stats.Estimate, tolerance: float) -> Change:
    """A timing passes only if its whole interval is at or above 1 minus the tolerance."""
    verdict, interval = verdict_of(estimate), estimate.interval
    reason = f"its interval allows a slowdown of {1 - interval[0]:.1%}" if interval else "one side has only one sample"
    change = replace(new.cannot_tell(reason), speedup=estimate.value, interval=interval, verdict=verdict)
    old_speed, new_speed = (stats.speed(arm, new.phase).value for arm in (old, new.arm))
    change = replace(change, old_tokens_per_s=old_speed, new_tokens_per_s=new_speed)
    if interval:
        change = replace(change, smallest_slowdown=1 - estimate.value / interval[1])
    if verdict == "slower" and estimate.value < 1 - tolerance:
        return replace(change, outcome="slower", reason=None)
    return replace(change, outcome="passed", reason=None) if interval and interval[0] >= 1 - tolerance else change


def _obstacles(new: _Timing, old: _Timing) -> Iterator[str]:
    """Yield each reason why a difference between these timings would say nothing about the code."""
    if not new.same_file(old):
        model = old.record.model
        digest = f", with sha256 {model.sha256[:8]}" if model.sha256 else ""
        yield f"the baseline ran another file ({model.file or model.name}{digest})"
    if new.arm.draft_sha256 != old.arm.draft_sha256:
        yield "the baseline ran another file as its draft model"
    here, there = new.record.host, old.record.host
    if here.chip != there.chip or len({here.cpu_model, there.cpu_model} - {None}) > 1:
        yield f"the baseline ran on another chip ({there.name}, not {here.name})"
    for timing, name in ((old, "the baseline"), (new, "this run")):
        record, host, arm = timing.record, timing.record.host, timing.arm
        yield from (f"{text} during {name}" for code, text in _DISTURBANCES.items() if _has_warning(record, code))
        if arm.device == "cpu" and host.cores and arm.threads > host.cores:
            yield f"{name} had more threads than cores"
        if not all(check.passed for check in arm.checks):
            yield f"{name} failed its correctness check"
    if any(_has_warning(old.record, code) != _has_warning(new.record, code) for code in ("battery", "low_power")):
        yield "only one side ran on battery or in Low Power Mode"


def _counterpart(new: _Timing, same_work: Sequence[_Timing]) -> _Timing:
    def distance(old: _Timing) -> tuple[int, ...]:
        other_setting = old.arm.n_gen != new.arm.n_gen, old.arm.n_prompt != new.arm.n_prompt
        return not new.same_file(old), len(list(_obstacles(new, old))), *other_setting

    return min(reversed(same_work), key=distance)  # Ties go to the latest.


def _against_baseline(new: _Timing, old: _Timing, tolerance: float) -> Change:
    if obstacles := list(_obstacles(new, old)):
        return new.cannot_tell(", and ".join(obstacles))
    change = _change(new, old.arm, stats.unpaired_speedup(new.arm, old.arm, new.phase), tolerance)
    change = replace(change, one_process=not (new.arm.rounds and old.arm.rounds))
    old_setup, new_setup = (f"the {arm.kernels} kernels with an {arm.cache_type} cache" for arm in (old.arm, new.arm))
    if old_setup == new_setup or change.outcome == "slower":  # A fallback to slower kernels is a real slowdown.
        return change
    return replace(change, outcome="cannot tell", reason=f"the baseline ran {old_setup}, and this run {new_setup}")


def _by_work(timings: Sequence[_Timing]) -> defaultdict[Hashable, list[_Timing]]:
    groups = defaultdict(list)
    for timing in timings:
        groups[timing.work].append(timing)
    return groups


_Findings = tuple[list[Change], list[Limit]]


def _against_baselines(records: Sequence[Record], baselines: Sequence[Record], tolerance: float) -> _Findings:
    now, before = _timings(records), _timings(baselines)
    new_by_work, old_by_work = _by_work(now), _by_work(before)
    if new_by_work.keys().isdisjoint(old_by_work):
        cause = now[0].nearest_difference(before) if now and before else "one side has no timing of metal-decode"
        raise InputError(f"the baseline timed other work: {cause}; make both records with the same command")

    def is_gone(old: _Timing) -> bool:
        """If the baseline's only timing of some work used another file, `_obstacles` reports that instead."""
        same_work = new_by_work[old.work]
        return not any(map(old.same_file, same_work)) and not (same_work and len(old_by_work[old.work]) == 1)

    gone = [old.cannot_tell("it is only in the baseline") for old in before if is_gone(old)]
    changes, limits = [], list[Limit]()
    for new in now:
        if not old_by_work[new.work]:
            changes.append(
                new.cannot_tell(f"the baseline has no timing of the same work ({new.nearest_difference(before)})")
            )
            continue
        old = _counterpart(new, old_by_work[new.work])
        changes.append(_against_baseline(new, old, tolerance))
        limits += _limits(new, old.arm) if new.same_file(old) else []
    return changes + [replace(change, record=None, arm=None) for change in gone], limits


def _is_twin(peer: Arm) -> bool:
    """Another file or other settings say nothing about a change of the code."""
    return peer.engine == OURS and not peer.is_variant


def _against_twins(records: Sequence[Record], tolerance: float) -> _Findings:
    changes, limits = [], list[Limit]()
    for index, record in enumerate(records):
        for pair in (pair for pair in record.comparisons if _is_twin(record.arms[pair.peer])):
            timing, estimate = _Timing(record, index, pair.arm, pair.phase), stats.Estimate(pair.speedup, pair.interval)
            old = record.arms[pair.peer]
            changes.append(
                timing.cannot_tell(pair.reason) if pair.reason else _change(timing, old, estimate, tolerance)
            )
            limits += _limits(timing, old) if old.device == timing.arm.device else []
    judged = {change.record for change in changes}
    others = (timing for timing in _timings(records) if judged and timing.record_index not in judged)
    return changes + [timing.cannot_tell("its record has no --peer metal-decode") for timing in others], limits


def _missing_parts(records: Sequence[Record]) -> list[Change]:
    """An incomplete file or run cannot pass: the slowdown may be in the missing part."""
    messages = (notice.message for record in records for notice in record.warnings if notice.code == "incomplete")
    return [
        Change(title="The rest of the run", phase="decode", outcome="cannot tell", reason=message.rstrip("."))
        for message in dict.fromkeys(messages)
    ]


def gate_of(records: Sequence[Record]) -> Gate | None:
    """Return the gate that a report shows even if no option asks for one: that against another install."""
    has_other_install = any(arm.is_other_install and _is_twin(arm) for record in records for arm in record.arms)
    return judge(records, None, TOLERANCE, strict=False) if has_other_install else None


def _names(builds: Sequence[str | None]) -> str:
    return " and ".join(dict.fromkeys(build or "an unknown build" for build in builds))


def judge(records: Sequence[Record], baselines: Sequence[Record] | None, tolerance: float, strict: bool) -> Gate | None:
    """Compare with the baselines or, without any, with the records' own --peer metal-decode arms, if they have some."""
    if baselines is None:
        changes, limits = _against_twins(records, tolerance)
        old_builds = [
            arm.build or record.host.build for record in records for arm in record.arms if arm.control and _is_twin(arm)
        ]
    else:
        changes, limits = _against_baselines(records, baselines, tolerance)
        old_builds = [record.host.build for record in baselines]
    if not changes:
        return None
    changes += _missing_parts([*records, *(baselines or [])])
    outcome = min([change.outcome for change in changes] + [limit.outcome for limit in limits], key=_WORST_FIRST.index)
    return Gate(
        against="the baseline" if baselines else "--peer metal-decode",
        tolerance=tolerance,
        strict=strict,
        outcome=outcome,
        passed=outcome == "passed" or (outcome == "cannot tell" and not strict),
        old_build=_names(old_builds),
        new_build=_names([record.host.build for record in records]),
        changes=changes,
        limits=list(dict.fromkeys(limits)),
    )
