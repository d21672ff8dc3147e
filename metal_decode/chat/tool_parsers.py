"""How each family writes a tool call: to parse one, and to force one."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from metal_decode.chat.tools import Tool, ToolCall
from metal_decode.errors import InputError
from metal_decode.grammar.builder import SPACE, GrammarBuilder, Schema, either, literal

_QUOTE = '<|"|>'
_PLAIN_STRING = {"type", "description", "title", "default", "examples", "anyOf", "$ref"}


@dataclass(frozen=True)
class ToolCallFormat:
    name: str
    template_markers: tuple[str, ...]  # A template that holds all of these uses it.
    start: str  # Empty where the call is the whole answer,
    end: str  # and where it ends with the next call or the answer.
    parse: Callable[[str, Sequence[Tool]], list[ToolCall]]  # What lies between them. It may raise anything.
    grammar: Callable[[GrammarBuilder, Tool], str]  # Of the same.
    special_tokens: tuple[str, ...] = ()  # Others that may be control tokens.
    parallel_calls: bool = True  # Whether an answer may hold several.


def _arguments(rules: GrammarBuilder, tool: Tool) -> str:
    return rules.json({"type": "object"} | tool.parameters, tool.strict)


def _json_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    data = json.loads(text, strict=False)
    return [ToolCall.of(data["name"], data.get("arguments", data.get("parameters")) or {})]


def _bare_json_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Nothing else tells it from an answer in JSON, so it must name a tool."""
    decoder, calls, rest = json.JSONDecoder(strict=False), [], text.strip()
    while rest:
        end = decoder.raw_decode(rest)[1]
        calls += _json_call(rest[:end], tools)
        rest = rest[end:].lstrip("; \n")
    return calls * all(call.name in {tool.name for tool in tools} for call in calls)


def _json_grammar(key: str, before: str = "", after: str = "") -> Callable[[GrammarBuilder, Tool], str]:
    def grammar(rules: GrammarBuilder, tool: Tool) -> str:
        words = ("{", '"name":', json.dumps(tool.name), ",", f'"{key}":')
        opening = f" {SPACE} ".join(map(literal, words))
        return f'{SPACE} {literal(before)} {opening} {SPACE} {_arguments(rules, tool)} "}}" {literal(after)} {SPACE}'

    return grammar


def _mistral_list(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    from mlx_lm.tool_parsers import mistral

    found = mistral.parse_tool_call(text)
    return [ToolCall.of(call["name"], call["arguments"]) for call in (found if isinstance(found, list) else [found])]


def _mistral_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """mlx-lm's parser takes a call's id, or what follows a dot, for its name."""
    header, found, arguments = text.partition("[ARGS]")
    return [ToolCall.of(header.partition("[CALL_ID]")[0].strip(), arguments)] if found else _mistral_list(text, tools)


def _mistral_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    return f'{literal(tool.name)} ("[CALL_ID]" /[A-Za-z0-9]{{9}}/)? "[ARGS]" {_arguments(rules, tool)}'


def _gemma_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """JSON, but for bare keys and its own quotes. mlx-lm's parser takes no space, dot or hyphen."""
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    parts = (brace + rest).split(_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (
        re.sub(r"(?<=[{,])([^{}\[\],:\"]+):", lambda key: f"{json.dumps(key[1].strip())}:", part) for part in parts[::2]
    )
    return [ToolCall.of(name, "".join(parts))]


def _gemma_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    """The required arguments, then any others, each of its outer type."""
    if tool.strict:
        raise InputError(f"Gemma's calls are not JSON, so the tool {tool.name} cannot be strict; leave that out")
    string = f"{literal(_QUOTE)} {rules.until(_QUOTE)}"
    scalars = {kind: rules.json({"type": kind}) for kind in ("integer", "number", "boolean", "null")}
    value, key = rules.next_name(), "/[A-Za-z0-9_]+:/"
    kinds = scalars | {
        "string": string,
        "array": f'"[" ({value} ("," {value})*)? "]"',
        "object": f'"{{" ({key} {value} ("," {key} {value})*)? "}}"',
    }
    rules.rule(" | ".join(kinds.values()))

    def argument(name: str, schema: Schema) -> str:
        typed = (kinds.get(str(each.get("type")), value) for each in _choices(schema, tool.parameters))
        return f"{literal(name + ':')} {either(_words(schema, _QUOTE) or typed)}"

    needed = tool.parameters.get("required", [])
    first = ' "," '.join(argument(*each) for each in tool.properties.items() if each[0] in needed)
    others = [argument(*each) for each in tool.properties.items() if each[0] not in needed]
    more = f'("," {either(others)}){{0,{len(others)}}}' if others else ""
    listed = f"{first} {more}" if first or not others else f"({either(others)} {more})?"
    return f'{literal(f"call:{tool.name}{{")} {listed} "}}"'


def _choices(schema: Schema, root: Schema, depth: int = 8) -> list[Schema]:
    """What a value may be, each with at most one type."""
    if depth and isinstance(reference := schema.get("$ref"), str):
        with suppress(KeyError, TypeError):
            table, name = reference.removeprefix("#/").partition("/")[::2]
            return _choices({**root[table][name]}, root, depth // 2)
    if depth and isinstance(listed := schema.get("anyOf") or schema.get("oneOf"), list):
        return [each for one in listed[:8] if isinstance(one, dict) for each in _choices(one, root, depth // 2)] or [{}]
    kinds = schema.get("type")
    return [schema | {"type": kind} for kind in kinds[:8]] if kinds and isinstance(kinds, list) else [schema]


def _words(schema: Schema, quote: str = "") -> list[str]:
    """Literals, if it lists the strings that it may be."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(listed, list) and all(word and isinstance(word, str) for word in listed):
        return [literal(f"{quote}{word}{quote}") for word in listed]
    return []


def _xml_value(text: str, choices: list[Schema]) -> object:
    """mlx-lm's parser reads no unions or references, and takes the string "null" for nothing."""
    kinds = {"string" if _words(each) else str(each.get("type")) for each in choices}
    if "string" in kinds and not ("null" in kinds and text in ("null", "None")):
        return text
    with suppress(ValueError):
        return json.loads(text, strict=False)
    with suppress(ValueError, SyntaxError):  # The template itself writes True and None.
        return ast.literal_eval(text) if text in ("True", "False", "None") or text[:1] in "[{" else text
    return text


def _xml_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    if not (found := re.fullmatch(r"\s*<function=([^>\s]+)>(.*)</function>\s*", text, re.DOTALL)):
        return []
    tool = next((tool for tool in tools if tool.name == found[1]), Tool("", {}, False, {}))
    *parts, rest = re.split(r"\n?</parameter>(?=\s*(?:<parameter=|\Z))", found[2])
    arguments = {}
    for part in parts:
        if not (named := re.fullmatch(r"\s*<parameter=([^>]+)>\n?(.*)", part, re.DOTALL)):
            return []
        arguments[named[1]] = _xml_value(named[2], _choices(tool.properties.get(named[1], {}), tool.parameters))
    return [] if rest.strip() else [ToolCall.of(found[1], arguments)]


def _xml_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    end, shared = (
        "\n</parameter>",
        {key: tool.parameters[key] for key in tool.parameters.keys() & {"$defs", "definitions"}},
    )

    def value(name: str, schema: Schema) -> str:
        if words := _words(schema):
            return f"{either(words)} {literal(end)}"
        if schema.get("type") != "string":
            return f"{rules.json(schema | shared, tool.strict)} {literal(end)}"
        if tool.strict and (limits := schema.keys() - _PLAIN_STRING):
            raise InputError(
                f"this model's calls are not JSON, so {name[:64]} cannot be held to its {min(limits)[:40]}; "
                f"leave that out, or do not make the tool {tool.name} strict"
            )
        return rules.until(end)

    parts = [literal(f"\n<function={tool.name}>\n")]
    for name, schema in tool.properties.items():
        values = either(value(name, each) for each in _choices(schema, tool.parameters))
        opening, optional = literal(f"<parameter={name}>\n"), name not in tool.parameters.get("required", [])
        parts.append(f'({opening} {values} "\\n"){"?" * optional}')
    return " ".join([*parts, literal("</function>\n")])


def _harmony_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    header, _, body = text.partition("<|message|>")
    found = re.search(r"to=functions\.([\w.-]+)", header)
    return [ToolCall.of(found[1], json.loads(body.strip() or "{}", strict=False))] if found else []


def _harmony_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    header = literal(f"<|channel|>commentary to=functions.{tool.name}")
    return f'{header} (" "? "<|constrain|>json" | " json")? "<|message|>" {_arguments(rules, tool)}'


HARMONY = ToolCallFormat(
    "gpt-oss", ("<|channel|>", "<|message|>"), "", "", _harmony_call, _harmony_grammar, parallel_calls=False
)
# The first that fits counts.
FORMATS = (
    HARMONY,
    ToolCallFormat(
        "Gemma 4", ("<|tool_call>",), "<|tool_call>", "<tool_call|>", _gemma_call, _gemma_grammar, (_QUOTE,)
    ),
    ToolCallFormat("Qwen 3.5", ("<tool_call>", "<function="), "<tool_call>", "</tool_call>", _xml_call, _xml_grammar),
    ToolCallFormat("Hermes", ("<tool_call>",), "<tool_call>", "</tool_call>", _json_call, _json_grammar("arguments")),
    ToolCallFormat(
        "Mistral",
        ("[TOOL_CALLS]", "[ARGS]"),
        "[TOOL_CALLS]",
        "",
        _mistral_call,
        _mistral_grammar,
        ("[ARGS]", "[CALL_ID]"),
    ),
    ToolCallFormat(
        "Mistral",
        ("[TOOL_CALLS]",),
        "[TOOL_CALLS]",
        "",
        _mistral_call,
        _json_grammar("arguments", "[", "]"),
        parallel_calls=False,
    ),
    ToolCallFormat(
        "Llama 3",
        ("<|start_header_id|>", "ipython"),
        "",
        "",
        _bare_json_call,
        _json_grammar("parameters"),
        parallel_calls=False,
    ),
)
