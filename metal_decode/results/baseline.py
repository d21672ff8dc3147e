"""Our arms against those of an earlier record, to catch a slowdown."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from metal_decode.errors import InputError
from metal_decode.results import stats
from metal_decode.results.comparison import PHASES, verdict_of
from metal_decode.results.record import Arm, Phase, Record, Verdict

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Change:
    title: str
    speedup: stats.Estimate  # The baseline's time over the new one.
    verdict: Verdict

    def is_slowdown(self, tolerance: float) -> bool:
        return self.verdict == "slower" and self.speedup.value < 1 - tolerance


def _timings(records: Sequence[Record]) -> Iterator[tuple[Hashable, Phase, Record, Arm]]:
    """Each timing of ours, after a key that is equal for equal work."""
    for record, phase in product(records, PHASES):
        for arm in record.arms:
            if arm.is_ours and arm.samples(phase):
                work = (
                    phase,
                    arm.mode,
                    arm.width if phase == "decode" else 1,
                    arm.depth,
                    arm.tokens(phase),
                    arm.device,
                    arm.threads,
                    arm.draft,
                    arm.prompts,
                )
                yield (record.model.name, record.model.tensor_bytes, work), phase, record, arm


def changes(records: Sequence[Record], baselines: Sequence[Record]) -> list[Change]:
    before = {key: (record, arm) for key, _, record, arm in _timings(baselines)}
    found = []
    for key, phase, record, arm in _timings(records):
        title = f"{record.model.name}, {arm.title}, {phase}"
        if key not in before:
            _log.warning("The baseline has nothing to compare with %s.", title)
            continue
        old_record, old = before[key]
        if (then := f"{old.kernels} on {old_record.host.chip}") != (now := f"{arm.kernels} on {record.host.chip}"):
            _log.warning("%s ran %s, and its baseline %s.", title, now, then)
        estimate = stats.unpaired_speedup(arm, old, phase)
        found.append(Change(title, estimate, verdict_of(estimate)))
    if not any(change.speedup.interval for change in found):
        raise InputError(
            "the baseline has no metal-decode arm with the same model, mode, depth, token count, device and threads, "
            "or one side has a single sample; make both records with the same command"
        )
    return found
