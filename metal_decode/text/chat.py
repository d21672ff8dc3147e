"""Chat templates. One is code from a stranger, so it runs in a sandbox, within limits of time and size."""

import atexit
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from metal_decode.errors import InputError, ModelError, first_line
from metal_decode.text.tokenizer import Tokenizer

Message = Mapping[str, str]  # A "role" and its "content".

# docs/models.md states these limits.
MAX_SECONDS = 3
MAX_CHARACTERS = 16 << 20
MAX_MEMORY_BYTES = 512 << 20
_POLL_S = 0.01


class _Worker:
    """template_worker.py, started on first use and kept: starting it takes a hundred times as long as a render."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._forget)

    def ask(self, request: str) -> dict[str, str]:
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._stop()
                    self._process = _start()
                reply = _exchange(self._process, request)
            except BaseException:
                self._stop()
                raise
            if "failed" in reply:
                self._stop()
            return reply

    def _forget(self) -> None:
        self._lock, self._process = threading.Lock(), None

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    script = Path(__file__).with_name("template_worker.py")
    return subprocess.Popen(
        [sys.executable, "-P", script, str(MAX_SECONDS), str(MAX_CHARACTERS)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path[1:]))},
        start_new_session=True,  # Ctrl-C is for us.
    )


def _exchange(process: subprocess.Popen[bytes], request: str) -> dict[str, str]:
    assert process.stdin and process.stdout
    # macOS enforces no limit on a process's memory, so we watch it.
    with suppress(BrokenPipeError, psutil.Error), selectors.DefaultSelector() as selector:
        process.stdin.write(request.encode() + b"\n")
        process.stdin.flush()
        selector.register(process.stdout, selectors.EVENT_READ)
        while not selector.select(_POLL_S):
            if psutil.Process(process.pid).memory_info().rss > MAX_MEMORY_BYTES:
                return {"failed": f"it took more than the limit of {MAX_MEMORY_BYTES >> 20} MiB of memory"}
    if (line := process.stdout.readline()).endswith(b"\n"):
        return dict(json.loads(line))
    if process.wait() == -signal.SIGALRM:
        return {"failed": f"it ran past the limit of {MAX_SECONDS} s"}
    return {"failed": f"its process ended with status {process.returncode}"}


_worker = _Worker()


def _as_data(value: Any) -> object:
    """Messages from other libraries hold objects, whose attributes a template reads as it reads keys."""
    return dict(value) if isinstance(value, Mapping) else getattr(value, "__dict__", None) or str(value)


def render(tokenizer: Tokenizer, messages: Sequence[Message]) -> str:
    """The conversation, up to where the assistant speaks next."""
    if not all(isinstance(message, Mapping) and {"role", "content"} <= set(message) for message in messages):
        raise InputError('a chat message lacks its role or content; give a list of {"role": ..., "content": ...}')
    vocabulary = tokenizer.vocabulary
    if vocabulary.chat_template is None:
        raise ModelError("the model has no chat template; leave out --chat, and write the prompt in its format")
    bos, eos = ("" if token is None else vocabulary.tokens[token] for token in (vocabulary.bos, vocabulary.eos))
    variables = {"messages": list(messages), "add_generation_prompt": True, "bos_token": bos, "eos_token": eos}
    try:
        request = json.dumps({"source": vocabulary.chat_template, "variables": variables}, default=_as_data)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the chat messages are not plain data ({first_line(error)}); give dicts of text") from None
    reply = _worker.ask(request)
    if "refused" in reply:
        raise InputError(
            f"the model's chat template refuses these messages ({first_line(reply['refused'])}); change them"
        )
    if "failed" in reply:
        raise ModelError(
            f"the model's chat template failed ({first_line(reply['failed'])}); "
            "leave out --chat, and format the prompt yourself"
        )
    return reply["text"]


def encode(tokenizer: Tokenizer, messages: Sequence[Message], context_length: int) -> list[int]:
    """With one BOS, whether the template or the tokenizer adds it, or both."""
    for message in messages:  # A template may leave some text out, but not so much.
        if isinstance(message, Mapping) and len(content := str(message.get("content"))) > MAX_CHARACTERS // 4:
            tokenizer.require_room(content, context_length)
    text = render(tokenizer, messages)
    tokenizer.require_room(text, context_length)
    tokens = tokenizer.encode(text, add_bos=False)
    return tokens if tokens[:1] == tokenizer.prefix else tokenizer.prefix + tokens
