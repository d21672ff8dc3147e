"""One run of text generation: its stream, its stopping rules, and what it leaves in the cache."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from metal_decode import decode, machine
from metal_decode.engine import Engine
from metal_decode.model import Cache
from metal_decode.text.stream import TextStream

Stop = Literal["eos", "length", "context", "stop"]


@dataclass(frozen=True)
class Memory:
    """A cache, and the tokens that it was filled with."""

    cache: Cache
    tokens: Sequence[int] = field(default_factory=list)

    def rewind(self, prompt: Sequence[int]) -> int:
        """Keep what the prompt shares, short of its last token, whose logits are needed. Return how much."""
        pairs = list(zip(self.tokens[: self.cache.length], prompt[:-1], strict=False))
        self.cache.length = next((at for at, (old, new) in enumerate(pairs) if old != new), len(pairs))
        return self.cache.length


@dataclass
class Details:
    """What the command line's report and trace need beyond a generation's public attributes."""

    chosen: list[int] = field(default_factory=list)  # Every token, the stop token included.
    first_logits: np.ndarray = field(default_factory=lambda: np.empty(0))
    has_text: bool = True
    reused: int = 0  # Prompt tokens that were already in the cache.
    prefill_s: float = 0.0
    decode_s: float = 0.0


class Generation:
    """Iterate over it for the text as it arrives, or call `read()` for all of it.

    `prompt_tokens`, `tokens` (without the stop token), `text` and `stop` describe the run so far.
    `stop` is None until it ends, and then "eos", "length", "context" or "stop" (a stop string).
    """

    def __init__(
        self,
        engine: Engine,
        prompt_tokens: list[int],
        max_tokens: int | None,
        sampling: decode.Sampling,
        stream: TextStream | None,
        memory: Memory,
        keep: Callable[[Memory], None] = lambda memory: None,
    ) -> None:
        self.prompt_tokens = prompt_tokens
        self.tokens: list[int] = []
        self.text = ""
        self.stop: Stop | None = None
        self._details = Details(has_text=stream is not None)
        self._pieces = self._text(self._ids(engine, max_tokens, sampling, memory), stream, memory, keep)

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        machine.claim_mlx()
        piece = next(self._pieces)
        self.text += piece
        return piece

    def read(self) -> str:
        """Run to the end, and return the whole text."""
        for _ in self:
            pass
        return self.text

    def _text(
        self, ids: Iterator[int], stream: TextStream | None, memory: Memory, keep: Callable[[Memory], None]
    ) -> Iterator[str]:
        for token in ids:
            if stream and (piece := stream.push(token)):
                yield piece
            if stream and stream.stopped:
                self.stop = "stop"
                break
        keep(Memory(memory.cache, self.prompt_tokens + self._details.chosen))
        if stream and (rest := stream.finish()):
            yield rest

    def _ids(self, engine: Engine, max_tokens: int | None, sampling: decode.Sampling, memory: Memory) -> Iterator[int]:
        model, prompt, details = engine.model, self.prompt_tokens, self._details
        sampler = decode.make_sampler(sampling, model.config.vocab_size)
        room = model.config.context_length - len(prompt) + 1  # The last token is never fed back.
        count = room if max_tokens is None else min(max_tokens, room)
        details.reused = memory.rewind(prompt)
        start = time.perf_counter()
        logits = decode.prefill(model, memory.cache, prompt[details.reused :])
        details.first_logits = np.array(logits)[0]
        details.prefill_s = time.perf_counter() - start
        for token in decode.pipelined_steps(model, memory.cache, logits, sampler, count):
            details.decode_s = time.perf_counter() - start - details.prefill_s
            details.chosen.append(token)
            if token in engine.checkpoint.end_tokens:
                self.stop = "eos"
                return
            self.tokens.append(token)
            yield token
        self.stop = "length" if count == max_tokens else "context"
