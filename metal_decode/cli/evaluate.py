"""The verify and perplexity commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metal_decode.cli import console, options, streams
from metal_decode.cli.param_types import MODEL
from metal_decode.errors import CheckError
from metal_decode.utils import files

if TYPE_CHECKING:
    from metal_decode.eval.verify import Agreement


def _format_token(token: int, text: str | None) -> str:
    return str(token) if text is None else f"{text!r} ({token})"


def _describe(part: "Agreement") -> str:
    equal = round(part.top1_agreement * part.positions)
    text = f"{part.name}: {console.outcome(part.passed)}; {equal} of {part.positions} top tokens equal"
    if part.mean_kl is not None:
        text += f"; mean KL {part.mean_kl:.2e}"
    if first := part.first_divergence:
        tokens = f"{_format_token(first.got, first.got_text)} for {_format_token(first.expected, first.expected_text)}"
        text += f"; first divergence at position {first.position}: {tokens}, margin {first.margin:.4f}"
    return text


@click.command(cls=options.Command)
@options.optional_model
@click.option("-n", "--positions", type=int, help="Check this many tokens (default: 128, or the context if shorter).")
@options.path("-f", "--file", help="Take the tokens from this text file, or from stdin with -.")
@options.path("--trace", help="Compare greedy tokens with this trace from another engine, not with `reference`.")
@click.option("-T", "--tokens", help="Use these token ids as the trace's prompt (default: its own prompt, or BOS).")
@options.tokenizer
@options.engine
@options.as_json
@options.distributed
def verify(model: str | None, positions: int | None, file: Path | None, trace: Path | None, **params: Any) -> None:
    """Check the logits against exact arithmetic. The `reference` kernels provide the expected values."""
    from metal_decode import engine, hub
    from metal_decode.eval.trace import parse_ids, parse_trace
    from metal_decode.eval.verify import against_reference, against_trace

    tokens = params["tokens"]
    if (tokens is not None and not trace) or (trace and (positions is not None or file)):
        raise click.UsageError("-T goes only with --trace, and -n and -f only without it")
    if str(file) == "-":
        options.require_stdin()
    text = streams.text_pieces(file) if file else None
    expected = trace and parse_trace(files.read_text(trace), str(trace))
    prompt = None if tokens is None else parse_ids(tokens)
    checkpoint = hub.open_checkpoint(model, params["tokenizer"])
    load = (params["cluster"] or engine).load
    loaded = engine.log_summary(load(checkpoint, params["kernels"], params["threads"], cache_type=params["cache_type"]))
    result = against_trace(loaded, expected, prompt) if expected else against_reference(loaded, positions, text)
    if params["as_json"]:
        console.show_json(result)
    else:
        limit = f" (the limit on mean KL is {result.kl_limit:g})" if result.kl_limit else ""
        console.show_lines([*map(_describe, result.parts), f"verify {console.outcome(result.passed)}{limit}"])
    if not result.passed:
        trace_remedy = "check its prompt (-T); if the margin is small, try --kernels reference"
        remedy = trace_remedy if trace else "use other --kernels, and report it"
        raise CheckError(f"the {loaded.kernels.name} kernels disagree with {trace or 'reference'}; {remedy}")


@click.command(cls=options.Command)
@options.model
@options.path("-f", "--file", required=True, help="Score this text file, or stdin with -.")
@click.option("-c", "--context", default=512, help="Use chunks of this many tokens, and score the second half of each.")
@click.option("--chunks", type=int, help="Score at most this many chunks (default: all).")
@click.option("--base", type=MODEL, help="Also measure the KL divergence from this other file of the same model.")
@options.tokenizer
@options.engine
@options.as_json
def perplexity(model: str, file: Path, base: str | None, tokenizer: Path | None, as_json: bool, **params: Any) -> None:
    """Measure a text's perplexity, as llama-perplexity does."""
    from metal_decode import hub
    from metal_decode.eval.perplexity import measure

    text, checkpoint = streams.text_pieces(file), hub.open_checkpoint(model, tokenizer)
    base_tokenizer = None if checkpoint.format == "gguf" else tokenizer
    base_model = None if base is None else hub.open_checkpoint(base, base_tokenizer)
    context, max_chunks = params["context"], params["chunks"]
    result = measure(
        checkpoint, text, context, max_chunks, base_model, params["kernels"], params["threads"], params["cache_type"]
    )
    if as_json:
        console.show_json(result)
        return
    scored = f"{result.tokens:,} tokens in {result.chunks} x {result.context}"
    lines = [f"Perplexity: {result.perplexity:.4f} ± {result.standard_error:.4f}, on {scored}"]
    if result.base:
        lines += [
            f"Base perplexity: {result.base_perplexity:.4f} ± {result.base_standard_error:.4f}",
            f"Mean KL from the base: {result.mean_kl:.3e} ± {result.kl_standard_error:.1e}",
            f"Top tokens equal: {result.top1_agreement:.2%}",
        ]
    console.show_lines(lines)
