"""The part of a report that shows the regression gate."""

from dataclasses import dataclass

from metal_decode.results.regression import Change, Gate, Limit
from metal_decode.results.render.tables import ABSENT, Columns, Table, build, sanitize, show, with_interval

_MEANINGS = {
    "passed": "Every interval rules out a slowdown of more than {tolerance:.1%}",
    "cannot tell": "A slowdown of more than {tolerance:.1%} is not ruled out",
    "slower": "A timing is significantly slower, by more than {tolerance:.1%}",
    "less accurate": "The KL divergence from exact arithmetic has clearly grown",
    "more memory": "The peak memory has clearly grown",
}
_ONE_PROCESS = (
    "A record of one process leaves out the noise between processes, so these intervals are too narrow. "
    "Make both records with `bench --rounds`."
)


@dataclass(frozen=True)
class GateSection:
    title: str
    headline: str
    tables: list[Table]


def amount(limit: Limit, value: float) -> str:
    return f"{value:.1e}" if limit.figure == "mean_kl" else f"{value / 1e6:,.0f} MB"


def figure_name(limit: Limit) -> str:
    return "mean KL divergence" if limit.figure == "mean_kl" else "peak memory"


def section(gate: Gate) -> GateSection:
    timings: Columns[Change] = {
        "timing": lambda c: c.title,
        "old tokens/s": lambda c: show(c.old_tokens_per_s, ".2f"),
        "new tokens/s": lambda c: show(c.new_tokens_per_s, ".2f"),
        "speed, new over old (95% interval)": lambda c: with_interval(c.speedup, c.interval),
        "smallest slowdown it could show": lambda c: show(c.smallest_slowdown, ".1%"),
        "outcome": lambda c: c.outcome,
        "reason": lambda c: c.reason or ABSENT,
    }
    limits: Columns[Limit] = {
        "run": lambda limit: limit.title,
        "figure": figure_name,
        "old": lambda limit: amount(limit, limit.old),
        "new": lambda limit: amount(limit, limit.new),
        "limit": lambda limit: amount(limit, limit.limit),
        "outcome": lambda limit: limit.outcome,
    }
    notes = [_ONE_PROCESS] if any(change.one_process for change in gate.changes) else []
    tables = [build("Speed", gate.changes, timings, notes), build("Accuracy and memory", gate.limits, limits)]
    builds = f"The new build is {gate.new_build}, and the old one, from {gate.against}, is {gate.old_build}."
    meaning = _MEANINGS[gate.outcome].format(tolerance=gate.tolerance)
    if worse := gate.exceeded:
        meaning += f", from {amount(worse, worse.old)} to {amount(worse, worse.new)}"
    headline = f"{meaning}. {builds}"
    return GateSection(f"Gate: {gate.outcome}", sanitize(headline), [table for table in tables if table.rows])
