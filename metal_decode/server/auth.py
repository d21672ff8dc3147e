"""Access control: checks the API key, and refuses cross-origin requests from web pages."""

import hmac
import ipaddress
import re
from collections.abc import Collection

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


def api_keys(headers: Headers) -> list[str]:
    """Return the key in each header that may hold one. They identify a client, even if no key is required."""
    scheme, _, key = (authorization := headers.get("authorization", "")).partition(" ")
    keys = (
        key.strip() if scheme.lower() == "bearer" else authorization,
        headers.get("x-api-key"),
        headers.get("api-key"),
    )
    return sorted(set(filter(None, keys)))


class AuthMiddleware:
    def __init__(self, app: ASGIApp, key: str | None, is_local: bool, origins: Collection[str] = ()) -> None:
        """Web pages of `origins` may use the server. "*" stands for every origin."""
        self._app, self._is_local, self._origins = app, is_local, origins
        self._key = key.encode(errors="surrogateescape") if key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        sent = (key.encode("latin-1") for key in api_keys(headers))
        if self._key and path != "/health" and not any(hmac.compare_digest(key, self._key) for key in sent):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key"
            return ApiError(401, message, code="invalid_api_key")
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        is_allowed = origin is None or origin in self._origins or "*" in self._origins
        if not (is_allowed or (origin == f"http://{host}" and _is_ip_or_localhost(host))):
            return ApiError(403, "a web page from another origin may not use this server; name it in --allow-origin")
        if self._is_local and not self._key and not _is_ip_or_localhost(host):
            return ApiError(403, "the Host header does not name this machine; use its address, or add --api-key")
        return None
