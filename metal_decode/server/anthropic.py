"""Anthropic's Messages API: turns its requests into chat requests, and an answer into its replies."""

import re
import secrets
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, field

from metal_decode.errors import ContextError
from metal_decode.runtime.scheduler import Update
from metal_decode.server.errors import ApiError
from metal_decode.server.fields import converted, note_ignored, parse_body, placeholder
from metal_decode.server.json_output import Object, named_event
from metal_decode.server.openai.requests import Body, ChatBody, Count, Defaults, Stops
from metal_decode.server.reply import ChatAnswer, Reply
from metal_decode.serving.input_processor import InputProcessor

_IGNORED_FIELDS = "cache_control", "context_management", "inference_geo", "speed"
_REFUSED_FIELDS = dict.fromkeys(("mcp_servers", "container"), "this server runs no tools; leave it out")
# Claude Code changes this line of the system prompt between requests, which would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_STOP_REASONS = {"length": "max_tokens", "context": "model_context_window_exceeded"}


class _Block(Struct):
    """A content block of any type."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Object = {}
    tool_use_id: str = ""
    tool_name: str = ""
    is_error: bool | None = None
    content: object = None
    source: object = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Object | None = None
    strict: bool | None = None

    @property
    def is_hosted(self) -> bool:
        return self.input_schema is None and self.type not in (None, "custom")


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Object


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _MessagesBody(Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Block] = ""
    stop_sequences: Stops = field(default_factory=list)
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # The beta's name for `output_config.format`.


def _text_of(block: _Block) -> str:
    if block.type == "text":
        return block.text
    if block.type == "tool_reference":
        return block.tool_name
    source = block.source if block.type == "document" and isinstance(block.source, dict) else {}
    if source.get("type") == "text":
        return str(source.get("data"))
    if block.type == "search_result" or source.get("type") == "content":
        blocks = _inner_blocks(source.get("content", block.content))
        return "\n".join(each.text if each.type == "text" else placeholder(each.type) for each in blocks)
    return placeholder(block.type)


def _inner_blocks(content: object) -> list[_Block]:
    return _blocks(content if isinstance(content, str) else converted(content or [], list[_Block], "messages"))


def _blocks(content: str | list[_Block]) -> list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else content


def _chat_messages(message: _Message) -> Iterator[Object]:
    """Tool results come in a user's message. Each becomes a message of its own, before the user's text."""
    texts, thoughts, calls, results = [], [], [], list[Object]()
    for block in _blocks(message.content):
        if block.type == "tool_result":
            content = ["Error:"] * bool(block.is_error) + [*map(_text_of, _inner_blocks(block.content))]
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        elif results and block.text.startswith("<system-reminder>"):
            # As a user's turn, Claude Code's note would make some templates drop the reasoning before it.
            results[-1]["content"].append(block.text)
        elif block.type == "tool_use":
            calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type != "redacted_thinking":
            texts.append(_text_of(block))
    yield from results
    if texts or not results:
        yield {"role": message.role, "content": texts, "tool_calls": calls, "reasoning_content": "\n".join(thoughts)}


def _chat_tools(tools: list[_Tool]) -> Iterator[Object]:
    for tool in tools:
        if tool.is_hosted:
            note_ignored("the hosted tool", tool.type)
        else:
            function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            yield {"type": "function", "function": function | {"strict": tool.strict}}


def _chat_body(data: bytes, processor: InputProcessor) -> ChatBody:
    body = parse_body(data, _MessagesBody, _IGNORED_FIELDS, _REFUSED_FIELDS)
    system = [text for block in _blocks(body.system) if (text := _BILLING_HEADER.sub("", _text_of(block)))]
    messages = [{"role": "system", "content": system}] if system else []
    choice, thinking, output = body.tool_choice, body.thinking, body.output_config.format or body.output_format
    named = {"type": "function", "function": {"name": choice.name}}
    if any(tool.is_hosted and tool.name == choice.name for tool in body.tools if choice.type == "tool"):
        raise ApiError(400, f"this server has no {choice.name[:40]} tool; choose one of your own", "tool_choice")
    effort, budget = body.output_config.effort, thinking.budget_tokens if thinking else None
    variables = {}
    if thinking and processor.template.uses("enable_thinking"):
        variables["enable_thinking"] = thinking.type != "disabled"
    elif thinking and thinking.type == "disabled":
        budget = 0
    return body.as_chat(
        messages=messages + [each for message in body.messages for each in _chat_messages(message)],
        tools=list(_chat_tools(body.tools)),
        tool_choice={"any": "required", "tool": named}.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        stop=body.stop_sequences or body.stop,
        response_format=output and {"type": "json_schema", "schema": output.schema},
        reasoning_effort=effort,
        reasoning_budget=budget,
        chat_template_kwargs=variables | body.chat_template_kwargs,
    )


def count_tokens(data: bytes, processor: InputProcessor, defaults: Defaults) -> Object:
    return {"input_tokens": processor.count_tokens(_chat_body(data, processor).chat(defaults, processor))}


def prepare(data: bytes, processor: InputProcessor, defaults: Defaults, model: str) -> tuple[Body, Reply]:
    body = _chat_body(data, processor)
    try:
        ((state, parser),) = body.generations(defaults, processor)
    except ContextError as error:  # Claude Code compacts a conversation when it reads these words.
        raise ContextError(f"prompt is too long: {error}") from None
    return body, _MessagesReply(model, ChatAnswer(state, parser), body.stop)


class _MessagesReply(Reply):
    def __init__(self, model: str, answer: ChatAnswer, stop_sequences: str | list[str]) -> None:
        self.choices, self._answer = [answer], answer
        self._stop_sequences = [stop_sequences] if isinstance(stop_sequences, str) else stop_sequences
        self._header = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._blocks: list[Object] = []
        self._open_type: str | None = None  # The type of the last block, while it may still grow.
        self._has_started = False

    def _usage(self) -> Object:
        state = self._answer.state
        return {
            "input_tokens": len(state.prompt_tokens) - state.cached_tokens,
            "cache_read_input_tokens": state.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._answer.count,
        }

    def _ending(self) -> Object:
        answer, detokenizer = self._answer, self._answer.state.config.detokenizer
        matched = detokenizer.stop_string if detokenizer else None
        if answer.ends_with_calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if matched in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        return {"stop_reason": _STOP_REASONS.get(answer.stop or "", "end_turn"), "stop_sequence": None}

    def _delta(self, kind: str, **fields: str) -> bytes:
        return named_event("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **fields})

    def _close_block(self) -> Iterator[bytes]:
        if self._open_type == "thinking":
            yield self._delta("signature_delta", signature="")
        if self._open_type:
            yield named_event("content_block_stop", index=len(self._blocks) - 1)
        self._open_type = None

    def _open_block(self, block: Object) -> Iterator[bytes]:
        yield from self._close_block()
        self._blocks.append(block)
        self._open_type = block["type"]
        yield named_event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def advance(self, index: int, update: Update) -> list[bytes]:
        delta, events = self._answer.parse(update), []
        if not self._has_started:  # Only now is the number of cached tokens known.
            self._has_started = True
            unfinished: Object = {"content": [], "stop_reason": None, "stop_sequence": None}
            events.append(named_event("message_start", message=self._header | unfinished | {"usage": self._usage()}))
        for kind, text, more in (("thinking", delta.reasoning, {"signature": ""}), ("text", delta.content, {})):
            if text:
                if self._open_type != kind:
                    events += self._open_block({"type": kind, kind: "", **more})
                self._blocks[-1][kind] += text
                events.append(self._delta(f"{kind}_delta", **{kind: text}))
        for call in delta.calls:
            events += self._open_block({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            self._blocks[-1]["input"] = Raw(call.arguments.encode())
            events += [self._delta("input_json_delta", partial_json=call.arguments), *self._close_block()]
        return events

    def keep_alive(self) -> bytes:
        return named_event("ping")

    def closing(self) -> Iterable[bytes]:
        yield from self._close_block()
        yield named_event("message_delta", delta=self._ending(), usage=self._usage())
        yield named_event("message_stop")

    def failure(self, error: ApiError) -> Iterable[bytes]:
        return [named_event("error", error=error.anthropic_body()["error"])]

    def full(self) -> Object:
        return self._header | {"content": self._blocks, **self._ending(), "usage": self._usage()}
