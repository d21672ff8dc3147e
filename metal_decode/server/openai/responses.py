"""Responses, in OpenAI's shapes with llama-server's additions."""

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
    """One run, as far as its updates have come. The worker may be further on."""

    prompt_logprobs: list[TokenLogprob] | None = None

    def __init__(self, input_processor: InputProcessor, state: RequestState) -> None:
        self.state, self._input_processor = state, input_processor
        self.count = 0
        self.finish: str | None = None

    def advance(self, update: Update) -> Object:
        """What a stream is sent for it, if anything."""
        logprobs, self.count = self.state.logprobs[self.count : update.chosen], update.chosen
        self.finish = update.stop and ("stop" if update.stop in ("eos", "stop") else "length")
        return self._take(update.text, logprobs)

    @abstractmethod
    def _take(self, text: str, logprobs: list[TokenLogprob]) -> Object: ...

    @abstractmethod
    def whole(self) -> Object: ...


class ChatChoice(Choice):
    def __init__(self, input_processor: InputProcessor, state: RequestState, parser: OutputParser) -> None:
        super().__init__(input_processor, state)
        self._reader = parser
        self._entries: list[Raw] = []  # Encoded as they arrive, so that the whole does not block the event loop.

    def _take(self, text: str, logprobs: list[TokenLogprob]) -> Object:
        new, calls = self._reader.push(text, last=bool(self.finish)), self._reader.message.calls
        if self._reader.is_done or (calls and self.finish == "stop"):
            self.finish = "tool_calls"
        indexed = [{"index": at} | call.as_data() for at, call in enumerate(new.calls, len(calls) - len(new.calls))]
        parts = {"reasoning_content": new.reasoning, "content": new.content, "tool_calls": indexed}
        delta = {key: value for key, value in parts.items() if value}
        entries = [Raw(json.encode(self._input_processor.format_logprob(entry))) for entry in logprobs]
        self._entries += entries
        return {"delta": delta, "logprobs": self._logprobs(entries)} if delta or logprobs else {}

    def whole(self) -> Object:
        return {"message": self._reader.message.to_openai(), "logprobs": self._logprobs(self._entries)}

    def _logprobs(self, entries: list[Raw]) -> Object | None:
        return None if self.state.config.top_logprobs is None else {"content": entries}


class TextChoice(Choice):
    def __init__(self, input_processor: InputProcessor, state: RequestState, echo: str | None) -> None:
        super().__init__(input_processor, state)
        self._echo, self._text = echo, ""
        self._offsets = Detokenizer(input_processor.tokenizer, starts_text=True)
        self._offset = 0
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        self._logprobs: dict[str, list[Any]] = {name: [] for name in columns * (state.config.top_logprobs is not None)}
        self.prompt_logprobs = [] if echo is not None and self._logprobs else None

    def _take(self, text: str, logprobs: list[TokenLogprob]) -> Object:
        known = len(self._logprobs.get("tokens", ()))
        if self._echo is not None:
            if self.prompt_logprobs is not None:
                for token, entry in zip(self.state.prompt_tokens, [None, *self.prompt_logprobs], strict=True):
                    self._note(token, entry)
            text, self._offset, self._echo = self._echo + text, len(self._echo), None
        elif not known and self._logprobs:
            self._offsets = Detokenizer(self._input_processor.tokenizer)
        for entry in logprobs:
            self._note(entry.token, entry)
        self._text += text
        new = {name: column[known:] for name, column in self._logprobs.items()}
        return {"text": text, "logprobs": new or None} if text or new.get("tokens") else {}

    def _note(self, token: int, entry: TokenLogprob | None) -> None:
        spelling, top = self._input_processor.tokenizer.spelling, dict[str, float]()
        for each, logprob in [*entry.top, (token, entry.logprob)] if entry else ():
            top.setdefault(spelling(each), logprob)  # Two tokens may be spelt alike.
        row = (spelling(token), entry and entry.logprob, Raw(json.encode(top or None)), self._offset)
        for column, value in zip(self._logprobs.values(), row, strict=True):
            column.append(value)
        self._offset += len(self._offsets.push(token))

    def whole(self) -> Object:
        return {"text": self._text, "logprobs": self._logprobs or None}


class CompletionResponse:
    def __init__(self, model: str, choices: Sequence[Choice], per_prompt: int) -> None:
        self.choices, self._prompts = choices, [choice.state for choice in choices[::per_prompt]]
        self._is_chat = isinstance(choices[0], ChatChoice)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": "metal-decode",
        }

    def whole(self) -> Object:
        choices = [{"index": at, "finish_reason": each.finish} | each.whole() for at, each in enumerate(self.choices)]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self.usage(), "timings": self.timings()}

    def chunk(self, *choices: Object) -> Object:
        blank: Object = {"delta": {}} if self._is_chat else {"text": ""}
        blank |= {"finish_reason": None, "logprobs": None}
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": [blank | choice for choice in choices]}

    def openings(self) -> list[Object]:
        delta = {"role": "assistant", "content": None}
        return [self.chunk({"index": at, "delta": delta}) for at in range(len(self.choices) * self._is_chat)]

    def usage(self) -> Object:
        prompt, written = (
            sum(len(state.prompt_tokens) for state in self._prompts),
            sum(each.count for each in self.choices),
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(state.cached_tokens for state in self._prompts)},
        }

    def timings(self) -> Object:
        return timings([choice.state for choice in self.choices], sum(choice.count for choice in self.choices))
