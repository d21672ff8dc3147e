"""Terminal output: results on stdout; progress, notes and errors on stderr."""

import io
import json
import logging
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from metal_decode.cli import streams
from metal_decode.results.render.tables import Table, sanitize
from metal_decode.utils import progress

if TYPE_CHECKING:
    from metal_decode.results.render.content import ReportContent

_REDRAW_S = 0.1
_QUIET_S = 2.0  # Without a terminal, progress is printed every 10%, but at least this long apart.

stdout = streams.Stdout()


def say(text: str) -> None:
    streams.write_error(sanitize(text) + "\n")


def warn(text: str) -> None:
    say(f"warning: {text}")


def outcome(passed: bool) -> str:
    return "passed" if passed else "FAILED"


def _show(text: str, **style: Any) -> None:
    stdout.write((click.style(text, **style) if style and streams.is_terminal(sys.stdout) else text) + "\n")


def show_json(data: Any) -> None:
    import msgspec

    _show(json.dumps(msgspec.to_builtins(data), allow_nan=False))


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def _progress_bar(description: str, total: int) -> Iterator[progress.Advance]:
    """Draw a progress bar, only when it advances: a background redraw thread would disturb timings."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    label = TextColumn("{task.description}", markup=False)
    columns = [label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()] if total > 1 else [label]
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task, drawn_at = bar.add_task(sanitize(description), total=total), time.monotonic()

        def advance(amount: int) -> None:
            nonlocal drawn_at
            bar.advance(task, amount)
            if time.monotonic() - drawn_at > _REDRAW_S:
                drawn_at = time.monotonic()
                bar.refresh()

        yield advance


@contextmanager
def _progress_lines(description: str, total: int) -> Iterator[progress.Advance]:
    done, printed_tenths = 0, 0
    printed_at = started_at = time.monotonic()
    if total == 1:
        say(description)

    def advance(amount: int) -> None:
        nonlocal done, printed_tenths, printed_at
        done += amount
        if 10 * done // total > printed_tenths and time.monotonic() - printed_at > _QUIET_S:
            printed_tenths, printed_at = 10 * done // total, time.monotonic()
            left = progress.time_left(printed_at - started_at, done, total)
            say(f"{description}: {done / total:.0%}" + (f", {left}" if left else ""))

    yield advance


@contextmanager
def reporting() -> Iterator[None]:
    """Show the library's log and progress. At the end, fail if results could not be written."""
    global stdout
    stdout = streams.Stdout()
    logger, handler = logging.getLogger("metal_decode"), _LogHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    token = progress.display.set(_progress_bar if streams.is_terminal(sys.stderr) else _progress_lines)
    try:
        yield
        stdout.require_written()
    finally:
        progress.display.reset(token)
        logger.removeHandler(handler)
        logger.propagate = True


def show_table(table: Table) -> None:
    """Print a table. Cells wrap between words to fit the terminal, so a number is never split."""
    from rich import box, console
    from rich import table as rich_table

    grid = rich_table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for index, header in enumerate(table.headers):
        words = [word for cell in (header, *(row[index] for row in table.rows)) for word in cell.split()]
        grid.add_column(header, justify="right" if index else "left", min_width=max(map(len, words)))
    for row in table.rows:
        grid.add_row(*row)
    terminal, text = streams.is_terminal(sys.stdout), io.StringIO()
    width = shutil.get_terminal_size().columns if terminal else 200
    out = console.Console(file=text, force_terminal=terminal, markup=False, highlight=False, emoji=False, width=width)
    out.print(f"\n{table.title}", style="bold")
    out.print(grid, crop=False)
    stdout.write(text.getvalue())
    show_lines(table.notes)


def show_lines(lines: Sequence[str]) -> None:
    for line in lines:
        _show(sanitize(line))


def show_content(content: "ReportContent") -> None:
    """Print each part's conclusion, and then its tables."""

    def show_part(
        title: str, headline: str, shown: Sequence[Table], statement: Callable[[], None] = lambda: None
    ) -> None:
        _show(title, bold=True)
        _show(_wrapped(headline))
        statement()
        for table in shown:
            show_table(table)
        _show("")

    if content.title:
        _show(f"{content.title}\n", bold=True)
    if gate := content.gate:
        show_part(gate.title, gate.headline, gate.tables)
    if overview := content.overview:
        show_part(overview.title, overview.headline, [overview.table])
    for section in content.sections:
        style = {"bold": True, "fg": "yellow"} if section.threads_differ else {}
        statement = partial(_show, _wrapped(section.thread_asymmetry), **style)
        show_part(section.title, section.headline, section.tables, statement)
        show_lines([*section.facts, ""])
    show_lines([f"{term}: {meaning}" for term, meaning in content.key])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, shutil.get_terminal_size().columns) if streams.is_terminal(sys.stdout) else text
