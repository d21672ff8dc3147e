"""Report formats. Each is a module with `render(records, gate)`, imported on use."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from metal_decode.results.record import Record

if TYPE_CHECKING:
    from metal_decode.results.regression import Gate

# By name, which is also the suffix.
FORMATS = {"md": "markdown", "html": "html", "csv": "csv"}
_OTHER_SUFFIXES = {"markdown": "md", "htm": "html"}


def _module(form: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{FORMATS[form]}")


def form_of(suffix: str) -> str | None:
    name = suffix.lstrip(".").lower()
    return name if name in FORMATS else _OTHER_SUFFIXES.get(name)


def render(records: Sequence[Record], form: str, gate: "Gate | None" = None) -> str:
    return _module(form).render(records, gate)
