"""bench and compare."""

import os
import re
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metal_decode.bench.peers import PEERS
from metal_decode.cli import options, param_types
from metal_decode.cli.output_file import OutputFile
from metal_decode.errors import InputError, SetupError
from metal_decode.results.record import OURS
from metal_decode.utils.integers import parse_integers

if TYPE_CHECKING:
    from metal_decode.bench.runner import BenchmarkRun
    from metal_decode.results.record import Record


def _numbers(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[int, ...]:
    text = ",".join(values)
    if re.search(r"\b0\d", text):
        raise click.BadParameter("a comma separates the numbers of a list, so write 1000 and not 1,000")
    try:
        return tuple(dict.fromkeys(parse_integers(text))) if values else ()
    except ValueError:
        raise click.BadParameter("give whole numbers, as in 0,512,2048") from None


def _sweep(*names: str, default: int | None, text: str) -> options.Decorator:
    defaults = [] if default is None else [str(default)]
    return click.option(*names, metavar="N,...", default=defaults, multiple=True, callback=_numbers, help=text)


_workload = options.together(
    click.argument("models", metavar="[MODEL]...", type=param_types.MODEL, nargs=-1),
    _sweep("-n", "--n-gen", default=32, text="Tokens to decode in each repetition. An answer has up to 128."),
    click.option("-r", "--repetitions", default=5, help="Each prompt is answered once."),
    _sweep("-p", "--n-prompt", default=0, text="Also time a prefill of this many tokens."),
    _sweep("-d", "--depth", "depths", default=0, text="Tokens already in the cache."),
    _sweep("--width", "widths", default=1, text="Tokens in each pass of the sync mode."),
    click.option(
        "--mode", "modes", type=click.Choice(["sync", "pipelined", "speculative"]), multiple=True, help="Repeatable."
    ),
    click.option(
        "--draft",
        "drafts",
        type=param_types.DRAFT,
        metavar="lookup|MODEL",
        multiple=True,
        help="What the speculative mode drafts with (default: lookup). Repeatable.",
    ),
    click.option(
        "--prompts", type=param_types.FILE, help="JSON lines for the speculative mode (default: a built-in set)."
    ),
    options.kernel_set,
    _sweep("-t", "--threads", default=None, text="CPU threads (default: one for each core)."),
    click.option(
        "-o", "--output", type=param_types.FILE, help="Save the JSON record here: a list, for several models."
    ),
    options.tokenizer,
    options.force,
    options.as_json,
)


def _runs(models: Sequence[str], modes: Collection[str], asked: dict[str, Any]) -> list["BenchmarkRun"]:
    """Check every option and every model before anything is timed."""
    from metal_decode import hub
    from metal_decode.bench.runner import BenchmarkRun
    from metal_decode.bench.sweep import Sweep

    sweep = Sweep(
        modes=modes,
        threads=asked["threads"] or [None],
        n_gen=asked["n_gen"] if options.is_given("n_gen") else None,
        repetitions=asked["repetitions"] if options.is_given("repetitions") else None,
        **{name: asked[name] for name in ("n_prompt", "depths", "widths", "kernels", "drafts", "prompts")},
    )
    for name, condition in sweep.unused_options().items():
        options.warn_if_given([name], condition)
    specs: list[str | None] = [*models] or [None]
    checkpoints = [hub.open_checkpoint(model, asked["tokenizer"]) for model in specs]
    return [BenchmarkRun(checkpoint, sweep.workloads(checkpoint), asked.get("cluster")) for checkpoint in checkpoints]


def _json(records: Sequence["Record"], models: int) -> str:
    from metal_decode.results import storage
    from metal_decode.utils.diagnostics import Notice

    if len(records) < models:
        missing = Notice("incomplete", f"Only {len(records)} of {models} models have a record.")
        records = [*records[:-1], replace(records[-1], warnings=[*records[-1].warnings, missing])]
    return storage.list_to_json(records) if models > 1 else storage.to_json(records[0])


def _show(records: Sequence["Record"], models: int, as_json: bool) -> None:
    from metal_decode.cli import console, report
    from metal_decode.results.regression import has_other_install, judge
    from metal_decode.results.render.content import content

    if as_json:
        console.stdout.write(_json(records, models))
    else:
        gate = judge(records, None, report.TOLERANCE, strict=False) if has_other_install(records) else None
        console.show_content(content(records, gate))
    for record in records:
        for warning in record.warnings:
            console.warn(f"{record.model.name}: " * (models > 1) + warning.message)


def _keep_and_show(
    series: Sequence[Iterable["Record"]], output: OutputFile | None, rounds: int, must_save: bool, as_json: bool
) -> None:
    """In each model's series, a record replaces the one before. What cannot be saved is still shown."""
    from metal_decode.cli import console

    records: list[Record] = []
    failure, finished, number = None, False, 0

    def save(to: OutputFile) -> SetupError | None:
        try:
            to.update(_json(records, len(series)))
        except SetupError as error:
            return error
        return None

    try:
        for index, each in enumerate(series):
            for number, record in enumerate(each, 1):  # noqa: B007 (the closing message gives the number)
                records[index:] = [record]
                if output and not output.is_stream:
                    failure = save(output)
        finished = True
    finally:
        if records and output and (output.is_stream or not finished):  # A pipe cannot be rewritten, so it gets one.
            failure = save(output)
        if records and (finished or failure or not output):
            _show(records, len(series), as_json)
        if records and output and not failure and (rounds or not finished):
            console.say(f"{_saved_part(len(records), len(series), number, rounds)} in {output.path}")
    if failure and must_save:
        raise failure
    if failure:
        console.warn(f"The record was not saved: {failure}, with -o.")
    elif output:
        output.require_own_name()


def _saved_part(model: int, models: int, done: int, rounds: int) -> str:
    if not rounds:
        return f"The records so far, of {model} of {models} models, are" if models > 1 else "The record so far is"
    of_model = f" of model {model} of {models}, and those before," if models > 1 else ""
    return f"The record of {done} of {rounds} rounds{of_model} is"


def _default_output() -> OutputFile | None:
    """A comparison takes long, so its record is kept in the cache even without -o."""
    from metal_decode.cli import console
    from metal_decode.hub import cache

    name = f"compare-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json"
    try:
        return OutputFile(cache.directory() / "records" / name, force=None)
    except (SetupError, InputError) as error:
        console.warn(f"The record will not be saved: {error}, with -o.")
        return None


@click.command(cls=options.Command)
@_workload
@options.distributed
def bench(models: tuple[str, ...], modes: Any, output: Path | None, force: bool, as_json: bool, **asked: Any) -> None:
    """Time decoding, after checking the kernels. The sync and pipelined modes run by default.

    Options that take N,... sweep over a list, and may be repeated.
    """
    from metal_decode.bench.workload import MODES

    target = OutputFile(output, force) if output else None
    series = [run.bench() for run in _runs(models, dict.fromkeys(modes or MODES), asked)]
    _keep_and_show(series, target, 0, True, as_json)


@click.command(cls=options.Command)
@_workload
@click.option(
    "--peer",
    "peers",
    type=click.Choice(list(PEERS)),
    multiple=True,
    default=["llama-bench"],
    help="Repeatable. metal-decode against itself shows the method's noise.",
)
@click.option("--peer-python", type=param_types.FILE, help="The Python of another install, for --peer metal-decode.")
@click.option("--rounds", default=6, help="Each runs every engine once. An even number cancels drift.")
@click.option("--llama-bench", type=param_types.FILE, multiple=True, help="A llama-bench binary. Repeatable.")
@click.option("--require-pin", is_flag=True, help="Refuse a llama-bench that is not the pinned commit.")
@click.option("--flash-attention", is_flag=True, help="Add a llama-bench arm with flash attention.")
@click.option(
    "--timeout",
    type=param_types.Between(0, 1e6, min_open=True),
    default=3600.0,
    help="Seconds for one engine's round.",
)
def compare(models: tuple[str, ...], modes: Any, output: Path | None, force: bool, as_json: bool, **asked: Any) -> None:
    """Run our engine and its peers in interleaved rounds. By default, only the modes that the peers need."""
    from metal_decode.bench.peers.base import PeerOptions
    from metal_decode.bench.workload import MODES

    peers, rounds = list(dict.fromkeys(asked["peers"])), asked["rounds"]
    if asked["peer_python"] and OURS not in peers:
        raise click.UsageError(f"--peer-python needs --peer {OURS}")
    chosen = {name: asked[name] for name in ("llama_bench", "require_pin", "flash_attention")}
    if "llama-bench" not in peers:
        options.warn_if_given(list(chosen), "without --peer llama-bench")
    peer_options = PeerOptions(
        timeout_s=asked["timeout"], peer_python=asked["peer_python"], tokenizer=asked["tokenizer"], **chosen
    )
    if "speculative" in modes and (unable := [peer for peer in peers if not PEERS[peer].takes_prompts]):
        able = " or ".join(name for name, peer in PEERS.items() if peer.takes_prompts)
        raise InputError(f"{unable[0]} cannot take prompts, so it has no speculative mode; use --peer {able}")
    needed = set(modes)
    if needed != {"speculative"}:
        needed |= {*(PEERS[peer].mode for peer in peers), *["sync"] * (asked["widths"] != (1,))}
    target = OutputFile(output, force) if output else None
    runs = _runs(models, [mode for mode in (*MODES, "speculative") if mode in needed], asked)
    series = [run.compare(peers, rounds, peer_options) for run in runs]
    _keep_and_show(series, target or _default_output(), rounds, bool(output), as_json)
