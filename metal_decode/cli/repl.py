"""The interactive chat in a terminal (REPL)."""

import random
import re
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from metal_decode.chat.messages import Message
from metal_decode.cli import console, saved_chat, streams
from metal_decode.cli.output_file import OutputFile
from metal_decode.cli.printer import Printer
from metal_decode.errors import ContextError, InputError, SetupError, Terminated
from metal_decode.serving.input_processor import ChatRequest, GenerationParams
from metal_decode.serving.session import Session
from metal_decode.utils import files

_COMMAND = re.compile(r"(/[A-Za-z?]+)(?: +(.*))?")  # Matches neither a path nor several lines.
_RETRY_TEMP = 0.8
_HELP = (
    "/help          Show this help.",
    "/clear         Start again, with the same system message.",
    "/retry         Answer the last message again.",
    "/save [FILE]   Write the messages as JSON.",
    "/load FILE     Continue a saved chat, in place of this one.",
    "/exit          End the conversation, as Ctrl-D does.",
    "Alt-Enter, or \\ and then Enter, starts a new line. A pasted block is one message.",
    "Ctrl-C stops an answer, or clears the line. A line that starts with a space is never a command.",
)


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c")
    def clear(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            event.app.exit(exception=KeyboardInterrupt)

    return keys


def _line_reader() -> Callable[[], str]:
    if not (streams.is_terminal(sys.stdout) or streams.is_terminal(sys.stderr)):
        return lambda: input("> ")
    commands = WordCompleter([line.split()[0] for line in _HELP if line.startswith("/")], sentence=True)
    editor = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_key_bindings(),
        completer=commands,
        complete_while_typing=False,
        reserve_space_for_menu=0,
        enable_suspend=True,
    )
    return editor.prompt


class Conversation:
    def __init__(self, session: Session, initial: ChatRequest, params: GenerationParams) -> None:
        self._session, self._initial, self._params = session, initial, params
        self._saved: dict[Path, OutputFile] = {}
        self._start_with(list(initial.messages))

    def _start_with(self, messages: list[Message]) -> None:
        self._messages = messages
        end = max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        self._retry_messages = messages[:end]  # The chat up to the latest user message, even an unanswered one.

    def run(self) -> None:
        self._session.input_processor.chat_format  # noqa: B018 (report a broken template before any input)
        read, warned = _line_reader(), False
        console.say("/help lists the commands and keys. Ctrl-D ends the conversation.")
        while True:
            try:
                line, warned = read(), False
            except EOFError:
                return
            except KeyboardInterrupt as interrupt:  # One stray Ctrl-C must not lose the conversation.
                if warned or isinstance(interrupt, Terminated):
                    raise
                warned = True
                console.say("Ctrl-D, or Ctrl-C again, ends the conversation.")
                continue
            try:
                if not self._handle_line(line):
                    return
            except ContextError as error:
                console.say(f"error: {error}, or start again with /clear")
            except (InputError, SetupError) as error:  # The conversation can go on after these.
                console.say(f"error: {error}")

    def _handle_line(self, line: str) -> bool:
        """Run a slash command or answer a message. Return whether the conversation goes on."""
        if not (command := _COMMAND.fullmatch(line.rstrip())):
            if line.strip():
                self._answer([*self._messages, {"role": "user", "content": line}], self._params)
            return console.stdout.is_open
        match command[1].lower(), command[2]:
            case "/help" | "/?", None:
                console.show_lines(_HELP)
            case "/clear", None:
                self._start_with(saved_chat.only_system(self._messages))
                console.say("The conversation is cleared.")
            case "/retry", None:
                self._retry()
            case "/save", name:
                self._save(name or f"chat-{datetime.now():%Y%m%d-%H%M%S}.json")
            case "/load", None:
                raise InputError("/load has no file; give the name that /save wrote")
            case "/load", name:
                self._start_with(saved_chat.read(files.expand_user(name.strip("'\""))))
                console.say(f"Loaded {len(self._messages)} messages.")
            case "/exit" | "/quit" | "/bye", None:
                return False
            case _:
                raise InputError(f"{line.strip()[:60]} is no command; see /help, or start it with a space to send it")
        return True

    def _answer(self, messages: list[Message], params: GenerationParams) -> None:
        try:
            state, pieces, parser = self._session.chat(replace(self._initial, messages=messages), params)
            self._retry_messages = messages
            try:
                with closing(pieces):
                    Printer(self._session.input_processor, split_reasoning=True).stream(state, pieces, parser)
            finally:
                parser.push("", last=True)
                if parser.message.content:  # Some templates refuse an empty answer.
                    self._messages = [*messages, parser.message.to_openai()]
        except KeyboardInterrupt as interrupt:
            if isinstance(interrupt, Terminated):
                raise

    def _retry(self) -> None:
        if not self._retry_messages:
            raise InputError("there is no answer to try again; send a message first")
        sampling = self._params.sampling
        if not sampling.temp:
            console.say(f"A greedy answer would be the same, so this one is sampled at temperature {_RETRY_TEMP}.")
        resampled = replace(sampling, temp=sampling.temp or _RETRY_TEMP, seed=random.getrandbits(63))
        self._answer(self._retry_messages, replace(self._params, sampling=resampled))

    def _save(self, name: str) -> None:
        path = files.expand_user(name.strip("'\""))
        output = self._saved.pop(path, None) or OutputFile(path, force=None)
        output.write(saved_chat.to_text(self._messages))
        self._saved[path] = output
        console.say(f"Saved {len(self._messages)} messages to {path}.")
