"""click parameter types: how option values are parsed, and their shell completion."""

import glob
import json
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from metal_decode.chat.builtin_templates import BUILTIN_TEMPLATES
from metal_decode.errors import Error
from metal_decode.results.render import FORMATS
from metal_decode.utils import files


class _ExpandedPath(click.ParamType):
    """A path with ~ expanded. Unlike click.Path it checks nothing, so that a missing file gets our own error."""

    name = "file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return files.expand_user(value)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


class _NameOrPath(click.types.StringParamType):
    """A plain string that the shell completes with known names as well as paths."""

    def __init__(self, metavar: str, names: Callable[[], Iterable[str]]) -> None:
        self.name, self._names = metavar, names

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        """A shell turns off its own file completion when it gets a list, so add the matching paths to the names."""
        if not (names := [name for name in self._names() if name.startswith(incomplete)]):
            return FILE.shell_complete(ctx, param, incomplete)
        matches = glob.iglob(glob.escape(incomplete) + "*")  # noqa: PTH207
        paths = (f"{path}/" if Path(path).is_dir() else path for path in matches)
        return list(map(CompletionItem, sorted({*names, *paths})))


def _model_names() -> list[str]:
    from metal_decode import hub
    from metal_decode.hub import inventory

    names = [*hub.BUILT_IN, *hub.REPOSITORIES]
    with suppress(Error, OSError):
        names += [entry.name for entry in inventory.entries() if not entry.name.startswith("/")]
    return names


class _Variable(click.ParamType):
    name = "key=json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, object]:
        key, equals, text = value.partition("=")
        if not (equals and key.isidentifier()):
            self.fail(f"{value!r} is not KEY=JSON; give one such as enable_thinking=false", param, ctx)
        try:
            return key, json.loads(text)
        except (ValueError, RecursionError):
            if not re.fullmatch(r"\w[\w .,:/-]*", text):
                self.fail(f"the value of {key} is not JSON; quote it, as in {key}='\"text\"'", param, ctx)
        return key, {"True": True, "False": False, "None": None}.get(text, text)  # A string that the shell unquoted.


class Between(click.FloatRange):
    """A float range that also rejects NaN, which click.FloatRange accepts."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number; give one from {self.min:g} to {self.max:g}", param, ctx)
        return number


FILE = _ExpandedPath()
MODEL = _NameOrPath("MODEL", _model_names)
DRAFT = _NameOrPath("DRAFTER", lambda: ["auto", "off", "lookup", "mtp", *_model_names()])
OUTPUT = _NameOrPath("FORMAT|FILE", lambda: ["json", "jsonl", *FORMATS])
TEMPLATE = _NameOrPath("FILE|NAME", BUILTIN_TEMPLATES.keys)
VARIABLE = _Variable()
