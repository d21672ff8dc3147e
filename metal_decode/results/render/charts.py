"""The HTML report's charts, as SVG. Each is drawn wide and narrow, so that its text stays legible on a phone."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from metal_decode.results import stats
from metal_decode.results.comparison import PHASES, verdict_of
from metal_decode.results.record import OURS, Arm, Comparison, Phase, Record
from metal_decode.results.render import headline
from metal_decode.results.render.tables import device_text, sanitize

_OURS, _PEER, _INVALID, _HOST, _INK = "#1b6ca8", "#6b717b", "#d5d8dd", "#e08e0b", "#1c2024"
_VERDICT_COLOURS = {"faster": _OURS, "slower": "#b3372b", "inconclusive": _PEER}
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
}
# In inches.
_WIDE, _NARROW = 9.0, 3.9
_CHARACTER, _LINE, _BAR, _GAP = 0.072, 0.155, 0.22, 0.11


class Chart(NamedTuple):
    wide: str
    narrow: str


class Charts(NamedTuple):
    leading: list[Chart]
    further: list[Chart]
    steps: list[Chart]


class _Bar(NamedTuple):
    name: str
    estimate: stats.Estimate
    colour: str
    heading: str = ""  # Set on the first bar of a group.


def _wrapped(text: str, inches: float) -> str:
    return textwrap.fill(sanitize(text), int(inches / _CHARACTER))


def _axes(title: str, width: float, height: float) -> tuple[Figure, Axes]:
    title = _wrapped(title, 0.88 * width)
    figure = Figure(figsize=(width, height + _LINE * (title.count("\n") + 1)), layout="constrained")
    figure.suptitle(title, x=0.01, horizontalalignment="left", fontweight="bold", fontsize=9)
    return figure, figure.add_subplot()


def _bars(title: str, unit: str, bars: Sequence[_Bar], width: float, baseline: float | None = None) -> Figure:
    """Draw each name above its bar and each value on it, so the bars span the full width. The y axis is in inches."""
    names = [_wrapped(bar.name, width - 0.2) for bar in bars]
    headings = [bar.heading and "\n" + _wrapped(bar.heading, 0.85 * width) for bar in bars]
    captions = [f"{heading}\n{name}" if heading else name for heading, name in zip(headings, names, strict=True)]
    heights = [_LINE * (caption.count("\n") + 1) + _BAR + _GAP for caption in captions]
    figure, axes = _axes(title, width, 0.6 + sum(heights))
    # An interval from only two rounds can be many times the value. Let it run off the edge.
    longest = max(baseline or 0, *(bar.estimate.value for bar in bars))
    right = 1.03 * max(longest, min(1.4 * longest, max((bar.estimate.interval or (0, 0))[1] for bar in bars)))
    bottom = 0.0
    for bar, heading, name, height in zip(bars, headings, names, heights, strict=True):
        axes.text(0, bottom, heading, va="top", fontweight="bold", color=_INK, in_layout=False)
        bottom += height
        value, middle = bar.estimate.value, bottom - _GAP - _BAR / 2
        low, high = bar.estimate.interval or (value, value)
        axes.text(0, middle - _BAR / 2 - 0.02, name, va="bottom", color=_INK, in_layout=False)
        axes.barh(middle, value, _BAR, color=bar.colour)
        if bar.estimate.interval:
            axes.errorbar(value, middle, xerr=[[value - low], [high - value]], color=_INK, capsize=3, linewidth=1)
        text = f"{value:.2f}" if value < 100 else f"{value:.0f}"
        fits = value / right * width > _CHARACTER * (len(text) + 3)
        box = {"facecolor": bar.colour if fits else "white", "edgecolor": "none", "pad": 1}
        colour = "white" if fits and bar.colour != _INVALID else _INK
        x = 0 if fits else min(high, 0.8 * right)
        axes.annotate(text, (x, middle), (5, 0), textcoords="offset points", va="center", color=colour, bbox=box)
    if baseline:
        axes.axvline(baseline, color=_HOST, linewidth=1, zorder=1.5)
    axes.set(xlim=(0, right), ylim=(bottom, 0), yticks=[], xlabel=f"{unit}, with 95% intervals")
    axes.spines["left"].set_visible(False)
    return figure


def _is_invalid(record: Record, arm: Arm, phase: Phase = "decode") -> bool:
    return any(record.arms[c.peer] is arm and (c.phase, c.verdict) == (phase, "invalid") for c in record.comparisons)


def _bar(record: Record, arm: Arm, phase: Phase) -> _Bar:
    invalid = _is_invalid(record, arm, phase)
    name = f"{arm.title} ({device_text(arm)})" + (" [invalid comparison]" if invalid else "")
    return _Bar(name, stats.figure(arm, phase)[0], _OURS if arm.is_ours else _INVALID if invalid else _PEER)


def _speeds(record: Record, phase: Phase) -> list[Chart]:
    def work(arm: Arm) -> tuple[object, ...]:
        return arm.mode == "agent", arm.concurrency or 0, arm.depth, arm.tokens(phase)

    if not (arms := sorted((arm for arm in record.arms if arm.samples(phase)), key=work)):
        return []
    title = f"{_PHASE_TITLES[phase]}: {headline.model_name(record)} on {record.host.chip}"
    if len({arm.depth for arm in arms}) > 1:
        return [_drawn(partial(_depths, title, record, arms, phase))]
    bars = [_bar(record, arm, phase) for arm in arms]
    return [_drawn(partial(_bars, title, stats.figure(arms[0], phase)[1], bars))]


def _speedup_bar(record: Record, pair: Comparison) -> _Bar:
    draft = record.arms[pair.arm].draft
    work = f"{pair.phase} with draft {draft}" if draft else pair.phase
    name = f"{work}, against {record.arms[pair.peer].title}: {pair.verdict}"
    return _Bar(name, stats.Estimate(pair.speedup, pair.interval), _VERDICT_COLOURS[pair.verdict])


def _speedups(bars: Sequence[_Bar]) -> list[Chart]:
    return [_drawn(partial(_bars, f"Speed-up of {OURS}", "times the peer's speed", bars, baseline=1.0))] if bars else []


def _categories(arm: Arm) -> Chart:
    bars = []
    for name, gains in arm.categories.items():
        gain = stats.Estimate(gains.speedup_over_plain, gains.speedup_interval)
        bars.append(_Bar(f"{name}: {verdict_of(gain)}", gain, _VERDICT_COLOURS[verdict_of(gain)]))
    return _drawn(partial(_bars, f"Speculation by category: {arm.title}", "times plain decoding", bars, baseline=1.0))


def _steps(arm: Arm, width: float) -> Figure:
    figure, axes = _axes(f"Each step: {arm.title}", width, 2.5)
    device = [step.device_ns / 1e6 for step in arm.split_steps]
    host = [step.orchestration_ns / 1e6 for step in arm.split_steps]
    if arm.device == "gpu":  # The two mostly overlap in a real step, so their sum means nothing.
        label = "GPU (upper bound)" if "upper bound" in (arm.device_time_source or "") else "GPU (its timestamps)"
        axes.step(range(len(device)), device, label=label, color=_OURS, where="mid")
        axes.step(range(len(host)), host, label="orchestration", color=_HOST, where="mid")
        axes.set_ylim(bottom=0)
    else:
        labels = ["CPU kernels", "orchestration"]
        axes.stackplot(range(len(device)), device, host, labels=labels, colors=[_OURS, _HOST], step="mid")
    axes.set(xlabel="step", ylabel="ms")
    axes.margins(x=0)
    figure.legend(loc="outside lower left", ncols=2, frameon=False)
    return figure


def _depths(title: str, record: Record, arms: Sequence[Arm], phase: Phase, width: float) -> Figure:
    lines = defaultdict(list)
    for arm in sorted(arms, key=lambda arm: arm.depth):
        name = f"{arm.series} [invalid comparison]" if _is_invalid(record, arm, phase) else arm.series
        lines[_wrapped(name, width - 0.7)].append(arm)
    figure, axes = _axes(title, width, 3 + sum(0.05 + _LINE * (name.count("\n") + 1) for name in lines))
    top = 0.0
    for name, line in lines.items():
        speeds = [stats.speed(arm, phase) for arm in line]
        values, ends = [s.value for s in speeds], [s.interval or (s.value, s.value) for s in speeds]
        errors = [[abs(end[side] - value) for value, end in zip(values, ends, strict=True)] for side in (0, 1)]
        axes.errorbar([arm.depth for arm in line], values, errors, label=name, marker="o", capsize=3)
        top = max(top, *values)
    axes.set(xlabel="depth: tokens already in the KV cache", ylabel="tokens/s, with 95% intervals", ylim=(0, 1.3 * top))
    figure.legend(loc="outside lower left", frameon=False)
    return figure


def _drawn(draw: Callable[[float], Figure]) -> Chart:
    def svg(width: float) -> str:
        text = io.StringIO()
        draw(width).savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        return text.getvalue()[text.getvalue().index("<svg") :]

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with fonts of its own.
        return Chart(svg(_WIDE), svg(_NARROW))


def of_record(record: Record) -> Charts:
    arms = [arm for arm in record.arms if arm.samples_ns]
    further = [_categories(a) for a in arms if a.is_ours and len(a.categories) > 1]
    steps = [_drawn(partial(_steps, arm)) for arm in arms if arm.is_ours and arm.split_steps]
    speedups = _speedups([_speedup_bar(record, pair) for pair in record.comparisons if not pair.reason])
    later_phases = [chart for phase in PHASES[1:] for chart in _speeds(record, phase)]
    return Charts(speedups + _speeds(record, "decode"), later_phases + further, steps)


def _under(heading: str, bars: Sequence[_Bar]) -> list[_Bar]:
    return [bar if index else bar._replace(heading=heading) for index, bar in enumerate(bars)]


def across(records: Sequence[Record], titles: Sequence[str]) -> list[Chart]:
    """Chart each run's least favourable speed-ups, and the decode speeds of our arms and their closest peers."""
    speedups, speeds = list[_Bar](), list[_Bar]()
    for record, title in zip(records, titles, strict=True):
        pairs = (headline.worst(record, phase) for phase in PHASES)
        speedups += _under(title, [_speedup_bar(record, pair) for pair in pairs if pair])
        shown = []
        for index in headline.leading_arms(record):
            shown += [index, pair.peer] if (pair := headline.worst(record, "decode", index)) else [index]
        arms = (record.arms[index] for index in dict.fromkeys(shown))
        speeds += _under(title, [_bar(record, arm, "decode") for arm in arms if arm.samples_ns])
    decoding = [_drawn(partial(_bars, "Decode speed in each run", "tokens/s", speeds))] if speeds else []
    return _speedups(speedups) + decoding
