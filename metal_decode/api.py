"""The public Python API for running a model. docs/python.md describes it."""

import gc
import operator
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import mlx.core as mx
import numpy as np

from metal_decode.chat.messages import Message
from metal_decode.chat.output_parser import AssistantMessage
from metal_decode.errors import InputError
from metal_decode.runtime import decode_loop
from metal_decode.runtime.generation import RequestState, Stop, timings
from metal_decode.runtime.sampling import Sampling
from metal_decode.serving.input_processor import ChatRequest, GenerationParams, InputProcessor
from metal_decode.serving.session import Session
from metal_decode.utils import files
from metal_decode.utils.arguments import INTEGER, MAPPING, PATH, TEXT, TEXTS, checked, instance, list_of

_GREEDY = Sampling()
_checked = checked(
    **dict.fromkeys(["model", "tokenizer", "template"], PATH),
    **dict.fromkeys(["threads", "max_tokens", "logprobs", "draft_length"], INTEGER),
    **dict.fromkeys(["kernels", "cache_type", "text"], TEXT),
    prompt=TEXT | list_of("token ids", INTEGER),
    tokens=list_of("token ids", INTEGER),
    stop=TEXT | TEXTS,
    sampling=instance("a Sampling", Sampling),
    template_vars=MAPPING,
)


def _raise_closed() -> NoReturn:
    raise InputError("the model has been closed; use it before close(), or load it again")


class Generation(Iterator[str]):
    """Iterate over it for the text as it arrives, or call `read()` for all of it. Attributes update as it runs."""

    def __init__(
        self, processor: InputProcessor, state: RequestState, pieces: Iterator[str], message: AssistantMessage | None
    ) -> None:
        self.prompt_tokens = state.prompt_tokens
        self.tokens = state.tokens  # Without the end token.
        self.text = ""
        self.stop: Stop | None = None  # At the end: "eos", "length", "context" or "stop" (a stop string).
        self._state, self._message = state, message
        self._logprobs = lambda: list(map(processor.format_logprob, state.logprobs[: len(state.tokens)]))
        self._pieces: Iterator[str] = filter(None, pieces)

    def __next__(self) -> str:
        try:
            self.text += (piece := next(self._pieces))
            return piece
        finally:
            self.stop = self._state.stop

    @property
    def message(self) -> dict[str, Any]:
        """The answer as an OpenAI chat message: `content`, and any `reasoning_content` and `tool_calls`."""
        return (self._message or AssistantMessage(content=self.text)).to_openai()

    @property
    def logprobs(self) -> list[dict[str, Any]]:
        """The log-probabilities of each of `tokens`, if they were requested."""
        return self._logprobs()

    @property
    def timings(self) -> dict[str, float]:
        """Token counts, times and speeds so far, with the keys of llama-server's `timings`."""
        return timings([self._state], len(self._state.sampled))

    def _abandon(self) -> None:
        """Release the model. An unfinished generation must then fail, because its text would be cut short."""
        self._pieces = iter(()) if self.stop else iter(_raise_closed, None)
        self._logprobs = self._logprobs().copy  # The input processor would keep the model's file mapped.

    def read(self) -> str:
        """Run to the end, and return the whole text."""
        for _ in self:
            pass
        return self.text


class LLM:
    """A loaded model, which `load` returns. A `with` block closes it at the end."""

    def __init__(self, session: Session) -> None:
        self._open_session: Session | None = session
        self._generations = weakref.WeakSet[Generation]()

    def close(self) -> None:
        """Free the weights and the KV caches. Using the model or an unfinished generation afterwards is an error."""
        self._open_session = None
        for generation in self._generations:
            generation._abandon()
        gc.collect()
        mx.clear_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _session(self) -> Session:
        return self._open_session or _raise_closed()

    def _generation(
        self, state: RequestState, pieces: Iterator[str], message: AssistantMessage | None = None
    ) -> Generation:
        self._generations.add(generation := Generation(self._session.input_processor, state, pieces, message))
        return generation

    @property
    def kernels(self) -> str:
        """The name of the kernel set in use."""
        return self._session.engine.kernels.name

    @property
    def context_length(self) -> int:
        return self._session.input_processor.context_length

    @_checked
    def tokenize(self, text: str, *, add_bos: bool = True, special: bool = True) -> list[int]:
        return self._session.input_processor.tokenizer.encode(text, add_bos, special)

    @_checked
    def detokenize(self, tokens: Sequence[int], *, special: bool = False) -> str:
        """Return the text of these ids. Control tokens are left out unless `special` is true."""
        ids = list(map(operator.index, tokens))
        decode_loop.require_ids(self._session.engine.checkpoint.config, ids)
        return self._session.input_processor.tokenizer.decode(ids, special)

    @_checked
    def logits(self, prompt: str | Sequence[int]) -> np.ndarray:
        """The logits after each token of the prompt: float32, (tokens, vocabulary)."""
        return self._session.logits(prompt)

    @_checked
    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int | None = None,
        sampling: Sampling = _GREEDY,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        json_schema: Mapping[str, Any] | None = None,
    ) -> Generation:
        """Continue text, or token ids. With ids and no usable tokenizer, the text stays empty."""
        params = GenerationParams(max_tokens, sampling, stop, logprobs, json_schema)
        return self._generation(*self._session.generate(prompt, params))

    @_checked
    def chat(
        self,
        messages: Sequence[Message],
        *,
        max_tokens: int | None = None,
        sampling: Sampling = _GREEDY,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        json_schema: Mapping[str, Any] | None = None,
        tools: Sequence[Message] | None = None,
        template_vars: Mapping[str, Any] | None = None,
        parse_special: bool = False,
    ) -> Generation:
        """Generate the assistant's answer. The prefix that these messages share with the last chat is cached.

        With tools or a schema, the text is only the message's content. Otherwise it includes the reasoning.
        Control tokens written in a message or a tool are treated as plain text unless `parse_special` is true.
        """
        params = GenerationParams(max_tokens, sampling, stop, logprobs, json_schema)
        chat = ChatRequest(messages, tools or (), template_vars or {}, parse_special=parse_special)
        state, pieces, parser = self._session.chat(chat, params)
        content_only = bool(tools) or json_schema is not None
        parsed = ((piece, parser.push(piece, last=state.stop is not None)) for piece in pieces)
        texts = (delta.content if content_only else piece for piece, delta in parsed)
        return self._generation(state, texts, parser.message)


@_checked
def load(
    model: str | os.PathLike[str] | None = None,
    *,
    kernels: str = "auto",
    threads: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    draft: str | os.PathLike[str] = "auto",
    template: str | os.PathLike[str] | None = None,
    cache_type: str = "f16",
    draft_length: int | None = None,
) -> LLM:
    """Load a model from a path, a built-in name or owner/repo:QUANT.

    `tokenizer` is the tokenizer file of a llama2.c checkpoint. `draft` is "auto", "off", "lookup", "mtp", a draft
    model or Gemma 4's assistant. `draft_length` fixes the number of tokens in a draft.
    `template` is a Jinja file or the name of a built-in template, and replaces the model's chat template.
    `cache_type` is "f16", or "q8_0" for a KV cache of about half the size.
    """
    tokenizer_path = files.expand_user(tokenizer) if tokenizer else None
    return LLM(
        Session(
            model, kernels, threads, tokenizer_path, draft, template, cache_type=cache_type, draft_length=draft_length
        )
    )
