"""inspect, doctor and profile."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metal_decode.cli import options, param_types
from metal_decode.cli.output_file import OutputFile
from metal_decode.errors import CheckError, InputError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from metal_decode.formats.checkpoint import Checkpoint
    from metal_decode.profiler.doctor import SetReport
    from metal_decode.profiler.profile import Operation, Profile

# The keys of `inspect` are public, so each is listed with the field of `Config` that it shows.
_CONFIG_KEYS = {
    "architecture": "architecture",
    "width": "hidden_size",
    "ffn_width": "intermediate_size",
    "layers": "layers",
    "heads": "heads",
    "kv_heads": "kv_heads",
    "head_size": "head_dim",
    "vocab_size": "vocab_size",
    "context_length": "context_length",
    "norm_epsilon": "norm_epsilon",
    "rope_base": "rope_base",
}


def _facts(checkpoint: "Checkpoint") -> dict[str, Any]:
    from metal_decode.bench.workload import model_facts
    from metal_decode.formats.tensor_map import bytes_per_position

    tensor_map, vocabulary = checkpoint.tensor_map, checkpoint.vocabulary
    facts = {key: value for key, value in asdict(model_facts(checkpoint)).items() if key not in ("file", "sha256")}
    facts |= {key: getattr(checkpoint.config, field) for key, field in _CONFIG_KEYS.items()}
    router = next((mlp.router for mlp in tensor_map.mlps if mlp.router), None)
    facts |= {
        "experts": router and router.matrix.refs[0].n_rows,
        "experts_used": router and router.top_k,
        "window": tensor_map.window,
        "kv_bytes_per_position": bytes_per_position(tensor_map, item_bytes=2),
        "tokenizer": vocabulary and vocabulary.model,
        "end_tokens": sorted(checkpoint.end_tokens),
        "path": str(checkpoint.paths[0]),
        "cannot_run": None,
    }
    try:
        checkpoint.require_readable()
    except ModelError as error:
        facts["cannot_run"] = str(error)
    return facts


@click.command(cls=options.Command)
@options.optional_model
@options.tokenizer
@options.as_json
def inspect(model: str | None, tokenizer: Path | None, as_json: bool) -> None:
    """Show a model's shape, types and cost for each token. Only the header is read."""
    from metal_decode import hub
    from metal_decode.cli import console
    from metal_decode.formats import summary

    try:
        facts = _facts(hub.describe(model, tokenizer))
    except UnsupportedError as error:
        facts = summary.read(hub.resolve(model)) | {"cannot_run": str(error)}
    if as_json:
        console.show_json(facts)
    else:
        shown = facts | {"tensor_types": ", ".join(f"{count} {kind}" for kind, count in facts["tensor_types"].items())}
        forms = {int: ",", float: "g"}
        console.show_lines(
            [
                f"{key:24}{value:{forms[type(value)]}}" if type(value) in forms else f"{key:24}{value}"
                for key, value in shown.items()
                if value is not None and key != "cannot_run"
            ]
        )
    if facts["cannot_run"]:
        console.warn(f"this model cannot run: {facts['cannot_run']}")


def _show_set(report: "SetReport") -> None:
    from metal_decode.cli import console
    from metal_decode.results.render.tables import Table

    rows = [
        [s.check.name, console.outcome(s.check.passed), f"{s.gb_per_s:.1f}" if s.gb_per_s else "-"]
        for s in report.speeds
    ]
    notes = [f"{sum(c.passed for c in report.checks)} of {len(report.checks)} checks on small models passed."]
    notes += [f"FAILED: {check.name}, error {check.error}" for check in report.checks if not check.passed]
    notes += f"FAILED: {report.error}".splitlines() * bool(report.error)
    title = f"{report.name} kernels ({report.detail}) on the {report.device.upper()}, at openchat's shapes"
    console.show_table(Table(title, ["operation", "check", "GB/s"], rows, notes))


@click.command(cls=options.Command)
@options.as_json
def doctor(as_json: bool) -> None:
    """Check and time each kernel on this machine. It needs no model."""
    from metal_decode.cli import console
    from metal_decode.profiler.doctor import examine

    report = examine()
    host = report.host
    if as_json:
        console.show_json(report)
    else:
        lines = [
            f"Chip: {host.chip}, {host.cores} cores, {(host.memory_bytes or 0) / 2**30:.0f} GiB, {host.system}",
            "Versions: " + ", ".join(f"{name} {version}" for name, version in host.versions.items()),
            "Read bandwidth: " + (f"{host.read_gb_per_s:.1f} GB/s" if host.read_gb_per_s else "not measured"),
            f"llama-bench: {report.llama_bench}",
            f"The openchat file: {'found' if report.openchat_found else 'not found'}",
        ]
        console.show_lines(lines)
        for each in report.kernels:
            _show_set(each)
    if not report.passed:
        raise CheckError("some kernels failed; please report it with the output of `metal-decode doctor --json`")


def _show_profile(found: "Profile") -> None:
    from metal_decode.cli import console
    from metal_decode.results.render.tables import Table, show

    def row(o: "Operation") -> list[str]:
        speeds = show(o.gb_per_s, ".1f"), show(o.read_bandwidth_share, ".0%")
        return [o.name, o.type or "-", str(o.calls), f"{o.ms:.3f}", f"{o.share:.1%}", *speeds]

    notes = [
        f"A step, timed apart from these, takes {found.step_ms:.3f} ms. "
        f"The remainder is {found.remainder_ms:+.3f} ms ({found.remainder_ms / found.step_ms:+.1%}).",
        f"Each is the mean of {found.steps} steps, less the slowest fifth.",
        f"Read bandwidth: {show(found.host.read_gb_per_s, '.1f')} GB/s.",
        found.method,
    ]
    headers = ["operation", "type", "calls", "ms", "share", "GB/s", "of read"]
    console.show_lines([f"{found.ran}, on {found.host.chip}"])
    console.show_table(Table(f"One step at depth {found.depth}", headers, list(map(row, found.operations)), notes))


@click.command(cls=options.Command)
@options.optional_model
@click.option("-d", "--depth", default=0, help="Tokens already in the cache.")
@click.option(
    "-o", "--output", type=param_types.FILE, help="A trace for Perfetto; or on a Mac, if *.gputrace, a capture."
)
@options.force
@options.tokenizer
@options.engine
@options.as_json
def profile(model: str | None, depth: int, output: Path | None, force: bool, as_json: bool, **given: Any) -> None:
    """Show where a step's time goes, by operation and tensor type."""
    from metal_decode import hub
    from metal_decode.cli import console
    from metal_decode.kernels import apple
    from metal_decode.profiler import gputrace
    from metal_decode.profiler.profile import measure

    captures = output is not None and output.suffix == gputrace.SUFFIX
    if captures and not apple.has_gpu():
        raise InputError("a Metal capture needs an Apple GPU; give -o a .json name, for a trace that Perfetto opens")
    target = OutputFile(output, force, is_folder=captures) if output else None
    checkpoint = hub.open_checkpoint(model, given["tokenizer"])
    found, trace = measure(checkpoint, given["kernels"], given["threads"], depth)
    if as_json:
        console.show_json(found)
    else:
        _show_profile(found)
    for warning in found.warnings:
        console.warn(warning.message)
    if target and captures:
        gputrace.write(checkpoint, given["kernels"], depth, target.path.parent, target.claim)
        target.require_own_name()
    elif target:
        target.write(trace)
