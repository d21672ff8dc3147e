"""An answer's text, as it arrives, parted into thoughts, content and calls. No mark leaks, and no text is lost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from metal_decode.chat.format import ChatFormat
from metal_decode.chat.template import ChatPrompt
from metal_decode.chat.tool_parsers import HARMONY, ToolCallFormat
from metal_decode.chat.tools import Tool, ToolCall
from metal_decode.tokenizer.detokenizer import sure_length


@dataclass
class AssistantMessage:
    """A whole one, or what is new."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def to_openai(self) -> dict[str, Any]:
        """In OpenAI's form."""
        parts = {"reasoning_content": self.reasoning, "tool_calls": [call.as_data() for call in self.calls]}
        content = self.content or (None if self.calls else "")
        return {"role": "assistant", "content": content} | {key: value for key, value in parts.items() if value}


class OutputParser:
    """Each state takes what it can of the held text, and says whether the next should go on."""

    def __init__(
        self, chat_format: ChatFormat, prompt: ChatPrompt, tools: Sequence[Tool], single_tool_call: bool = False
    ) -> None:
        self.message = AssistantMessage()
        self._new = AssistantMessage()
        self._reasoning_tags, self._tools, self._single_tool_call = chat_format.reasoning_tags, tools, single_tool_call
        self._form = chat_format.tool_calls if tools else None
        self._held, self._ended = "", False
        self._trims = False  # White space next to a mark belongs to it.
        self._header = ""  # Of gpt-oss's present message.
        self._state: Callable[[], bool]
        if chat_format.tool_calls is HARMONY:
            self._state = self._in_message if prompt.started else self._in_header
        elif chat_format.is_thinking(prompt):
            self._state, self._trims = self._in_reasoning, not prompt.started
        else:
            self._state = self._in_content if prompt.started else self._at_start

    @property
    def is_done(self) -> bool:
        """Whether it has all the calls that it may have."""
        return self._single_tool_call and bool(self.message.calls or self._new.calls)

    def push(self, text: str, last: bool = False) -> AssistantMessage:
        self._held, self._ended = self._held + text, last
        while self._held and not self.is_done and self._state():
            pass
        if last and self._state == self._in_reasoning:
            self._end_reasoning()
        new, self._new = self._new, AssistantMessage()
        self.message.reasoning += new.reasoning
        self.message.content += new.content
        self.message.calls += new.calls
        return new

    def _until(self, mark: str) -> tuple[str, bool]:
        """Take what is surely before the mark, and the mark if it is there."""
        if self._trims:
            self._held = self._held.lstrip()
            self._trims = not self._held
        if mark and mark in self._held:
            text, _, self._held = self._held.partition(mark)
            self._trims = True
            return text.rstrip(), True
        cut = len(self._held if self._ended or not mark else self._held[: sure_length(self._held, [mark])].rstrip())
        text, self._held = self._held[:cut], self._held[cut:]
        return text, False

    def _at_start(self) -> bool:
        opening, text = self._reasoning_tags[0], self._held.lstrip()
        if text.startswith(opening):
            self._held, self._trims, self._state = text.removeprefix(opening), True, self._in_reasoning
        elif opening.startswith(text) and not self._ended:
            return False
        else:
            self._state = self._at_content
        return True

    def _in_reasoning(self) -> bool:
        text, closed = self._until(self._reasoning_tags[1])
        self._new.reasoning += text.rstrip() if self._ended else text
        if closed:
            self._state = self._at_content
        return closed

    def _end_reasoning(self) -> None:
        """A model may end with a call, and never close its thoughts. They keep its text, which has been sent."""
        thoughts, form = self.message.reasoning + self._new.reasoning, self._form
        if form and form.end and thoughts.endswith(form.end):
            for part in thoughts.split(form.start)[1:]:
                if not self.is_done:
                    self._called(form, part.rpartition(form.end)[0])

    def _at_content(self) -> bool:
        """Where calls have no mark, an answer that opens as JSON is held to its end."""
        if self._form and not self._form.start and self._held.lstrip()[:1] in "{":
            if not self._ended:
                return False
            if self._called(self._form, self._held):
                self._held = ""
        self._state = self._in_content
        return True

    def _in_content(self) -> bool:
        text, opened = self._until(self._form.start if self._form else "")
        self._new.content += text
        if opened:
            self._state = self._in_call
        return opened

    def _in_call(self) -> bool:
        """Its closing mark may also stand in one of its strings, so each is tried."""
        form, held = self._form, self._held
        assert form
        mark, at = form.end or form.start, -1
        while (at := held.find(mark, at + 1)) >= 0:
            if self._called(form, held[:at]):
                self._held, self._state = held[at + len(form.end) :], self._in_content
                return True
        if not self._ended:
            return False
        text, again, rest = held.partition(form.start)
        if not self._called(form, text):
            self._new.content += form.start + text
        self._held, self._state = again + rest, self._in_content
        return True

    def _called(self, form: ToolCallFormat, text: str) -> bool:
        try:
            calls = form.parse(text, self._tools)
        except Exception:  # A parser may raise anything at what a model writes.
            return False
        self._new.calls += calls[: 1 if self._single_tool_call else None]
        return bool(calls)

    # gpt-oss answers in messages: a header with a channel and perhaps a recipient, <|message|>, a body, and <|end|>.

    def _in_header(self) -> bool:
        self._header, found, body = self._held.partition("<|message|>")
        if found:
            self._held, self._trims, self._state = body, False, self._in_message
        elif self._ended and "<|" not in self._held:  # It wrote no header at all.
            self._new.content += self._held
        return bool(found)

    def _in_message(self) -> bool:
        is_call = bool(self._form) and "to=functions." in self._header
        if is_call and not self._ended and "<|end|>" not in self._held:
            return False
        text, closed = self._until("<|end|>")
        if not (is_call and self._called(HARMONY, f"{self._header}<|message|>{text}")):
            if "<|channel|>analysis" in self._header and not is_call:
                self._new.reasoning += text
            else:
                self._new.content += text
        if closed:
            self._state = self._in_header
        return closed
