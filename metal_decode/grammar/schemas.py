"""Rewrites JSON schemas into ones that llguidance can compile."""

import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_SCHEMA_KEYS = "items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"  # A schema, or a list of them.
_SCHEMAS_BY_NAME_KEYS = "properties", "patternProperties", "$defs", "definitions"
# The values with which these keywords limit nothing.
_NO_LIMIT: dict[str, tuple[object, ...]] = {
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
    "minProperties": (0,),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems", "additionalItems"), (True, {})),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "dependencies"), ({},)),
}
_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
_MAX_BOUND = 2**53 - 1  # llguidance reads a bound as a double.
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")  # Lookaround, word boundaries and backreferences.
_STRUCTURE_KEYS = {"type", "required", "enum", "const", "$ref", *_SCHEMA_KEYS, *_SCHEMAS_BY_NAME_KEYS} - {
    "patternProperties"
}


def _mapped(schema: Any, rewrite: Callable[[Schema], Schema]) -> Any:
    """Apply `rewrite` to the schema and to every schema inside it."""
    if isinstance(schema, list):
        return [_mapped(item, rewrite) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(rewrite(schema))
    for key, value in result.items():
        if key in _SCHEMA_KEYS:
            result[key] = _mapped(value, rewrite)
        elif key in _SCHEMAS_BY_NAME_KEYS and isinstance(value, dict):
            result[key] = {name: _mapped(item, rewrite) for name, item in value.items()}
    return result


def simplified(schema: Schema, strict: bool) -> Schema:
    """Drop keywords that limit nothing, and narrow huge bounds. Unless `strict`, drop patterns that are not regular."""

    def rewrite(node: Schema) -> Schema:
        node = {key: value for key, value in node.items() if value not in _NO_LIMIT.get(key, ())}
        for key in _BOUNDS:
            sign = -1 if "inimum" in key else 1
            if isinstance(node.get(key), int | float) and sign * node[key] > _MAX_BOUND:
                node[key] = sign * _MAX_BOUND
        if not strict and _NOT_REGULAR.search(str(node.get("pattern", ""))):
            del node["pattern"]
        return node

    return _mapped(schema, rewrite)


def only_structure(schema: Schema) -> Schema:
    """Keep the names, types and enums, and drop every other limit on a value."""
    return _mapped(schema, lambda node: {key: value for key, value in node.items() if key in _STRUCTURE_KEYS})


def moved(schema: Schema, pointer: str) -> Schema:
    """Return the schema as it must be written at `pointer`, such as "#/anyOf/1", inside another."""

    def rewrite(node: Schema) -> Schema:
        ref = node.get("$ref")
        return node | {"$ref": pointer + ref[1:]} if isinstance(ref, str) and ref.startswith("#") else node

    return _mapped({key: value for key, value in schema.items() if key not in ("$id", "$schema")}, rewrite)
