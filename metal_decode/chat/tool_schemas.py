"""Reads which types and values a tool's argument may have, for the call formats that are not JSON."""

from metal_decode.grammar.builder import resolve_ref
from metal_decode.grammar.schemas import Schema


def alternatives(schema: Schema, root: Schema, depth: int = 8) -> list[Schema]:
    """Expand references, unions and lists of types into alternatives that each have at most one type."""
    if depth and (target := resolve_ref(schema, root)) is not None:
        return alternatives(target, root, depth // 2)
    if depth and isinstance(parts := schema.get("allOf"), list):
        own = {key: value for key, value in schema.items() if key != "allOf"}
        expanded = (alternatives(part, root, depth // 2) for part in parts[:8] if isinstance(part, dict))
        typed = (
            choices for choices in expanded if any(choice.keys() & {"type", "enum", "const"} for choice in choices)
        )
        return [own | choice for choice in next(typed, [{}])]
    if depth and isinstance(union := schema.get("anyOf") or schema.get("oneOf"), list):
        members = (member for member in union[:8] if isinstance(member, dict))
        return [choice for member in members for choice in alternatives(member, root, depth // 2)] or [{}]
    kinds = schema.get("type")
    return [schema | {"type": kind} for kind in kinds[:8]] if kinds and isinstance(kinds, list) else [schema]


def enum_values(schema: Schema) -> list[object]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def is_string_enum(schema: Schema) -> bool:
    values = enum_values(schema)
    return bool(values) and all(value and isinstance(value, str) for value in values)
