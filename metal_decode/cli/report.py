"""The report command, and the exit status of its regression gate."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metal_decode.cli import console, options
from metal_decode.cli.output_file import OutputFile
from metal_decode.cli.param_types import FILE, Between
from metal_decode.errors import CheckError, InputError
from metal_decode.results import render
from metal_decode.results.render import seal

if TYPE_CHECKING:
    from metal_decode.results.regression import Change, Gate

TOLERANCE = 0.03


def _describe(change: "Change", old: str) -> str:
    if change.speedup is None:
        return f"{change.title}: cannot tell ({change.reason})"
    interval = "{:.3f} to {:.3f}".format(*change.interval) if change.interval else "no interval"
    return f"{change.title}: {change.speedup:.3f}x {old} speed ({interval}), {change.outcome}"


def _enforce(gate: "Gate", baseline: Path | None) -> None:
    for change in gate.changes:
        console.say(_describe(change, "the baseline's" if baseline else "the peer's"))
    if gate.outcome == "slower":
        old = baseline or "--peer metal-decode"
        raise CheckError(f"significantly slower than {old}; find the cause, or accept it with a new baseline")
    if gate.outcome == "cannot tell":
        reason = next(change.reason for change in gate.changes if change.reason)
        cause = f"at least one timing may be more than {gate.tolerance:.1%} slower ({reason})"
        if gate.strict:
            remedy = "measure both sides in full with one file on one quiet machine, and with more --rounds"
            raise CheckError(f"{cause}; {remedy}")
        console.warn(f"The gate cannot tell: {cause}. With --strict, that fails.")


@click.command(cls=options.Command)
@click.argument("paths", metavar="FILE...", type=FILE, nargs=-1, required=True)
@click.option(
    "--format", "fmt", type=click.Choice(list(render.FORMATS)), help="Use this format (default: -o's suffix, or md)."
)
@options.path("-o", "--output", help="Write the report to this file (default: stdout).")
@options.path("--baseline", help="Compare with this earlier record, and exit 1 on a significant slowdown.")
@click.option("--tolerance", type=Between(0, 1), default=TOLERANCE, help="Accept a slowdown of up to this fraction.")
@options.flag("--strict", help="Also exit 1 if a slowdown beyond --tolerance cannot be ruled out.")
@options.force
@options.as_json
def report(paths: tuple[Path, ...], fmt: str | None, output: Path | None, baseline: Path | None, **params: Any) -> None:
    """Render saved records, and llama-bench's JSON or JSONL.

    A record of `compare --peer metal-decode` needs no --baseline: --strict and --tolerance judge it against that peer.
    """
    from metal_decode.results import storage
    from metal_decode.results.regression import has_other_install, judge

    target = OutputFile(output, params["force"], seal.is_sealed) if output else None
    records = storage.load(paths)
    is_enforced = bool(baseline or params["strict"] or options.is_given("tolerance"))
    gate = None
    if is_enforced or has_other_install(records):
        gate = judge(records, storage.load([baseline]) if baseline else None, params["tolerance"], params["strict"])
    if gate is None:
        if params["strict"]:
            raise InputError("--strict has nothing to judge; add --baseline, or give a record of --peer metal-decode")
        options.warn_if_given(["tolerance"], "without --baseline")
    if not fmt and output and not (fmt := render.format_for_suffix(output.suffix)) and output.suffix:
        console.warn(f"{output.suffix} is not a report's suffix, so the report is Markdown. Choose with --format.")
    if target:
        target.write(render.render(records, fmt or "md", gate))
    elif params["as_json"]:
        options.warn_if_given(["fmt"], "with --json and no -o")
    else:
        console.stdout.write(render.render(records, fmt or "md", gate))
    if params["as_json"]:
        console.show_json({"gate": gate, "records": list(map(storage.to_data, records))})
    if gate and is_enforced:
        _enforce(gate, baseline)
