"""The generate, chat and tokenize commands."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from metal_decode.cli import console, options, saved_chat, streams
from metal_decode.cli.output_file import OutputFile
from metal_decode.cli.printer import Printer
from metal_decode.errors import InputError, first_line
from metal_decode.eval import trace
from metal_decode.utils import files

_text_file = options.path("-f", "--file", help="Read text from this file (- for stdin), after any text argument.")


def _read_text(text: str | None, file: Path | None) -> str | None:
    """Return `text` followed by the file's text. With neither, read stdin, or return None if it is a terminal."""
    if file is None and (text is not None or sys.stdin is None or sys.stdin.isatty()):
        return text
    if file and str(file) != "-":
        contents = files.read_text(file)
    else:
        options.require_stdin()
        contents = files.read_stream(streams.stdin_bytes(), "stdin")
    return f"{text}\n\n{contents}" if text else contents


def _warn_of_unread_stdin() -> None:
    if streams.stdin_has_more():
        console.warn("What is piped in is not read, since the text came from elsewhere. To append it, add -f -")


def _read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(files.read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({first_line(error)}); give a file that holds a JSON schema") from None
    if not isinstance(schema, dict):
        raise InputError(f'{path} holds no JSON schema; give an object, such as {{"type": "object"}}')
    return schema


def _check_usage(params: dict[str, Any]) -> None:
    prompts = [params[name] for name in ("prompt_arg", "prompt") if params[name] is not None]
    if len(prompts) > 1:
        raise click.UsageError("the prompt is given twice, as an argument and with -p; quote one of several words")
    if params["tokens"] is not None and (params["chat"] or params["file"] or prompts):
        raise click.UsageError("-T bypasses the tokenizer, so it cannot go with a prompt, --file or --chat")
    for name in ("system", "load", "template", "template_var", "parse_special", "reasoning_budget"):
        if options.is_given(name) and not params["chat"]:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --chat")


_prompt = options.together(
    options.model,
    click.argument("prompt_arg", metavar="[PROMPT]", required=False),
    click.option("-p", "--prompt", help="Use this prompt in place of the PROMPT argument (default: stdin)."),
    _text_file,
)
_generation = options.together(
    click.option("--system", help="Start the chat with this system message."),
    options.path("--load", help="Continue the chat that /save wrote to this file."),
    options.template,
    click.option("-n", "--max-tokens", type=int, help="Stop after this many tokens (-1: no limit)."),
    options.flag("--ignore-eos", help="Go on past the end token, up to -n or the end of the context."),
    options.context_size,
    options.repeatable("--stop", help="Stop at this string."),
    options.sampling,
    options.path("--json-schema", help="Constrain the output to the JSON schema in this file (structured output)."),
    click.option("--logprobs", type=int, metavar="N", help="Show each token's log-probability, and the top N tokens."),
    options.draft,
    options.path("--trace", help="Write each step's token and the first step's logits to this file."),
    options.force,
    options.tokenizer,
    options.engine,
    options.as_json,
    options.distributed,
)


@click.command(cls=options.Command)
@_prompt
@click.option("-T", "--tokens", help="Feed these token ids, as in 1,9038, and bypass the tokenizer.")
@options.flag("--chat", help="Apply the chat template, as the chat command does.")
@_generation
def generate(**params: Any) -> None:
    """Continue a prompt, and stream the text."""
    _generate(**params)


@click.command(cls=options.Command)
@_prompt
@_generation
def chat(**params: Any) -> None:
    """Chat with a model in the terminal. With a prompt, or with text on stdin, answer once and exit."""
    _generate(chat=True, tokens=None, **params)


def _generate(model: str, as_json: bool, **params: Any) -> None:
    from metal_decode.serving.input_processor import ChatRequest, GenerationParams

    _check_usage(params)
    trace_file = params["trace"] and OutputFile(params["trace"], params["force"], trace.is_trace)
    ids = None if params["tokens"] is None else trace.parse_ids(params["tokens"])
    prompt = params["prompt"] if params["prompt_arg"] is None else params["prompt_arg"]
    text = None if ids else _read_text(prompt, params["file"])
    if not (ids or params["chat"]) and text is None:
        options.require_stdin()
    if params["chat"] and text is None and (as_json or params["trace"]):
        raise click.UsageError("--json and --trace need a prompt")
    schema = _read_schema(params["json_schema"]) if params["json_schema"] else None
    sampling = options.make_sampling(params)
    limit = (
        None if params["max_tokens"] in (-1, -2) else params["max_tokens"]
    )  # llama.cpp's two ways to say "no limit".
    generation = GenerationParams(limit, sampling, params["stop"], params["logprobs"], schema, {}, params["ignore_eos"])
    history = saved_chat.read(params["load"]) if params["load"] else []
    session = options.load_session(model, params)
    generation = replace(generation, sampling=options.make_sampling(params, session.engine.checkpoint))
    if not params["cluster"]:  # Under mlx.launch, stdin is always an open pipe.
        _warn_of_unread_stdin()
    if params["system"] is not None:
        history = [{"role": "system", "content": params["system"]}, *saved_chat.without_system(history)]
    request = ChatRequest(history, template_vars=dict(params["template_var"]), parse_special=params["parse_special"])
    request, parser = replace(request, reasoning_budget=params["reasoning_budget"]), None
    if not params["chat"]:
        state, pieces = session.generate(ids or text or "", generation)
    elif text is not None:
        request = replace(request, messages=[*history, {"role": "user", "content": text}])
        state, pieces, parser = session.chat(request, generation)
    else:
        from metal_decode.cli.repl import Conversation

        Conversation(session, request, generation).run()
        return
    try:
        Printer(session.input_processor, as_json, split_reasoning=schema is not None).stream(state, pieces, parser)
    finally:
        if trace_file and state.first_logits is not None:
            trace_file.write(trace.format_trace(state.prompt_tokens, state.sampled, state.first_logits.tolist()))
    is_chat_model = (vocabulary := session.engine.checkpoint.vocabulary) and vocabulary.chat_template
    if is_chat_model and text and not parser and state.stop == "eos" and not state.text.strip():
        console.say("This chat model gave no output for a raw prompt. Use the chat command, or add --chat.")


@click.command(cls=options.Command)
@options.model
@click.argument("text", required=False)
@_text_file
@options.flag("--no-bos", help="Add no BOS or EOS, whatever the model asks for.")
@options.flag("--no-special", help="Treat the text of control tokens as plain text.")
@options.tokenizer
@options.as_json
def tokenize(model: str, text: str | None, file: Path | None, no_bos: bool, no_special: bool, **params: Any) -> None:
    """Print a text's token ids as a JSON list. Only the model's vocabulary is read."""
    from metal_decode import formats, hub
    from metal_decode.tokenizer import Tokenizer

    if (text := _read_text(text, file)) is None:
        raise click.UsageError("give a text, or --file")
    tokenizer = Tokenizer(formats.read_vocabulary(hub.resolve(model), params["tokenizer"]))
    _warn_of_unread_stdin()
    console.show_json(tokenizer.encode(text, add_bos=not no_bos, special=not no_special))
