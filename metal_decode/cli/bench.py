"""The bench command, and the workload options that compare shares."""

from collections.abc import Sequence
from typing import Any

import click

from metal_decode.cli import options
from metal_decode.cli.formats import PRINTABLE
from metal_decode.cli.param_types import DRAFT, MODEL, OUTPUT, Between
from metal_decode.cli.records import RecordOutputs
from metal_decode.errors import InputError

STEP_MODES = ("sync", "pipelined", "speculative")


def workload_options(modes: Sequence[str]) -> options.Decorator:
    return options.together(
        click.argument("models", metavar="[MODEL]...", type=MODEL, nargs=-1),
        options.sweep("-n", "--n-gen", default=32, help="Decode this many tokens per repetition (0: none)."),
        click.option("-r", "--repetitions", default=5, help="Repeat each timing this many times."),
        options.sweep("-p", "--n-prompt", default=0, help="Also time a prefill of this many tokens."),
        options.sweep("-d", "--depth", "depths", default=0, help="Start with this many tokens in the KV cache."),
        options.sweep("--width", "widths", default=1, help="Feed this many tokens per forward pass in the sync mode."),
        options.repeatable("--mode", "modes", type=click.Choice(modes), help="Time this mode."),
        options.repeatable(
            "--draft",
            "drafts",
            type=DRAFT,
            metavar="lookup|mtp|MODEL",
            help="Speculate with this drafter (default: lookup, or auto in a race of servers).",
        ),
        options.path("--prompts", help="Read the prompts from this JSONL file (default: built in)."),
        options.kernel_set,
        options.cache_type,
        options.sweep("-t", "--threads", default=None, help="Use this many CPU threads (default: one per core)."),
        options.repeatable(
            "-o",
            "--output",
            type=OUTPUT,
            help="Print this format (json, jsonl, md, short, csv, html or svg), or write to this file in the format of "
            "its suffix. json is the record.",
        ),
        click.option(
            "-oe", "--output-err", type=click.Choice([*PRINTABLE, "none"]), help="Also print this format on stderr."
        ),
        options.title,
        options.tokenizer,
        options.force,
        options.as_json,
    )


@click.command(cls=options.Command)
@workload_options(STEP_MODES)
@click.option("--rounds", type=int, help="Run this many times, each in a fresh process (default: once, in this one).")
@click.option("--delay", type=Between(0, 1e6), default=0.0, help="Wait this many seconds between rounds, to cool.")
@options.distributed
def bench(models: tuple[str, ...], **params: Any) -> None:
    """Check the kernels, then time decoding. llama-bench's common flags work too, such as -m, -ngl and -o json.

    The default modes are sync, which waits for each decode step as llama-bench does, and pipelined, which queues the
    next step while one runs. Options that take N,... sweep over a list or a range, and may be repeated. The speculative
    mode's defaults are -n 128 and -r 1.
    """
    from metal_decode import hub
    from metal_decode.bench.runner import BenchmarkRun
    from metal_decode.bench.stopping import Schedule
    from metal_decode.bench.sweep import Sweep
    from metal_decode.bench.workload import MODES

    schedule = None if params["rounds"] is None else Schedule(rounds=params["rounds"], delay_s=params["delay"])
    if schedule and params["cluster"]:
        raise InputError("--rounds cannot be used with --distributed; leave one of them out")
    options.warn_if_given([] if schedule else ["delay"], "without --rounds")
    outputs = RecordOutputs(params)
    sweep = Sweep(
        modes=dict.fromkeys(params["modes"] or MODES),
        threads=params["threads"] or [None],
        n_gen=params["n_gen"] if options.is_given("n_gen") else None,
        repetitions=params["repetitions"] if options.is_given("repetitions") else None,
        **{
            name: params[name]
            for name in ("n_prompt", "depths", "widths", "kernels", "cache_type", "drafts", "prompts")
        },
    )
    for name, condition in sweep.unused_options().items():
        options.warn_if_given([name], condition)
    # Every model is checked before anything is timed.
    checkpoints = [hub.open_checkpoint(model, params["tokenizer"]) for model in models or (None,)]
    runs = [BenchmarkRun(checkpoint, sweep.workloads(checkpoint), params["cluster"]) for checkpoint in checkpoints]
    outputs.run([run.bench_in_rounds(schedule) if schedule else run.bench() for run in runs], params["rounds"] or 0)
