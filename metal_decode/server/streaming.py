"""Submits a request's jobs to the worker, and sends their output as one response or as server-sent events."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from metal_decode.runtime.scheduler import Job, Update
from metal_decode.server.auth import api_keys
from metal_decode.server.errors import ApiError
from metal_decode.server.json_output import STREAM_HEADERS, json_response
from metal_decode.server.openai.requests import Body
from metal_decode.server.reply import Reply
from metal_decode.server.worker import EngineWorker

_log = logging.getLogger(__name__)
_UpdateQueue = asyncio.Queue[tuple[int, Update | Exception]]  # Each update comes with the index of its choice.

# A stream sends a keep-alive event after this much silence, or this many tokens that are held back.
KEEP_ALIVE_S, KEEP_ALIVE_TOKENS = 10.0, 16


class ResponseStream:
    def __init__(self, body: Body, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        self._is_streamed, self._reply, self._connection = body.stream, reply, (scope, receive, send)
        self._updates: _UpdateQueue = asyncio.Queue()
        # The caches keep the owner, so it must be small whatever the salt's size.
        owner = hashlib.sha256(ascii((api_keys(Headers(scope=scope)), body.cache_salt)).encode()).digest()
        request = object()
        self._jobs = [
            Job(
                choice.state,
                partial(_post_update, asyncio.get_running_loop(), self._updates, index),
                use_prefix_cache=body.cache_prompt and choice.prompt_logprobs is None,
                prompt_logprobs=choice.prompt_logprobs,
                owner=owner,
                request=request,
            )
            for index, choice in enumerate(reply.choices)
        ]

    async def run(self, worker: EngineWorker) -> None:
        watcher = asyncio.create_task(self._watch_for_disconnect())
        try:
            worker.submit(self._jobs)
            if self._is_streamed:
                await StreamingResponse(self._stream(), headers=STREAM_HEADERS).stream_response(self._connection[2])
            else:
                async for _ in self._events():
                    pass
                await json_response(self._reply.full())(*self._connection)
        finally:
            watcher.cancel()
            for job in self._jobs:
                job.cancelled = True

    async def _watch_for_disconnect(self) -> None:
        """Starlette would miss a client that leaves while nothing is being sent, such as during a long prefill."""
        while (await self._connection[1]())["type"] != "http.disconnect":
            pass
        self._updates.put_nowait((0, ClientDisconnect()))

    async def _next_events(self, timeout_s: float) -> list[bytes]:
        """Apply the next update, if one comes in time."""
        await asyncio.sleep(0)  # `Queue.get` does not yield to other requests while items wait, so yield here.
        try:
            async with asyncio.timeout(timeout_s):
                index, update = await self._updates.get()
        except TimeoutError:
            return []
        if isinstance(update, Exception):
            raise update
        if (choice := self._reply.choices[index]).stop:
            return []
        advance = partial(self._reply.advance, index, update)
        is_slow = choice.prompt_logprobs is not None and not choice.count  # Formatting these can take seconds.
        events = await asyncio.to_thread(advance) if is_slow else advance()
        self._jobs[index].cancelled = bool(choice.stop)
        return events

    async def _events(self) -> AsyncIterator[bytes]:
        reply, sent_s, n_at_send = self._reply, time.monotonic(), 0
        while not all(choice.stop for choice in reply.choices):
            events = await self._next_events(sent_s + KEEP_ALIVE_S - time.monotonic())
            n_tokens = sum(choice.count for choice in reply.choices)
            if events or n_tokens >= n_at_send + KEEP_ALIVE_TOKENS or time.monotonic() >= sent_s + KEEP_ALIVE_S:
                yield b"".join(events) or reply.keep_alive()
                sent_s, n_at_send = time.monotonic(), n_tokens
        message = (
            "%(path)s: prefilled %(prompt_n)d tokens after %(cache_n)d cached in %(prompt_s).1f s, "
            "and generated %(predicted_n)d at %(predicted_per_second).1f tokens/s"
        )
        timings = reply.timings()
        _log.info(message, timings | {"path": self._connection[0]["path"], "prompt_s": timings["prompt_ms"] / 1e3})

    async def _stream(self) -> AsyncIterator[bytes]:
        try:
            for event in self._reply.opening():
                yield event
            async for event in self._events():
                yield event
            yield b"".join(self._reply.closing())
        except ClientDisconnect:
            raise
        except Exception as error:
            yield b"".join(self._reply.failure(ApiError.of(error)))


def _post_update(loop: asyncio.AbstractEventLoop, queue: _UpdateQueue, index: int, update: Update | Exception) -> None:
    """Runs on the worker's thread. An error is replaced by an `ApiError`, because its traceback holds MLX arrays."""
    item = (index, update if isinstance(update, Update) else ApiError.of(update))
    with suppress(RuntimeError):  # The event loop has closed.
        loop.call_soon_threadsafe(queue.put_nowait, item)
