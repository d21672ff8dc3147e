"""CSV, with one row for each arm. A peer's row holds our speed-up over it, once for each of our drafters."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from metal_decode.results.comparison import PHASES
from metal_decode.results.gate import Change, Gate
from metal_decode.results.record import Arm, Comparison, Record
from metal_decode.results.render import seal
from metal_decode.results.render.tables import plain, verdict_text

_ARM_FIELDS = (
    *("engine", "label", "mode", "device", "kernels", "threads", "n_gen", "depth", "n_prompt", "cache_type"),
    *("ms_per_token", "tokens_per_s", "cov", "gb_per_s", "gmac_per_s", "read_bandwidth_share", "peak_bandwidth_share"),
    *("prefill_tokens_per_s", "first_token_ms", "step_cov", "step_p50_ms", "step_p99_ms"),
    *("orchestration_ms", "orchestration_cov", "device_ms", "device_cov", "peak_memory_bytes"),
)
_PAIR_FIELDS = ("speedup", "speedup_low", "speedup_high", "verdict")
_LATER_FIELDS = (
    *("streamed_bytes_per_token", "width"),
    *("draft", "plain_ms_per_token", "tokens_per_pass", "speedup_over_plain", "same_tokens"),
)
_GATE_FIELDS = ("outcome", "speedup", "smallest_slowdown")
_HEADER = (
    *("model", "synthetic", "chip"),
    *_ARM_FIELDS,
    *_PAIR_FIELDS,
    *(f"prefill_{name}" for name in _PAIR_FIELDS),
    *("thread_asymmetry", "warnings"),
    *("printed_tokens_per_s", "printed_prefill_tokens_per_s"),
    *_LATER_FIELDS,
    "our_draft",
    *("date", "commit", "sha256", "rounds", "build", "mean_kl", "reason"),
    *(f"{phase}gate_{name}" for phase in ("", "prefill_") for name in _GATE_FIELDS),
    *("ranks", "wire_ms"),
    *(
        f"{ratio}_{end}"
        for ratio in ("speedup_over_plain", "gate_speedup", "prefill_gate_speedup")
        for end in ("low", "high")
    ),
    "report_digest",  # Filled in the last row alone.
)


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _rows(record: Record, changes: Sequence[Change]) -> Iterator[list[object]]:
    for index, arm in enumerate(record.arms):
        decodes, prefills = ([c for c in record.comparisons if (c.peer, c.phase) == (index, phase)] for phase in PHASES)
        own = {change.phase: change for change in changes if change.arm == index}
        gate = [getattr(own.get(phase), name, None) for phase in PHASES for name in _GATE_FIELDS]
        intervals = [arm.speedup_interval, *(own[phase].interval if phase in own else None for phase in PHASES)]
        ends = [end for interval in intervals for end in interval or (None, None)]
        last = [*gate, len(arm.ranks) or None, arm.wire_ms, *ends, None]
        yield from (_row(record, arm, pairs) + last for pairs in list(zip_longest(decodes, prefills)) or [(None, None)])


def _row(record: Record, arm: Arm, pairs: Sequence[Comparison | None]) -> list[object]:
    row: list[object] = [record.model.name, record.model.synthetic, record.host.chip]
    row += [getattr(arm, name) for name in _ARM_FIELDS]
    for pair in pairs:
        if pair is None or pair.verdict == "invalid":
            row += [None, None, None, pair and verdict_text(pair)]
        else:
            row += [pair.speedup, *(pair.interval or (None, None)), verdict_text(pair)]
    row += [record.thread_asymmetry, " ".join(dict.fromkeys(warning.code for warning in record.warnings))]
    printed = {each.test[:2]: each.tokens_per_s for each in arm.printed}
    row += [printed.get("tg"), printed.get("pp"), *(getattr(arm, name) for name in _LATER_FIELDS)]
    row += [pairs[0] and record.arms[pairs[0].arm].draft, record.created, record.host.commit, record.model.sha256]
    reasons = "; ".join(dict.fromkeys(pair.reason for pair in pairs if pair and pair.reason))
    return [*row, len(set(arm.rounds)) or None, arm.build, arm.mean_kl, reasons]


def render(records: Sequence[Record], gate: Gate | None) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_HEADER)
    for number, record in enumerate(records):
        changes = [change for change in (gate.changes if gate else ()) if change.record == number]
        writer.writerows(map(_cell, row) for row in _rows(record, changes))
    return seal.sealed(text.getvalue().removesuffix("\n"), seal.LAST_CELL)
