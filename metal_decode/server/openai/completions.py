"""The replies of completions and chat completions, in OpenAI's format with llama-server's additions."""

import secrets
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Raw, json

from metal_decode.chat.output_parser import OutputParser
from metal_decode.runtime.generation import RequestState
from metal_decode.runtime.logprobs import TokenLogprob
from metal_decode.runtime.scheduler import Update
from metal_decode.server.errors import ApiError
from metal_decode.server.fields import parse_body
from metal_decode.server.json_output import Object, data_event
from metal_decode.server.openai.requests import Body, ChatBody, CompletionBody, Defaults
from metal_decode.server.reply import ChatAnswer, Choice, Reply
from metal_decode.serving.input_processor import InputProcessor
from metal_decode.tokenizer.detokenizer import Detokenizer

_COMPLETION_TOKENS = 16  # OpenAI's default `max_tokens` for /v1/completions.
_LOGPROB_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_DONE = b"data: [DONE]\n\n"


def prepare_chat(data: bytes, processor: InputProcessor, defaults: Defaults, model: str) -> tuple[Body, Reply]:
    body = parse_body(data, ChatBody)
    choices = [ChatChoice(processor, state, parser) for state, parser in body.generations(defaults, processor)]
    return body, CompletionReply(model, choices, body)


def prepare_text(data: bytes, processor: InputProcessor, defaults: Defaults, model: str) -> tuple[Body, Reply]:
    body = parse_body(data, CompletionBody)
    params, prompts = body.params(defaults, body.n_top_logprobs, _COMPLETION_TOKENS), body.prompts
    states = processor.completion_choices([processor.ids(prompt) for prompt in prompts], params)
    echoes = [
        None if not body.echo else prompt if isinstance(prompt, str) else processor.tokenizer.decode(prompt)
        for prompt in prompts
    ]
    choices = [TextChoice(processor, state, echoes[index // body.n]) for index, state in enumerate(states)]
    return body, CompletionReply(model, choices, body)


class ChatChoice(ChatAnswer):
    def __init__(self, input_processor: InputProcessor, state: RequestState, parser: OutputParser) -> None:
        super().__init__(state, parser)
        self._input_processor = input_processor
        self._entries: list[Raw] = []  # Encoded as they arrive, so that `full` does not block the event loop.
        assert state.config.detokenizer
        self._offsets, self._n_characters = state.config.detokenizer.without_stops(), 0
        self._unplaced: deque[tuple[int, int, TokenLogprob]] = deque()  # Each with its token's span in the output.

    def advance(self, update: Update) -> Object:
        """Apply an update, and return the fields to stream for it, which may be none."""
        logprobs = self._new_logprobs(update)
        new = self.parse(update)
        first_call = len(self.parser.message.calls) - len(new.calls)
        indexed = [{"index": index} | call.to_openai() for index, call in enumerate(new.calls, first_call)]
        parts = {"reasoning_content": new.reasoning, "content": new.content, "tool_calls": indexed}
        delta = {key: value for key, value in parts.items() if value}
        entries = self._content_logprobs(logprobs, new.content_spans)
        self._entries += entries
        return {"delta": delta, "logprobs": self._logprobs(entries)} if delta or entries else {}

    def _content_logprobs(self, logprobs: list[TokenLogprob], spans: list[tuple[int, int]]) -> list[Raw]:
        """Return the entries of the tokens that spell these spans of the content."""
        for entry in logprobs:
            start = self._n_characters
            self._n_characters += len(self._offsets.push(entry.token))
            self._unplaced.append((start, self._n_characters, entry))
        entries = []
        for span_start, span_end in spans:
            while self._unplaced and self._unplaced[0][0] < span_end:
                start, end, entry = self._unplaced.popleft()
                if end > span_start or (start == span_start and self._input_processor.tokenizer.piece(entry.token)):
                    entries.append(Raw(json.encode(self._input_processor.format_logprob(entry))))
        return entries

    def full(self) -> Object:
        return {"message": self.parser.message.to_openai(), "logprobs": self._logprobs(self._entries)}

    def _logprobs(self, entries: list[Raw]) -> Object | None:
        return None if self.state.config.top_logprobs is None else {"content": entries}


class TextChoice(Choice):
    def __init__(self, input_processor: InputProcessor, state: RequestState, echo: str | None) -> None:
        super().__init__(state)
        self._input_processor = input_processor
        self._echo, self._text = echo, ""
        self._offsets = Detokenizer(input_processor.tokenizer, starts_text=True)
        self._offset = 0
        columns = () if state.config.top_logprobs is None else _LOGPROB_COLUMNS
        self._logprobs: dict[str, list[Any]] = {name: [] for name in columns}
        self.prompt_logprobs = [] if echo is not None and self._logprobs else None

    def advance(self, update: Update) -> Object:
        text, logprobs, n_sent = update.text, self._new_logprobs(update), len(self._logprobs.get("tokens", ()))
        self._advance(update)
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


def _finish_reason(choice: Choice) -> str:
    if isinstance(choice, ChatAnswer) and choice.ends_with_calls:
        return "tool_calls"
    return "stop" if choice.stop in ("eos", "stop") else "length"


class CompletionReply(Reply):
    choices: Sequence[ChatChoice | TextChoice]

    def __init__(self, model: str, choices: Sequence[ChatChoice | TextChoice], body: Body) -> None:
        self.choices, self._prompts = choices, [choice.state for choice in choices[:: body.n]]
        self._options = body.stream_options
        self._is_chat = isinstance(choices[0], ChatChoice)
        self._header = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": "metal-decode",
        }

    def full(self) -> Object:
        choices = [{"index": i, "finish_reason": _finish_reason(c)} | c.full() for i, c in enumerate(self.choices)]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._header | {"object": kind, "choices": choices, "usage": self.usage(), "timings": self.timings()}

    def _chunk(self, *choices: Object, **fields: object) -> bytes:
        blank: Object = {"delta": {}} if self._is_chat else {"text": ""}
        blank |= {"finish_reason": None, "logprobs": None}
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        chunk = self._header | {"object": kind, "choices": [blank | choice for choice in choices]}
        if self._options.continuous_usage_stats and choices:
            chunk["usage"] = self.usage()
        elif self._options.include_usage:
            chunk["usage"] = None
        return data_event(chunk | fields)

    def advance(self, index: int, update: Update) -> list[bytes]:
        choice, events = self.choices[index], []
        if self._is_chat and not choice.count:  # The role waits for the first token, so that benchmarks time that.
            events.append(self._chunk({"index": index, "delta": {"role": "assistant", "content": None}}))
        if fields := choice.advance(update):
            events.append(self._chunk({"index": index} | fields))
        if choice.stop:
            totals = {"timings": self.timings()} if all(each.stop for each in self.choices) else {}
            events.append(self._chunk({"index": index, "finish_reason": _finish_reason(choice)}, **totals))
        return events

    def keep_alive(self) -> bytes:
        """Benchmarks take the first chunk that has a choice for the first token."""
        started = [{"index": index} for index, choice in enumerate(self.choices) if choice.count and not choice.stop]
        return self._chunk(*started[:1])

    def closing(self) -> Iterable[bytes]:
        usage = [self._chunk(usage=self.usage(), timings=self.timings())] if self._options.include_usage else []
        return [*usage, _DONE]

    def failure(self, error: ApiError) -> Iterable[bytes]:
        return [data_event(error.body()), _DONE]

    def usage(self) -> Object:
        prompt = sum(len(state.prompt_tokens) for state in self._prompts)
        completion = sum(choice.count for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(state.cached_tokens for state in self._prompts)},
        }
