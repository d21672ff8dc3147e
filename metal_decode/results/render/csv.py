"""The CSV report: one row for each arm. A peer's row has our speed-up over it, and repeats for each of our drafters.

docs/results.md lists the columns.
"""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from itertools import zip_longest

from metal_decode.results import stats
from metal_decode.results.assess import warning_codes
from metal_decode.results.comparison import PHASES
from metal_decode.results.record import OURS, Arm, Comparison, Phase, Record, Reproducible
from metal_decode.results.regression import Change, Gate
from metal_decode.results.render import content, seal
from metal_decode.results.render.tables import sanitize, verdict_text

_ARM_FIELDS = (
    *("engine", "label", "mode", "device", "kernels", "threads", "n_gen", "depth", "n_prompt", "cache_type"),
    *("ms_per_token", "tokens_per_s", "cov", "gb_per_s", "gmac_per_s", "read_bandwidth_share", "peak_bandwidth_share"),
    *("prefill_tokens_per_s", "first_token_ms", "step_cov", "step_p50_ms", "step_p99_ms"),
    *("orchestration_ms", "orchestration_cov", "device_ms", "device_cov", "peak_memory_bytes"),
)
_MORE_ARM_FIELDS = (
    *("streamed_bytes_per_token", "width"),
    *("draft", "plain_ms_per_token", "tokens_per_pass", "speedup_over_plain", "same_tokens"),
    *("tokens_per_s_low", "tokens_per_s_high", "flash_attention", "series"),
    *("concurrency", "cached_first_token_ms", "total_tokens_per_s", "longest_gap_ms", "cached_share"),
)
_PREFIXES: dict[Phase, str] = {
    "decode": "",
    "prefill": "prefill_",
    "cached prefill": "cached_prefill_",
    "throughput": "throughput_",
}

_Row = dict[str, object]


def _cell(value: object) -> object:
    """Quote text that starts like a formula, so that a spreadsheet does not run it."""
    if not isinstance(value, str):
        return value
    text = sanitize(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _interval(name: str, interval: tuple[float, float] | None) -> _Row:
    return dict(zip((f"{name}_low", f"{name}_high"), interval or (None, None), strict=True))


def _interval_columns(arm: Arm) -> dict[str, tuple[Phase, bool]]:
    """Map each further figure that a chart shows to its phase, and to whether the chart shows it for this arm."""
    return {
        "prefill_tokens_per_s": ("prefill", not arm.requests),
        "first_token_ms": ("prefill", bool(arm.requests)),
        "cached_first_token_ms": ("cached prefill", True),
        "total_tokens_per_s": ("throughput", True),
    }


def _list(values: Sequence[object]) -> str | None:
    return json.dumps(values, ensure_ascii=False) if values else None


def _row(record: Record, index: int, pairs: Sequence[Comparison | None], changes: Mapping[str, Change]) -> _Row:
    """`pairs` has each phase's comparison. `changes` has the regression gate's result, by phase."""
    arm = record.arms[index]
    model = arm.peer_model or record.model
    printed = {speed.test[:2]: speed.tokens_per_s for speed in arm.printed}
    row: _Row = {"model": model.name, "type": model.quantization, "size_bytes": model.tensor_bytes}
    row |= {"parameters": model.parameters, "synthetic": model.synthetic}
    row |= {"chip": record.host.chip, "cpu_model": record.host.cpu_model}
    row |= {name: getattr(arm, name) for name in _ARM_FIELDS}
    for prefix, pair in zip(_PREFIXES.values(), pairs, strict=True):
        speedup, interval = (pair.speedup, pair.interval) if pair and pair.verdict != "invalid" else (None, None)
        name = f"metal_decode_{prefix}speedup"
        row |= {
            name: speedup,
            **_interval(name, interval),
            f"metal_decode_{prefix}verdict": pair and verdict_text(pair),
        }
    for name, (phase, applies) in _interval_columns(arm).items():
        row |= _interval(name, stats.figure(arm, phase)[0].interval if applies and arm.samples(phase) else None)
    row |= {
        "thread_asymmetry": record.thread_asymmetry,
        "warnings": " ".join(warning_codes(record, index)),
        "printed_tokens_per_s": printed.get("tg"),
        "printed_prefill_tokens_per_s": printed.get("pp"),
        **{name: getattr(arm, name) for name in _MORE_ARM_FIELDS},
        "our_draft": pairs[0] and record.arms[pairs[0].arm].draft,
        "date": record.created,
        "commit": record.host.commit if arm.engine == OURS and not arm.is_other_install else None,
        "sha256": model.sha256,
        "rounds": len(set(arm.rounds)) or None,
        "build": arm.build,
        "mean_kl": arm.mean_kl,
        "reason": "; ".join(dict.fromkeys(pair.reason for pair in pairs if pair and pair.reason)),
    }
    for phase, prefix in _PREFIXES.items():
        names = ("outcome", "speedup", "smallest_slowdown")
        row |= {f"{prefix}gate_{name}": getattr(changes.get(phase), name, None) for name in names}
    row |= {"ranks": len(arm.ranks) or None, "wire_ms": arm.wire_ms}
    row |= _interval("speedup_over_plain", arm.speedup_interval)
    for phase, prefix in _PREFIXES.items():
        row |= _interval(f"{prefix}gate_speedup", getattr(changes.get(phase), "interval", None))
    row |= {f"reproducible_{field.name}": getattr(arm.reproducible, field.name, None) for field in fields(Reproducible)}
    row["step_device_ms"] = _list([round(step.device_ns / 1e6, 3) for step in arm.split_steps])
    row["step_orchestration_ms"] = _list([round(step.orchestration_ns / 1e6, 3) for step in arm.split_steps])
    row["categories"] = _list([{"category": name, **asdict(gains)} for name, gains in arm.categories.items()])
    row["device_time_source"] = arm.device_time_source
    return {name: _cell(value) for name, value in row.items()}


def _rows(record: Record, changes: Sequence[Change]) -> Iterator[_Row]:
    for index in range(len(record.arms)):
        comparisons = ([c for c in record.comparisons if (c.peer, c.phase) == (index, phase)] for phase in PHASES)
        by_phase: dict[str, Change] = {change.phase: change for change in changes if change.arm == index}
        for pairs in list(zip_longest(*comparisons)) or [(None,) * len(PHASES)]:
            yield _row(record, index, pairs, by_phase)


def render(records: Sequence[Record], gate: Gate | None, title: str | None) -> str:
    changes, rows = gate.changes if gate else [], list[_Row]()
    for number, (record, heading) in enumerate(zip(records, content.headings(records), strict=True)):
        names = {"run": _cell(heading), "title": _cell(title)}
        rows += (row | names for row in _rows(record, [change for change in changes if change.record == number]))
    text = io.StringIO()
    writer = csv.DictWriter(text, [*rows[0], "report_digest"], lineterminator="\n")  # The seal fills the last cell.
    writer.writeheader()
    writer.writerows(rows)
    return seal.sealed(text.getvalue().removesuffix("\n"), seal.LAST_CELL)
