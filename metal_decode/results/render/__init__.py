"""Report formats. Each is a module with a `render(records) -> str`, imported only when it is used."""

import importlib
from collections.abc import Sequence

from metal_decode.results.record import Record

FORMATS = {"md": "markdown", "html": "page", "csv": "spreadsheet"}


def render(records: Sequence[Record], form: str) -> str:
    return importlib.import_module(f"{__name__}.{FORMATS[form]}").render(records)
