"""One self-contained HTML page."""

from collections.abc import Sequence
from importlib import resources

import jinja2

from metal_decode.results.record import Record
from metal_decode.results.render.charts import charts
from metal_decode.results.render.content import content


def render(records: Sequence[Record]) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, keep_trailing_newline=True)
    return template.render(sections=[(content(record), charts(record)) for record in records])
