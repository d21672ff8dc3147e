"""Submits a request's jobs to the worker, and sends their output as one response or as server-sent events."""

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
_UpdateQueue = asyncio.Queue[tuple[int, Update | Exception]]  # Each update comes with the index of its choice.


class ResponseStream:
    def __init__(self, body: Body, response: CompletionResponse, scope: Scope, receive: Receive, send: Send) -> None:
        self._body, self._response, self._connection = body, response, (scope, receive, send)
        self._updates: _UpdateQueue = asyncio.Queue()
        owner, request = (api_key(Headers(scope=scope)), body.cache_salt), object()
        self._jobs = [
            Job(
                choice.state,
                partial(_post_update, asyncio.get_running_loop(), self._updates, index),
                use_prefix_cache=body.cache_prompt and choice.prompt_logprobs is None,
                prompt_logprobs=choice.prompt_logprobs,
                owner=owner,
                request=request,
            )
            for index, choice in enumerate(response.choices)
        ]

    async def run(self, worker: EngineWorker) -> None:
        watcher = asyncio.create_task(self._watch_for_disconnect())
        try:
            worker.submit(self._jobs)
            if self._body.stream:
                # Each server-sent event is one line of JSON, with no comment lines: some clients read nothing else.
                events = (b"data: %s\n\n" % data async for data in self._events())
                headers = {"content-type": "text/event-stream", "cache-control": "no-cache"}
                await StreamingResponse(events, headers=headers).stream_response(self._connection[2])
            else:
                async for _ in self._chunks():
                    pass
                await json_response(self._response.full())(*self._connection)
        finally:
            watcher.cancel()
            for job in self._jobs:
                job.cancelled = True

    async def _watch_for_disconnect(self) -> None:
        """Starlette would miss a client that leaves while nothing is being sent, such as during a long prefill."""
        while (await self._connection[1]())["type"] != "http.disconnect":
            pass
        self._updates.put_nowait((0, ClientDisconnect()))

    async def _chunks(self) -> AsyncIterator[Object]:
        response, unfinished = self._response, len(self._jobs)
        while unfinished:
            await asyncio.sleep(0)  # `Queue.get` does not yield to other requests while items wait, so yield here.
            index, update = await self._updates.get()
            if isinstance(update, Exception):
                raise update
            if (choice := response.choices[index]).finish:
                continue
            is_slow = choice.prompt_logprobs is not None and not choice.count  # Formatting these can take seconds.
            if delta := await asyncio.to_thread(choice.advance, update) if is_slow else choice.advance(update):
                yield response.chunk({"index": index} | delta)
            if choice.finish:
                self._jobs[index].cancelled, unfinished = True, unfinished - 1
                last = response.chunk({"index": index, "finish_reason": choice.finish})
                yield last if unfinished else last | {"timings": response.timings()}
        message = (
            "%(path)s: prefilled %(prompt_n)d tokens after %(cache_n)d cached in %(prompt_s).1f s, "
            "and generated %(predicted_n)d at %(predicted_per_second).1f tokens/s"
        )
        timings = response.timings()
        _log.info(message, timings | {"path": self._connection[0]["path"], "prompt_s": timings["prompt_ms"] / 1e3})

    async def _events(self) -> AsyncIterator[bytes]:
        response, options = self._response, self._body.stream_options
        try:
            for chunk in response.opening_chunks():
                yield as_json(chunk)
            async for chunk in self._chunks():
                yield as_json(chunk | {"usage": response.usage()} if options.continuous_usage_stats else chunk)
            if options.include_usage:
                yield as_json(response.chunk() | {"usage": response.usage(), "timings": response.timings()})
        except ClientDisconnect:
            raise
        except Exception as error:
            yield as_json(ApiError.of(error).body())
        yield b"[DONE]"


def _post_update(loop: asyncio.AbstractEventLoop, queue: _UpdateQueue, index: int, update: Update | Exception) -> None:
    """Runs on the worker's thread. An error is replaced by an `ApiError`, because its traceback holds MLX arrays."""
    item = (index, update if isinstance(update, Update) else ApiError.of(update))
    with suppress(RuntimeError):  # The event loop has closed.
        loop.call_soon_threadsafe(queue.put_nowait, item)
