"""Arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _ExpandedPath(click.ParamType):
    """Unlike click.Path it checks nothing: a missing file is bad input, which gets our own message."""

    name = "file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        try:
            return Path(value).expanduser()
        except RuntimeError:  # An unknown ~user.
            return Path(value)


FILE = _ExpandedPath()


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


optional_model = click.argument("model", required=False)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
tokenizer = click.option(
    "--tokenizer", type=FILE, help="A llama2.c checkpoint's tokenizer (default: tokenizer.bin beside it)."
)
engine = together(
    click.option("--kernels", type=click.Choice(["auto", "metal", "cpu", "mlx", "reference"]), default="auto"),
    click.option("-t", "--threads", type=int, help="CPU threads (default: one for each core)."),
)
