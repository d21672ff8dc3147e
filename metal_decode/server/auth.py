"""Access control: checks the API key, and refuses cross-origin requests from web pages."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from metal_decode.server.errors import ApiError

# No outside DNS server can answer for these names. Containers reach their host by the `.internal` ones.
_LOCAL_NAME = re.compile(r"(.+\.)?localhost|host\.(docker|containers)\.internal")


def _is_ip_or_localhost(host: str) -> bool:
    """Guards against DNS rebinding, where a site points its own name at this machine to share the server's origin."""
    name = re.sub(r":\d+$", "", host).strip("[]").lower()
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return bool(_LOCAL_NAME.fullmatch(name))
    return True


def api_key(headers: Headers) -> tuple[str, ...]:
    """Identify a client by every header that may hold a key, whether or not the server checks keys."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return scheme.lower(), key.strip(), headers.get("x-api-key", ""), headers.get("api-key", "")


class AuthMiddleware:
    def __init__(self, app: ASGIApp, key: str | None, is_local: bool) -> None:
        self._app, self._is_local = app, is_local
        self._key = key.encode(errors="surrogateescape") if key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._key and path != "/health":
            scheme, key, *_ = api_key(headers)
            if not (scheme == "bearer" and hmac.compare_digest(key.encode("latin-1"), self._key)):
                message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
                return ApiError(401, message, code="invalid_api_key")
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if origin is not None and not (origin == f"http://{host}" and _is_ip_or_localhost(host)):
            return ApiError(403, "a web page from another origin may not use this server; call it from a program")
        if self._is_local and not self._key and not _is_ip_or_localhost(host):
            return ApiError(403, "the Host header does not name this machine; use its address, or add --api-key")
        return None
