"""The routes, and the life of a request."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from metal_decode.asking import Asking
from metal_decode.server import bodies
from metal_decode.server.bodies import Body, ChatBody, CompletionBody, Defaults
from metal_decode.server.exchange import Exchange
from metal_decode.server.failures import RefusalError
from metal_decode.server.shapes import Answer, ChatChoice, Choice, Object, TextChoice, json_response
from metal_decode.server.worker import Worker, stopping
from metal_decode.text import sandbox

_log = logging.getLogger(__name__)

# docs/serving.md states these.
MOST_BODY_BYTES = 16 << 20
MOST_WAITING = 64
MOST_SCORES = 6_000_000  # OpenAI's 20 alternatives, for a context of 256K.
_COMPLETION_TOKENS = 16  # OpenAI's default.

Prepare = Callable[[bytes], tuple[Body, list[Choice]]]


async def _read_body(request: Request) -> bytes:
    """What is past the limit is read too, for a while: a client that is still sending would not see our answer."""
    data, size = bytearray(), 0
    if "expect" not in request.headers or (size := int(request.headers.get("content-length", 0))) <= MOST_BODY_BYTES:
        size = 0
        async for piece in request.stream():
            if (size := size + len(piece)) <= MOST_BODY_BYTES:
                data += piece
            elif size > 16 * MOST_BODY_BYTES:
                break
    if size > MOST_BODY_BYTES:
        raise RefusalError(413, f"the body is past the limit of {MOST_BODY_BYTES >> 20} MiB; send less")
    return bytes(data)


def _require_few_scores(choices: list[Choice]) -> None:
    """They are all in memory until the answer is sent."""
    scored = [(each.run, each.prompt_scores is not None) for each in choices if each.run.rules.alternatives is not None]
    count = sum(
        ((run.rules.alternatives or 0) + 1) * (run.rules.count + echo * len(run.prompt_tokens)) for run, echo in scored
    )
    if count > MOST_SCORES:
        message = f"the answer could hold {count:,} log-probabilities, and the limit is {MOST_SCORES:,}"
        raise RefusalError(400, f"{message}; ask for fewer alternatives, or lower max_tokens", "logprobs")


class Routes:
    def __init__(self, asking: Asking, model: str, worker: Worker, parallel: int, defaults: Defaults) -> None:
        self._asking, self._worker, self._defaults = asking, worker, defaults
        self.model = model.encode(errors="replace").decode()
        self._free, self._started = parallel + MOST_WAITING, int(time.time())
        self._preparing = ThreadPoolExecutor(self._free, "prepare")
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/v1/chat/completions", _Endpoint(self, self._chat), methods=["POST"]),
            Route("/v1/completions", _Endpoint(self, self._completion), methods=["POST"]),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: self._no_route})
        self.app.router.redirect_slashes = False

    async def _health(self, request: Request) -> Response:
        return json_response({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _one_model(self, request: Request) -> Response:
        if request.path_params["name"] != self.model:
            return RefusalError(404, f"there is no such model; ask for {self.model}", code="model_not_found").response()
        return json_response(self._card())

    def _card(self) -> Object:
        card = {"id": self.model, "object": "model", "created": self._started, "owned_by": "metal-decode"}
        return card | {"max_model_len": self._asking.context_length}

    async def _no_route(self, request: Request, error: Exception) -> Response:
        message = (
            "there is no such route; use POST /v1/chat/completions or /v1/completions, or GET /v1/models or /health"
        )
        return RefusalError(getattr(error, "status_code", 404), message).response()

    def _chat(self, data: bytes) -> tuple[Body, list[Choice]]:
        body, asking = bodies.read(data, ChatBody), self._asking
        chat, requests = body.chat(self._defaults, asking), body.requests(self._defaults, body.alternatives)
        return body, [ChatChoice(asking, run, reader) for run, reader in asking.chat_choices(chat, requests)]

    def _completion(self, data: bytes) -> tuple[Body, list[Choice]]:
        body, asking = bodies.read(data, CompletionBody), self._asking
        requests, prompts = body.requests(self._defaults, body.alternatives, _COMPLETION_TOKENS), body.prompts
        runs = asking.completion_choices([asking.ids(prompt) for prompt in prompts], requests)
        echoes = [
            None if not body.echo else prompt if isinstance(prompt, str) else asking.tokenizer.decode(prompt)
            for prompt in prompts
        ]
        return body, [TextChoice(asking, run, echoes[index // body.n]) for index, run in enumerate(runs)]

    @cached_property
    def _worker_closed(self) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._worker.closed)

    async def _prepared(self, prepare: Prepare, data: bytes) -> tuple[Body, list[Choice]]:
        """Render, tokenize and compile on another thread. A server that is stopping does not wait to refuse."""
        if not self._worker.closed.done():
            work = asyncio.wrap_future(self._preparing.submit(prepare, data))
            await asyncio.wait([work, self._worker_closed], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if not work.cancel():
                return work.result()
        raise stopping()

    def close(self) -> None:
        """Wait for the threads that prepare requests. One that is in native code when Python exits would crash it."""
        with sandbox.closed():
            self._preparing.shutdown(cancel_futures=True)

    async def answer(self, prepare: Prepare, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            data = await _read_body(Request(scope, receive))
            if not self._free:
                raise RefusalError(
                    429, f"{MOST_WAITING} requests are waiting already; try again soon", code="queue_full"
                )
            self._free -= 1
            try:
                body, choices = await self._prepared(prepare, data)
                _require_few_scores(choices)
                del data
                await Exchange(body, Answer(self.model, choices, body.n), scope, receive, send).run(self._worker)
            finally:
                self._free += 1
        except ClientDisconnect:
            _log.info("%s: the client went away", scope["path"])
        except Exception as error:
            refusal = RefusalError.of(error)
            _log.info("%s: %d", scope["path"], refusal.status)
            await refusal.response()(scope, receive, send)


class _Endpoint:
    """Starlette hands the connection itself only to what is not a function."""

    def __init__(self, routes: Routes, prepare: Prepare) -> None:
        self._answer = partial(routes.answer, prepare)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(scope, receive, send)
