"""generate and tokenize."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metal_decode import files
from metal_decode.cli import options, streams
from metal_decode.errors import InputError

if TYPE_CHECKING:
    from metal_decode.runtime.generation import Transcript
    from metal_decode.session import Request, Session

_STOPS = {
    "eos": "at the model's end token",
    "length": "at -n",
    "context": "at the context length",
    "stop": "at a stop string",
    None: "by Ctrl-C",
}
_text_file = click.option(
    "-f", "--file", type=options.FILE, help="Read text from a file, or - for stdin. It follows any other."
)


def _text(text: str | None, file: Path | None) -> str | None:
    """The text that was given, then the file's; else what is piped in. None on a terminal."""
    if file is None and (text is not None or sys.stdin is None or sys.stdin.isatty()):
        return text
    read = files.read_text(file) if file and str(file) != "-" else files.read_stream(streams.stdin_bytes(), "stdin")
    return f"{text}\n\n{read}" if text else read


def _warn_of_unread_stdin() -> None:
    from metal_decode.cli import console

    if streams.stdin_has_more():
        console.warn("What is piped in is not read, since the text is given another way. To join it, add -f -")


def _stream(run: "Transcript", pieces: Iterator[str], as_json: bool) -> None:
    from metal_decode.cli import console

    try:
        for piece in pieces:
            if not as_json:
                console.stdout.write(piece if run.has_text else "," * (len(run.tokens) > 1) + str(run.tokens[-1]))
            if not console.stdout.is_open:
                break
    finally:
        if as_json and run.stop:
            keys = ("prompt_tokens", "tokens", "text", "stop", "passes")
            console.show_json({key: getattr(run, key) for key in keys} | asdict(run.tally))
        elif not as_json and (run.text if run.has_text else run.tokens):
            console.stdout.write("\n")
        if not isinstance(sys.exception(), Exception) and console.stdout.is_open:
            console.say(_summary(run))


def _summary(run: "Transcript") -> str:
    fed, steps = len(run.prompt_tokens) - run.reused, len(run.chosen) - 1
    parts = [f"Prompt: {fed} tokens" + f" after {run.reused} cached" * bool(run.reused)]
    if run.prefill_s:
        parts[0] += f" at {fed / run.prefill_s:.1f} tokens/s"
    parts.append(f"Generated: {len(run.tokens)} tokens")
    if steps > 0:
        parts[1] += f" at {steps / run.decode_s:.1f} tokens/s"
    if run.tally.drafted:
        parts.append(f"Drafted: {run.tally.drafted} tokens, of which {run.tally.accepted} were accepted")
    return ". ".join([*parts, f"Stopped {_STOPS[run.stop]} ({run.stop or 'interrupted'})."])


def _converse(session: "Session", request: "Request", messages: list[dict[str, str]]) -> None:
    from metal_decode.cli import console

    with suppress(ImportError):
        import readline  # noqa: F401 (it gives input() line editing)
    console.say("Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
    with suppress(EOFError):
        while True:
            if not (line := input("> ")).strip():
                continue
            question = {"role": "user", "content": line}
            try:
                run, pieces = session.chat([*messages, question], request)
            except InputError as error:  # The conversation so far is still good.
                console.say(f"error: {error}")
                continue
            with suppress(KeyboardInterrupt):
                _stream(run, pieces, as_json=False)
            messages += [question, {"role": "assistant", "content": run.text}]
    console.stdout.write("\n")


@click.command(cls=options.Command)
@click.argument("model")
@click.option("-p", "--prompt", help="The prompt (default: stdin).")
@_text_file
@click.option("-T", "--tokens", help="Feed these ids, as in 1,9038, and bypass the tokenizer.")
@click.option("--chat", is_flag=True, help="Apply the chat template. With no prompt, hold a conversation.")
@click.option("--system", help="The system message for --chat.")
@click.option("-n", "--max-tokens", type=int, help="Stop after this many tokens.")
@click.option("--stop", multiple=True, help="Stop at this string. Repeatable.")
@click.option("--temp", default=0.0, help="0 is greedy.")
@click.option("--top-k", default=0, help="0 is off.")
@click.option("--top-p", default=1.0)
@click.option("--min-p", default=0.0)
@click.option("--seed", type=int)
@click.option(
    "--draft",
    default="auto",
    metavar="auto|off|lookup|MODEL",
    help="Speculate, which changes no token. MODEL drafts too.",
)
@click.option("--trace", type=options.FILE, help="Write each step's token, and the first step's logits.")
@options.force
@options.tokenizer
@options.engine
@options.as_json
def generate(model: str, tokens: str | None, chat: bool, system: str | None, as_json: bool, **given: Any) -> None:
    """Stream text from a prompt."""
    from metal_decode.runtime.sampling import Sampling
    from metal_decode.session import Request, Session
    from metal_decode.text import trace

    if tokens is not None and (chat or given["prompt"] is not None or given["file"]):
        raise click.UsageError("-T bypasses the tokenizer, so it cannot go with -p, --file or --chat")
    if system is not None and not chat:
        raise click.UsageError("--system needs --chat")
    options.require_free(given["trace"], given["force"], trace.is_trace)
    ids = None if tokens is None else trace.parse_ids(tokens)
    text = None if ids else _text(given["prompt"], given["file"])
    if chat and text is None and (as_json or given["trace"]):
        raise click.UsageError("--json and --trace need a prompt")
    sampling = Sampling(**{name: given[name] for name in ("temp", "top_k", "top_p", "min_p", "seed")})
    request = Request(given["max_tokens"], sampling, given["stop"])
    session = Session(model, given["kernels"], given["threads"], given["tokenizer"], given["draft"])
    _warn_of_unread_stdin()
    messages = [] if system is None else [{"role": "system", "content": system}]
    if not chat:
        run, pieces = session.generate(ids or text or "", request)
    elif text is not None:
        run, pieces = session.chat([*messages, {"role": "user", "content": text}], request)
    else:
        _converse(session, request, messages)
        return
    try:
        _stream(run, pieces, as_json)
    finally:
        if given["trace"] and run.first_logits is not None:
            files.write_text(
                given["trace"], trace.format_trace(run.prompt_tokens, run.chosen, run.first_logits.tolist())
            )


@click.command(cls=options.Command)
@click.argument("model")
@click.argument("text", required=False)
@_text_file
@click.option("--no-bos", is_flag=True, help="Add no BOS or EOS, whatever the model asks for.")
@click.option("--no-special", is_flag=True, help="Treat the text of control tokens as plain text.")
@options.tokenizer
@options.as_json
def tokenize(
    model: str,
    text: str | None,
    file: Path | None,
    no_bos: bool,
    no_special: bool,
    tokenizer: Path | None,
    as_json: bool,
) -> None:
    """Print the ids of a text as a JSON list. Only the model's vocabulary is read."""
    from metal_decode import catalog, formats
    from metal_decode.cli import console
    from metal_decode.text.tokenizer import Tokenizer

    if (text := _text(text, file)) is None:
        raise click.UsageError("give a text, or --file")
    words = Tokenizer(formats.read_vocabulary(catalog.resolve(model), tokenizer))
    _warn_of_unread_stdin()
    console.show_json(words.encode(text, add_bos=not no_bos, special=not no_special))
