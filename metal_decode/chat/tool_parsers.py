"""Each family's tool-call format: a parser, and a grammar for constrained decoding."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from metal_decode.chat.tools import Tool, ToolCall
from metal_decode.errors import InputError
from metal_decode.grammar.builder import SPACE, GrammarBuilder, Schema, either, literal, resolve_ref

_QUOTE = '<|"|>'  # Gemma 4 puts this token around strings.
_BARE_KEY = re.compile(r"(?<=[{,])([^{}\[\],:\"]+):")
_PLAIN_STRING_KEYS = {"type", "description", "title", "default", "examples", "anyOf", "$ref"}


@dataclass(frozen=True)
class ToolCallFormat:
    name: str
    template_markers: tuple[str, ...]  # A template that contains all of these uses this format.
    start: str  # The tag before a call. Empty if the call is the whole answer.
    end: str  # The tag after a call. Empty if a call runs to the next one, or to the end of the answer.
    parse: Callable[[str, Sequence[Tool]], list[ToolCall]]  # Parses the text between the tags. It may raise anything.
    grammar: Callable[[GrammarBuilder, Tool], str]  # Builds the grammar of the text between the tags.
    special_tokens: tuple[str, ...] = ()  # Delimiters inside a call that may be control tokens.
    parallel_calls: bool = True  # Whether an answer may hold several calls.
    is_list: bool = False  # Whether one start tag opens a JSON list of calls. `grammar` is then for one item.
    other_starts: tuple[str, ...] = ()  # Tags that some models of the family write in place of `start`.

    @property
    def starts(self) -> tuple[str, ...]:
        return self.start, *self.other_starts


def _arguments(rules: GrammarBuilder, tool: Tool) -> str:
    return rules.json({"type": "object"} | tool.parameters, tool.strict)


def _call_of(data: dict[str, Any]) -> ToolCall:
    return ToolCall.of(data["name"], data.get("arguments", data.get("parameters")) or {})


def _json_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    return [_call_of(json.loads(text, strict=False))]


def _json_list_of_calls(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    data = json.loads(text, strict=False)
    return [_call_of(item) for item in (data if isinstance(data, list) else [data])]


def _bare_json_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Parse calls that have no tags. Only the name of an offered tool tells them from an answer in JSON."""
    decoder, calls, rest = json.JSONDecoder(strict=False), [], text.strip()
    while rest:
        end = decoder.raw_decode(rest)[1]
        calls += _json_call(rest[:end], tools)
        rest = rest[end:].lstrip("; \n")
    return calls if {call.name for call in calls} <= {tool.name for tool in tools} else []


def _json_grammar(rules: GrammarBuilder, tool: Tool, key: str = "arguments") -> str:
    opening = f" {SPACE} ".join(map(literal, ("{", '"name":', json.dumps(tool.name), ",", f'"{key}":')))
    return f'{SPACE} {opening} {SPACE} {_arguments(rules, tool)} "}}" {SPACE}'


def _mistral_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Parse name[ARGS]{...} ourselves: mlx-lm's parser mistakes a call's id, or the text after a dot, for the name."""
    header, found, arguments = text.partition("[ARGS]")
    if found:
        return [ToolCall.of(header.partition("[CALL_ID]")[0].strip(), arguments)]
    from mlx_lm.tool_parsers import mistral

    parsed = mistral.parse_tool_call(text)
    return [ToolCall.of(call["name"], call["arguments"]) for call in (parsed if isinstance(parsed, list) else [parsed])]


def _mistral_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    return f'{literal(tool.name)} ("[CALL_ID]" /[A-Za-z0-9]{{9}}/)? "[ARGS]" {_arguments(rules, tool)}'


def _gemma_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Parse JSON with bare keys and Gemma's quote token. mlx-lm's parser accepts no space, dot or hyphen in names."""
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    parts = (brace + rest).split(_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (_BARE_KEY.sub(lambda key: f"{json.dumps(key[1].strip())}:", part) for part in parts[::2])
    return [ToolCall.of(name, "".join(parts))]


def _gemma_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    """Match the required arguments, then any optional ones. Only an argument's outer type or enum is enforced."""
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
        typed = (kinds.get(str(choice.get("type")), value) for choice in _choices(schema, tool.parameters))
        return f"{literal(name + ':')} {either(_enum_literals(schema, _QUOTE) or typed)}"

    required = tool.parameters.get("required", [])
    first = ' "," '.join(argument(name, schema) for name, schema in tool.properties.items() if name in required)
    optional = [argument(name, schema) for name, schema in tool.properties.items() if name not in required]
    more = f'("," {either(optional)}){{0,{len(optional)}}}' if optional else ""
    arguments = f"{first} {more}" if first or not optional else f"({either(optional)} {more})?"
    return f'{literal(f"call:{tool.name}{{")} {arguments} "}}"'


def _choices(schema: Schema, root: Schema, depth: int = 8) -> list[Schema]:
    """Expand references, unions and lists of types into alternatives that each have at most one type."""
    if depth and (target := resolve_ref(schema, root)) is not None:
        return _choices(target, root, depth // 2)
    if depth and isinstance(union := schema.get("anyOf") or schema.get("oneOf"), list):
        members = (member for member in union[:8] if isinstance(member, dict))
        return [choice for member in members for choice in _choices(member, root, depth // 2)] or [{}]
    kinds = schema.get("type")
    return [schema | {"type": kind} for kind in kinds[:8]] if kinds and isinstance(kinds, list) else [schema]


def _enum_literals(schema: Schema, quote: str = "") -> list[str]:
    """Return a grammar literal for each value of a string enum or const, or [] for any other schema."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and all(value and isinstance(value, str) for value in values):
        return [literal(f"{quote}{value}{quote}") for value in values]
    return []


def _xml_value(text: str, choices: list[Schema]) -> object:
    """Convert a parameter's text. mlx-lm's parser ignores unions and references, and reads a string "null" as None."""
    kinds = {"string" if _enum_literals(choice) else str(choice.get("type")) for choice in choices}
    if "string" in kinds and not ("null" in kinds and text in ("null", "None")):
        return text
    with suppress(ValueError):
        return json.loads(text, strict=False)
    with suppress(ValueError, SyntaxError):  # The template itself writes True and None.
        return ast.literal_eval(text) if text in ("True", "False", "None") or text[:1] in "[{" else text
    return text


def _xml_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    if not (function := re.fullmatch(r"\s*<function=([^>\s]+)>(.*)</function>\s*", text, re.DOTALL)):
        return []
    tool = next((tool for tool in tools if tool.name == function[1]), Tool("", {}, False, {}))
    *parts, rest = re.split(r"\n?</parameter>(?=\s*(?:<parameter=|\Z))", function[2])
    arguments = {}
    for part in parts:
        if not (param := re.fullmatch(r"\s*<parameter=([^>]+)>\n?(.*)", part, re.DOTALL)):
            return []
        arguments[param[1]] = _xml_value(param[2], _choices(tool.properties.get(param[1], {}), tool.parameters))
    return [] if rest.strip() else [ToolCall.of(function[1], arguments)]


def _xml_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    end = "\n</parameter>"
    definitions = {key: tool.parameters[key] for key in tool.parameters.keys() & {"$defs", "definitions"}}

    def value(name: str, schema: Schema) -> str:
        if literals := _enum_literals(schema):
            return f"{either(literals)} {literal(end)}"
        if schema.get("type") != "string":
            return f"{rules.json(schema | definitions, tool.strict)} {literal(end)}"
        if tool.strict and (limits := schema.keys() - _PLAIN_STRING_KEYS):
            raise InputError(
                f"this model's calls are not JSON, so {name[:64]} cannot be constrained to its {min(limits)[:40]}; "
                f"leave that out, or do not make the tool {tool.name} strict"
            )
        return rules.until(end)

    parts = [literal(f"\n<function={tool.name}>\n")]
    for name, schema in tool.properties.items():
        values = either(value(name, choice) for choice in _choices(schema, tool.parameters))
        opening, optional = literal(f"<parameter={name}>\n"), name not in tool.parameters.get("required", [])
        parts.append(f'({opening} {values} "\\n"){"?" if optional else ""}')
    return " ".join([*parts, literal("</function>\n")])


def _harmony_call(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    header, _, body = text.partition("<|message|>")
    recipient = re.search(r"to=functions\.([\w.-]+)", header)
    return [ToolCall.of(recipient[1], json.loads(body.strip() or "{}", strict=False))] if recipient else []


def _harmony_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    header = literal(f"<|channel|>commentary to=functions.{tool.name}")
    return f'{header} (" "? "<|constrain|>json" | " json")? "<|message|>" {_arguments(rules, tool)}'


_single_call = partial(ToolCallFormat, parallel_calls=False)
_llama_grammar = partial(_json_grammar, key="parameters")
_MISTRAL = "[TOOL_CALLS]"
HARMONY = _single_call("gpt-oss", ("<|channel|>", "<|message|>"), "", "", _harmony_call, _harmony_grammar)
# A template gets the first format whose markers it contains.
TOOL_CALL_FORMATS = (
    HARMONY,
    ToolCallFormat(
        "Gemma 4", ("<|tool_call>",), "<|tool_call>", "<tool_call|>", _gemma_call, _gemma_grammar, (_QUOTE,)
    ),
    ToolCallFormat("Qwen 3.5", ("<tool_call>", "<function="), "<tool_call>", "</tool_call>", _xml_call, _xml_grammar),
    ToolCallFormat("Hermes", ("<tool_call>",), "<tool_call>", "</tool_call>", _json_call, _json_grammar),
    ToolCallFormat(
        "Mistral", (_MISTRAL, "[ARGS]"), _MISTRAL, "", _mistral_call, _mistral_grammar, ("[ARGS]", "[CALL_ID]")
    ),
    ToolCallFormat("Mistral", (_MISTRAL,), _MISTRAL, "", _mistral_call, _json_grammar, is_list=True),
    # Granite 3's template asks for the control token, but Granite 3.1's small models write the plain tag.
    ToolCallFormat(
        "Granite 3",
        ("<|tool_call|>",),
        "<|tool_call|>",
        "",
        _json_list_of_calls,
        _json_grammar,
        is_list=True,
        other_starts=("<tool_call>",),
    ),
    _single_call("Llama 3", ("<|start_header_id|>", "ipython"), "", "", _bare_json_call, _llama_grammar),
)
