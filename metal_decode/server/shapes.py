"""Responses, in OpenAI's shapes with llama-server's additions."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from msgspec import Raw, json
from starlette.responses import Response

from metal_decode.asking import Asking
from metal_decode.replies.reader import Reader
from metal_decode.runtime.generation import Transcript
from metal_decode.runtime.scheduler import Update
from metal_decode.runtime.scores import Score
from metal_decode.text.stream import TextStream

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

    prompt_scores: list[Score] | None = None

    def __init__(self, asking: Asking, run: Transcript) -> None:
        self.run, self._asking = run, asking
        self.count = 0
        self.finish: str | None = None

    def advance(self, update: Update) -> Object:
        """What a stream is sent for it, if anything."""
        scores, self.count = self.run.scores[self.count : update.chosen], update.chosen
        self.finish = update.stop and ("stop" if update.stop in ("eos", "stop") else "length")
        return self._take(update.text, scores)

    @abstractmethod
    def _take(self, text: str, scores: list[Score]) -> Object: ...

    @abstractmethod
    def whole(self) -> Object: ...


class ChatChoice(Choice):
    def __init__(self, asking: Asking, run: Transcript, reader: Reader) -> None:
        super().__init__(asking, run)
        self._reader = reader
        self._entries: list[Raw] = []  # Encoded as they arrive, so that the whole does not block the event loop.

    def _take(self, text: str, scores: list[Score]) -> Object:
        new, calls = self._reader.push(text, last=bool(self.finish)), self._reader.reply.calls
        if self._reader.is_done or (calls and self.finish == "stop"):
            self.finish = "tool_calls"
        indexed = [{"index": at} | call.as_data() for at, call in enumerate(new.calls, len(calls) - len(new.calls))]
        parts = {"reasoning_content": new.reasoning, "content": new.content, "tool_calls": indexed}
        delta = {key: value for key, value in parts.items() if value}
        entries = [Raw(json.encode(self._asking.described(score))) for score in scores]
        self._entries += entries
        return {"delta": delta, "logprobs": self._logprobs(entries)} if delta or scores else {}

    def whole(self) -> Object:
        return {"message": self._reader.reply.message(), "logprobs": self._logprobs(self._entries)}

    def _logprobs(self, entries: list[Raw]) -> Object | None:
        return None if self.run.rules.alternatives is None else {"content": entries}


class TextChoice(Choice):
    def __init__(self, asking: Asking, run: Transcript, echo: str | None) -> None:
        super().__init__(asking, run)
        self._echo, self._text = echo, ""
        self._offsets = TextStream(asking.tokenizer, starts_text=True)
        self._offset = 0
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        self._logprobs: dict[str, list[Any]] = {name: [] for name in columns * (run.rules.alternatives is not None)}
        self.prompt_scores = [] if echo is not None and self._logprobs else None

    def _take(self, text: str, scores: list[Score]) -> Object:
        known = len(self._logprobs.get("tokens", ()))
        if self._echo is not None:
            if self.prompt_scores is not None:
                for token, score in zip(self.run.prompt_tokens, [None, *self.prompt_scores], strict=True):
                    self._note(token, score)
            text, self._offset, self._echo = self._echo + text, len(self._echo), None
        elif not known and self._logprobs:
            self._offsets = TextStream(self._asking.tokenizer)
        for score in scores:
            self._note(score.token, score)
        self._text += text
        new = {name: column[known:] for name, column in self._logprobs.items()}
        return {"text": text, "logprobs": new or None} if text or new.get("tokens") else {}

    def _note(self, token: int, score: Score | None) -> None:
        spelling, top = self._asking.tokenizer.spelling, dict[str, float]()
        for each, logprob in [*score.top, (token, score.logprob)] if score else ():
            top.setdefault(spelling(each), logprob)  # Two tokens may be spelt alike.
        row = (spelling(token), score and score.logprob, Raw(json.encode(top or None)), self._offset)
        for column, value in zip(self._logprobs.values(), row, strict=True):
            column.append(value)
        self._offset += len(self._offsets.push(token))

    def whole(self) -> Object:
        return {"text": self._text, "logprobs": self._logprobs or None}


class Answer:
    def __init__(self, model: str, choices: Sequence[Choice], per_prompt: int) -> None:
        self.choices, self._prompts = choices, [choice.run for choice in choices[::per_prompt]]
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
        prompt, written = sum(len(run.prompt_tokens) for run in self._prompts), sum(each.count for each in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(run.reused for run in self._prompts)},
        }

    def timings(self) -> Object:
        """Summed over the choices."""
        runs = [choice.run for choice in self.choices]
        found: Object = {"cache_n": sum(run.reused for run in runs)}
        read = sum(len(run.prompt_tokens) - run.reused for run in runs), sum(run.prefill_s for run in runs)
        written = sum(choice.count for choice in self.choices), sum(run.decode_s for run in runs)
        for name, (count, seconds) in {"prompt": read, "predicted": written}.items():
            found |= {f"{name}_n": count, f"{name}_ms": 1e3 * seconds}
            found[f"{name}_per_token_ms"] = 1e3 * seconds / count if count else 0.0
            found[f"{name}_per_second"] = count / seconds if seconds else 0.0
        if drafted := sum(run.tally.drafted for run in runs):
            found |= {"draft_n": drafted, "draft_n_accepted": sum(run.tally.accepted for run in runs)}
        return found
