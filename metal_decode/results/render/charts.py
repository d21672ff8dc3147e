"""A record's charts, as SVG."""

import io
import warnings
from collections import defaultdict
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from metal_decode.results import stats
from metal_decode.results.record import Arm, Record
from metal_decode.results.render.content import plain

_OURS, _PEER, _INVALID, _HOST = "#1b6ca8", "#8a8f98", "#e3e5e8", "#e08e0b"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "metal-decode",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
}


def _axes(title: str, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(9, height), layout="constrained")
    figure.suptitle(plain(title), x=0.01, horizontalalignment="left", fontweight="bold")
    return figure, figure.add_subplot()


def _speed(arm: Arm) -> tuple[float, float, float]:
    """Tokens a second, and how far its interval reaches below and above."""
    speed = stats.speed(arm)
    low, high = speed.interval or (speed.value, speed.value)
    return speed.value, speed.value - low, high - speed.value


def _name(record: Record, arm: Arm, text: str) -> str:
    invalid = any(record.arms[pair.peer] is arm and pair.verdict == "invalid" for pair in record.comparisons)
    return plain(text) + " [invalid comparison]" * invalid


def _arms(record: Record, arms: Sequence[Arm]) -> Figure:
    weights = " (synthetic weights)" if record.model.synthetic else ""
    figure, axes = _axes(f"Decode speed: {record.model.name}{weights} on {record.host.chip}", 1.1 + 0.4 * len(arms))
    ordered = sorted(arms, key=lambda arm: arm.depth)
    names = [f"{plain(a.title)}\n{_name(record, a, f'{a.device.upper()}, {a.threads} thr')}" for a in ordered]
    speeds, below, above = zip(*map(_speed, ordered), strict=True)
    colours = [
        _OURS if arm.is_ours else _INVALID if name.endswith("]") else _PEER
        for arm, name in zip(ordered, names, strict=True)
    ]
    bars = axes.barh(range(len(arms)), speeds, xerr=(below, above), color=colours, capsize=3, height=0.6)
    axes.bar_label(bars, [f"{speed:.2f}" for speed in speeds], padding=4)
    axes.set_yticks(range(len(arms)), names)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("tokens/s, with 95% intervals")
    return figure


def _steps(arm: Arm) -> Figure:
    figure, axes = _axes(f"Each step: {arm.title}", 2.6)
    device = [step.device_ns / 1e6 for step in arm.split_steps]
    host = [step.orchestration_ns / 1e6 for step in arm.split_steps]
    labels = ["GPU" if arm.device == "gpu" else "CPU kernels", "orchestration"]
    axes.stackplot(range(len(device)), device, host, labels=labels, colors=[_OURS, _HOST], step="mid")
    axes.set(xlabel="step", ylabel="ms")
    axes.margins(x=0)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def _depths(record: Record, arms: Sequence[Arm]) -> Figure:
    figure, axes = _axes("Speed against depth", 3.6)
    lines = defaultdict(list)
    for arm in sorted(arms, key=lambda arm: arm.depth):
        lines[_name(record, arm, arm.series)].append(arm)
    for name, line in lines.items():
        speeds, below, above = zip(*map(_speed, line), strict=True)
        axes.errorbar([arm.depth for arm in line], speeds, (below, above), label=name, marker="o", capsize=3)
    axes.set(xlabel="tokens already in the cache", ylabel="tokens/s", ylim=(0, None))
    axes.legend(frameon=False)
    return figure


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def charts(record: Record) -> list[str]:
    arms = [arm for arm in record.arms if arm.samples_ns]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with fonts of its own.
        figures = [_arms(record, arms)] if arms else []
        if len({arm.depth for arm in arms}) > 1:
            figures.append(_depths(record, arms))
        figures += [_steps(arm) for arm in arms if arm.is_ours and arm.split_steps]
        return [_svg(figure) for figure in figures]
