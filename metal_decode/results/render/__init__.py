"""Report formats. Each is a module with `render(records, gate, title)`, imported on use."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from metal_decode.results.record import Record

if TYPE_CHECKING:
    from metal_decode.results.regression import Gate

# The module of each format. A format's name is also its file suffix.
FORMATS = {"md": "markdown", "short": "short", "html": "html", "csv": "csv"}
CHART_FORMATS = ("svg", "png")  # These hold one chart alone. See `charts.alone`.
CHARTS = ("speedup", "decode", "prefill", "cached-prefill", "throughput", "categories", "steps")
_OTHER_SUFFIXES = {"markdown": "md", "htm": "html"}


def format_for_suffix(suffix: str) -> str | None:
    name = suffix.lstrip(".").lower()
    return name if name in (*FORMATS, *CHART_FORMATS) else _OTHER_SUFFIXES.get(name)


def render(records: Sequence[Record], format_name: str, gate: "Gate | None" = None, title: str | None = None) -> str:
    return importlib.import_module(f"{__name__}.{FORMATS[format_name]}").render(records, gate, title)
