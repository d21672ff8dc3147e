"""Writes JSON as a whole response, or as a server-sent event."""

from typing import Any

from msgspec import json
from starlette.responses import Response

Object = dict[str, Any]

STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache"}
# Clients that split a stream with `str.splitlines` would split at these too.
_LINE_ENDS = {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}


def _as_json(data: Object) -> bytes:
    text = json.encode(data)
    for raw, escaped in _LINE_ENDS.items():
        text = text.replace(raw, escaped)
    return text


def json_response(data: Object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_as_json(data), status, headers, "application/json")


def data_event(data: Object) -> bytes:
    return b"data: %s\n\n" % _as_json(data)


def named_event(kind: str, /, **fields: object) -> bytes:
    """Some clients read the type from the `event:` line, and others from the data."""
    return b"event: %s\n%s" % (kind.encode(), data_event({"type": kind, **fields}))
