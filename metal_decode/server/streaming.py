"""A request's jobs, from the worker's queue to the client."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from metal_decode.runtime.scheduler import Job, Update
from metal_decode.server.auth import api_key
from metal_decode.server.errors import ApiError
from metal_decode.server.openai.requests import Body
from metal_decode.server.openai.responses import CompletionResponse, Object, as_json, json_response
from metal_decode.server.worker import EngineWorker

_log = logging.getLogger(__name__)


class ResponseStream:
    def __init__(self, body: Body, answer: CompletionResponse, scope: Scope, receive: Receive, send: Send) -> None:
        self._body, self._answer, self._connection = body, answer, (scope, receive, send)
        self._news: asyncio.Queue[tuple[int, Update | Exception]] = asyncio.Queue()
        self._is_done = False
        owner, request = (api_key(Headers(scope=scope)), body.cache_salt), object()
        self._jobs = [
            Job(
                choice.state,
                partial(_tell, asyncio.get_running_loop(), self._news, index),
                use_prefix_cache=body.cache_prompt and choice.prompt_logprobs is None,
                prompt_logprobs=choice.prompt_logprobs,
                owner=owner,
                request=request,
            )
            for index, choice in enumerate(answer.choices)
        ]

    async def run(self, worker: EngineWorker) -> None:
        try:
            worker.submit(self._jobs)
            await (self._send_stream() if self._body.stream else self._send_whole())
        finally:
            for job in self._jobs:
                job.cancelled = True

    async def _send_whole(self) -> None:
        """Starlette notices a disconnect only while it streams, so a task watches for one here."""

        async def watch() -> None:
            while (await self._connection[1]())["type"] != "http.disconnect":
                pass
            self._news.put_nowait((0, ClientDisconnect()))

        watcher = asyncio.create_task(watch())
        try:
            async for _ in self._chunks():
                pass
        finally:
            watcher.cancel()
        await json_response(self._answer.whole())(*self._connection)

    async def _send_stream(self) -> None:
        """Each server-sent event is one line of JSON, with no comment lines, because some clients read nothing else."""
        events = (b"data: %s\n\n" % data async for data in self._events())
        headers = {"content-type": "text/event-stream", "cache-control": "no-cache"}
        await StreamingResponse(events, headers=headers)(*self._connection)
        if not self._is_done:
            raise ClientDisconnect

    async def _chunks(self) -> AsyncIterator[Object]:
        answer, left = self._answer, len(self._jobs)
        while left:
            await asyncio.sleep(0)  # `Queue.get` does not yield to other requests while items wait, so yield here.
            index, update = await self._news.get()
            if isinstance(update, Exception):
                raise update
            if (choice := answer.choices[index]).finish:
                continue
            scores_prompt = choice.prompt_logprobs is not None and not choice.count  # That can take seconds.
            if new := await asyncio.to_thread(choice.advance, update) if scores_prompt else choice.advance(update):
                yield answer.chunk({"index": index} | new)
            if choice.finish:
                self._jobs[index].cancelled, left = True, left - 1
                last = answer.chunk({"index": index, "finish_reason": choice.finish})
                yield last if left else last | {"timings": answer.timings()}
        timings = answer.timings()
        message = "%s: read %d tokens after %d cached in %.1f s, and wrote %d at %.1f tokens/s"
        figures = (timings[key] for key in ("predicted_n", "predicted_per_second"))
        read = (timings["prompt_n"], timings["cache_n"], timings["prompt_ms"] / 1e3)
        _log.info(message, self._connection[0]["path"], *read, *figures)

    async def _events(self) -> AsyncIterator[bytes]:
        answer, options = self._answer, self._body.stream_options
        try:
            for chunk in answer.openings():
                yield as_json(chunk)
            async for chunk in self._chunks():
                yield as_json(chunk | {"usage": answer.usage()} if options.continuous_usage_stats else chunk)
            if options.include_usage:
                yield as_json(answer.chunk() | {"usage": answer.usage(), "timings": answer.timings()})
        except Exception as error:
            yield as_json(ApiError.of(error).body())
        self._is_done = True
        yield b"[DONE]"


def _tell(
    loop: asyncio.AbstractEventLoop,
    news: asyncio.Queue[tuple[int, Update | Exception]],
    index: int,
    update: Update | Exception,
) -> None:
    """On the worker's thread. An error's traceback holds MLX's arrays, so it stays here."""
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(
            news.put_nowait, (index, update if isinstance(update, Update) else ApiError.of(update))
        )
