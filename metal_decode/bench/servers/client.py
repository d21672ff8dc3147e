"""A streaming client of the Chat Completions API, which notes when each piece of text arrives."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import httpx2
import msgspec
from msgspec import Struct

from metal_decode.errors import SetupError

_MAX_CHARACTERS_PER_TOKEN = 1024  # A server that sends more is ignoring `max_tokens`.
_MAX_ERROR_BYTES = 1 << 16

Message = dict[str, str]
_Result = TypeVar("_Result")


class ServerError(SetupError):
    """A server failed. The message may quote the server, so redact it before showing it."""


class NotListening(ServerError):
    pass


class StillLoading(ServerError):
    pass


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


@dataclass
class Reply:
    start_ns: int
    pieces: list[tuple[int, str]] = field(default_factory=list)  # The arrival and text of each chunk with content.
    content: str = ""  # The text without the model's reasoning.
    finish_reason: str | None = None
    usage: Usage = field(default_factory=Usage)

    @property
    def text(self) -> str:
        return "".join(text for _, text in self.pieces)


@dataclass(frozen=True)
class Endpoint:
    url: httpx2.URL  # The API's base, such as http://127.0.0.1:8080/v1/.
    key: str | None
    timeout_s: float  # For a whole request.


class Client:
    """An async context manager. It follows no redirect and uses no proxy, so a key reaches only the given server."""

    def __init__(self, endpoint: Endpoint, model: str = "", is_ours: bool = False) -> None:
        self._endpoint, self.model, self._is_ours = endpoint, model, is_ours
        headers = {"accept-encoding": "identity"} | (
            {"authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        )
        # Each request gets a new connection, because a server may close an idle one just as we use it.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx2.AsyncClient(headers=headers, limits=limits, timeout=None, trust_env=False)

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._http.aclose()

    @asynccontextmanager
    async def _request(self, method: str, path: str, body: object = None) -> AsyncIterator[httpx2.Response]:
        base, timeout_s = self._endpoint.url, self._endpoint.timeout_s
        url = base.join(path).copy_with(query=base.query or None)
        try:
            async with asyncio.timeout(timeout_s), self._http.stream(method, url, json=body) as response:
                yield response
        except TimeoutError:
            raise ServerError(f"a request took over {timeout_s:g} s; if it is only slow, raise --timeout") from None
        except httpx2.ConnectError as error:
            raise NotListening(f"it cannot be reached ({error}); check that it runs, and its address") from None
        except (httpx2.HTTPError, msgspec.DecodeError) as error:
            cause = str(error) or type(error).__name__
            raise ServerError(f"its reply broke off or is not OpenAI's format ({cause}); check its log") from None

    async def get(self, path: str) -> dict[str, Any]:
        """Return the JSON object at an optional route, or an empty one if the server has no such route."""
        async with self._request("GET", path) as response:
            try:
                return msgspec.json.decode(await response.aread(), type=dict) if response.is_success else {}
            except msgspec.DecodeError:
                return {}

    async def ask(self, messages: Sequence[Message], max_tokens: int) -> Reply:
        """Stream a greedy answer. Other servers get only OpenAI's own fields, so that a strict one accepts them."""
        body = {"model": self.model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self._is_ours:  # Questions recur from round to round. Drafting from their earlier answers would flatter us.
            body["cache_salt"] = hashlib.sha256(msgspec.json.encode(messages[0])).hexdigest()
        reply, room = Reply(time.perf_counter_ns()), max_tokens * _MAX_CHARACTERS_PER_TOKEN
        async with self._request("POST", "chat/completions", body) as response:
            await _require_success(response)
            async for event in httpx2.EventSource(response):
                arrival_ns = time.perf_counter_ns()
                if event.data.strip() == "[DONE]":
                    return reply
                if event.data and (room := room - _add_chunk(reply, event.data, arrival_ns)) < 0:
                    raise ServerError("it sent far more text than max_tokens allows; use a server that honours it")
        if not reply.finish_reason:
            raise ServerError("its stream ended in the middle of an answer; check its log")
        return reply


def _add_chunk(reply: Reply, data: str, arrival_ns: int) -> int:
    """Return the number of characters that the chunk adds."""
    chunk = msgspec.json.decode(data, type=_Chunk, strict=False)
    if chunk.error:
        raise ServerError(f"it sent an error ({_error_message(data)}); check its log")
    reply.usage = chunk.usage or reply.usage
    choice = chunk.choices[0] if chunk.choices else _Choice()
    delta = choice.delta or _Delta()
    reply.finish_reason = choice.finish_reason or reply.finish_reason
    reply.content += delta.content or ""
    if text := (delta.reasoning_content or delta.reasoning or "") + (delta.content or ""):
        reply.pieces.append((arrival_ns, text))
    return len(text)


def _error_message(body: str) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, LookupError, TypeError):
        return body


async def _require_success(response: httpx2.Response) -> None:
    if response.is_success:
        return
    body = await anext(response.aiter_bytes(_MAX_ERROR_BYTES), b"")
    cause = f"it answered with status {response.status_code} ({_error_message(body.decode(errors='replace'))})"
    remedy = {401: "give its key with --api-key", 404: "check its address, and --server-model"}
    kind = StillLoading if response.status_code == 503 else ServerError
    raise kind(f"{cause}; {remedy.get(response.status_code, 'check its settings')}")


async def together(coroutines: Iterable[Coroutine[None, None, _Result]]) -> list[_Result]:
    """Run the coroutines at once. The first ServerError cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:  # In Python before 3.11.4, `except*` would wrap the error in a group again.
        if all(isinstance(error, ServerError) for error in errors.exceptions):
            raise errors.exceptions[0] from None
        raise
    return [task.result() for task in tasks]
