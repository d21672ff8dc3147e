"""Builds the grammar of a tool call in each family's format, for constrained decoding."""

import json
from collections.abc import Callable

from metal_decode.chat.tool_parsers import GEMMA_QUOTE
from metal_decode.chat.tool_schemas import alternatives, enum_values, is_string_enum
from metal_decode.chat.tools import Tool
from metal_decode.errors import InputError
from metal_decode.grammar.builder import SPACE, GrammarBuilder, either, literal
from metal_decode.grammar.schemas import Schema, moved, simplified

_PLAIN_STRING_KEYS = {"type", "description", "title", "default", "examples", "anyOf", "$ref"}
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", "description", "title"}
_PLAIN_OBJECT_KEYS |= {"$schema", "$defs", "definitions"}
_MAX_UNORDERED = 64  # The grammar for any order grows with the square of a tool's arguments.
_INDENT = r"/[ \t\n]{1,40}/?"


def _with_definitions(schema: Schema, tool: Tool) -> Schema:
    return schema | {key: tool.parameters[key] for key in tool.parameters.keys() & {"$defs", "definitions"}}


def _in_any_order(rules: GrammarBuilder, tool: Tool, argument: Callable[[str, Schema], str], between: str = "") -> str:
    """Match the required arguments in their order, and the optional ones in any order, before or after each of those.

    If the grammar barred an optional argument after another, the model would end the call without it.
    """
    required = [argument(name, schema) for name, schema in tool.properties.items() if name in tool.required]
    optional = [argument(name, schema) for name, schema in tool.properties.items() if name not in tool.required]
    if not optional:
        return f" {between} ".join(required)
    one, most = rules.rule(either(optional)), len(optional)
    after = rules.rule(f"({between} {one}){{0,{most}}}")
    if not required:
        return f"({one} {after})?"
    return f"({one} {between}){{0,{most}}} " + f" {between} ".join(f"{each} {after}" for each in required)


def _arguments(rules: GrammarBuilder, tool: Tool) -> str:
    """llguidance keeps an object's properties in their order, so a plain object with optional ones has its own rule."""
    schema, names = tool.parameters, tool.properties.keys()
    is_plain = schema.keys() <= _PLAIN_OBJECT_KEYS and not schema.get("additionalProperties")
    is_plain = is_plain and '"#"' not in (text := json.dumps(schema)) and '"#/properties' not in text
    if not (is_plain and set(tool.required) < names and 1 < len(names) <= _MAX_UNORDERED):
        return rules.json({"type": "object"} | schema, tool.strict)

    def argument(name: str, value: Schema) -> str:
        key = literal(f"{json.dumps(name, ensure_ascii=False)}:")
        return f"{key} {SPACE} {rules.json(_with_definitions(value, tool), tool.strict)}"

    arguments = _in_any_order(rules, tool, argument, between=f'"," {_INDENT}')
    return f'"{{" {_INDENT} {arguments} {_INDENT} "}}"'


def bare_call_schema(tool: Tool, pointer: str) -> Schema:
    """The schema of a call without tags, for use at `pointer` in a larger schema."""
    parameters = moved({"type": "object"} | tool.parameters, f"{pointer}/properties/parameters")
    properties = {"name": {"const": tool.name}, "parameters": simplified(parameters, tool.strict)}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def function_tag_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    return f"{literal(tool.name + '>')} {_arguments(rules, tool)}"


def json_grammar(rules: GrammarBuilder, tool: Tool, key: str = "arguments") -> str:
    opening = f" {SPACE} ".join(map(literal, ("{", '"name":', json.dumps(tool.name), ",", f'"{key}":')))
    return f'{SPACE} {opening} {SPACE} {_arguments(rules, tool)} "}}" {SPACE}'


def mistral_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    return f'{literal(tool.name)} ("[CALL_ID]" /[A-Za-z0-9]{{9}}/)? "[ARGS]" {_arguments(rules, tool)}'


def gemma_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    """Only an argument's outer type or enum is enforced."""
    if tool.strict:
        raise InputError(f"Gemma's calls are not JSON, so the tool {tool.name} cannot be strict; leave that out")
    string = f"{literal(GEMMA_QUOTE)} {rules.until(GEMMA_QUOTE)}"
    scalars = {kind: rules.json({"type": kind}) for kind in ("integer", "number", "boolean", "null")}
    value, key = rules.next_name(), "/[A-Za-z0-9_]+:/"
    kinds = scalars | {
        "string": string,
        "array": f'"[" ({value} ("," {value})*)? "]"',
        "object": f'"{{" ({key} {value} ("," {key} {value})*)? "}}"',
    }
    rules.rule(" | ".join(kinds.values()))

    def argument(name: str, schema: Schema) -> str:
        typed = (kinds.get(str(choice.get("type")), value) for choice in alternatives(schema, tool.parameters))
        return f"{literal(name + ':')} {either(_enum_literals(schema, GEMMA_QUOTE) or typed)}"

    arguments = _in_any_order(rules, tool, argument, between='","')
    return f'{literal(f"call:{tool.name}{{")} {arguments} "}}"'


def _enum_literals(schema: Schema, quote: str = "") -> list[str]:
    """Return a grammar literal for each value of a string enum or const, or [] for any other schema."""
    return [literal(f"{quote}{value}{quote}") for value in enum_values(schema)] if is_string_enum(schema) else []


def xml_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    end = "\n</parameter>"

    def value(name: str, schema: Schema) -> str:
        if literals := _enum_literals(schema):
            return f"{either(literals)} {literal(end)}"
        if schema.get("type") != "string":
            return f"{rules.json(_with_definitions(schema, tool), tool.strict)} {literal(end)}"
        if tool.strict and (limits := schema.keys() - _PLAIN_STRING_KEYS):
            raise InputError(
                f"this model's calls are not JSON, so {name[:64]} cannot be constrained to its {min(limits)[:40]}; "
                f"leave that out, or do not make the tool {tool.name} strict"
            )
        return rules.until(end)

    def argument(name: str, schema: Schema) -> str:
        values = either(value(name, choice) for choice in alternatives(schema, tool.parameters))
        return " ".join([literal(f"<parameter={name}>\n"), values, literal("\n")])

    opening, closing = literal(f"\n<function={tool.name}>\n"), literal("</function>\n")
    return f"{opening} {_in_any_order(rules, tool, argument)} {closing}"


def harmony_grammar(rules: GrammarBuilder, tool: Tool) -> str:
    header = literal(f"<|channel|>commentary to=functions.{tool.name}")
    return f'{header} (" "? "<|constrain|>json" | " json")? "<|message|>" {_arguments(rules, tool)}'
