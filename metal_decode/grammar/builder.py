"""Pieces of a grammar, in llguidance's form of Lark."""

import json
from collections.abc import Iterable
from typing import Any

from metal_decode.errors import InputError

Schema = dict[str, Any]

# The time for a token's mask grows with the square of this, and other requests wait for it. docs/chat.md states it.
MAX_BRANCHES = 1024
_MOST_NESTED_UNIONS = 64  # The count of branches looks no deeper.
ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{1,4}/?"
# Unbounded white space would let a small model go on for ever. Setting this also shuts out a schema's own options.
_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,40}"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def _listed(schema: Schema, key: str) -> list[object]:
    return [*items] if isinstance(items := schema.get(key), list) else []


def _require_narrow(root: Schema) -> None:
    counted: dict[int, int] = {}

    def branches(schema: object, depth: int = 0) -> int:
        """The optional properties and the alternatives that may come next where this schema starts."""
        if not isinstance(schema, dict) or depth > _MOST_NESTED_UNIONS:
            return 1
        if id(schema) not in counted:
            counted[id(schema)] = 1  # A schema may refer to itself.
            properties, names = schema.get("properties"), map(str, _listed(schema, "required"))
            optional = len(properties.keys() - names) if isinstance(properties, dict) else 0
            alternatives, parts = [*_listed(schema, "anyOf"), *_listed(schema, "oneOf")], _listed(schema, "allOf")
            table, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
            if isinstance(root.get(table), dict) and name in root[table]:
                parts.append(root[table][name])
            total = optional + sum(branches(each, depth + 1) for each in alternatives)
            counted[id(schema)] = max(total, 1) + sum(branches(part, depth + 1) - 1 for part in parts)
        return counted[id(schema)]

    pending: list[object] = [root]
    while pending:
        if branches(value := pending.pop()) > MAX_BRANCHES:
            raise InputError(
                f"the JSON schema has more than {MAX_BRANCHES:,} optional properties and alternatives in one place; "
                "split that object or union"
            )
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


class GrammarBuilder:
    """Each method gives an expression, and keeps the rules that it needs."""

    def __init__(self) -> None:
        self._rules: list[str] = []

    def rule(self, body: str, options: str = "") -> str:
        name = self.next_name()
        self._rules.append(f"{name}{options}: {body}")
        return name

    def next_name(self) -> str:
        return f"rule{len(self._rules)}"

    def terminal(self, body: str) -> str:
        name = self.next_name().upper()
        self._rules.append(f"{name}: {body}")
        return name

    def json(self, schema: Schema, strict: bool = True) -> str:
        """If it is not strict, what cannot be enforced is left free."""
        _require_narrow(schema)
        options = _OPTIONS | {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}")

    def until(self, mark: str, text: str = ANY_TEXT) -> str:
        """Text, and the first such mark."""
        return self.rule(f"{text} {literal(mark)}", "[lazy]")

    def text(self, start: str) -> str:
        # Without forcing, the model chooses how to spell what it must say, and llguidance needs no encoder.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._rules])
