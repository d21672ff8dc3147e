"""Parse streamed output into reasoning, content and tool calls. No delimiter leaks, and no text is lost."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from metal_decode.chat.format import CHANNEL_NAME, ChatFormat
from metal_decode.chat.template import ChatPrompt
from metal_decode.chat.tool_formats import HARMONY, ToolCallFormat
from metal_decode.chat.tool_parsers import leading_bare_calls, may_open_bare_call
from metal_decode.chat.tools import Tool, ToolCall
from metal_decode.tokenizer.detokenizer import safe_length


@dataclass
class AssistantMessage:
    """A whole message, or one streamed delta of it."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    content_spans: list[tuple[int, int]] = field(default_factory=list, compare=False)  # A delta's, in the raw output.

    def to_openai(self) -> dict[str, Any]:
        parts = {"reasoning_content": self.reasoning, "tool_calls": [call.to_openai() for call in self.calls]}
        content = self.content or (None if self.calls else "")
        return {"role": "assistant", "content": content} | {key: value for key, value in parts.items() if value}


class OutputParser:
    """A state machine. Each state consumes what it can of the buffer, and returns whether parsing can continue."""

    def __init__(
        self,
        chat_format: ChatFormat,
        prompt: ChatPrompt,
        tools: Sequence[Tool],
        single_tool_call: bool = False,
        is_constrained: bool = False,
    ) -> None:
        """With `is_constrained`, a grammar checks the calls, so a form that it takes for text is not a call."""
        self.message = AssistantMessage()
        self._delta = AssistantMessage()
        self._reasoning_tags, self._tools, self._single_tool_call = chat_format.reasoning_tags, tools, single_tool_call
        self._call_format = chat_format.tool_calls if tools else None
        self._opening, self._is_constrained = chat_format.opening_mark, is_constrained
        # An answer may well mention <think>. The other families' tags are special tokens, and count wherever they are.
        self._marks = () if self._opening == "<think>" else (self._opening, self._reasoning_tags[1])
        self._buffer, self._ended = "", False
        self._n_read = self._text_at = 0  # The raw output's length, and where the last text of `_until` starts in it.
        self._call_at = 0  # Where `_call_start` starts in the raw output.
        self._follows_gap = False  # Whether a call or reasoning has come since the last content.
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
        self._buffer, self._ended, self._n_read = self._buffer + text, last, self._n_read + len(text)
        while self._buffer and not self.is_done and self._state():
            pass
        if last and not any(part.content.strip() or part.calls for part in (self.message, self._delta)):
            self._end_reasoning()
        ends_with_start_tag = last and self._state in (self._in_call, self._in_call_list)
        if ends_with_start_tag and not self.is_done:
            self._add_content(self._call_start, self._call_at)
        delta, self._delta = self._delta, AssistantMessage()
        self.message.reasoning += delta.reasoning
        self.message.content += delta.content
        self.message.calls += delta.calls
        return delta

    def _add_content(self, text: str, start: int) -> None:
        """`start` is the text's offset in the raw output."""
        if text:
            before = self._delta.content or self.message.content
            if self._follows_gap and before and not (before[-1].isspace() or text[0].isspace()):
                self._delta.content += "\n"
            self._delta.content += text
            self._delta.content_spans.append((start, start + len(text)))
            self._follows_gap = False

    def _until(self, *delimiters: str) -> tuple[str, str]:
        """Consume the text that is certainly before any delimiter. Return it, and any delimiter that was reached.

        White space before the delimiter counts as part of it.
        """
        if self._skip_space:
            self._buffer = self._buffer.lstrip()
            self._skip_space = not self._buffer
        self._text_at = self._n_read - len(self._buffer)
        if found := [delimiter for delimiter in delimiters if delimiter and delimiter in self._buffer]:
            text, delimiter, self._buffer = self._buffer.partition(min(found, key=self._buffer.index))
            self._skip_space = True
            return text.rstrip(), text[len(text.rstrip()) :] + delimiter
        is_final = self._ended or not any(delimiters)
        cut = len(self._buffer if is_final else self._buffer[: safe_length(self._buffer, delimiters)].rstrip())
        text, self._buffer = self._buffer[:cut], self._buffer[cut:]
        return text, ""

    def _at_start(self) -> bool:
        opening, text = self._opening, self._buffer.lstrip()
        if text.startswith(opening):
            self._buffer, self._skip_space, self._state = text.removeprefix(opening), True, self._at_reasoning
        elif opening.startswith(text) and not self._ended:
            return False
        else:
            self._state = self._at_content
        return True

    def _at_reasoning(self) -> bool:
        if self._opening != self._reasoning_tags[0]:
            if CHANNEL_NAME.startswith(self._buffer) and self._buffer != CHANNEL_NAME and not self._ended:
                return False
            self._buffer = self._buffer.removeprefix(CHANNEL_NAME)
        self._state = self._in_reasoning
        return True

    def _in_reasoning(self) -> bool:
        text, closed = self._until(self._reasoning_tags[1])
        self._delta.reasoning += text.rstrip() if self._ended else text
        if closed:
            self._state = self._at_content
        return bool(closed)

    def _end_reasoning(self) -> None:
        """Parse tool calls at the end of reasoning that nothing follows. Their text has been sent, so it stays."""
        reasoning, call_format = self.message.reasoning + self._delta.reasoning, self._call_format
        if not call_format or not call_format.end or self._is_constrained:
            return
        bodies: list[str] = []  # A call that more reasoning follows was only considered, so it does not count.
        while (reasoning := reasoning.rstrip()).endswith(call_format.end) and call_format.start in reasoning:
            reasoning, _, body = reasoning.removesuffix(call_format.end).rpartition(call_format.start)
            bodies.append(body)
        for body in reversed(bodies):
            if not self.is_done:
                self._parse_calls(call_format, body)

    def _at_content(self) -> bool:
        """If a tool call may have no start tag, buffer an answer that may be one to its end."""
        fmt = self._call_format
        may_be_bare = fmt and (not fmt.start or (fmt.may_omit_start and not self._is_constrained))
        if may_be_bare and may_open_bare_call(self._buffer, self._tools):
            if not self._ended:
                return False
            if not (self._is_constrained and self._buffer.lstrip().startswith("[")):
                calls, self._buffer = leading_bare_calls(self._buffer, self._tools)
                self._add_calls(calls)
                self._buffer = self._buffer.lstrip("; \n") if calls else self._buffer
        self._state = self._in_content
        return True

    def _in_content(self) -> bool:
        call_format = self._call_format
        starts = [*call_format.starts, "" if self._is_constrained else call_format.inner_start] if call_format else []
        text, delimiter = self._until(*starts, *self._marks)
        self._add_content(text, self._text_at)
        if delimiter.strip() in self._marks:
            self._follows_gap = True
            self._state = self._at_reasoning if delimiter.strip() == self._opening else self._in_content
        elif delimiter:
            self._call_start, self._call_at = delimiter, self._text_at + len(text)
            self._state = self._in_call_list if call_format and call_format.is_list else self._in_call
        return bool(delimiter)

    def _in_call(self) -> bool:
        """The closing tag may also occur inside a string argument, so try to parse up to each occurrence."""
        call_format, buffer = self._call_format, self._buffer
        assert call_format
        inner_start = call_format.inner_start if self._call_start.strip() == call_format.inner_start else ""
        delimiter, at = call_format.end or call_format.start, -1
        # If a proper call starts before this one has ended, this one is an example in the text.
        own_text = buffer.partition(call_format.start)[0] if inner_start else buffer
        while (at := own_text.find(delimiter, at + 1)) >= 0:
            if self._parse_calls(call_format, inner_start + buffer[:at], only_offered=bool(inner_start)):
                self._buffer, self._state = buffer[at + len(call_format.end) :], self._in_content
                return True
        if not self._ended:
            return False
        text, next_start, rest = buffer.partition(call_format.start)
        is_example = bool(inner_start and next_start)
        if is_example or not self._parse_calls(call_format, inner_start + text, only_offered=bool(inner_start)):
            self._add_content(self._call_start + (text.rstrip() if is_example else text), self._call_at)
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
            self._add_content(self._call_start, self._call_at)
            self._skip_space = False
        self._state = self._in_content
        return True

    def _parse_calls(self, call_format: ToolCallFormat, text: str, only_offered: bool = False) -> bool:
        try:
            calls = call_format.parse(text, self._tools)
        except Exception:  # Malformed model output can make a parser raise anything.
            return False
        if only_offered and not {call.name for call in calls} <= {tool.name for tool in self._tools}:
            return False
        self._add_calls(calls)
        return bool(calls)

    def _add_calls(self, calls: list[ToolCall]) -> None:
        self._delta.calls += calls[: 1 if self._single_tool_call else None]
        self._follows_gap |= bool(calls)

    # gpt-oss answers in messages: a header with a channel and perhaps a recipient, <|message|>, a body, and <|end|>.

    def _in_header(self) -> bool:
        self._header, found, body = self._buffer.partition("<|message|>")
        if found:
            self._buffer, self._skip_space, self._state = body, False, self._in_message
        elif self._ended and "<|" not in self._buffer:  # The model wrote no header.
            self._add_content(self._buffer, self._n_read - len(self._buffer))
        return bool(found)

    def _in_message(self) -> bool:
        match = re.search(r"to=([\w.-]+)", self._header)
        recipient = match[1] if match and match[1] not in ("user", "assistant") else ""
        is_function = recipient.startswith("functions.") or any(tool.name == recipient for tool in self._tools)
        is_call = bool(self._call_format) and is_function
        if is_call and not self._ended and "<|end|>" not in self._buffer:
            return False
        text, closed = self._until("<|end|>")
        if not (is_call and self._parse_calls(HARMONY, f"{self._header}<|message|>{text}")):
            # A message to a built-in tool, such as python, is no answer to the user.
            if ("<|channel|>analysis" in self._header and not is_call) or (recipient and not is_function):
                self._delta.reasoning += text
            else:
                self._add_content(text, self._text_at)
        if closed:
            self._state, self._follows_gap = self._in_header, True
        return bool(closed)
