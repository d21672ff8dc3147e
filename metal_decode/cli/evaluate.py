"""verify and perplexity."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metal_decode.cli import options, param_types, streams
from metal_decode.errors import CheckError

if TYPE_CHECKING:
    from metal_decode.distributed import Cluster
    from metal_decode.eval.verify import Agreement


def _token(token: int, text: str | None) -> str:
    return str(token) if text is None else f"{text!r} ({token})"


def _describe(part: "Agreement") -> str:
    from metal_decode.cli import console

    equal = round(part.top1_agreement * part.positions)
    text = f"{part.name}: {console.outcome(part.passed)}; {equal} of {part.positions} top tokens equal"
    if part.mean_kl is not None:
        text += f"; mean KL {part.mean_kl:.2e}"
    if d := part.first_divergence:
        tokens = f"{_token(d.got, d.got_text)} for {_token(d.expected, d.expected_text)}"
        text += f"; first divergence at position {d.position}: {tokens}, margin {d.margin:.4f}"
    return text


@click.command(cls=options.Command)
@options.optional_model
@click.option("-n", "--positions", type=int, help="Length of the sequence (default: 128, or the context).")
@click.option("-f", "--file", type=param_types.FILE, help="Take the sequence from this text, or - for stdin.")
@click.option("--trace", type=param_types.FILE, help="Compare greedy ids with another engine's trace instead.")
@click.option("-T", "--tokens", help="The trace's prompt, if it holds none (default: BOS).")
@options.tokenizer
@options.engine
@options.as_json
@options.distributed
def verify(
    model: str | None,
    positions: int | None,
    file: Path | None,
    trace: Path | None,
    tokens: str | None,
    tokenizer: Path | None,
    kernels: str,
    threads: int | None,
    as_json: bool,
    cluster: "Cluster | None",
) -> None:
    """Check that the chosen kernels compute the same model as exact arithmetic."""
    from metal_decode import engine, hub
    from metal_decode.cli import console
    from metal_decode.eval.trace import parse_ids, parse_trace
    from metal_decode.eval.verify import against_reference, against_trace
    from metal_decode.utils import files

    if (tokens is not None and not trace) or (trace and (positions is not None or file)):
        raise click.UsageError("-T goes only with --trace, and -n and -f only without it")
    if str(file) == "-":
        options.require_stdin()
    text = streams.text_pieces(file) if file else None
    theirs, prompt = (
        trace and parse_trace(files.read_text(trace), str(trace)),
        None if tokens is None else parse_ids(tokens),
    )
    loaded = engine.log_summary((cluster or engine).load(hub.open_checkpoint(model, tokenizer), kernels, threads))
    result = against_trace(loaded, theirs, prompt) if theirs else against_reference(loaded, positions, text)
    if as_json:
        console.show_json(result)
    else:
        limit = f" (the limit on mean KL is {result.kl_limit:g})" if result.kl_limit else ""
        console.show_lines([*map(_describe, result.parts), f"verify {console.outcome(result.passed)}{limit}"])
    if not result.passed:
        remedy = (
            "check its prompt (-T); if the margin is small, try --kernels reference"
            if trace
            else "use other --kernels, and report it"
        )
        raise CheckError(f"the {loaded.kernels.name} kernels disagree with {trace or 'reference'}; {remedy}")


@click.command(cls=options.Command)
@options.model
@click.option("-f", "--file", type=param_types.FILE, required=True, help="The text, or - for stdin.")
@click.option("-c", "--context", default=512, help="Tokens in each chunk. Its second half is scored.")
@click.option("--chunks", type=int, help="Stop after so many.")
@click.option(
    "--base",
    type=param_types.MODEL,
    metavar="MODEL",
    help="Another file of the model, to measure KL and top tokens against.",
)
@options.tokenizer
@options.engine
@options.as_json
def perplexity(model: str, file: Path, base: str | None, tokenizer: Path | None, as_json: bool, **given: Any) -> None:
    """Score a text as llama-perplexity does."""
    from metal_decode import hub
    from metal_decode.cli import console
    from metal_decode.eval.perplexity import measure

    text, checkpoint = streams.text_pieces(file), hub.open_checkpoint(model, tokenizer)
    other = None if base is None else hub.open_checkpoint(base, tokenizer if checkpoint.format != "gguf" else None)
    r = measure(checkpoint, text, given["context"], given["chunks"], other, given["kernels"], given["threads"])
    if as_json:
        console.show_json(r)
        return
    lines = [
        f"Perplexity: {r.perplexity:.4f} ± {r.standard_error:.4f}, on {r.tokens:,} tokens in {r.chunks} x {r.context}"
    ]
    if r.base:
        lines += [
            f"The base's: {r.base_perplexity:.4f} ± {r.base_standard_error:.4f}",
            f"Mean KL from the base: {r.mean_kl:.3e} ± {r.kl_standard_error:.1e}",
            f"Top tokens equal: {r.top1_agreement:.2%}",
        ]
    console.show_lines(lines)
