"""Parse streamed output into reasoning, content and tool calls. No delimiter leaks, and no text is lost."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from metal_decode.chat.format import ChatFormat
from metal_decode.chat.template import ChatPrompt
from metal_decode.chat.tool_parsers import HARMONY, ToolCallFormat
from metal_decode.chat.tools import Tool, ToolCall
from metal_decode.tokenizer.detokenizer import safe_length


@dataclass
class AssistantMessage:
    """A whole message, or one streamed delta of it."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def to_openai(self) -> dict[str, Any]:
        parts = {"reasoning_content": self.reasoning, "tool_calls": [call.to_openai() for call in self.calls]}
        content = self.content or (None if self.calls else "")
        return {"role": "assistant", "content": content} | {key: value for key, value in parts.items() if value}


class OutputParser:
    """A state machine. Each state consumes what it can of the buffer, and returns whether parsing can continue."""

    def __init__(
        self, chat_format: ChatFormat, prompt: ChatPrompt, tools: Sequence[Tool], single_tool_call: bool = False
    ) -> None:
        self.message = AssistantMessage()
        self._delta = AssistantMessage()
        self._reasoning_tags, self._tools, self._single_tool_call = chat_format.reasoning_tags, tools, single_tool_call
        self._call_format = chat_format.tool_calls if tools else None
        self._buffer, self._ended = "", False
        self._skip_space = False  # Whether to drop leading white space, as we do after a delimiter.
        self._call_start = ""  # The tag that opened the current tool call, with the white space before it.
        self._header = ""  # The header of the current gpt-oss message.
        self._state: Callable[[], bool]
        if chat_format.tool_calls is HARMONY:
            self._state = self._in_message if prompt.prefill else self._in_header
        elif chat_format.is_thinking(prompt):
            self._state, self._skip_space = self._in_reasoning, not prompt.prefill
        else:
            self._state = self._in_content if prompt.prefill else self._at_start

    @property
    def is_done(self) -> bool:
        """Whether only one tool call is allowed, and it has been parsed."""
        return self._single_tool_call and bool(self.message.calls or self._delta.calls)

    def push(self, text: str, last: bool = False) -> AssistantMessage:
        self._buffer, self._ended = self._buffer + text, last
        while self._buffer and not self.is_done and self._state():
            pass
        if last and self._state == self._in_reasoning:
            self._end_reasoning()
        ends_with_start_tag = last and self._state in (self._in_call, self._in_call_list)
        if ends_with_start_tag and not self.is_done:
            self._delta.content += self._call_start
        delta, self._delta = self._delta, AssistantMessage()
        self.message.reasoning += delta.reasoning
        self.message.content += delta.content
        self.message.calls += delta.calls
        return delta

    def _until(self, *delimiters: str) -> tuple[str, str]:
        """Consume the text that is certainly before any delimiter. Return it, and any delimiter that was reached.

        White space before the delimiter counts as part of it.
        """
        if self._skip_space:
            self._buffer = self._buffer.lstrip()
            self._skip_space = not self._buffer
        if found := [delimiter for delimiter in delimiters if delimiter and delimiter in self._buffer]:
            text, delimiter, self._buffer = self._buffer.partition(min(found, key=self._buffer.index))
            self._skip_space = True
            return text.rstrip(), text[len(text.rstrip()) :] + delimiter
        is_final = self._ended or not any(delimiters)
        cut = len(self._buffer if is_final else self._buffer[: safe_length(self._buffer, delimiters)].rstrip())
        text, self._buffer = self._buffer[:cut], self._buffer[cut:]
        return text, ""

    def _at_start(self) -> bool:
        opening, text = self._reasoning_tags[0], self._buffer.lstrip()
        if text.startswith(opening):
            self._buffer, self._skip_space, self._state = text.removeprefix(opening), True, self._in_reasoning
        elif opening.startswith(text) and not self._ended:
            return False
        else:
            self._state = self._at_content
        return True

    def _in_reasoning(self) -> bool:
        text, closed = self._until(self._reasoning_tags[1])
        self._delta.reasoning += text.rstrip() if self._ended else text
        if closed:
            self._state = self._at_content
        return bool(closed)

    def _end_reasoning(self) -> None:
        """Parse tool calls at the end of unclosed reasoning. Their text stays in the reasoning, which has been sent."""
        reasoning, call_format = self.message.reasoning + self._delta.reasoning, self._call_format
        if call_format and call_format.end and reasoning.endswith(call_format.end):
            for part in reasoning.split(call_format.start)[1:]:
                if not self.is_done:
                    self._parse_calls(call_format, part.rpartition(call_format.end)[0])

    def _at_content(self) -> bool:
        """If tool calls have no start tag, buffer an answer that opens with "{" to its end, since it may be a call."""
        if self._call_format and not self._call_format.start and self._buffer.lstrip()[:1] in "{":
            if not self._ended:
                return False
            if self._parse_calls(self._call_format, self._buffer):
                self._buffer = ""
        self._state = self._in_content
        return True

    def _in_content(self) -> bool:
        text, self._call_start = self._until(*(self._call_format.starts if self._call_format else ()))
        self._delta.content += text
        if self._call_start:
            self._state = self._in_call_list if self._call_format and self._call_format.is_list else self._in_call
        return bool(self._call_start)

    def _in_call(self) -> bool:
        """The closing tag may also occur inside a string argument, so try to parse up to each occurrence."""
        call_format, buffer = self._call_format, self._buffer
        assert call_format
        delimiter, at = call_format.end or call_format.start, -1
        while (at := buffer.find(delimiter, at + 1)) >= 0:
            if self._parse_calls(call_format, buffer[:at]):
                self._buffer, self._state = buffer[at + len(call_format.end) :], self._in_content
                return True
        if not self._ended:
            return False
        text, next_start, rest = buffer.partition(call_format.start)
        if not self._parse_calls(call_format, text):
            self._delta.content += self._call_start + text
        self._buffer, self._state = next_start + rest, self._in_content
        return True

    def _in_call_list(self) -> bool:
        """The calls end with their JSON, and any text after it is content. Models also repeat or close the tag."""
        call_format = self._call_format
        assert call_format
        if not self._ended:
            return False
        text, end = self._buffer.lstrip(), 0
        for tag in call_format.starts:
            text = text.removeprefix(tag).lstrip()
        with suppress(ValueError, RecursionError):
            end = json.JSONDecoder(strict=False).raw_decode(text)[1]
        if end and self._parse_calls(call_format, text[:end]):
            self._buffer = text[end:].lstrip().removeprefix("</tool_call>")
        else:
            self._delta.content += self._call_start
            self._skip_space = False
        self._state = self._in_content
        return True

    def _parse_calls(self, call_format: ToolCallFormat, text: str) -> bool:
        try:
            calls = call_format.parse(text, self._tools)
        except Exception:  # Malformed model output can make a parser raise anything.
            return False
        self._delta.calls += calls[: 1 if self._single_tool_call else None]
        return bool(calls)

    # gpt-oss answers in messages: a header with a channel and perhaps a recipient, <|message|>, a body, and <|end|>.

    def _in_header(self) -> bool:
        self._header, found, body = self._buffer.partition("<|message|>")
        if found:
            self._buffer, self._skip_space, self._state = body, False, self._in_message
        elif self._ended and "<|" not in self._buffer:  # The model wrote no header.
            self._delta.content += self._buffer
        return bool(found)

    def _in_message(self) -> bool:
        is_call = bool(self._call_format) and "to=functions." in self._header
        if is_call and not self._ended and "<|end|>" not in self._buffer:
            return False
        text, closed = self._until("<|end|>")
        if not (is_call and self._parse_calls(HARMONY, f"{self._header}<|message|>{text}")):
            if "<|channel|>analysis" in self._header and not is_call:
                self._delta.reasoning += text
            else:
                self._delta.content += text
        if closed:
            self._state = self._in_header
        return bool(closed)
