"""The HTTP routes, and the handling of a request from its body to its response."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from metal_decode.server import anthropic
from metal_decode.server.errors import ApiError
from metal_decode.server.json_output import json_response
from metal_decode.server.openai import completions, responses
from metal_decode.server.openai.requests import Body, Defaults
from metal_decode.server.reply import Choice, Reply
from metal_decode.server.streaming import ResponseStream
from metal_decode.server.worker import EngineWorker, stopping
from metal_decode.serving.input_processor import InputProcessor
from metal_decode.utils import sandbox

_log = logging.getLogger(__name__)

# docs/serving.md states these limits.
MAX_BODY_BYTES = 16 << 20
MAX_WAITING = 64
MAX_LOGPROBS = 6_000_000  # OpenAI's 20 alternatives, for a context of 256K.

T = TypeVar("T")
# (the request's body, the input processor, the defaults, the model's name) -> the parsed body, and its reply
Prepare = Callable[[bytes, InputProcessor, Defaults, str], tuple[Body, Reply]]
Handler = Callable[[bytes, Scope, Receive, Send], Awaitable[None]]
_GENERATING_ROUTES: dict[str, Prepare] = {
    "/v1/chat/completions": completions.prepare_chat,
    "/v1/completions": completions.prepare_text,
    "/v1/responses": responses.prepare,
    "/v1/messages": anthropic.prepare,
}


async def _read_body(request: Request) -> bytes:
    """Drain an oversized body, up to a point, because a client that is still sending would not see our error."""
    data, size = bytearray(), 0
    if "expect" not in request.headers or (size := int(request.headers.get("content-length", 0))) <= MAX_BODY_BYTES:
        size = 0
        async for chunk in request.stream():
            if (size := size + len(chunk)) <= MAX_BODY_BYTES:
                data += chunk
            elif size > 16 * MAX_BODY_BYTES:
                break
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is past the limit of {MAX_BODY_BYTES >> 20} MiB; send less")
    return bytes(data)


def _require_few_logprobs(choices: Sequence[Choice]) -> None:
    """Limit a request's log-probabilities, which all stay in memory until the response is sent."""
    count = 0
    for choice in choices:
        if (config := choice.state.config).top_logprobs is not None:
            echoed = 0 if choice.prompt_logprobs is None else len(choice.state.prompt_tokens)
            count += (config.top_logprobs + 1) * (config.max_tokens + echoed)
    if count > MAX_LOGPROBS:
        message = f"the answer could hold {count:,} log-probabilities, and the limit is {MAX_LOGPROBS:,}"
        raise ApiError(400, f"{message}; ask for fewer alternatives, or lower max_tokens", "logprobs")


class Routes:
    def __init__(
        self, processor: InputProcessor, model: str, worker: EngineWorker, parallel: int, defaults: Defaults
    ) -> None:
        self._processor, self._worker, self._defaults = processor, worker, defaults
        self.model = model.encode(errors="replace").decode()
        card = {"id": self.model, "object": "model", "created": int(time.time()), "owned_by": "metal-decode"}
        self._card = card | dict.fromkeys(("max_model_len", "context_length"), processor.context_length)
        self._queue_room = parallel + MAX_WAITING
        self._prepare_pool = ThreadPoolExecutor(self._queue_room, "prepare")
        routes = [
            Route("/health", json_response({"status": "ok"}), methods=["GET"]),
            Route("/v1/models", json_response({"object": "list", "data": [self._card]}), methods=["GET"]),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/v1/responses/{id:path}", self._stored_response, methods=["GET", "POST", "DELETE"]),
            Route("/v1/messages/count_tokens", _Endpoint(self, self._count_tokens), methods=["POST"]),
            *(
                Route(path, _Endpoint(self, partial(self._generate, prepare)), methods=["POST"])
                for path, prepare in _GENERATING_ROUTES.items()
            ),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: self._no_route})
        self.app.router.redirect_slashes = False

    async def _one_model(self, request: Request) -> Response:
        if request.path_params["name"] != self.model:
            return ApiError(404, f"there is no such model; ask for {self.model}", code="model_not_found").response()
        return json_response(self._card)

    async def _stored_response(self, request: Request) -> Response:
        return ApiError(404, responses.NOT_STORED).response()

    async def _no_route(self, request: Request, error: Exception) -> Response:
        remedy = f"use POST {', '.join(_GENERATING_ROUTES)}, or GET /v1/models or /health"
        status = getattr(error, "status_code", 404)
        return ApiError(status, f"there is no such route; {remedy}").response(request.url.path)

    async def _count_tokens(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        count = await self._in_pool(partial(anthropic.count_tokens, data, self._processor, self._defaults))
        await json_response(count)(scope, receive, send)

    async def _generate(self, prepare: Prepare, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        body, reply = await self._in_pool(partial(prepare, data, self._processor, self._defaults, self.model))
        _require_few_logprobs(reply.choices)
        await ResponseStream(body, reply, scope, receive, send).run(self._worker)

    @cached_property
    def _worker_closed(self) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._worker.closed)

    async def _in_pool(self, prepare: Callable[[], T]) -> T:
        """Render, tokenize and compile on another thread. If the server stops meanwhile, fail without waiting."""
        if not self._worker.closed.done():
            work = asyncio.wrap_future(self._prepare_pool.submit(prepare))
            await asyncio.wait([work, self._worker_closed], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if not work.cancel():
                return work.result()
        raise stopping()

    def close(self) -> None:
        """Wait for the threads that prepare requests. One that is in native code when Python exits would crash it."""
        with sandbox.closed():
            self._prepare_pool.shutdown(cancel_futures=True)

    async def answer(self, handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            data = await _read_body(Request(scope, receive))
            if not self._queue_room:
                raise ApiError(429, f"{MAX_WAITING} requests are waiting already; try again soon", code="queue_full")
            self._queue_room -= 1
            try:
                await handler(data, scope, receive, send)
            finally:
                self._queue_room += 1
        except ClientDisconnect:
            _log.info("%s: the client went away", scope["path"])
        except Exception as error:
            api_error = ApiError.of(error)
            _log.info("%s: %d", scope["path"], api_error.status)
            await api_error.response(scope["path"])(scope, receive, send)


class _Endpoint:
    """An ASGI app. Starlette passes the raw ASGI connection only to an endpoint that is not a function."""

    def __init__(self, routes: Routes, handler: Handler) -> None:
        self._answer = partial(routes.answer, handler)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(scope, receive, send)
