"""One self-contained HTML page."""

from collections.abc import Sequence
from importlib import resources

import jinja2

from metal_decode.results.record import Record
from metal_decode.results.render.content import content


def render(records: Sequence[Record]) -> str:
    from metal_decode.results.render.charts import charts  # Slow to import, and `is_report` needs none.

    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, keep_trailing_newline=True)
    return template.render(sections=[(content(record), charts(record)) for record in records])


def is_report(text: str) -> bool:
    marked = "\n<title>metal-decode: " in text[:400] and '<p class="asymmetry">Thread-count asymmetry: ' in text
    return marked and text.startswith("<!doctype html>") and text.endswith("</section>\n</body>\n</html>\n")
