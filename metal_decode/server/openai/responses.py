"""OpenAI's Responses API: turns its requests into chat requests, and an answer into its replies. Nothing is stored."""

import json
import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Literal, NamedTuple

from msgspec import Struct, field
from starlette.responses import Response

from metal_decode.chat.tools import ToolCall
from metal_decode.errors import ContextError
from metal_decode.runtime.scheduler import Update
from metal_decode.server.errors import ApiError
from metal_decode.server.fields import converted, note_ignored, parse_body, placeholder
from metal_decode.server.json_output import STREAM_HEADERS, Object, named_event
from metal_decode.server.openai.requests import Body, Count, Defaults
from metal_decode.server.reply import ChatAnswer, Reply
from metal_decode.serving.input_processor import InputProcessor

NOT_STORED = "this server stores no responses; send the whole conversation in input"
_IGNORED_FIELDS = "client_metadata", "prompt_cache_options", "truncation", "max_tool_calls"
_REFUSED_FIELDS = dict.fromkeys(("previous_response_id", "conversation", "prompt", "background"), NOT_STORED)
_REFUSED_FIELDS["top_logprobs"] = "this route gives no log-probabilities; use /v1/chat/completions"
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Item(Struct):
    """An input item of any type."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: object = ""
    input: object = ""
    output: object = ""


class _Tool(Struct):
    """A tool of any type, or the tool that `tool_choice` names."""

    type: str
    name: str = ""
    namespace: str | None = None
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None
    format: Object | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list["_Tool"] = []


class _Reasoning(Struct):
    effort: str | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Object | None = None


class _Text(Struct):
    format: _Format | None = None


class _ResponsesBody(Body, kw_only=True):
    input: str | list[_Item]
    instructions: str = ""
    max_output_tokens: Count | None = None
    tools: list[Object] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Object = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    text: _Text = field(default_factory=_Text)
    include: list[str] = field(default_factory=list)


def _flat_name(namespace: str | None, name: str) -> str:
    """The name under which the model sees a tool of a namespace."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _texts(content: str | list[_Part] | None) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = ((part.refusal if part.text is None else part.text, part.type) for part in content or ())
    return [placeholder(kind) if text is None else text for text, kind in texts]


def _chat_messages(items: list[_Item]) -> list[Object]:
    """Neighbouring reasoning, message and call items are one turn of the assistant."""
    messages: list[Object] = []

    def add_to_turn(key: str, values: list[str] | list[Object]) -> None:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []})
        messages[-1][key] += values

    for item in items:
        if item.type == "item_reference" or (item.type == "message" and not item.role and item.content is None):
            raise ApiError(400, f"an item refers to an earlier one, but {NOT_STORED}", "input")
        if item.type == "message" and item.role == "assistant":
            add_to_turn("content", _texts(item.content))
        elif item.type == "message":
            messages.append({"role": item.role, "content": _texts(item.content)})
        elif item.type == "reasoning":
            add_to_turn("reasoning_content", _texts(item.content or item.summary))
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            function = {"name": _flat_name(item.namespace, item.name or ""), "arguments": arguments}
            add_to_turn("tool_calls", [{"id": item.call_id, "function": function}])
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            output = item.output if isinstance(item.output, str) else converted(item.output, list[_Part], "input")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _texts(output)})
        else:
            note_ignored("an input item of the type", item.type)
    if messages and messages[-1]["role"] == "assistant":  # This API never continues a message, so open a new turn.
        messages.append({"role": "assistant", "content": ""})
    return messages


class _Offered(NamedTuple):
    tool: _Tool
    namespace: str | None

    @property
    def name(self) -> str:
        return _flat_name(self.namespace, self.tool.name)

    def as_function(self) -> Object:
        """A custom tool takes free text. The model sees it as a function of one string, and reads any grammar."""
        tool = self.tool
        function = {"description": tool.description, "parameters": tool.parameters, "strict": tool.strict}
        if tool.type == "custom":
            grammar = (tool.format or {}).get("definition")
            parts = tool.description, grammar and f"The input follows this grammar:\n{grammar}"
            function = {"description": "\n\n".join(filter(None, parts)), "parameters": _CUSTOM_PARAMETERS}
        return {"type": "function", "function": {"name": self.name, **function}}


def _offered(tools: list[_Tool], namespace: str | None = None) -> Iterator[_Offered]:
    for tool in tools:
        if tool.type == "namespace":
            yield from _offered(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            yield _Offered(tool, namespace)
        else:
            note_ignored("the hosted tool", tool.type)


def _tool_choice(choice: str | Object) -> str | Object:
    def named(tool: _Tool) -> Object:
        if tool.type not in ("function", "custom"):
            raise ApiError(400, f"this server has no {tool.type[:40]} tool; choose a function", "tool_choice")
        return {"type": "function", "function": {"name": _flat_name(tool.namespace, tool.name)}}

    if isinstance(choice, str):
        return choice
    if (tool := converted(choice, _Tool, "tool_choice")).type == "allowed_tools":
        return {"type": "allowed_tools", "allowed_tools": {"mode": tool.mode, "tools": [*map(named, tool.tools)]}}
    return named(tool)


def prepare(data: bytes, processor: InputProcessor, defaults: Defaults, model: str) -> tuple[Body, Reply]:
    body = parse_body(data, _ResponsesBody, _IGNORED_FIELDS, _REFUSED_FIELDS)
    if "message.output_text.logprobs" in body.include:
        raise ApiError(400, _REFUSED_FIELDS["top_logprobs"], "include")
    items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    tools, output = list(_offered(converted(body.tools, list[_Tool], "tools"))), body.text.format
    chat = body.as_chat(
        messages=system + _chat_messages(items),
        tools=[tool.as_function() for tool in tools],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        max_completion_tokens=body.max_output_tokens,
        response_format=output and {"type": output.type, "schema": output.schema},
        reasoning_effort=body.reasoning.effort,
    )
    envelope = _Envelope(model, body)
    try:
        ((state, parser),) = chat.generations(defaults, processor)
    except ContextError as error:
        if body.stream:
            raise _StreamedError(ApiError.of(error), envelope) from None
        raise
    return body, _ResponsesReply(envelope, ChatAnswer(state, parser), {tool.name: tool for tool in tools})


class _Envelope:
    """The response object around the output items, and the numbering of events."""

    def __init__(self, model: str, body: _ResponsesBody) -> None:
        echoed = "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens", "temperature", "top_p"
        self._fields = {"id": f"resp_{secrets.token_hex(16)}", "object": "response", "created_at": int(time.time())}
        self._fields |= {"model": model, "instructions": body.instructions or None, "store": False}
        self._fields |= {name: getattr(body, name) for name in echoed}
        self._numbers = count()

    def response(self, status: str, **fields: object) -> Object:
        blank: Object = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return self._fields | blank | {"status": status, **fields}

    def event(self, kind: str, /, **fields: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def progress(self, kind: str) -> bytes:
        return self.event(kind, response=self.response("in_progress"))

    def failed(self, error: ApiError) -> bytes:
        details = {"code": error.code or "server_error", "message": error.message}
        return self.event("failed", response=self.response("failed", error=details))


class _StreamedError(ApiError):
    """Codex compacts a conversation only if the overflow comes as the event `response.failed`."""

    def __init__(self, error: ApiError, envelope: _Envelope) -> None:
        super().__init__(error.status, str(error), error.param, error.code)
        self._envelope = envelope

    def response(self, path: str = "") -> Response:
        return Response(self._envelope.progress("created") + self._envelope.failed(self), headers=STREAM_HEADERS)


class _ResponsesReply(Reply):
    def __init__(self, envelope: _Envelope, answer: ChatAnswer, tools: dict[str, _Offered]) -> None:
        self.choices, self._answer, self._envelope, self._tools = [answer], answer, envelope, tools
        self._items: list[Object] = []
        self._open_part: Object | None = None  # The text part of the last item, while it may still grow.

    def _item_event(self, kind: str) -> bytes:
        return self._envelope.event(f"output_item.{kind}", output_index=len(self._items) - 1, item=self._items[-1])

    def _inner_event(self, kind: str, /, **fields: object) -> bytes:
        return self._envelope.event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _text_event(self, kind: str, **fields: object) -> bytes:
        assert self._open_part
        part_type = self._open_part["type"]
        fields |= {"logprobs": []} if part_type == "output_text" else {}
        return self._inner_event(f"{part_type}.{kind}", content_index=0, **fields)

    def _close_text(self, status: str = "completed") -> Iterator[bytes]:
        if part := self._open_part:
            yield self._text_event("done", text=part["text"])
            yield self._inner_event("content_part.done", content_index=0, part=part)
            self._items[-1] |= {"content": [part], "status": status}
            self._open_part = None
            yield self._item_event("done")

    def _add_text(self, part_type: str, text: str) -> Iterator[bytes]:
        if not self._open_part or self._open_part["type"] != part_type:
            yield from self._close_text()
            is_message = part_type == "output_text"
            own = {"type": "message", "role": "assistant"} if is_message else {"type": "reasoning", "summary": []}
            item_id = f"{'msg' if is_message else 'rs'}_{secrets.token_hex(16)}"
            self._items.append({"id": item_id, **own, "content": [], "status": "in_progress"})
            self._open_part = {"type": part_type, "text": ""} | ({"annotations": []} if is_message else {})
            yield self._item_event("added")
            yield self._inner_event("content_part.added", content_index=0, part=self._open_part)
        self._open_part["text"] += text
        yield self._text_event("delta", delta=text)

    def _add_call(self, call: ToolCall) -> Iterator[bytes]:
        yield from self._close_text()
        offered = self._tools.get(call.name) or _Offered(_Tool("function", call.name), None)
        kind, prefix, key, value = "function_call", "fc", "arguments", call.arguments
        if offered.tool.type == "custom":
            text = json.loads(call.arguments).get("input")
            kind, prefix, key, value = "custom_tool_call", "ctc", "input", text if isinstance(text, str) else value
        item = {"id": f"{prefix}_{secrets.token_hex(16)}", "type": kind, "call_id": call.id, "name": offered.tool.name}
        item |= {"namespace": offered.namespace} if offered.namespace else {}
        self._items.append(item | {key: "", "status": "in_progress"})
        yield self._item_event("added")
        yield self._inner_event(f"{kind}_{key}.delta", delta=value)
        yield self._inner_event(f"{kind}_{key}.done", name=offered.tool.name, **{key: value})
        self._items[-1] |= {key: value, "status": "completed"}
        yield self._item_event("done")

    @property
    def _status(self) -> str:
        return "incomplete" if self._answer.stop in ("length", "context") else "completed"

    def opening(self) -> Iterable[bytes]:
        return [self._envelope.progress("created"), self.keep_alive()]

    def advance(self, index: int, update: Update) -> list[bytes]:
        delta, events = self._answer.parse(update), list[bytes]()
        for part_type, text in (("reasoning_text", delta.reasoning), ("output_text", delta.content)):
            events += self._add_text(part_type, text) if text else ()
        for call in delta.calls:
            events += self._add_call(call)
        return [*events, *self._close_text(self._status)] if self._answer.stop else events

    def keep_alive(self) -> bytes:
        return self._envelope.progress("in_progress")

    def closing(self) -> Iterable[bytes]:
        if self._answer.stop == "context":  # After `response.incomplete`, Codex would retry and not compact.
            message = "the answer exceeds the available context size; shorten the input"
            return self.failure(ApiError.of(ContextError(message)))
        return [self._envelope.event(self._status, response=self.full())]

    def failure(self, error: ApiError) -> Iterable[bytes]:
        return [self._envelope.failed(error)]

    def full(self) -> Object:
        state, n_output = self._answer.state, self._answer.count
        detokenizer = state.config.detokenizer
        usage = {
            "input_tokens": len(state.prompt_tokens),
            "input_tokens_details": {"cached_tokens": state.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": n_output,
            "output_tokens_details": {"reasoning_tokens": detokenizer.n_reasoning_tokens if detokenizer else 0},
            "total_tokens": len(state.prompt_tokens) + n_output,
        }
        details = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return self._envelope.response(self._status, output=self._items, usage=usage, incomplete_details=details)
