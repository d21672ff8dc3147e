"""Build a grammar for constrained decoding, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from metal_decode.errors import InputError
from metal_decode.grammar.schemas import Schema, simplified

# A token mask's time grows with the square of the branches, and other requests wait. docs/chat.md states this limit.
MAX_BRANCHES = 1024
_MAX_UNION_DEPTH = 64  # Branches that are nested deeper than this are not counted.
ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{1,4}/?"
# Unbounded white space would let a small model go on for ever. These options also replace any in the user's schema.
_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,40}"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def _list_at(schema: Schema, key: str) -> list[object]:
    return [*items] if isinstance(items := schema.get(key), list) else []


def resolve_ref(schema: Schema, root: Schema) -> Schema | None:
    """Return the schema that a `$ref` of the form "#/$defs/name" points to, or None if there is no such schema."""
    if not isinstance(ref := schema.get("$ref"), str):
        return None
    section, _, name = ref.removeprefix("#/").partition("/")
    target = root[section].get(name) if isinstance(root.get(section), dict) else None
    return target if isinstance(target, dict) else None


def _require_few_branches(root: Schema) -> None:
    counts: dict[int, int] = {}

    def branches(schema: object, depth: int = 0) -> int:
        """Count the optional properties and alternatives that may come first in a value of this schema."""
        if not isinstance(schema, dict) or depth > _MAX_UNION_DEPTH:
            return 1
        if id(schema) not in counts:
            counts[id(schema)] = 1  # A schema may refer to itself.
            properties, required = schema.get("properties"), map(str, _list_at(schema, "required"))
            optional = len(properties.keys() - required) if isinstance(properties, dict) else 0
            alternatives = [*_list_at(schema, "anyOf"), *_list_at(schema, "oneOf")]
            parts = [*_list_at(schema, "allOf"), resolve_ref(schema, root)]
            total = optional + sum(branches(alternative, depth + 1) for alternative in alternatives)
            counts[id(schema)] = max(total, 1) + sum(branches(part, depth + 1) - 1 for part in parts)
        return counts[id(schema)]

    pending: list[object] = [root]
    while pending:
        if branches(value := pending.pop()) > MAX_BRANCHES:
            raise InputError(
                f"the JSON schema has more than {MAX_BRANCHES:,} optional properties and alternatives in one place; "
                "split that object or union"
            )
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


class GrammarBuilder:
    """Collects a grammar's rules. Each method that adds a rule returns its name, for use in other rules."""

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
        """Match JSON that fits the schema. Unless `strict`, keywords that cannot be enforced are ignored."""
        _require_few_branches(schema)
        options = _OPTIONS | {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule(
            f"%json {json.dumps(simplified(schema, strict) | {'x-guidance': options}, ensure_ascii=False)}"
        )

    def until(self, *delimiters: str, text: str = ANY_TEXT) -> str:
        """Match text up to and including the first of the delimiters."""
        return self.rule(f"{text} {either(map(literal, delimiters))}", "[lazy]")

    def text(self, start: str) -> str:
        # With no_forcing, the model chooses how to tokenize fixed text, so llguidance needs no encoder.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._rules])
