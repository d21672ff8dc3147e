"""Tool definitions and tool calls, in OpenAI's format."""

import json
import re
import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from metal_decode.chat.messages import Message, as_data
from metal_decode.errors import InputError
from metal_decode.grammar.schemas import Schema

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_EXPECTED = '{"type": "function", "function": {"name": ..., "parameters": a JSON schema}}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool
    definition: Message  # The definition as the chat template receives it.

    @property
    def properties(self) -> dict[str, Schema]:
        declared = self.parameters.get("properties", {})
        return {name: schema if isinstance(schema, dict) else {} for name, schema in declared.items()}

    @property
    def required(self) -> list[str]:
        return list(map(str, self.parameters.get("required", [])))


def _new_id() -> str:
    """Make an id of nine letters and digits, the only kind that Mistral's templates accept."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.
    id: str = field(default_factory=_new_id, compare=False)

    @classmethod
    def of(cls, name: object, arguments: object) -> "ToolCall":
        """Validate a parsed call. Raise ValueError if it is malformed."""
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and _NAME.fullmatch(name) and isinstance(arguments, dict)):
            raise ValueError("not a valid tool call")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return cls(name, text.encode(errors="backslashreplace").decode())  # A lone surrogate stays escaped.

    def to_openai(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def _tool(definition: Any) -> Tool:
    function = definition.get("function", definition) if isinstance(definition, dict) else None
    if not isinstance(function, dict) or definition.get("type", "function") != "function":
        raise InputError(f"a tool is not a function; give {_EXPECTED}")
    function = {key: value for key, value in function.items() if value is not None and key != "type"}
    name, strict = function.get("name"), function.pop("strict", False)
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(f"a tool's name is {str(name)[:140]!r}; give up to 128 letters, digits, _, - and .")
    function.setdefault("description", "")  # Templates assume that description and parameters exist.
    parameters = function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    if not (
        isinstance(parameters, dict)
        and isinstance(parameters.get("properties", {}), dict)
        and isinstance(parameters.get("required", []), list)
        and isinstance(function["description"], str)
    ):
        raise InputError(f"the description or parameters of the tool {name} are malformed; give {_EXPECTED}")
    return Tool(name, parameters, bool(strict), {"type": "function", "function": function})


def read_tools(definitions: Sequence[Message]) -> list[Tool]:
    if not isinstance(data := as_data(definitions, "the tools"), list):
        raise InputError(f"the tools are not a list; give a list of {_EXPECTED}")
    tools = list(map(_tool, data))
    if len({tool.name for tool in tools}) < len(tools):
        raise InputError("two tools have the same name; rename one")
    return tools
