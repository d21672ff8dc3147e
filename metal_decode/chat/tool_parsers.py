"""Parses the text of a tool call, in each family's format."""

import ast
import json
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, cast

from metal_decode.chat.tool_schemas import alternatives, enum_values, is_string_enum
from metal_decode.chat.tools import Tool, ToolCall
from metal_decode.grammar.schemas import Schema

GEMMA_QUOTE = '<|"|>'  # Gemma 4 puts this token around strings.
_BARE_KEY = re.compile(r"(?<=[{,])([^{}\[\],:\"]+):")
_PYTHON_VALUE = re.compile(r"\b(None|True|False)(?=\s*[,}\]])")
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>]+)>\n?(.*)", re.DOTALL)
_STRING_KEYS = {"pattern", "format", "minLength", "maxLength"}
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}  # Templates write these in earlier calls.


def _call_of(data: dict[str, Any]) -> ToolCall:
    return ToolCall.of(data["name"], data.get("arguments", data.get("parameters")) or {})


def json_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    return [_call_of(json.loads(text, strict=False))]


def json_list_of_calls(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    data = json.loads(text, strict=False)
    return [_call_of(item) for item in (data if isinstance(data, list) else [data])]


def may_open_bare_call(text: str, tools: Sequence[Tool]) -> bool:
    """Whether an answer that starts with `text` may still turn out to be a call that has no tags."""
    text = text.lstrip()
    openings = ["{", *(f"[{tool.name}(" for tool in tools)]
    return any(text.startswith(opening) or opening.startswith(text) for opening in openings)


def _python_calls(text: str) -> list[ToolCall]:
    """Parse Llama 3.2's form, [name(key=value), ...]."""
    calls = []
    for node in cast(ast.List, ast.parse(text, mode="eval").body).elts:
        if not isinstance(node, ast.Call) or node.args:
            return []
        values = {keyword.arg: _python_value(ast.unparse(keyword.value)) for keyword in node.keywords}
        calls.append(ToolCall.of(ast.unparse(node.func), values))
    return calls


def _python_value(text: str) -> object:
    return json.loads(text) if text in _PYTHON_WORDS.values() else ast.literal_eval(text)


def leading_bare_calls(text: str, tools: Sequence[Tool]) -> tuple[list[ToolCall], str]:
    """Return the calls without tags at the start of `text`, and the text after them.

    Only the name of an offered tool, beside its parameters, tells such a call from an answer in JSON.
    """
    calls, rest, names = list[ToolCall](), text, {tool.name for tool in tools}
    while start := rest.lstrip("; \n"):
        found: list[ToolCall] = []
        for end in (match.end() for match in islice(re.finditer(r"\)\s*\]", start), 64)) if start[0] == "[" else [0]:
            with suppress(Exception):  # Malformed model output can make a parser raise anything.
                if not end:
                    data, end = json.JSONDecoder(strict=False).raw_decode(start)
                    found = [_call_of(data)] if data.keys() & {"parameters", "arguments"} else []
                else:
                    found = _python_calls(start[:end])
                break
        if not found or not {call.name for call in found} <= names:
            break
        calls, rest = calls + found, start[end:]
    return calls, rest


def bare_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    return leading_bare_calls(text, tools)[0]


def function_tag_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    name, _, arguments = text.partition(">")
    return [ToolCall.of(name, json.loads(arguments.strip() or "{}", strict=False))]


def mistral_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Parse name[ARGS]{...} ourselves: mlx-lm's parser mistakes a call's id, or the text after a dot, for the name."""
    header, found, arguments = text.partition("[ARGS]")
    if found:
        return [ToolCall.of(header.partition("[CALL_ID]")[0].strip(), arguments)]
    from mlx_lm.tool_parsers import mistral

    parsed = mistral.parse_tool_call(text)
    return [ToolCall.of(call["name"], call["arguments"]) for call in (parsed if isinstance(parsed, list) else [parsed])]


def gemma_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Parse JSON with bare keys and Gemma's quote token. mlx-lm's parser accepts no space, dot or hyphen in names."""
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    parts = (brace + rest).split(GEMMA_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (_BARE_KEY.sub(lambda key: f"{json.dumps(key[1].strip())}:", part) for part in parts[::2])
    parts[::2] = (_PYTHON_VALUE.sub(lambda word: _PYTHON_WORDS[word[1]], part) for part in parts[::2])
    return [ToolCall.of(name, "".join(parts))]


def _xml_value(text: str, choices: list[Schema]) -> object:
    """Convert a parameter's text. mlx-lm's parser ignores unions and references, and reads a string "null" as None."""
    if any(text in values for values in map(enum_values, choices)):
        return text
    kinds = {str(c.get("type", "string" if c.keys() & _STRING_KEYS or is_string_enum(c) else None)) for c in choices}
    if "string" in kinds and not ("null" in kinds and text in ("null", "None")):
        return text
    with suppress(ValueError):
        return json.loads(text, strict=False)
    with suppress(ValueError, SyntaxError):  # The template itself writes True and None.
        return ast.literal_eval(text) if text in ("True", "False", "None") or text[:1] in "[{" else text
    return text


def _xml_arguments(body: str, tool: Tool) -> dict[str, str] | None:
    *parts, rest = re.split(r"\n?</parameter>(?=\s*(?:<parameter=|\Z))", body)
    pending, texts = deque([*parts, rest.removesuffix("\n")] if rest.strip() else parts), dict[str, str]()
    closed = {param[1] for part in pending if (param := _XML_PARAMETER.fullmatch(part))}
    while pending:
        if not (param := _XML_PARAMETER.fullmatch(pending.popleft())):
            return None
        # A value may quote a tag. But if the call otherwise lacks the tag's argument, this value was not closed.
        missing, text = tool.properties.keys() - closed - texts.keys() - {param[1]}, param[2]
        if following := next((tag for tag in re.finditer(r"\n?<parameter=([^>]+)>", text) if tag[1] in missing), None):
            pending.appendleft(text[following.start() :])
            text = text[: following.start()]
        texts[param[1]] = text
    return texts


def xml_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    calls = []
    for part in re.split(r"(?<=>\n</function>)\s*(?=<function=)", text):
        if not (function := re.fullmatch(r"\s*<function=([^>\s]+)>(.*)</function>\s*", part, re.DOTALL)):
            return []
        tool = next((tool for tool in tools if tool.name == function[1]), Tool("", {}, False, {}))
        if (texts := _xml_arguments(function[2], tool)) is None:
            return []
        choices = {name: alternatives(tool.properties.get(name, {}), tool.parameters) for name in texts}
        calls.append(ToolCall.of(function[1], {name: _xml_value(texts[name], choices[name]) for name in texts}))
    return calls


def harmony_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    header, _, body = text.partition("<|message|>")
    recipient = re.search(r"to=(?:functions\.)?([\w.-]+)", header)
    return [ToolCall.of(recipient[1], json.loads(body.strip() or "{}", strict=False))] if recipient else []
