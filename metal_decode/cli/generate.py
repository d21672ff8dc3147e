"""The generate, chat and tokenize commands."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from metal_decode.cli import options, param_types, streams
from metal_decode.cli.output_file import OutputFile
from metal_decode.errors import InputError, first_line
from metal_decode.utils import files

_text_file = click.option(
    "-f", "--file", type=param_types.FILE, help="Read text from a file, or - for stdin. It follows any other."
)


def _text(text: str | None, file: Path | None) -> str | None:
    """The text that was given, then the file's; else what is piped in. None on a terminal."""
    if file is None and (text is not None or sys.stdin is None or sys.stdin.isatty()):
        return text
    if file and str(file) != "-":
        read = files.read_text(file)
    else:
        options.require_stdin()
        read = files.read_stream(streams.stdin_bytes(), "stdin")
    return f"{text}\n\n{read}" if text else read


def _warn_of_unread_stdin() -> None:
    from metal_decode.cli import console

    if streams.stdin_has_more():
        console.warn("What is piped in is not read, since the text is given another way. To join it, add -f -")


def _schema(path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    try:
        schema = json.loads(files.read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({first_line(error)}); give a file that holds a JSON schema") from None
    if not isinstance(schema, dict):
        raise InputError(f'{path} holds no JSON schema; give an object, such as {{"type": "object"}}')
    return schema


def _require_sense(given: dict[str, Any]) -> None:
    if given["words"] is not None and given["prompt"] is not None:
        raise click.UsageError("the prompt is given twice, as an argument and with -p; quote one of several words")
    if given["tokens"] is not None and (given["chat"] or given["file"] or {given["words"], given["prompt"]} != {None}):
        raise click.UsageError("-T bypasses the tokenizer, so it cannot go with a prompt, --file or --chat")
    for name in ("system", "template", "template_var", "parse_special"):
        if options.is_given(name) and not given["chat"]:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --chat")


_prompt = options.together(
    options.model,
    click.argument("words", metavar="[PROMPT]", required=False),
    click.option("-p", "--prompt", help="The prompt, if it is not given as an argument (default: stdin)."),
    _text_file,
)
_generation = options.together(
    click.option("--system", help="The system message of a chat."),
    options.template,
    click.option("-n", "--max-tokens", type=int, help="Stop after this many tokens."),
    click.option("--stop", multiple=True, help="Stop at this string. Repeatable."),
    options.sampling,
    click.option("--json-schema", type=param_types.FILE, help="Constrain the answer to the JSON schema in this file."),
    click.option("--logprobs", type=int, metavar="N", help="Show each token's log-probability, and the top N tokens."),
    options.draft,
    click.option(
        "--trace", type=param_types.FILE, help="Write each step's token and the first step's logits to this file."
    ),
    options.force,
    options.tokenizer,
    options.engine,
    options.as_json,
    options.distributed,
)


@click.command(cls=options.Command)
@_prompt
@click.option("-T", "--tokens", help="Feed these token ids, as in 1,9038, and bypass the tokenizer.")
@click.option("--chat", is_flag=True, help="Apply the chat template, as the chat command does.")
@_generation
def generate(**given: Any) -> None:
    """Continue a prompt, and stream the text."""
    _generate(**given)


@click.command(cls=options.Command)
@_prompt
@_generation
def chat(**given: Any) -> None:
    """Chat with a model in the terminal. With a prompt, or with text on stdin, answer once and exit."""
    _generate(chat=True, tokens=None, **given)


def _generate(model: str, as_json: bool, **given: Any) -> None:
    from metal_decode.cli import console
    from metal_decode.cli.printer import Printer
    from metal_decode.eval import trace
    from metal_decode.serving.input_processor import ChatRequest, GenerationParams

    _require_sense(given)
    trace_file = given["trace"] and OutputFile(given["trace"], given["force"], trace.is_trace)
    ids = None if given["tokens"] is None else trace.parse_ids(given["tokens"])
    text = None if ids else _text(given["prompt"] if given["words"] is None else given["words"], given["file"])
    if not (ids or given["chat"]) and text is None:
        options.require_stdin()
    if given["chat"] and text is None and (as_json or given["trace"]):
        raise click.UsageError("--json and --trace need a prompt")
    schema = _schema(given["json_schema"])
    request = GenerationParams(
        given["max_tokens"], options.sampling_of(given), given["stop"], given["logprobs"], schema
    )
    session = options.session_of(model, given)
    if not given["cluster"]:  # The launcher's stdin is always an open pipe.
        _warn_of_unread_stdin()
    system = [] if given["system"] is None else [{"role": "system", "content": given["system"]}]
    chat_request, parser = (
        ChatRequest(system, template_vars=dict(given["template_var"]), parse_special=given["parse_special"]),
        None,
    )
    if not given["chat"]:
        state, pieces = session.generate(ids or text or "", request)
    elif text is not None:
        state, pieces, parser = session.chat(
            replace(chat_request, messages=[*system, {"role": "user", "content": text}]), request
        )
    else:
        from metal_decode.cli.repl import Conversation

        Conversation(session, chat_request, request).hold()
        return
    try:
        Printer(session.input_processor, as_json, split_reasoning=schema is not None).stream(state, pieces, parser)
    finally:
        if trace_file and state.first_logits is not None:
            trace_file.write(trace.format_trace(state.prompt_tokens, state.chosen, state.first_logits.tolist()))
    is_chat_model = (words := session.engine.checkpoint.vocabulary) and words.chat_template
    if is_chat_model and text and not parser and state.stop == "eos" and not state.text.strip():
        console.say(
            "This chat model ended the bare prompt at once. To have it answer, use the chat command or add --chat."
        )


@click.command(cls=options.Command)
@options.model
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
    from metal_decode import formats, hub
    from metal_decode.cli import console
    from metal_decode.tokenizer import Tokenizer

    if (text := _text(text, file)) is None:
        raise click.UsageError("give a text, or --file")
    words = Tokenizer(formats.read_vocabulary(hub.resolve(model), tokenizer))
    _warn_of_unread_stdin()
    console.show_json(words.encode(text, add_bos=not no_bos, special=not no_special))
