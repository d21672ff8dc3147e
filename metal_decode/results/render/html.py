"""The HTML report: one self-contained page."""

from collections.abc import Sequence
from importlib import resources

import jinja2

from metal_decode.results.record import Record
from metal_decode.results.regression import Gate
from metal_decode.results.render import charts, seal
from metal_decode.results.render.content import content


def render(records: Sequence[Record], gate: Gate | None, title: str | None) -> str:
    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, keep_trailing_newline=True)
    report = content(records, gate, title)
    across = charts.across(records) if report.overview else []
    sections = list(zip(report.sections, map(charts.of_record, records), strict=True))
    return seal.sealed(template.render(report=report, across=across, sections=sections, inline=charts.inline))
