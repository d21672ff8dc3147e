"""The bench and compare commands."""

import os
import re
import shlex
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metal_decode.bench.peers import PEERS
from metal_decode.cli import console, options, report
from metal_decode.cli.output_file import OutputFile
from metal_decode.cli.param_types import DRAFT, FILE, MODEL, Between
from metal_decode.errors import InputError, SetupError
from metal_decode.results.record import OURS, Record
from metal_decode.utils.diagnostics import Notice
from metal_decode.utils.integers import parse_integers

if TYPE_CHECKING:
    from metal_decode.bench.runner import BenchmarkRun


def _parse_sweep(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> tuple[int, ...]:
    text = ",".join(values)
    if re.search(r"\b0\d", text):
        raise click.BadParameter("a comma separates the numbers of a list, so write 1000 and not 1,000")
    try:
        return tuple(dict.fromkeys(parse_integers(text))) if values else ()
    except ValueError:
        raise click.BadParameter("give whole numbers, as in 0,512,2048") from None


def _sweep(*names: str, default: int | None, help: str) -> options.Decorator:
    defaults = [] if default is None else [str(default)]
    return click.option(*names, metavar="N,...", default=defaults, multiple=True, callback=_parse_sweep, help=help)


_MODES = ("sync", "pipelined", "speculative")
_workload = options.together(
    click.argument("models", metavar="[MODEL]...", type=MODEL, nargs=-1),
    _sweep("-n", "--n-gen", default=32, help="Decode this many tokens per repetition (speculative default: 128)."),
    click.option("-r", "--repetitions", default=5, help="Repeat each timing this many times (speculative default: 1)."),
    _sweep("-p", "--n-prompt", default=0, help="Also time a prefill of this many tokens."),
    _sweep("-d", "--depth", "depths", default=0, help="Start with this many tokens in the KV cache."),
    _sweep("--width", "widths", default=1, help="Feed this many tokens per forward pass in the sync mode."),
    options.repeatable("--mode", "modes", type=click.Choice(_MODES), help="Time this mode."),
    options.repeatable(
        "--draft", "drafts", type=DRAFT, metavar="lookup|MODEL", help="Speculate with this drafter (default: lookup)."
    ),
    options.path("--prompts", help="Read the speculative mode's prompts from this JSONL file (default: built in)."),
    options.kernel_set,
    _sweep("-t", "--threads", default=None, help="Use this many CPU threads (default: one per core)."),
    options.path("-o", "--output", help="Save the JSON record to this file. Several models give a list of records."),
    options.tokenizer,
    options.force,
    options.as_json,
)


def _prepare_runs(models: Sequence[str], modes: Collection[str], params: dict[str, Any]) -> list["BenchmarkRun"]:
    """Validate every option and every model before anything is timed."""
    from metal_decode import hub
    from metal_decode.bench.runner import BenchmarkRun
    from metal_decode.bench.sweep import Sweep

    sweep = Sweep(
        modes=modes,
        threads=params["threads"] or [None],
        n_gen=params["n_gen"] if options.is_given("n_gen") else None,
        repetitions=params["repetitions"] if options.is_given("repetitions") else None,
        **{name: params[name] for name in ("n_prompt", "depths", "widths", "kernels", "drafts", "prompts")},
    )
    for name, condition in sweep.unused_options().items():
        options.warn_if_given([name], condition)
    checkpoints = [hub.open_checkpoint(model, params["tokenizer"]) for model in models or (None,)]
    return [BenchmarkRun(checkpoint, sweep.workloads(checkpoint), params.get("cluster")) for checkpoint in checkpoints]


def _to_json(records: Sequence[Record], n_models: int) -> str:
    from metal_decode.results import storage

    if len(records) < n_models:
        missing = Notice("incomplete", f"Only {len(records)} of {n_models} models have a record.")
        records = [*records[:-1], replace(records[-1], warnings=[*records[-1].warnings, missing])]
    return storage.list_to_json(records) if n_models > 1 else storage.to_json(records[0])


def _show(records: Sequence[Record], n_models: int, as_json: bool) -> None:
    from metal_decode.results.regression import has_other_install, judge
    from metal_decode.results.render.content import content

    if as_json:
        console.stdout.write(_to_json(records, n_models))
    else:
        gate = judge(records, None, report.TOLERANCE, strict=False) if has_other_install(records) else None
        console.show_content(content(records, gate))
    for record in records:
        for warning in record.warnings:
            console.warn(f"{record.model.name}: {warning.message}" if n_models > 1 else warning.message)


def _save_and_show(
    series: Sequence[Iterable[Record]], output: OutputFile | None, rounds: int | None, must_save: bool, as_json: bool
) -> None:
    """Run the models. Each yields records, of which the latest counts. Results are shown even if saving fails.

    `rounds` is 0 for a run without rounds, and None if their number is open.
    """
    records: list[Record] = []
    failure, finished, rounds_done = None, False, 0

    def save(file: OutputFile) -> SetupError | None:
        try:
            file.update(_to_json(records, len(series)))
        except SetupError as error:
            return error
        return None

    try:
        for index, model_records in enumerate(series):
            for rounds_done, record in enumerate(model_records, 1):  # noqa: B007 (used in the closing message)
                records[index:] = [record]
                if output and not output.is_stream:
                    failure = save(output)
        finished = True
    finally:
        if records and output and (output.is_stream or not finished):  # A pipe is written only once, at the end.
            failure = save(output)
        if records and (finished or failure or not output):
            _show(records, len(series), as_json)
        if records and output and not failure and (rounds != 0 or not finished):
            console.say(f"{_describe_saved(len(records), len(series), rounds_done, rounds)} in {output.path}")
    if failure and must_save:
        raise failure
    if failure:
        console.warn(f"The record was not saved: {failure}, with -o.")
    elif output:
        output.require_requested_name()


def _describe_saved(n_saved: int, n_models: int, rounds_done: int, rounds: int | None) -> str:
    if rounds == 0:
        return f"The records so far, of {n_saved} of {n_models} models, are" if n_models > 1 else "The record so far is"
    of_model = f" of model {n_saved} of {n_models}, and those before," if n_models > 1 else ""
    return f"The record of {rounds_done}{f' of {rounds}' if rounds else ''} rounds{of_model} is"


def _default_output() -> OutputFile | None:
    """Return a new file in the cache folder. A comparison takes long, so its record is saved even without -o."""
    from metal_decode.hub import cache

    name = f"compare-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json"
    try:
        return OutputFile(cache.directory() / "records" / name, force=None)
    except (SetupError, InputError) as error:
        console.warn(f"The record will not be saved: {error}, with -o.")
        return None


@click.command(cls=options.Command)
@_workload
@click.option("--rounds", type=int, help="Run this many times, each in a fresh process (default: once, in this one).")
@options.distributed
def bench(models: tuple[str, ...], modes: Any, output: Path | None, as_json: bool, **params: Any) -> None:
    """Check the kernels, then time decoding.

    The default modes are sync, which waits for each decode step, and pipelined, which queues the next step while one
    runs. Options that take N,... sweep over a list, and may be repeated.
    """
    from metal_decode.bench.stopping import Schedule
    from metal_decode.bench.workload import MODES

    schedule = None if params["rounds"] is None else Schedule(rounds=params["rounds"])
    if schedule and params.get("cluster"):
        raise InputError("--rounds cannot be used with --distributed; leave one of them out")
    target = OutputFile(output, params["force"]) if output else None
    runs = _prepare_runs(models, dict.fromkeys(modes or MODES), params)
    series = [run.bench_in_rounds(schedule) if schedule else run.bench() for run in runs]
    _save_and_show(series, target, params["rounds"] or 0, must_save=True, as_json=as_json)


@click.command(add_help_option=False)
@options.engine
def _own_arguments(**params: Any) -> None:
    """The options that --peer-args may give to our own second arm."""


def _parse_peer_args(text: str | None, peers: Sequence[str]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Return the words, and what they change in our own second arm's workload."""
    if text is None:
        return (), {}
    if list(peers) not in (["llama-bench"], [OURS]):
        raise click.UsageError(f"--peer-args needs exactly one peer, which is llama-bench or {OURS}")
    try:
        if not (words := tuple(shlex.split(text))):
            raise ValueError("it is empty")
        if peers[0] != OURS:
            return words, {}
        parsed = _own_arguments.make_context(OURS, list(words))
    except (ValueError, click.UsageError) as error:
        remedy = "give --kernels or -t" if peers[0] == OURS else "give llama-bench's options, in one pair of quotes"
        cause = error.format_message() if isinstance(error, click.UsageError) else str(error)
        raise InputError(f"--peer-args cannot be used ({cause.rstrip('.')}); {remedy}") from None
    given = click.core.ParameterSource.COMMANDLINE
    return words, {name: value for name, value in parsed.params.items() if parsed.get_parameter_source(name) == given}


@click.command(cls=options.Command)
@_workload
@options.repeatable(
    "--peer", "peers", type=click.Choice(list(PEERS)), default=["llama-bench"], help="Compare with this engine."
)
@options.path("--peer-python", help="Run --peer metal-decode from the install that has this Python interpreter.")
@click.option("--peer-args", metavar='"WORDS"', help="Give these arguments to llama-bench, or to --peer metal-decode.")
@click.option("--peer-model", type=MODEL, help="Run the peer, by default metal-decode, on this other file.")
@click.option(
    "--precision",
    type=Between(0, 1, min_open=True),
    help="Add rounds until every 95% interval is within this fraction of its speed-up, such as 0.03.",
)
@click.option("--max-time", type=Between(0, 1e6, min_open=True), help="Stop a model's rounds after this many seconds.")
@click.option("--delay", type=Between(0, 1e6), default=0.0, help="Wait this many seconds between engines, to cool.")
@click.option("--rounds", default=6, help="Run every engine this many times. An even number cancels drift.")
@options.repeatable("--llama-bench", type=FILE, help="Use this llama-bench binary.")
@options.flag("--require-pin", help="Refuse a llama-bench that was not built from the pinned commit.")
@options.flag("--flash-attention", help="Also time llama-bench with flash attention on.")
@click.option(
    "--timeout", type=Between(0, 1e6, min_open=True), default=3600.0, help="Limit each engine's round, in seconds."
)
def compare(models: tuple[str, ...], modes: Any, output: Path | None, as_json: bool, **params: Any) -> None:
    """Benchmark against other engines, in interleaved rounds.

    By default, only the modes that match those engines (the peers) run. Options that take N,... sweep over a list.
    Use `--peer metal-decode` to see the measurement noise.
    """
    from metal_decode import hub
    from metal_decode.bench.peers.base import PeerOptions
    from metal_decode.bench.stopping import Schedule

    races_files = params["peer_model"] and not options.is_given("peers")
    peers = [OURS] if races_files else list(dict.fromkeys(params["peers"]))
    limits = {"precision": params["precision"], "max_time_s": params["max_time"], "delay_s": params["delay"]}
    schedule = Schedule(rounds=params["rounds"], **limits)
    if schedule.is_open_ended and options.is_given("rounds"):
        raise click.UsageError("--precision and --max-time choose the number of rounds, so leave out --rounds")
    if params["peer_python"] and OURS not in peers:
        raise click.UsageError(f"--peer-python needs --peer {OURS}")
    if params["peer_model"] and "speculative" in modes:
        raise InputError("--peer-model cannot be used with --mode speculative; leave one of them out")
    if schedule.is_open_ended and "speculative" in modes:  # Further rounds would only repeat the same prompts.
        raise InputError("--precision and --max-time cannot be used with --mode speculative; give more --prompts")
    peer_args, own_changes = _parse_peer_args(params["peer_args"], peers)
    if "threads" in own_changes and len(params["threads"]) > 1:
        raise InputError("-t in --peer-args cannot be paired with a list of thread counts; give compare a single -t")
    llama_options = {name: params[name] for name in ("llama_bench", "require_pin", "flash_attention")}
    if "llama-bench" not in peers:
        options.warn_if_given(list(llama_options), "without --peer llama-bench")
    if "speculative" in modes and (unable := [peer for peer in peers if not PEERS[peer].takes_prompts]):
        able = " or ".join(name for name, peer in PEERS.items() if peer.takes_prompts)
        raise InputError(f"{unable[0]} cannot take prompts, so it has no speculative mode; use --peer {able}")
    needed = set(modes)
    if needed != {"speculative"}:
        needed |= {PEERS[peer].mode for peer in peers}
        if params["widths"] != (1,):
            needed.add("sync")
    target = OutputFile(output, params["force"]) if output else None
    runs = _prepare_runs(models, [mode for mode in _MODES if mode in needed], params)
    peer_options = PeerOptions(
        timeout_s=params["timeout"],
        peer_python=params["peer_python"],
        peer_args=peer_args,
        own_changes=own_changes,
        peer_model=params["peer_model"] and hub.open_checkpoint(params["peer_model"], params["tokenizer"]),
        tokenizer=params["tokenizer"],
        **llama_options,
    )
    series = [run.compare(peers, schedule, peer_options) for run in runs]
    rounds = None if schedule.is_open_ended else schedule.rounds
    _save_and_show(series, target or _default_output(), rounds, must_save=bool(output), as_json=as_json)
