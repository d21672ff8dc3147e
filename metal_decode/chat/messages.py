"""Normalize OpenAI-style chat messages, and rewrite them for templates that support only some kinds of chat."""

import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from metal_decode.errors import InputError, first_line

Message = Mapping[str, Any]
Messages = list[dict[str, Any]]

MAX_NESTING = 128  # docs/chat.md states this limit.
_REMEDY = 'give a list of {"role": ..., "content": ...}'
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def _fields(value: Any) -> object:
    """Convert another library's message object to JSON data. A template reads attributes and keys alike."""
    return dict(value) if isinstance(value, Mapping) else getattr(value, "__dict__", None) or str(value)


def _require_shallow(data: Any, what: str) -> None:
    level = [data]
    for _ in range(MAX_NESTING + 1):
        containers = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        if not (level := [item for container in containers for item in container]):
            return
    raise InputError(f"{what} are nested more than {MAX_NESTING} levels deep; flatten them")


def as_data(value: object, what: str) -> Any:
    try:
        data = json.loads(json.dumps(value, default=_fields))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} are not plain data ({first_line(error)}); give what JSON can hold") from None
    _require_shallow(data, what)
    return data


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
        text = part.get("refusal" if kind == "refusal" else "text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise InputError(f"a message holds content of type {str(kind)[:40]} and no text; give only text")
        texts.append(text)
    return "\n".join(texts)


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError('a tool call has no name; give {"function": {"name": ..., "arguments": ...}}')
    arguments = function.get("arguments") or {}
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):  # A model wrote this call, and it stays in the history. Templates need a dict.
        arguments = {"arguments": function["arguments"]}
    _require_shallow(arguments, "a call's arguments")
    id_field = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return id_field | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(raw: Any, names: dict[str, str]) -> dict[str, Any]:
    """Normalize one message. `names` collects the function name of each tool call so far, by its id."""
    message = {key: value for key, value in raw.items() if value is not None} if isinstance(raw, dict) else {}
    role, calls = message.get("role"), message.pop("tool_calls", [])
    if not isinstance(role, str) or ("content" not in message and role not in ("assistant", "tool")):
        raise InputError(f"a chat message lacks its role or content; {_REMEDY}")
    if "function_call" in message or not isinstance(calls, list):
        raise InputError("a message's calls are not in tool_calls, as a list; put them there")
    message["content"] = _text(message.get("content") or message.pop("refusal", ""))
    if calls:
        message["tool_calls"] = list(map(_call, calls))
        names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"] if "id" in call}
    if name := names.get(str(message.get("tool_call_id"))):
        message.setdefault("name", name)
    if reasoning := next(filter(None, [message.pop(key, None) for key in _REASONING_KEYS]), None):
        message["reasoning_content"] = _text(reasoning)
        if not (calls and message["content"]):  # gpt-oss's template refuses this key beside both calls and content.
            message["thinking"] = message["reasoning_content"]
    return message


def normalized(messages: Sequence[Message]) -> Messages:
    """Validate the messages. Make each content a string and each call's arguments a dict, and drop null fields."""
    data, names = as_data(messages, "the chat messages"), dict[str, str]()
    if not isinstance(data, list) or not data:
        raise InputError(f"there are no chat messages; {_REMEDY}")
    return [_message(message, names) for message in data]


def with_calls_as_text(message: dict[str, Any], list_tag: str = "") -> dict[str, Any]:
    """Write each tool call as a line of JSON, or all of them as one JSON list after `list_tag`."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    calls = [f"{list_tag}[{', '.join(calls)}]"] if list_tag and calls else calls
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _merged(run: Messages, base: dict[str, Any]) -> dict[str, Any]:
    """Merge a run of messages into one, which has their texts on separate lines and the other fields of `base`."""
    return base | {"content": "\n".join(message["content"] or "" for message in run)} if run[1:] else base


def merge_into_user(messages: Messages, role: str, first: int = 0) -> Messages:
    """From index `first` on, merge each message of `role` into a neighbouring user message, or make it one.

    A system message after a tool's result goes into that result. As a user's turn it would make some templates drop
    the reasoning before it, and so change the cached prefix.
    """
    runs, follows_moved = list[Messages](), False
    for index, message in enumerate(messages):
        moved, last = index >= first and message["role"] == role, runs[-1][0]["role"] if runs else None
        if (moved and last in (role, "user", "tool")) or (follows_moved and message["role"] == last == "user"):
            runs[-1].append(message)
        else:
            runs.append([{"role": "user", "content": message["content"]} if moved else message])
        follows_moved = moved
    return [_merged(run, run[0]) for run in runs]


def one_call_each(messages: Messages) -> Messages:
    """Give each call a message of its own, followed by its result: the one with its id, or else the next one."""
    rewritten, rest = [], deque(messages)
    while rest:
        if "tool_calls" not in (message := rest.popleft()):
            rewritten.append(message)
            continue
        tool_results: OrderedDict[int, dict[str, Any]] = OrderedDict()
        by_id: defaultdict[str, deque[int]] = defaultdict(deque)
        while rest and rest[0]["role"] == "tool":
            by_id[str(rest[0].get("tool_call_id"))].append(len(tool_results))
            tool_results[len(tool_results)] = rest.popleft()
        for index, call in enumerate(message["tool_calls"]):
            rewritten.append(({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]})
            matching = by_id[str(call.get("id"))]
            while matching and matching[0] not in tool_results:
                matching.popleft()
            if tool_results:
                rewritten.append(tool_results.pop(matching[0] if matching else next(iter(tool_results))))
        rewritten += tool_results.values()
    return rewritten


def text_before_calls(messages: Messages, indices: Container[int]) -> Messages:
    """Move the text beside the calls of these messages into an assistant message of its own."""
    result = []
    for index, message in enumerate(messages):
        if index in indices and "tool_calls" in message and message["content"]:
            result.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        result.append(message)
    return result


def text_into_results(messages: Messages, indices: Container[int]) -> Messages:
    """Move the text beside the calls of these messages to the start of the first result."""
    result = list(messages)
    for index, (message, following) in enumerate(pairwise(messages)):
        if index in indices and "tool_calls" in message and following["role"] == "tool":
            result[index] = message | {"content": ""}
            result[index + 1] = following | {"content": f"{message['content']}\n{following['content']}"}
    return result


def alternating(messages: Messages) -> Messages:
    """Make roles alternate: start with the user, merge consecutive messages of one role, and drop empty answers."""
    runs: list[Messages] = []
    for message in messages:
        if message["role"] == "assistant" and not (message["content"] or "tool_calls" in message):
            continue
        last = runs[-1][-1] if runs else {"role": None}
        if message["role"] == "assistant" and last["role"] in ("system", None):
            runs.append([{"role": "user", "content": ""}])
        if message["role"] == last["role"] in ("user", "assistant") and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(run, run[-1]) for run in runs]


def answered_results(messages: Messages) -> Messages:
    """Put a short answer between a tool's result and a user's message, as when the user interrupts an agent."""
    result = messages[:1]
    for before, message in pairwise(messages):
        if (before["role"], message["role"]) == ("tool", "user"):
            result.append({"role": "assistant", "content": "..."})
        result.append(message)
    return result
