"""The inspect and doctor commands."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metal_decode.cli import console, options
from metal_decode.errors import CheckError, ModelError, UnsupportedError
from metal_decode.results.render.tables import Table

if TYPE_CHECKING:
    from metal_decode.formats.checkpoint import Checkpoint
    from metal_decode.profiler.doctor import SetReport

# The JSON keys of `inspect` are public, so these `Config` fields are shown under another name.
_JSON_KEYS = {"hidden_size": "width", "intermediate_size": "ffn_width", "head_dim": "head_size"}


def _facts(checkpoint: "Checkpoint") -> dict[str, Any]:
    from metal_decode.bench.workload import model_facts
    from metal_decode.formats.tensor_map import bytes_per_position

    tensor_map, vocabulary = checkpoint.tensor_map, checkpoint.vocabulary
    facts = {key: value for key, value in asdict(model_facts(checkpoint)).items() if key not in ("file", "sha256")}
    facts |= {_JSON_KEYS.get(field, field): value for field, value in asdict(checkpoint.config).items()}
    router = next((mlp.router for mlp in tensor_map.mlps if mlp.router), None)
    facts |= {
        "experts": router and router.matrix.refs[0].n_rows,
        "experts_used": router and router.top_k,
        "window": tensor_map.window,
        "kv_bytes_per_position": bytes_per_position(tensor_map, value_bytes=2),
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
    """Show a model's shape, tensor types and cost per token. Only the file's header is read."""
    from metal_decode import hub
    from metal_decode.formats import summary

    try:
        facts = _facts(hub.describe(model, tokenizer))
    except UnsupportedError as error:
        facts = summary.read(hub.resolve(model)) | {"cannot_run": str(error)}
    if as_json:
        console.show_json(facts)
    else:
        types = ", ".join(f"{count} {tensor_type}" for tensor_type, count in facts["tensor_types"].items())
        shown, formats = facts | {"tensor_types": types, "cannot_run": None}, {int: "{:,}", float: "{:g}"}
        for key, value in shown.items():
            if value is not None:
                console.show_lines([f"{key:24}" + formats.get(type(value), "{}").format(value)])
    if facts["cannot_run"]:
        console.warn(f"this model cannot run: {facts['cannot_run']}")


def _show_kernel_set(report: "SetReport") -> None:
    rows = [
        [s.check.name, console.outcome(s.check.passed), f"{s.gb_per_s:.1f}" if s.gb_per_s else "-"]
        for s in report.speeds
    ]
    notes = [f"{sum(c.passed for c in report.checks)} of {len(report.checks)} checks on small models passed."]
    notes += [f"FAILED: {check.name}, error {check.error}" for check in report.checks if not check.passed]
    if (copies := report.kv_cache_copies) is not None:
        notes.append(f"Pipelined steps add {copies:.2f} KV caches to peak memory. Above 0.5, MLX is copying the cache.")
    if report.error:
        notes += f"FAILED: {report.error}".splitlines()
    title = f"{report.name} kernels ({report.detail}) on the {report.device.upper()}, at openchat's shapes"
    console.show_table(Table(title, ["operation", "check", "GB/s"], rows, notes))


@click.command(cls=options.Command)
@options.as_json
def doctor(as_json: bool) -> None:
    """Check and time each kernel on this machine. No model is needed."""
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
        if report.gpu_timestamps:
            lines.append(f"GPU timestamps: {report.gpu_timestamps}")
        console.show_lines(lines)
        for set_report in report.kernels:
            _show_kernel_set(set_report)
    if not report.passed:
        raise CheckError("some kernels failed; please report it with the output of `metal-decode doctor --json`")
