"""Chooses a report's charts, and saves them: inside a page, or alone as SVG or PNG."""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from metal_decode.errors import InputError
from metal_decode.results import stats
from metal_decode.results.comparison import PHASES, verdict_of
from metal_decode.results.record import OURS, Arm, Comparison, Phase, Record
from metal_decode.results.render import content, headline, plots, seal
from metal_decode.results.render.plots import Row
from metal_decode.results.render.tables import device_text

_VERDICT_COLOURS = {"faster": plots.OURS, "slower": plots.LOSS, "inconclusive": plots.PEER}
_PHASE_TITLES = {
    "decode": "Decode speed",
    "prefill": "Prefill speed",
    "cached prefill": "Later turns of a conversation",
    "throughput": "Throughput",
}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "metal-decode",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], plots.INK),
}
_WIDE, _NARROW, _PNG_DPI = 9.0, 3.9, 200  # Widths are in inches.


class Chart(NamedTuple):
    name: str  # One of `render.CHARTS`.
    title: str
    draw: Callable[..., Figure]  # Takes the title, and the keyword `width`.


class Charts(NamedTuple):
    leading: list[Chart]
    further: list[Chart]
    steps: list[Chart]


def _is_invalid(record: Record, arm: Arm, phase: Phase) -> bool:
    return any(record.arms[c.peer] is arm and (c.phase, c.verdict) == (phase, "invalid") for c in record.comparisons)


def _speed_row(record: Record, arm: Arm, phase: Phase) -> Row:
    invalid = _is_invalid(record, arm, phase)
    name = f"{arm.title} ({device_text(arm)})" + (" [invalid comparison]" if invalid else "")
    return Row(
        name, stats.figure(arm, phase)[0], plots.OURS if arm.is_ours else plots.INVALID if invalid else plots.PEER
    )


def _about(record: Record) -> str:
    return f"{headline.model_name(record)} on {record.host.name}"


def _speeds(record: Record, phase: Phase) -> list[Chart]:
    def work(arm: Arm) -> tuple[object, ...]:
        return arm.mode == "agent", arm.concurrency or 0, arm.depth, arm.tokens(phase)

    if not (arms := sorted((arm for arm in record.arms if arm.samples(phase)), key=work)):
        return []
    draw = partial(plots.bars, unit=stats.figure(arms[0], phase)[1], rows=[_speed_row(record, a, phase) for a in arms])
    if len({arm.depth for arm in arms}) > 1:
        lines: dict[str, dict[int, stats.Estimate]] = defaultdict(dict)
        for arm in arms:
            name = f"{arm.series} [invalid comparison]" if _is_invalid(record, arm, phase) else arm.series
            lines[name][arm.depth] = stats.speed(arm, phase)
        draw = partial(plots.curves, lines=lines)
    return [Chart(phase.replace(" ", "-"), f"{_PHASE_TITLES[phase]}: {_about(record)}", draw)]


def _speedup_row(record: Record, pair: Comparison) -> Row:
    peer, draft = record.arms[pair.peer], record.arms[pair.arm].draft
    work = pair.phase + (f" at depth {peer.depth}" if peer.depth else "") + (f" with draft {draft}" if draft else "")
    name = f"{work}, against {peer.series}, {pair.verdict}"
    return Row(name, stats.Estimate(pair.speedup, pair.interval), _VERDICT_COLOURS[pair.verdict])


def _speedups(title: str, rows: Sequence[Row]) -> list[Chart]:
    draw = partial(plots.dots, unit="times the other engine's speed", rows=rows, line_at=1.0)
    return [Chart("speedup", title, draw)] if rows else []


def _categories(arm: Arm) -> Chart:
    gains = {name: stats.Estimate(g.speedup_over_plain, g.speedup_interval) for name, g in arm.categories.items()}
    rows = [
        Row(f"{name}, {verdict_of(gain)}", gain, _VERDICT_COLOURS[verdict_of(gain)]) for name, gain in gains.items()
    ]
    draw = partial(plots.dots, unit="times plain decoding", rows=rows, line_at=1.0)
    return Chart("categories", f"Speculation by category: {arm.title}", draw)


def of_record(record: Record) -> Charts:
    ours, valid = [arm for arm in record.arms if arm.is_ours], [pair for pair in record.comparisons if not pair.reason]
    speedups = _speedups(f"Speed-up of {OURS}: {_about(record)}", [_speedup_row(record, pair) for pair in valid])
    decode, later_phases = _speeds(record, "decode"), [c for phase in PHASES[1:] for c in _speeds(record, phase)]
    categories = [_categories(arm) for arm in ours if len(arm.categories) > 1]
    steps = [
        Chart("steps", f"Each step: {arm.title}", partial(plots.steps, arm=arm)) for arm in ours if arm.split_steps
    ]
    if len({arm.depth for arm in record.arms}) > 2:  # The curves say more than a long list of ratios.
        return Charts(decode + later_phases, speedups + categories, steps)
    return Charts(speedups + decode, later_phases + categories, steps)


def _under(heading: str, rows: Sequence[Row]) -> list[Row]:
    return [row if index else row._replace(heading=heading) for index, row in enumerate(rows)]


def across(records: Sequence[Record]) -> list[Chart]:
    """Chart each run's least favourable speed-ups, and the decode speeds of our arms and their closest peers."""
    speedups, speeds = list[Row](), list[Row]()
    for record, title in zip(records, content.headings(records), strict=True):
        pairs = (headline.worst(record, phase) for phase in PHASES)
        speedups += _under(title, [_speedup_row(record, pair) for pair in pairs if pair])
        shown = []
        for index in headline.leading_arms(record):
            shown += [index, pair.peer] if (pair := headline.worst(record, "decode", index)) else [index]
        arms = (record.arms[index] for index in dict.fromkeys(shown))
        speeds += _under(title, [_speed_row(record, arm, "decode") for arm in arms if arm.samples_ns])
    on_host = f" on {records[0].host.name}" if len({record.host.name for record in records}) == 1 else ""
    decode = Chart("decode", f"Decode speed in each run{on_host}", partial(plots.dots, unit="tokens/s", rows=speeds))
    return _speedups(f"Speed-up of {OURS}{on_host}", speedups) + ([decode] if speeds else [])


def _saved(chart: Chart, width: float, format_name: str, transparent: bool) -> bytes:
    file = io.BytesIO()
    metadata = dict.fromkeys(("Date", "Creator", "Format", "Type")) if format_name == "svg" else {"Software": None}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        if format_name == "svg":
            warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with fonts of its own.
        figure = chart.draw(chart.title, width=width)
        figure.savefig(file, format=format_name, metadata=metadata, transparent=transparent, dpi=_PNG_DPI)
    return file.getvalue()


def inline(chart: Chart) -> list[str]:
    """Return a wide and a narrow SVG for a page, so that the text stays legible on a phone and in the dark."""
    texts = (_saved(chart, width, "svg", transparent=True).decode() for width in (_WIDE, _NARROW))
    return [text[text.index("<svg") :].replace(f": {plots.INK}", ": currentColor") for text in texts]


def alone(records: Sequence[Record], format_name: str, name: str | None, title: str | None) -> bytes:
    """Return the named chart, or else the report's first, as an SVG or PNG file."""
    charts = across(records) if records[1:] else [chart for group in of_record(records[0]) for chart in group]
    if not (chart := next((chart for chart in charts if name in (None, chart.name)), None)):
        names = " or ".join(dict.fromkeys(chart.name for chart in charts))
        remedy = f"give --chart {names}" if charts else "give a record, or llama-bench's -o json"
        raise InputError(f"these results have no {f'{name} ' if name else ''}chart; {remedy}")
    data = _saved(chart._replace(title=title or chart.title), _WIDE, format_name, transparent=False)
    return seal.sealed(data.decode()).encode() if format_name == "svg" else data
