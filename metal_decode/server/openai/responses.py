"""Responses in OpenAI's format, with llama-server's additions."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from msgspec import Raw, json
from starlette.responses import Response

from metal_decode.chat.output_parser import OutputParser
from metal_decode.runtime.generation import RequestState, timings
from metal_decode.runtime.logprobs import TokenLogprob
from metal_decode.runtime.scheduler import Update
from metal_decode.serving.input_processor import InputProcessor
from metal_decode.tokenizer.detokenizer import Detokenizer

Object = dict[str, Any]

_LOGPROB_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
# Clients that split a stream with `str.splitlines` would split at these too.
_LINE_ENDS = {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}


def as_json(data: Object) -> bytes:
    text = json.encode(data)
    for raw, escaped in _LINE_ENDS.items():
        text = text.replace(raw, escaped)
    return text


def json_response(data: Object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(as_json(data), status, headers, "application/json")


class Choice(ABC):
    """One generation, built from the updates received so far. The worker's `state` may be further ahead."""

    prompt_logprobs: list[TokenLogprob] | None = None

    def __init__(self, input_processor: InputProcessor, state: RequestState) -> None:
        self.state, self._input_processor = state, input_processor
        self.count = 0
        self.finish: str | None = None

    def advance(self, update: Update) -> Object:
        """Apply an update, and return the fields to stream for it, which may be none."""
        logprobs, self.count = self.state.logprobs[self.count : update.n_sampled], update.n_sampled
        self.finish = update.stop and ("stop" if update.stop in ("eos", "stop") else "length")
        return self._append(update.text, logprobs)

    @abstractmethod
    def _append(self, text: str, logprobs: list[TokenLogprob]) -> Object: ...

    @abstractmethod
    def full(self) -> Object: ...


class ChatChoice(Choice):
    def __init__(self, input_processor: InputProcessor, state: RequestState, parser: OutputParser) -> None:
        super().__init__(input_processor, state)
        self._parser = parser
        self._entries: list[Raw] = []  # Encoded as they arrive, so that `full` does not block the event loop.

    def _append(self, text: str, logprobs: list[TokenLogprob]) -> Object:
        new, calls = self._parser.push(text, last=bool(self.finish)), self._parser.message.calls
        if self._parser.is_done or (calls and self.finish == "stop"):
            self.finish = "tool_calls"
        indexed = [{"index": i} | call.to_openai() for i, call in enumerate(new.calls, len(calls) - len(new.calls))]
        parts = {"reasoning_content": new.reasoning, "content": new.content, "tool_calls": indexed}
        delta = {key: value for key, value in parts.items() if value}
        entries = [Raw(json.encode(self._input_processor.format_logprob(entry))) for entry in logprobs]
        self._entries += entries
        return {"delta": delta, "logprobs": self._logprobs(entries)} if delta or logprobs else {}

    def full(self) -> Object:
        return {"message": self._parser.message.to_openai(), "logprobs": self._logprobs(self._entries)}

    def _logprobs(self, entries: list[Raw]) -> Object | None:
        return None if self.state.config.top_logprobs is None else {"content": entries}


class TextChoice(Choice):
    def __init__(self, input_processor: InputProcessor, state: RequestState, echo: str | None) -> None:
        super().__init__(input_processor, state)
        self._echo, self._text = echo, ""
        self._offsets = Detokenizer(input_processor.tokenizer, starts_text=True)
        self._offset = 0
        columns = () if state.config.top_logprobs is None else _LOGPROB_COLUMNS
        self._logprobs: dict[str, list[Any]] = {name: [] for name in columns}
        self.prompt_logprobs = [] if echo is not None and self._logprobs else None

    def _append(self, text: str, logprobs: list[TokenLogprob]) -> Object:
        n_sent = len(self._logprobs.get("tokens", ()))
        if self._echo is not None:
            if self.prompt_logprobs is not None:
                for token, entry in zip(self.state.prompt_tokens, [None, *self.prompt_logprobs], strict=True):
                    self._add_logprob(token, entry)
            text, self._offset, self._echo = self._echo + text, len(self._echo), None
        elif not n_sent and self._logprobs:
            self._offsets = Detokenizer(self._input_processor.tokenizer)
        for entry in logprobs:
            self._add_logprob(entry.token, entry)
        self._text += text
        new = {name: column[n_sent:] for name, column in self._logprobs.items()}
        return {"text": text, "logprobs": new or None} if text or new.get("tokens") else {}

    def _add_logprob(self, token: int, entry: TokenLogprob | None) -> None:
        spelling, top = self._input_processor.tokenizer.token_text, dict[str, float]()
        for candidate, logprob in [*entry.top, (token, entry.logprob)] if entry else ():
            top.setdefault(spelling(candidate), logprob)  # Two tokens may be spelt alike.
        row = (spelling(token), entry and entry.logprob, Raw(json.encode(top or None)), self._offset)
        for column, value in zip(self._logprobs.values(), row, strict=True):
            column.append(value)
        self._offset += len(self._offsets.push(token))

    def full(self) -> Object:
        return {"text": self._text, "logprobs": self._logprobs or None}


class CompletionResponse:
    def __init__(self, model: str, choices: Sequence[Choice], choices_per_prompt: int) -> None:
        self.choices, self._prompts = choices, [choice.state for choice in choices[::choices_per_prompt]]
        self._is_chat = isinstance(choices[0], ChatChoice)
        self._header = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": "metal-decode",
        }

    def full(self) -> Object:
        choices = [{"index": i, "finish_reason": c.finish} | c.full() for i, c in enumerate(self.choices)]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._header | {"object": kind, "choices": choices, "usage": self.usage(), "timings": self.timings()}

    def chunk(self, *choices: Object) -> Object:
        blank: Object = {"delta": {}} if self._is_chat else {"text": ""}
        blank |= {"finish_reason": None, "logprobs": None}
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._header | {"object": kind, "choices": [blank | choice for choice in choices]}

    def opening_chunks(self) -> list[Object]:
        delta = {"role": "assistant", "content": None}
        return [self.chunk({"index": i, "delta": delta}) for i in range(len(self.choices))] if self._is_chat else []

    def usage(self) -> Object:
        prompt = sum(len(state.prompt_tokens) for state in self._prompts)
        completion = sum(choice.count for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(state.cached_tokens for state in self._prompts)},
        }

    def timings(self) -> Object:
        return timings([choice.state for choice in self.choices], sum(choice.count for choice in self.choices))
