"""Arguments and options that several commands share."""

import logging
import math
import os
import stat
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from metal_decode import files, kernels
from metal_decode.errors import InputError

_log = logging.getLogger(__name__)

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _ExpandedPath(click.ParamType):
    """Unlike click.Path it checks nothing: a missing file is bad input, which gets our own message."""

    name = "file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return files.expanded(value)


class Between(click.FloatRange):
    """click's own range lets NaN through, since it is neither below nor above."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number; give one from {self.min:g} to {self.max:g}", param, ctx)
        return number


class Command(click.Command):
    """It warns where click would silently keep the last of an option's values."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)
        rest = super().parse_args(ctx, args)
        for option, count in Counter(self.make_parser(ctx).parse_args(given)[2]).items():
            if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                _log.warning("%s is given %d times, and only the last counts.", option.opts[0], count)
        return rest


def is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) != click.core.ParameterSource.DEFAULT


def warn_if_given(names: Sequence[str], reason: str) -> None:
    for option in click.get_current_context().command.params:
        if option.name in names and is_given(option.name):
            _log.warning("%s has no effect %s.", option.opts[0], reason)


FILE = _ExpandedPath()


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def require_free(
    path: Path | None, force: bool, is_ours: Callable[[str], bool] | None = None, is_folder: bool = False
) -> None:
    """Check an output before the work is done. A file whose text `is_ours` can be made again, and may be replaced."""
    if path is None:
        return
    try:
        status = path.stat()
    except FileNotFoundError:
        status = None
    except OSError as error:
        raise InputError(f"cannot write {str(path)[:300]}: {error.strerror}; choose another place") from None
    if str(path) == "-" or (status and stat.S_ISDIR(status.st_mode) and not is_folder):
        raise InputError(f"{path} is not a file name; give one")
    if status and not (stat.S_ISREG(status.st_mode) or is_folder):
        return  # A pipe or a device.
    if status and status.st_size and not force and not (is_ours and _holds(path, is_ours)):
        raise InputError(f"{path} exists; choose another name, or add --force to replace it")
    folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write in {folder}; choose another place")


def _holds(path: Path, is_ours: Callable[[str], bool]) -> bool:
    try:
        return is_ours(files.read_text(path))
    except InputError:
        return False


force = click.option("--force", is_flag=True, help="Replace an existing output file.")
optional_model = click.argument("model", required=False)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
tokenizer = click.option(
    "--tokenizer", type=FILE, help="A llama2.c checkpoint's tokenizer (default: tokenizer.bin beside it)."
)
kernel_set = click.option("--kernels", type=click.Choice(kernels.NAMES), default="auto")
engine = together(
    kernel_set,
    click.option("-t", "--threads", type=int, help="CPU threads (default: one for each core)."),
)
