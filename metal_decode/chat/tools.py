"""The tools that a chat offers, and the calls that come back."""

import json
import re
import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from metal_decode.chat.messages import Message, as_data
from metal_decode.errors import InputError
from metal_decode.grammar.builder import Schema

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_FORM = '{"type": "function", "function": {"name": ..., "parameters": a JSON schema}}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool
    offered: Message  # For the template.

    @property
    def properties(self) -> dict[str, Schema]:
        listed = self.parameters.get("properties", {})
        return {name: schema if isinstance(schema, dict) else {} for name, schema in listed.items()}


def _new_id() -> str:
    """In the only form that Mistral's templates take back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.
    id: str = field(default_factory=_new_id, compare=False)

    @classmethod
    def of(cls, name: object, arguments: object) -> "ToolCall":
        """Or a ValueError."""
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and _NAME.fullmatch(name) and isinstance(arguments, dict)):
            raise ValueError("it is no call")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return cls(name, text.encode(errors="backslashreplace").decode())  # Half a surrogate pair stays an escape.

    def as_data(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def _tool(given: Any) -> Tool:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or given.get("type", "function") != "function":
        raise InputError(f"a tool is not a function; give {_FORM}")
    function = {key: value for key, value in function.items() if value is not None and key != "type"}
    name, strict = function.get("name"), function.pop("strict", False)
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(f"a tool's name is {str(name)[:140]!r}; give up to 128 letters, digits, _, - and .")
    function.setdefault("description", "")  # Templates take both for granted.
    parameters = function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    if not (
        isinstance(parameters, dict)
        and isinstance(parameters.get("properties", {}), dict)
        and isinstance(parameters.get("required", []), list)
        and isinstance(function["description"], str)
    ):
        raise InputError(f"the description or parameters of the tool {name} are malformed; give {_FORM}")
    return Tool(name, parameters, bool(strict), {"type": "function", "function": function})


def read_tools(given: Sequence[Message]) -> list[Tool]:
    if not isinstance(data := as_data(given, "the tools"), list):
        raise InputError(f"the tools are not a list; give a list of {_FORM}")
    tools = list(map(_tool, data))
    if len({tool.name for tool in tools}) < len(tools):
        raise InputError("two tools have the same name; rename one")
    return tools
