"""The public Python API. docs/python.md describes it."""

import logging
import operator
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from metal_decode import catalog, decode, engine, files, machine
from metal_decode.decode import Sampling
from metal_decode.engine.memory import require_memory
from metal_decode.errors import InputError, ModelError
from metal_decode.generation import Generation, Memory
from metal_decode.model import Cache
from metal_decode.results.record import Mode
from metal_decode.text import chat
from metal_decode.text.stream import TextStream
from metal_decode.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_GREEDY = Sampling()


class LLM:
    """A loaded model. Get one from `load`."""

    def __init__(self, loaded: engine.Engine) -> None:
        self._engine = loaded
        self._conversation: Memory | None = None

    @property
    def kernels(self) -> str:
        """The name of the kernel set in use."""
        return self._engine.kernels.name

    @property
    def context_length(self) -> int:
        return self._engine.checkpoint.config.context_length

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._engine.checkpoint.vocabulary)

    def tokenize(self, text: str, *, add_bos: bool = True, special: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_bos, special)

    def logits(self, prompt: str | Sequence[int]) -> np.ndarray:
        """The logits after each token of the prompt: float32, (tokens, vocabulary)."""
        return decode.prefill_logits(self._engine.model, Cache(self._engine.kernels), self._ids(prompt))

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int | None = None,
        sampling: Sampling = _GREEDY,
        stop: str | Sequence[str] = (),
    ) -> Generation:
        """Continue text, or token ids. With ids and no usable tokenizer, the text stays empty."""
        tokens, stream = self._ids(prompt), None
        try:
            stream = self._stream(stop, starts_text=tokens == [self._tokenizer.vocabulary.bos])
        except ModelError as error:
            if stop:
                raise
            _log.warning("There will be ids but no text: %s.", str(error).partition(";")[0])
        return Generation(
            self._engine, tokens, _limit(max_tokens), sampling, stream, Memory(Cache(self._engine.kernels))
        )

    def chat(
        self,
        messages: Sequence[chat.Message],
        *,
        max_tokens: int | None = None,
        sampling: Sampling = _GREEDY,
        stop: str | Sequence[str] = (),
    ) -> Generation:
        """Answer as the assistant. What these messages share with the last finished chat is not computed again."""
        tokens, limit = self._ids(chat.encode(self._tokenizer, messages, self.context_length)), _limit(max_tokens)
        # The generation owns the cache until it ends, so two that overlap never share one.
        memory, self._conversation = self._conversation or Memory(Cache(self._engine.kernels)), None
        return Generation(self._engine, tokens, limit, sampling, self._stream(stop, True), memory, self._keep)

    def _keep(self, memory: Memory) -> None:
        self._conversation = memory

    def _stream(self, stop: str | Sequence[str], starts_text: bool) -> TextStream:
        return TextStream(self._tokenizer, [stop] if isinstance(stop, str) else stop, starts_text)

    def _ids(self, prompt: str | Sequence[int]) -> list[int]:
        machine.claim_mlx()
        if isinstance(prompt, str):
            self._tokenizer.require_room(prompt, self.context_length)
        if isinstance(prompt, bytes | bytearray):
            raise InputError("the prompt is bytes; decode it, or give a list of ids")
        tokens = self.tokenize(prompt) if isinstance(prompt, str) else [operator.index(token) for token in prompt]
        decode.require_prompt(self._engine.checkpoint.config, tokens)
        require_memory(self._engine.checkpoint, self._engine.kernels, len(tokens))
        return tokens


def _limit(max_tokens: int | None) -> int | None:
    if max_tokens is not None and max_tokens < 0:
        raise InputError(f"the token limit is {max_tokens}; give 0 or more, or leave it out for no limit")
    return max_tokens


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    kernels: str = "auto",
    threads: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
) -> LLM:
    """Load a path, a built-in name or owner/repo:QUANT. `tokenizer` is a llama2.c checkpoint's."""
    checkpoint = catalog.open_checkpoint(model, files.expanded(tokenizer) if tokenizer else None)
    return LLM(engine.announced(engine.load(checkpoint, kernels, threads)))


def benchmark(
    model: str | os.PathLike[str] | None = None,
    *,
    n_gen: int = 32,
    repetitions: int = 5,
    n_prompt: int = 0,
    depths: Sequence[int] = (0,),
    modes: Sequence[Mode] = ("sync", "pipelined"),
    kernels: str = "auto",
    threads: int | None = None,
) -> dict[str, Any]:
    """Run what `metal-decode bench` runs, and return the record that its `--json` prints."""
    from metal_decode.bench import runs, workload
    from metal_decode.results import storage

    asked = workload.Workload(
        n_gen=operator.index(n_gen),
        repetitions=operator.index(repetitions),
        n_prompt=operator.index(n_prompt),
        depths=tuple(map(operator.index, depths)),
        modes=tuple(modes),
        kernels=kernels,
        threads=threads,
    )
    return storage.to_data(runs.bench(catalog.open_checkpoint(model), asked))
