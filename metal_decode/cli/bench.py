"""The bench command, and the workload options that compare shares."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metal_decode.cli import options
from metal_decode.cli.output_file import OutputFile
from metal_decode.cli.param_types import DRAFT, MODEL
from metal_decode.cli.records import save_and_show
from metal_decode.errors import InputError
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


def sweep_option(*names: str, default: int | None, help: str) -> options.Decorator:
    defaults = [] if default is None else [str(default)]
    return click.option(*names, metavar="N,...", default=defaults, multiple=True, callback=_parse_sweep, help=help)


STEP_MODES = ("sync", "pipelined", "speculative")


def workload_options(modes: Sequence[str]) -> options.Decorator:
    return options.together(
        click.argument("models", metavar="[MODEL]...", type=MODEL, nargs=-1),
        sweep_option("-n", "--n-gen", default=32, help="Decode this many tokens per repetition or answer."),
        click.option("-r", "--repetitions", default=5, help="Repeat each timing this many times."),
        sweep_option("-p", "--n-prompt", default=0, help="Also time a prefill of this many tokens."),
        sweep_option("-d", "--depth", "depths", default=0, help="Start with this many tokens in the KV cache."),
        sweep_option("--width", "widths", default=1, help="Feed this many tokens per forward pass in the sync mode."),
        options.repeatable("--mode", "modes", type=click.Choice(modes), help="Time this mode."),
        options.repeatable(
            "--draft",
            "drafts",
            type=DRAFT,
            metavar="lookup|MODEL",
            help="Speculate with this drafter (default: lookup).",
        ),
        options.path("--prompts", help="Read the prompts from this JSONL file (default: built in)."),
        options.kernel_set,
        sweep_option("-t", "--threads", default=None, help="Use this many CPU threads (default: one per core)."),
        options.path(
            "-o", "--output", help="Save the JSON record to this file. Several models give a list of records."
        ),
        options.tokenizer,
        options.force,
        options.as_json,
    )


def prepare_runs(models: Sequence[str], modes: Collection[str], params: dict[str, Any]) -> list["BenchmarkRun"]:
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


@click.command(cls=options.Command)
@workload_options(STEP_MODES)
@click.option("--rounds", type=int, help="Run this many times, each in a fresh process (default: once, in this one).")
@options.distributed
def bench(models: tuple[str, ...], modes: Any, output: Path | None, as_json: bool, **params: Any) -> None:
    """Check the kernels, then time decoding.

    The default modes are sync, which waits for each decode step, and pipelined, which queues the next step while one
    runs. Options that take N,... sweep over a list, and may be repeated. The speculative mode's defaults are -n 128
    and -r 1.
    """
    from metal_decode.bench.stopping import Schedule
    from metal_decode.bench.workload import MODES

    schedule = None if params["rounds"] is None else Schedule(rounds=params["rounds"])
    if schedule and params.get("cluster"):
        raise InputError("--rounds cannot be used with --distributed; leave one of them out")
    target = OutputFile(output, params["force"]) if output else None
    runs = prepare_runs(models, dict.fromkeys(modes or MODES), params)
    series = [run.bench_in_rounds(schedule) if schedule else run.bench() for run in runs]
    save_and_show(series, target, params["rounds"] or 0, must_save=True, as_json=as_json)
