"""Errors in OpenAI's format, and in Anthropic's."""

import logging
import traceback
from pathlib import Path
from typing import Any

from starlette.responses import Response

from metal_decode.errors import ContextError, Error, InputError, SetupError
from metal_decode.server.json_output import json_response

_log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 503: "overloaded_error"}


class ApiError(Error):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError):
            return cls(400, str(error), code="context_length_exceeded" if isinstance(error, ContextError) else None)
        if isinstance(error, Error):
            return cls(503 if isinstance(error, SetupError) else 500, str(error))
        # Report only the type and location of an unexpected error, because its message could quote a prompt.
        last = traceback.extract_tb(error.__traceback__)[-1:]
        cause = type(error).__name__ + "".join(f" at {Path(frame.filename).name}:{frame.lineno}" for frame in last)
        _log.warning("A request failed with %s. Please report this.", cause)
        return cls(500, f"the request failed with {cause}; please report this")

    @property
    def message(self) -> str:
        return str(self).encode(errors="replace").decode()

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str = "") -> Response:
        """`path` is the request's, and chooses the format."""
        headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(self.status)
        return json_response(
            self.anthropic_body() if path.startswith("/v1/messages") else self.body(), self.status, headers
        )
