"""verify, inspect and doctor."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from metal_decode.cli import options
from metal_decode.errors import CheckError, ModelError

if TYPE_CHECKING:
    from metal_decode.bench.doctor import SetReport
    from metal_decode.verify import Part

# These are public, whatever becomes of `Config`.
_CONFIG_KEYS = (
    *("architecture", "width", "ffn_width", "layers", "heads", "kv_heads", "head_size", "vocab_size"),
    *("context_length", "norm_epsilon", "rope_base"),
)


def _word(passed: bool) -> str:
    return "passed" if passed else "FAILED"


def _describe(part: "Part") -> str:
    equal = round(part.top1_agreement * part.positions)
    text = f"{part.name}: {_word(part.passed)}; {equal} of {part.positions} top tokens equal"
    if part.mean_kl is not None:
        text += f"; mean KL {part.mean_kl:.2e}"
    if d := part.first_divergence:
        text += f"; first divergence at position {d.position}: {d.got} for {d.expected}, margin {d.margin:.4f}"
    return text


@click.command(cls=options.Command)
@options.optional_model
@click.option("-n", "--positions", type=int, help="Length of the sequence (default: 128, or the context).")
@click.option("--trace", type=options.FILE, help="Compare greedy ids with another engine's trace instead.")
@click.option("-T", "--tokens", help="The trace's prompt, if it holds none (default: BOS).")
@options.tokenizer
@options.engine
@options.as_json
def verify(
    model: str | None,
    positions: int | None,
    trace: Path | None,
    tokens: str | None,
    tokenizer: Path | None,
    kernels: str,
    threads: int | None,
    as_json: bool,
) -> None:
    """Check that the chosen kernels compute the same model as exact arithmetic."""
    from metal_decode import catalog, engine, files
    from metal_decode.cli import console
    from metal_decode.text.trace import parse_ids, parse_trace
    from metal_decode.verify import against_reference, against_trace

    if (tokens is not None and not trace) or (trace and positions is not None):
        raise click.UsageError("-T goes only with --trace, and -n only without it")
    theirs, prompt = (
        trace and parse_trace(files.read_text(trace), str(trace)),
        None if tokens is None else parse_ids(tokens),
    )
    loaded = engine.announced(engine.load(catalog.open_checkpoint(model, tokenizer), kernels, threads))
    result = against_trace(loaded, theirs, prompt) if theirs else against_reference(loaded, positions)
    if as_json:
        console.show_json(result)
    else:
        limit = f" (the limit on mean KL is {result.kl_limit:g})" if result.kl_limit else ""
        console.show_lines([*map(_describe, result.parts), f"verify {_word(result.passed)}{limit}"])
    if not result.passed:
        remedy = (
            "check its prompt (-T); if the margin is small, try --kernels reference"
            if trace
            else "use other --kernels, and report it"
        )
        raise CheckError(f"the {loaded.kernels.name} kernels disagree with {trace or 'reference'}; {remedy}")


@click.command(cls=options.Command)
@options.optional_model
@options.tokenizer
@options.as_json
def inspect(model: str | None, tokenizer: Path | None, as_json: bool) -> None:
    """Show a model's shape, types and cost for each token. Only the header is read."""
    from metal_decode import catalog
    from metal_decode.bench.workload import model_facts
    from metal_decode.cli import console
    from metal_decode.formats.plan import cache_bytes

    checkpoint = catalog.describe(model, tokenizer)
    config, vocabulary = checkpoint.config, checkpoint.vocabulary
    facts = {key: value for key, value in asdict(model_facts(checkpoint)).items() if key not in ("file", "sha256")}
    facts |= {key: getattr(config, key) for key in _CONFIG_KEYS}
    facts |= {
        "kv_bytes_per_position": cache_bytes(checkpoint.plan, 1, item_bytes=2),
        "tokenizer": vocabulary and vocabulary.model,
        "end_tokens": sorted(checkpoint.end_tokens),
        "path": str(checkpoint.paths[0]),
    }
    if as_json:
        console.show_json(facts)
    else:
        facts["tensor_types"] = ", ".join(f"{count} {kind}" for kind, count in checkpoint.tensor_types.items())
        forms = {int: ",", float: "g"}
        console.show_lines(
            [
                f"{key:24}{value:{forms[type(value)]}}" if type(value) in forms else f"{key:24}{value}"
                for key, value in facts.items()
            ]
        )
    try:
        checkpoint.require_readable()
    except ModelError as error:
        console.warn(f"this model cannot run: {error}")


def _show_set(report: "SetReport") -> None:
    from metal_decode.cli import console
    from metal_decode.results.render.content import Table

    rows = [[s.check.name, _word(s.check.passed), f"{s.gb_per_s:.1f}" if s.gb_per_s else "-"] for s in report.speeds]
    notes = [f"{sum(c.passed for c in report.checks)} of {len(report.checks)} checks on small models passed."]
    notes += [f"FAILED: {check.name}, error {check.error}" for check in report.checks if not check.passed]
    notes += f"FAILED: {report.error}".splitlines() * bool(report.error)
    title = f"{report.name} kernels ({report.detail}) on the {report.device.upper()}, at openchat's shapes"
    console.show_table(Table(title, ["operation", "check", "GB/s"], rows, notes))


@click.command(cls=options.Command)
@options.as_json
def doctor(as_json: bool) -> None:
    """Check and time each kernel on this machine. It needs no model."""
    from metal_decode.bench.doctor import examine
    from metal_decode.cli import console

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
