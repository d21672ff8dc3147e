"""The kinds of plot, drawn with Matplotlib. Each axis covers the whole of every interval."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from metal_decode.results import stats
from metal_decode.results.record import Arm
from metal_decode.results.render.tables import sanitize

# Each colour but INK shows on both a light and a dark page. In a page, INK becomes the colour of the text.
OURS, PEER, INVALID, LOSS, HOST, INK = "#2f86c9", "#8a919c", "#8a919c55", "#d5503f", "#e08e0b", "#1c2024"
_CHARACTER, _LINE, _BAR, _GAP = 0.072, 0.155, 0.2, 0.11  # In inches.


class Row(NamedTuple):
    name: str
    estimate: stats.Estimate
    colour: str
    heading: str = ""  # Set on the first row of a group.


def _wrapped(text: str, inches: float) -> str:
    return textwrap.fill(sanitize(text), int(inches / _CHARACTER))


def _axes(title: str, width: float, height: float) -> tuple[Figure, Axes]:
    title = _wrapped(title, 0.88 * width)
    figure = Figure(figsize=(width, height + _LINE * (title.count("\n") + 1)), layout="constrained")
    figure.suptitle(title, x=0.01, horizontalalignment="left", fontweight="bold", fontsize=9)
    return figure, figure.add_subplot()


def _number(value: float) -> str:
    return f"{value:.2f}" if value < 100 else f"{value:,.0f}"


def _caption(row: Row) -> str:
    ends = " ({} to {})".format(*map(_number, row.estimate.interval)) if row.estimate.interval else ""
    return f"{row.name}: {_number(row.estimate.value)}{ends}"


def _rows(title: str, unit: str, rows: Sequence[Row], width: float, as_bars: bool) -> tuple[Figure, Axes, list[float]]:
    """Write each name and value above its mark, so that marks span the full width. Also return each mark's y."""
    captions = [_wrapped(_caption(row), width - 0.3) for row in rows]
    headings = [row.heading and "\n" + _wrapped(row.heading, 0.85 * width) for row in rows]
    n_lines = [
        len(caption.split("\n")) + (heading.count("\n") + 1 if heading else 0)
        for caption, heading in zip(captions, headings, strict=True)
    ]
    heights = [_LINE * count + _BAR + _GAP for count in n_lines]
    figure, axes = _axes(title, width, 0.6 + sum(heights))
    style = {"transform": axes.get_yaxis_transform(), "in_layout": False}  # The y axis is in inches.
    bottom, ys = 0.0, []
    for row, heading, caption, height in zip(rows, headings, captions, heights, strict=True):
        axes.text(0, bottom, heading, va="top", fontweight="bold", **style)  # type: ignore[arg-type]
        bottom += height
        value, middle = row.estimate.value, bottom - _GAP - _BAR / 2
        low, high = row.estimate.interval or (value, value)
        ys.append(middle)
        axes.text(0, middle - _BAR / 2 - 0.02, caption, va="bottom", **style)  # type: ignore[arg-type]
        errors = [[abs(value - low)], [abs(high - value)]] if row.estimate.interval else None
        if as_bars:
            axes.barh(middle, value, _BAR, color=row.colour, xerr=errors, ecolor=INK, capsize=3)
        else:
            axes.errorbar(value, middle, xerr=errors, color=row.colour, marker="o", capsize=4, linewidth=2)
    axes.set(
        ylim=(bottom, 0),
        yticks=[],
        xlabel=unit + (", with 95% intervals" if any(row.estimate.interval for row in rows) else ""),
    )
    axes.spines["left"].set_visible(False)
    return figure, axes, ys


def _ends(rows: Sequence[Row]) -> list[float]:
    return [end for row in rows for end in row.estimate.interval or [row.estimate.value]]


def bars(title: str, unit: str, rows: Sequence[Row], width: float) -> Figure:
    figure, axes, _ = _rows(title, unit, rows, width, as_bars=True)
    axes.set_xlim(0, 1.03 * max(_ends(rows)))
    return figure


def dots(title: str, unit: str, rows: Sequence[Row], width: float, line_at: float | None = None) -> Figure:
    """Use a logarithmic axis, on which a loss is as far from 1 as the same gain, and a slow model stays visible."""
    figure, axes, ys = _rows(title, unit, rows, width, as_bars=False)
    ends = _ends(rows)
    if line_at:
        # The line leaves gaps for the names.
        for y in ys:
            axes.vlines(line_at, y - _BAR / 2, y + _BAR / 2 + _GAP / 2, color=HOST, zorder=1)
        ends.append(line_at)
    span = max(ends) / min(ends)
    margin = max(span**0.04, 1.02)
    axes.set(xscale="log", xlim=(min(ends) / margin, max(ends) * margin))
    locator = (
        ticker.LogLocator(subs=(1, 2, 5) if span < 300 else (1,)) if span > 6 else ticker.MaxNLocator(int(width) + 2)
    )
    axes.xaxis.set(major_locator=locator, minor_locator=ticker.NullLocator(), major_formatter="{x:g}")
    return figure


def curves(title: str, lines: Mapping[str, Mapping[int, stats.Estimate]], width: float) -> Figure:
    """Plot each engine's tokens/s over depth."""
    names = [_wrapped(name, width - 0.7) for name in lines]
    figure, axes = _axes(title, width, 3 + sum(0.05 + _LINE * (name.count("\n") + 1) for name in names))
    for name, line in zip(names, lines.values(), strict=True):
        values, ends = [s.value for s in line.values()], [s.interval or (s.value, s.value) for s in line.values()]
        errors = [[abs(end[side] - value) for value, end in zip(values, ends, strict=True)] for side in (0, 1)]
        axes.errorbar(list(line), values, errors, label=name, marker="o", capsize=3)
    axes.set(xlabel="depth: tokens already in the KV cache", ylabel="tokens/s, with 95% intervals")
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside lower left", frameon=False)
    return figure


def steps(title: str, arm: Arm, width: float) -> Figure:
    figure, axes = _axes(title, width, 2.5)
    device = [step.device_ns / 1e6 for step in arm.split_steps]
    host = [step.orchestration_ns / 1e6 for step in arm.split_steps]
    if arm.device == "gpu":  # The two mostly overlap in a real step, so their sum means nothing.
        label = "GPU (upper bound)" if "upper bound" in (arm.device_time_source or "") else "GPU (its timestamps)"
        axes.step(range(len(device)), device, label=label, color=OURS, where="mid")
        axes.step(range(len(host)), host, label="orchestration", color=HOST, where="mid")
        axes.set_ylim(bottom=0)
    else:
        labels = ["CPU kernels", "orchestration"]
        axes.stackplot(range(len(device)), device, host, labels=labels, colors=[OURS, HOST], step="mid")
    axes.set(xlabel="step", ylabel="ms")
    axes.margins(x=0)
    figure.legend(loc="outside lower left", ncols=2, frameon=False)
    return figure
