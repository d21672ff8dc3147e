"""Our arms against those of an earlier record, to catch a slowdown."""

from collections.abc import Sequence
from dataclasses import dataclass

from metal_decode.errors import InputError
from metal_decode.results import stats
from metal_decode.results.comparison import PHASES, verdict_of
from metal_decode.results.record import Arm, Phase, Record, Verdict


@dataclass(frozen=True)
class Change:
    title: str
    speedup: stats.Estimate  # The baseline's time over the new one.
    verdict: Verdict


def _workload(record: Record, arm: Arm, phase: Phase) -> tuple[object, ...]:
    model = record.model
    return model.name, model.tensor_bytes, arm.mode, arm.depth, arm.tokens(phase), arm.device, arm.threads


def changes(records: Sequence[Record], baselines: Sequence[Record]) -> list[Change]:
    found = []
    for phase in PHASES:
        before = {_workload(r, arm, phase): arm for r in baselines for arm in r.arms if arm.is_ours}
        for record in records:
            for arm in record.arms:
                if arm.is_ours and arm.samples(phase) and (old := before.get(_workload(record, arm, phase))):
                    estimate = stats.unpaired_speedup(arm, old, phase)
                    found.append(Change(f"{record.model.name}, {arm.title}, {phase}", estimate, verdict_of(estimate)))
    if not any(change.speedup.interval for change in found):
        raise InputError(
            "the baseline has no metal-decode arm with the same model, mode, depth, token count, device and threads, "
            "or one side has a single sample; make both records with the same command"
        )
    return found
