"""The chat, in a terminal that is emulated down to its screen; and shell completion."""

import json
import os
import signal
import subprocess
import sys

import pexpect
import pyte
import pytest

from metal_decode import Sampling
from metal_decode.cli import console
from metal_decode.cli.repl import Conversation
from metal_decode.runtime import decode_loop
from metal_decode.serving.input_processor import ChatRequest, GenerationParams
from metal_decode.serving.session import Session
from tests.models import write_scripted
from tests.speakers import write_speaker
from tests.support import cli, cli_json, tool
from tests.test_sequences import interrupt


class Terminal:
    def __init__(self, folder, *arguments):
        self.screen = pyte.Screen(120, 200)
        self.screen.write_process_input = lambda data: self.process.send(data)
        self.seen, self._stream = "", pyte.Stream(self.screen)
        self.process = pexpect.spawn(
            sys.executable,
            ["-m", "metal_decode", "chat", *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"TERM": "xterm"},
            encoding="utf-8",
            dimensions=(200, 120),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self._folder = folder
        self.until(self._is_ready)

    @property
    def lines(self):
        return [line.rstrip() for line in self.screen.display if line.strip()]

    def _is_ready(self):
        return self.lines[-1:] == [">"]

    def until(self, condition):
        while not condition():
            self.seen += (text := self.process.read_nonblocking(1 << 16, timeout=60))
            self._stream.feed(text)

    def type(self, keys, then):
        """Until one more line holds `then`, and the prompt is back."""
        before = sum(then in line for line in self.lines)
        self.process.send(keys)
        self.until(lambda: sum(then in line for line in self.lines) > before and self._is_ready())

    def messages(self):
        self.type("/save saved.json\r", "Saved")
        return json.loads((self._folder / "saved.json").read_text())

    def status(self):
        self.process.expect(pexpect.EOF, timeout=60)
        self.process.close()
        assert "Traceback" not in self.seen + self.process.before
        return self.process.exitstatus


@pytest.fixture
def terminal(tmp_path):
    opened = []
    yield lambda *arguments: opened.append(Terminal(tmp_path, *arguments)) or opened[-1]
    for each in opened:
        each.process.close(force=True)


@pytest.mark.slow
def test_pastes_newlines_and_commands(terminal, tmp_path):
    chat = terminal(write_speaker(tmp_path / "m.gguf", ["<think>", "Hm.", "</think>", "Yes"]), "--system", "S")
    chat.type("\x1b[200~/one\r\rtwo\r\x1b[201~three\r", "Generated")
    chat.type("a\x1b\rb\\\rc\r", "Generated")
    chat.type("half typed\x03/etc/hosts is?\r", "Generated")
    system, *turns = chat.messages()
    assert [turn["content"] for turn in turns[::2]] == ["/one\n\ntwo\nthree", "a\nb\nc", "/etc/hosts is?"]
    assert turns[1] == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}
    assert (chat.lines.count("Hm."), chat.lines.count("Yes")) == (3, 3)
    chat.type("/help\r", "/retry")
    chat.type("/nonsense\r", "no command")
    chat.type("/save m.gguf\r", "exists")
    chat.type("/save m.gguf/inside\r", "cannot write")
    chat.type("x" * 1100 + "\r", "shorten it, or start again")
    chat.type("/clear\r", "cleared")
    chat.type("/retry\r", "no answer")
    assert chat.messages() == [system]
    earlier = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (chat._folder / "earlier.json").write_text(json.dumps(earlier))
    chat.type("/load earlier.json\r", "Loaded 2")
    assert chat.messages() == earlier
    chat.process.send("\x04")
    assert chat.status() == 0


@pytest.mark.slow
def test_retry_replaces_the_answer_and_a_long_prompt_shows_progress(terminal, endless):
    chat = terminal(endless, "-n", "30", "--temp", "9", "--seed", "1")
    chat.type("x" * 300 + "\r", "Generated")
    assert "Reading the prompt" in chat.seen
    first = chat.messages()
    chat.type("/retry\r", "cached")
    second = chat.messages()
    assert (len(second), second[0] == first[0], second[1] == first[1]) == (2, True, False)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["Ctrl-C", "SIGTERM"])
def test_ctrl_c_stops_an_answer_and_only_being_told_twice_more_or_terminated_ends_it(terminal, endless, end):
    chat = terminal(endless)
    chat.process.send("a\r")
    chat.until(lambda: len(chat.lines[-1]) > 100 and not chat.lines[-1].startswith(("/", "Spec", "endless")))
    if end == "SIGTERM":
        chat.process.kill(signal.SIGTERM)
    else:
        chat.type("\x03", "by Ctrl-C")
        assert len(chat.messages()[1]["content"]) > 90
        chat.type("\x03", "Ctrl-C again")
        chat.process.send("\x03")
    assert chat.status() == 130


def test_retry_answers_a_question_that_was_interrupted_before_its_answer(endless, monkeypatch):
    session = Session(endless, "auto", 1, None, "off")
    chat = Conversation(session, ChatRequest([]), GenerationParams(3, Sampling(), ()))
    with console.reporting():
        chat._handle_line("first")
        with monkeypatch.context() as patch:
            patch.setattr(decode_loop, "require_finite", interrupt)
            chat._handle_line("second")
        chat._handle_line("/retry")
    assert [message["content"] for message in chat._messages[::2]] == ["first", "second"]


def test_the_prompt_may_be_an_argument(endless):
    assert cli_json("generate", endless, "the fox", "-n", "3") == cli_json(
        "generate", endless, "-p", "the fox", "-n", "3"
    )
    assert "twice" in cli("generate", endless, "fox", "-p", "the", status=2).stderr
    assert "needs --chat" in cli("generate", endless, "fox", "--template", "chatml", status=2).stderr


def test_a_chat_model_that_says_nothing_to_a_bare_prompt_suggests_chat(tmp_path):
    silent, base = write_speaker(tmp_path / "chat.gguf", []), write_scripted(tmp_path / "base.gguf", ["</s>"])
    assert "add --chat" in cli("generate", silent, "hi").stderr
    assert "add --chat" not in cli("generate", silent, "hi", "--chat").stderr + cli("generate", base, "hi").stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("serve sm", ["plain,small.gguf", "plain,smollm2", "plain,smollm2-1.7b"]),
        ("bench smollm2 openchat-", ["plain,openchat-shape"]),
        ("generate ./mod", ["file,./mod"]),
        ("generate x --draft lo", ["plain,lookup"]),
        ("generate x --template chat", ["plain,chatml"]),
        ("generate x -f no", ["file,no"]),
    ],
)
def test_completion_offers_model_names_and_paths(tmp_path, empty_cache, words, expected):
    (tmp_path / "small.gguf").touch()
    env = {
        "_METAL_DECODE_COMPLETE": "bash_complete",
        "COMP_WORDS": f"metal-decode {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    done = subprocess.run([tool("metal-decode")], env=os.environ | env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (expected, "")
