"""Arguments and options that several commands share."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from metal_decode.errors import InputError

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


def require_free(path: Path | None, force: bool, replaceable: tuple[bytes, ...] = ()) -> None:
    """Check an output before the work is done. A file that starts like one of `replaceable` can be made again."""
    if path is None:
        return
    if path.is_dir() or str(path) == "-":
        raise InputError(f"{path} is not a file name; give one")
    if path.is_file() and not force and path.stat().st_size:
        with suppress(OSError), path.open("rb") as file:
            if file.read(64).startswith(replaceable):
                return
        raise InputError(f"{path} exists; choose another name, or add --force to replace it")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not path.exists() and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"cannot write in {folder}; choose another place")


force = click.option("--force", is_flag=True, help="Replace an existing output file.")
optional_model = click.argument("model", required=False)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
tokenizer = click.option(
    "--tokenizer", type=FILE, help="A llama2.c checkpoint's tokenizer (default: tokenizer.bin beside it)."
)
engine = together(
    click.option("--kernels", type=click.Choice(["auto", "metal", "cpu", "mlx", "reference"]), default="auto"),
    click.option("-t", "--threads", type=int, help="CPU threads (default: one for each core)."),
)
