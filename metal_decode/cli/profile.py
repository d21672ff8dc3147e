"""The profile command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metal_decode.cli import console, options
from metal_decode.cli.llama_flags import FlagError
from metal_decode.cli.output_file import OutputFile
from metal_decode.errors import InputError
from metal_decode.results.render.tables import ABSENT, Columns, build, show, show_share

if TYPE_CHECKING:
    from metal_decode.profiler.summary import Operation, Profile


def _show(result: "Profile") -> None:
    columns: Columns[Operation] = {
        "operation": lambda op: op.name,
        "type": lambda op: op.type or ABSENT,
        "calls": lambda op: op.calls,
        "ms": lambda op: f"{op.ms:.3f}",
        "baseline ms": lambda op: show(op.baseline_ms, ".3f"),
        "change ms": lambda op: ABSENT if op.baseline_ms is None else f"{op.ms - op.baseline_ms:+.3f}",
        "share": lambda op: f"{op.share:.1%}",
        "floor ms": lambda op: show(op.floor_ms, ".3f"),
        "GB/s": lambda op: show(op.gb_per_s, ".1f"),
        "share of memory bandwidth": lambda op: show_share(op.read_bandwidth_share),
    }
    notes = [
        f"The whole of it, timed separately, takes {result.step_ms:.3f} ms. "
        f"The remainder is {result.remainder_ms:+.3f} ms ({result.remainder_ms / result.step_ms:+.1%}).",
        f"Each time is the mean of {result.steps} runs, without the slowest fifth.",
        result.method,
    ]
    console.show_table(build(f"One {result.work}", result.operations, columns, notes))
    console.show_lines(["", result.conclusion])


@click.command(cls=options.Command)
@options.optional_model
@options.sweep("-d", "--depth", "depths", default=0, help="Start with this many tokens in the KV cache.")
@click.option("-p", "--n-prompt", default=0, help="Profile a prefill of this many tokens, in place of a decode step.")
@click.option("--width", default=1, help="Profile a decode pass of this many tokens.")
@options.path("--baseline", help="Compare with this earlier output of profile --json.")
@options.path("-o", "--output", help="Write a Perfetto trace to this file, or on a Mac a Metal capture to *.gputrace.")
@options.force
@options.tokenizer
@options.engine
@options.as_json
def profile(model: str | None, depths: tuple[int, ...], output: Path | None, as_json: bool, **params: Any) -> None:
    """Show where the time of a decode step or a prefill goes. Times are grouped by operation and tensor type."""
    from metal_decode import hub
    from metal_decode.kernels import apple
    from metal_decode.profiler import gputrace, summary
    from metal_decode.profiler.profile import measure

    if str(output) in ("json", "jsonl", "md", "csv"):
        raise FlagError(f"profile's -o names a trace file, and not a format; use --json, or give -o ./{output}")
    width, n_prompt = params["width"], params["n_prompt"]
    is_capture = output is not None and output.suffix == gputrace.SUFFIX
    if is_capture and not apple.has_gpu():
        raise InputError("a Metal capture needs an Apple GPU; give -o a .json name, for a trace that Perfetto opens")
    if is_capture and (len(depths), width, n_prompt) != (1, 1, 0):
        raise InputError("a Metal capture holds one decode step; give one depth, and leave out -p and --width")
    target = OutputFile(output, params["force"], is_folder=is_capture) if output else None
    saved = summary.read(params["baseline"]) if params["baseline"] else None
    baselines = [summary.counterpart(saved, depth, width, n_prompt) for depth in sorted(depths) if saved is not None]
    checkpoint = hub.open_checkpoint(model, params["tokenizer"])
    results, trace = measure(
        checkpoint, params["kernels"], params["threads"], depths, width, n_prompt, params["cache_type"]
    )
    results = list(map(summary.compared, results, baselines)) or results
    for message in dict.fromkeys(warning.message for result in results for warning in result.warnings):
        console.warn(message)
    if as_json:
        console.show_json(results if results[1:] else results[0])
    else:
        console.show_lines([f"{results[0].ran}, on {results[0].host.name}"])
        for result in results:
            _show(result)
    if target and is_capture:
        gputrace.write(checkpoint, params["kernels"], params["cache_type"], depths[0], target.path.parent, target.claim)
        target.require_requested_name()
    elif target:
        target.write(trace)
