"""The report command, and the exit status of its regression gate."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metal_decode.cli import console, formats, options, streams
from metal_decode.cli.llama_flags import FlagError
from metal_decode.cli.param_types import FILE, OUTPUT, Between
from metal_decode.errors import CheckError, InputError
from metal_decode.results import render
from metal_decode.results.record import Record
from metal_decode.utils import files

if TYPE_CHECKING:
    from metal_decode.results.regression import Change, Gate


def _describe(change: "Change", old: str) -> str:
    if change.speedup is None:
        return f"{change.title}: cannot tell ({change.reason})"
    interval = "{:.3f} to {:.3f}".format(*change.interval) if change.interval else "no interval"
    return f"{change.title}: {change.speedup:.3f}x {old} speed ({interval}), {change.outcome}"


def _enforce(gate: "Gate", baseline: Path | None) -> None:
    from metal_decode.results.render.gate import amount, figure_name

    for change in gate.changes:
        console.say(_describe(change, "the baseline's" if baseline else "the old build's"))
    remedy = "find the cause, or accept it with a new baseline"
    if gate.outcome == "slower":
        raise CheckError(f"significantly slower than {baseline or '--peer metal-decode'}; {remedy}")
    if limit := gate.exceeded:
        growth = f"grew from {amount(limit, limit.old)} to {amount(limit, limit.new)}"
        raise CheckError(f"the {figure_name(limit)} of {limit.title} {growth}; {remedy}")
    if gate.outcome == "cannot tell":
        reason = next(change.reason for change in gate.changes if change.reason)
        cause = f"at least one timing may be more than {gate.tolerance:.1%} slower ({reason})"
        if gate.strict:
            remedy = "measure both sides in full with one file on one quiet machine, and with more --rounds"
            raise CheckError(f"{cause}; {remedy}")
        console.warn(f"The gate cannot tell: {cause}. With --strict, that fails.")


def _load(paths: Sequence[Path]) -> list[Record]:
    from metal_decode.results import storage

    def read(path: Path) -> tuple[str, str]:
        is_stdin = str(path) == "-"
        return (
            ("stdin", files.read_stream(streams.stdin_bytes(), "stdin"))
            if is_stdin
            else (str(path), files.read_text(path))
        )

    return storage.from_texts(map(read, paths))


def _as_json(records: Sequence[Record], gate: "Gate | None") -> str:
    import msgspec

    from metal_decode.results import storage

    data = {"gate": msgspec.to_builtins(gate), "records": list(map(storage.to_data, records))}
    return json.dumps(data, allow_nan=False) + "\n"


@click.command(cls=options.Command)
@click.argument("paths", metavar="FILE...", type=FILE, nargs=-1, required=True)
@click.option(
    "--format",
    "fmt",
    type=click.Choice([*render.FORMATS, *render.CHART_FORMATS]),
    help="Use this format (default: -o's suffix, or md). short fits a pull request, and svg and png hold one chart.",
)
@click.option(
    "-o", "--output", type=OUTPUT, help="Print this format, or write to this file in the format of its suffix."
)
@options.title
@click.option(
    "--chart", type=click.Choice(render.CHARTS), help="Put this chart in the svg or png (default: the first)."
)
@options.path("--baseline", help="Compare with this earlier record, and exit 1 if speed, accuracy or memory got worse.")
@click.option("--tolerance", type=Between(0, 1), default=0.03, help="Accept a slowdown of up to this fraction.")
@options.flag("--strict", help="Also exit 1 if a slowdown beyond --tolerance cannot be ruled out.")
@options.force
@options.as_json
def report(paths: tuple[Path, ...], fmt: str | None, output: str | None, baseline: Path | None, **params: Any) -> None:
    """Render saved records, and llama-bench's output. A FILE of - is stdin.

    A record of `compare --peer metal-decode` needs no --baseline: --strict and --tolerance judge it against that peer.
    """
    from metal_decode.results import storage
    from metal_decode.results.regression import gate_of, judge

    target = formats.destination(output, params["force"]) if output else formats.Destination(None, None)
    if not target.file and (fmt == "png" or (fmt and target.format not in (None, fmt))):
        raise FlagError(f"--format {fmt} cannot be printed here; give -o a file's name")
    if fmt and target.file and target.format not in (None, fmt, "md" if fmt == "short" else None):
        console.warn(f"{target.file.path.name} gets the format {fmt}, although its suffix names another.")
    fmt = fmt or target.format
    if not fmt and target.file and (suffix := target.file.path.suffix):
        console.warn(f"{suffix} is not a report's suffix, so the report is Markdown. Choose with --format.")
    records = _load(paths)
    is_enforced = bool(baseline or params["strict"] or options.is_given("tolerance"))
    if is_enforced:
        gate = judge(records, _load([baseline]) if baseline else None, params["tolerance"], params["strict"])
    else:
        gate = gate_of(records)
    if gate is None:
        if params["strict"]:
            raise InputError("--strict has nothing to judge; add --baseline, or give a record of --peer metal-decode")
        options.warn_if_given(["tolerance"], "without --baseline")
    if params["as_json"] and not target.file:
        options.warn_if_given(["fmt", "output"] if fmt != "json" else [], "with --json and no file")
        fmt = "json"
    options.warn_if_given(["chart"] if fmt not in render.CHART_FORMATS else [], "except on an svg or a png")
    options.warn_if_given(["title"] if fmt in formats.JSON_FORMATS else [], "on JSON")
    if fmt in formats.JSON_FORMATS:
        content: str | bytes = _as_json(records, gate) if fmt == "json" else storage.to_json_lines(records)
    else:
        content = formats.rendered(records, fmt or "md", gate, params["title"], params["chart"])
    if target.file:
        target.file.write(content)
    if params["as_json"] or not target.file:
        console.stdout.write(_as_json(records, gate) if target.file else str(content))
    if gate and is_enforced:
        _enforce(gate, baseline)
