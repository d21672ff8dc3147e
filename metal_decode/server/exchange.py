"""A request's jobs, from the worker's queue to the client."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from metal_decode.runtime.scheduler import Job, Update
from metal_decode.server.bodies import Body
from metal_decode.server.failures import RefusalError
from metal_decode.server.guard import api_key
from metal_decode.server.shapes import Answer, Object, as_json, json_response
from metal_decode.server.worker import Worker

_log = logging.getLogger(__name__)


class Exchange:
    def __init__(self, body: Body, answer: Answer, scope: Scope, receive: Receive, send: Send) -> None:
        self._body, self._answer, self._connection = body, answer, (scope, receive, send)
        self._news: asyncio.Queue[tuple[int, Update | Exception]] = asyncio.Queue()
        owner, request = (api_key(Headers(scope=scope)), body.cache_salt), object()
        self._jobs = [
            Job(
                choice.run,
                partial(_tell, asyncio.get_running_loop(), self._news, index),
                reuses=body.cache_prompt and choice.prompt_scores is None,
                prompt_scores=choice.prompt_scores,
                owner=owner,
                request=request,
            )
            for index, choice in enumerate(answer.choices)
        ]

    async def run(self, worker: Worker) -> None:
        watcher = asyncio.create_task(self._watch())
        try:
            worker.submit(self._jobs)
            if self._body.stream:
                await self._stream()
            else:
                async for _ in self._chunks():
                    pass
                await json_response(self._answer.whole())(*self._connection)
        finally:
            watcher.cancel()
            self._cancel()

    def _cancel(self) -> None:
        for job in self._jobs:
            job.cancelled = True

    async def _watch(self) -> None:
        while (await self._connection[1]())["type"] != "http.disconnect":
            pass
        self._cancel()
        self._news.put_nowait((0, ClientDisconnect()))

    async def _chunks(self) -> AsyncIterator[Object]:
        answer, left = self._answer, len(self._jobs)
        while left:
            await asyncio.sleep(0)  # `Queue.get` does not yield to other requests while items wait, so yield here.
            index, update = await self._news.get()
            if isinstance(update, Exception):
                raise update
            if (choice := answer.choices[index]).finish:
                continue
            scores_prompt = choice.prompt_scores is not None and not choice.count  # That can take seconds.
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

    async def _stream(self) -> None:
        """Each event is one line of JSON, and there are no comments: some clients read nothing else."""
        answer, options, send = self._answer, self._body.stream_options, self._connection[2]

        async def event(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"data: %s\n\n" % data, "more_body": more})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            for chunk in answer.openings():
                await event(as_json(chunk))
            async for chunk in self._chunks():
                await event(as_json(chunk | {"usage": answer.usage()} if options.continuous_usage_stats else chunk))
            if options.include_usage:
                await event(as_json(answer.chunk() | {"usage": answer.usage(), "timings": answer.timings()}))
        except ClientDisconnect:
            raise
        except Exception as error:
            await event(as_json(RefusalError.of(error).body()))
        await event(b"[DONE]", more=False)


def _tell(
    loop: asyncio.AbstractEventLoop,
    news: asyncio.Queue[tuple[int, Update | Exception]],
    index: int,
    update: Update | Exception,
) -> None:
    """On the worker's thread. An error's traceback holds MLX's arrays, so it stays here."""
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(
            news.put_nowait, (index, update if isinstance(update, Update) else RefusalError.of(update))
        )
