"""A loaded model with its tokenizer and its last conversation: what the API and the command line both drive."""

import logging
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from metal_decode import catalog, engine, machine
from metal_decode.engine import drafting
from metal_decode.engine.memory import require_memory
from metal_decode.errors import InputError, ModelError
from metal_decode.runtime import steps
from metal_decode.runtime.generation import Rules, Transcript, generate
from metal_decode.runtime.prefixes import Prefixes
from metal_decode.runtime.sampling import Sampling
from metal_decode.text import chat
from metal_decode.text.stream import TextStream
from metal_decode.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

# Nothing is computed until the pieces are read. Dropping them ends the generation.
Started = tuple[Transcript, Iterator[str]]


@dataclass(frozen=True)
class Request:
    max_tokens: int | None
    sampling: Sampling
    stop: str | Sequence[str]

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 0:
            raise InputError(f"the token limit is {self.max_tokens}; give 0 or more, or leave it out for no limit")


class Session:
    def __init__(
        self,
        model: catalog.Spec,
        kernels: str,
        threads: int | None,
        tokenizer: Path | None,
        draft: str | os.PathLike[str],
    ) -> None:
        checkpoint = catalog.open_checkpoint(model, tokenizer)
        chosen = drafting.resolve(draft, checkpoint)
        self.engine = engine.announced(engine.load(checkpoint, kernels, threads))
        self.drafting = drafting.load(self.engine, chosen)
        _log.info("Speculation: %s", self.drafting.description)
        for notice in self.drafting.notices:
            _log.warning("%s", notice.message)
        self.context_length = self.engine.checkpoint.config.context_length
        self._conversation, self._completion = Prefixes(self.engine.model), Prefixes(self.engine.model)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.engine.checkpoint.vocabulary)

    def logits(self, prompt: str | Sequence[int]) -> np.ndarray:
        tokens = self._ids(prompt)
        return steps.prefill_logits(self.engine.model, self.engine.model.sequence(), tokens)

    def generate(self, prompt: str | Sequence[int], request: Request) -> Started:
        tokens, stream = self._ids(prompt), None
        try:
            stream = self._stream(request, starts_text=tokens == [self.tokenizer.vocabulary.bos])
        except ModelError as error:
            if request.stop:
                raise
            _log.warning("There will be ids but no text: %s.", str(error).partition(";")[0])
        # Elsewhere, a prompt's answer could depend on the prompt before it.
        prefixes = self._completion if self.engine.kernels.same_bits else Prefixes(self.engine.model)
        return self._start(tokens, request, stream, prefixes)

    def chat(self, messages: Sequence[chat.Message], request: Request) -> Started:
        tokens = self._ids(chat.encode(self.tokenizer, messages, self.context_length))
        return self._start(tokens, request, self._stream(request, starts_text=True), self._conversation)

    def _start(self, prompt: list[int], request: Request, stream: TextStream | None, prefixes: Prefixes) -> Started:
        room = self.context_length - len(prompt) + 1  # The last token is never fed back.
        count = room if request.max_tokens is None else min(request.max_tokens, room)
        rules = Rules(
            sampling=request.sampling,
            count=count,
            at_count="length" if count == request.max_tokens else "context",
            end_tokens=self.engine.checkpoint.end_tokens,
            suppressed=vocabulary.suppressed if (vocabulary := self.engine.checkpoint.vocabulary) else (),
            stream=stream,
            speculation=self.drafting.speculation,
        )
        run = Transcript(prompt, has_text=stream is not None)
        return run, generate(self.engine.model, prefixes, rules, run)

    def _stream(self, request: Request, starts_text: bool) -> TextStream:
        return TextStream(
            self.tokenizer, [request.stop] if isinstance(request.stop, str) else request.stop, starts_text
        )

    def _ids(self, prompt: str | Sequence[int]) -> list[int]:
        machine.claim_mlx()
        if isinstance(prompt, bytes | bytearray):
            raise InputError("the prompt is bytes; decode it, or give a list of ids")
        if isinstance(prompt, str):
            self.tokenizer.require_room(prompt, self.context_length)
            prompt = self.tokenizer.encode(prompt)
        tokens = [operator.index(token) for token in prompt]
        steps.require_prompt(self.engine.checkpoint.config, tokens)
        require_memory(self.engine.checkpoint, self.engine.kernels, len(tokens))
        return tokens
