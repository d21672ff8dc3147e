"""bench, compare and report."""

import os
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from metal_decode.bench.peers import PEERS
from metal_decode.cli import options
from metal_decode.errors import CheckError, InputError, SetupError
from metal_decode.results import render

if TYPE_CHECKING:
    from metal_decode.bench.workload import Workload
    from metal_decode.formats.checkpoint import Checkpoint
    from metal_decode.results.record import Record


def _numbers(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[int, ...]:
    try:
        return tuple(dict.fromkeys(int(word) for word in re.split(r"[,\s]+", ",".join(values).strip(", "))))
    except ValueError:
        raise click.BadParameter("give whole numbers, as in 0,512,2048") from None


_workload = options.together(
    options.optional_model,
    click.option("-n", "--n-gen", default=32, help="Tokens to decode in each repetition. An answer has up to 128."),
    click.option("-r", "--repetitions", default=5, help="Each prompt is answered once."),
    click.option("-p", "--n-prompt", default=0, help="Also time a prefill of this many tokens."),
    click.option(
        "-d",
        "--depth",
        "depths",
        default=["0"],
        multiple=True,
        callback=_numbers,
        help="Tokens already in the cache, as in 0,512. Repeatable.",
    ),
    click.option(
        "--width",
        "widths",
        default=["1"],
        multiple=True,
        callback=_numbers,
        help="Tokens in each pass of the sync mode, as in 1,2,4,8. Repeatable.",
    ),
    click.option(
        "--mode", "modes", type=click.Choice(["sync", "pipelined", "speculative"]), multiple=True, help="Repeatable."
    ),
    click.option(
        "--draft",
        "drafts",
        metavar="lookup|MODEL",
        multiple=True,
        help="What the speculative mode drafts with (default: lookup). Repeatable.",
    ),
    click.option("--prompts", type=options.FILE, help="JSON lines for the speculative mode (default: a built-in set)."),
    options.engine,
    click.option("-o", "--output", type=options.FILE, help="Save the JSON record here."),
    options.tokenizer,
    options.force,
    options.as_json,
)


def _work(model: str | None, modes: Collection[str], asked: dict[str, Any]) -> tuple["Checkpoint", "Workload"]:
    """What needs no model is checked before one is opened, which may mean a download."""
    from metal_decode import catalog
    from metal_decode.bench import prompting
    from metal_decode.bench.workload import MODES, Workload

    tokenizer, drafts, prompts = (asked.pop(name) for name in ("tokenizer", "drafts", "prompts"))
    timed = tuple(mode for mode in modes if mode != "speculative")
    if "speculative" not in modes:
        options.warn_if_given(["drafts", "prompts"], "without --mode speculative")
    elif not timed:
        options.warn_if_given(["n_prompt", "depths", "widths"], "in the speculative mode")
        asked |= {"n_prompt": 0, "depths": (0,), "widths": (1,)}
    workload = Workload(modes=cast(Any, timed) or MODES, **asked)
    checkpoint = catalog.open_checkpoint(model, tokenizer)
    if "speculative" in modes:
        counts = {"n_gen": prompting.ANSWER_TOKENS, "repetitions": prompting.ANSWER_REPETITIONS}
        given = (asked[name] if options.is_given(name) else default for name, default in counts.items())
        prepared = prompting.prepare(checkpoint, prompts, drafts, *given)
        workload = replace(workload, modes=cast(Any, timed), prompting=prepared)
    return checkpoint, workload


def _show(record: "Record", as_json: bool) -> None:
    from metal_decode.cli import console
    from metal_decode.results import storage
    from metal_decode.results.render.content import content

    if as_json:
        console.stdout.write(storage.to_json(record))
    else:
        console.show_content(content(record))
    for warning in record.warnings:
        console.warn(warning.message)


@click.command(cls=options.Command)
@_workload
def bench(model: str | None, modes: Any, output: Path | None, force: bool, as_json: bool, **asked: Any) -> None:
    """Time decoding, after checking the kernels. The sync and pipelined modes run by default."""
    from metal_decode.bench import runs
    from metal_decode.bench.workload import MODES
    from metal_decode.results import storage

    options.require_free(output, force)
    record = runs.bench(*_work(model, dict.fromkeys(modes or MODES), asked))
    try:
        _show(record, as_json)
    finally:
        if output:
            storage.save(record, output)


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
@click.option("--rounds", default=6, help="Each runs every engine once. An even number cancels drift.")
@click.option("--llama-bench", type=options.FILE, multiple=True, help="A llama-bench binary. Repeatable.")
@click.option("--require-pin", is_flag=True, help="Refuse a llama-bench that is not the pinned commit.")
@click.option("--flash-attention", is_flag=True, help="Add a llama-bench arm with flash attention.")
@click.option(
    "--timeout",
    type=options.Between(0, 1e6, min_open=True),
    default=3600.0,
    help="Seconds for one engine's round.",
)
def compare(model: str | None, modes: Any, output: Path | None, force: bool, as_json: bool, **asked: Any) -> None:
    """Run our engine and its peers in interleaved rounds. By default, only the modes that the peers need."""
    from metal_decode.bench import runs
    from metal_decode.bench.peers.contender import PeerOptions
    from metal_decode.bench.workload import MODES

    peers, rounds = list(dict.fromkeys(asked.pop("peers"))), asked.pop("rounds")
    chosen = {name: asked.pop(name) for name in ("llama_bench", "require_pin", "flash_attention")}
    if "llama-bench" not in peers:
        options.warn_if_given(list(chosen), "without --peer llama-bench")
    peer_options = PeerOptions(timeout_s=asked.pop("timeout"), **chosen)
    if "speculative" in modes and (unable := [peer for peer in peers if not PEERS[peer].takes_prompts]):
        able = " or ".join(name for name, peer in PEERS.items() if peer.takes_prompts)
        raise InputError(f"{unable[0]} cannot take prompts, so it has no speculative mode; use --peer {able}")
    needed = set(modes)
    if needed != {"speculative"}:
        needed |= {*(PEERS[peer].mode for peer in peers), *["sync"] * (asked["widths"] != (1,))}
    options.require_free(output, force)
    checkpoint, workload = _work(model, [mode for mode in (*MODES, "speculative") if mode in needed], asked)
    _keep_and_show(runs.compare(checkpoint, workload, peers, rounds, peer_options), rounds, output, as_json)


def _keep_and_show(records: Iterator["Record"], rounds: int, output: Path | None, as_json: bool) -> None:
    """Save the record after each round. What cannot be saved is still shown."""
    from metal_decode.catalog import cache
    from metal_decode.cli import console
    from metal_decode.results import storage

    name = f"compare-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json"
    record, failure, where, finished = None, None, "", False
    try:
        for number, record in enumerate(records, 1):
            try:
                storage.save(record, path := output or cache.directory() / "records" / name)
                failure, where = None, f"The record of {number} of {rounds} rounds is in {path}"
            except SetupError as error:
                failure = error
        finished = True
    finally:
        if record and (finished or failure):
            _show(record, as_json)
        if where:
            console.say(where)
    if failure and output:
        raise failure
    if failure:
        console.warn(f"The record was not saved: {failure}, with -o.")


@click.command(cls=options.Command)
@click.argument("paths", metavar="FILE...", type=options.FILE, nargs=-1, required=True)
@click.option("--format", "form", type=click.Choice(list(render.FORMATS)), help="By default, -o's suffix, or md.")
@click.option("-o", "--output", type=options.FILE, help="Write the report here.")
@click.option("--baseline", type=options.FILE, help="An earlier record: exit 1 on a significant slowdown from it.")
@click.option("--tolerance", type=options.Between(0, 1), default=0.03, help="The slowdown that --baseline accepts.")
@options.force
def report(
    paths: tuple[Path, ...], form: str | None, output: Path | None, baseline: Path | None, tolerance: float, force: bool
) -> None:
    """Render saved records, and llama-bench's JSON or JSONL."""
    from metal_decode import files
    from metal_decode.cli import console
    from metal_decode.results import storage
    from metal_decode.results.baseline import changes

    if not baseline:
        options.warn_if_given(["tolerance"], "without --baseline")
    options.require_free(output, force, render.is_report)
    records = storage.load(paths)
    found = changes(records, storage.load([baseline])) if baseline else []
    if not form and output and not (form := render.form_of(output.suffix)) and output.suffix:
        console.warn(f"{output.suffix} is not a report's suffix, so the report is Markdown. Choose with --format.")
    text = render.render(records, form or "md")
    if output:
        files.write_text(output, text)
    else:
        console.stdout.write(text)
    for change in found:
        interval = "{:.3f} to {:.3f}".format(*change.speedup.interval) if change.speedup.interval else "no interval"
        console.say(f"{change.title}: {change.speedup.value:.3f}x the baseline's speed ({interval}), {change.verdict}")
    if any(change.is_slowdown(tolerance) for change in found):
        raise CheckError(f"significantly slower than {baseline}; find the cause, or accept it with a new baseline")
