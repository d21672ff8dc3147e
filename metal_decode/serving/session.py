"""A loaded model with its prefix caches. The API, the command line and the server all use it."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from metal_decode import engine, hub
from metal_decode.chat.output_parser import OutputParser
from metal_decode.chat.template import read_template
from metal_decode.distributed import Cluster
from metal_decode.engine import draft_setup
from metal_decode.errors import InputError
from metal_decode.kernels.mlx_threads import claim_mlx
from metal_decode.runtime import decode_loop, sampling
from metal_decode.runtime.generation import Pieces, RequestState, generate
from metal_decode.runtime.prefix_cache import PrefixCache
from metal_decode.serving.input_processor import ChatRequest, GenerationParams, InputProcessor

_log = logging.getLogger(__name__)


class Session:
    """Generations are lazy: one computes only while its iterator is read, and ends when the iterator is dropped."""

    def __init__(
        self,
        model: hub.Spec,
        kernels: str,
        threads: int | None,
        tokenizer: Path | None,
        draft: str | os.PathLike[str],
        template: str | os.PathLike[str] | None = None,
        cluster: Cluster | None = None,
        ctx_size: int = 0,
        cache_type: str = "f16",
        draft_length: int | None = None,
    ) -> None:
        """A `ctx_size` of 0 means the model's own context length."""
        template_source = None if template is None else read_template(template)
        checkpoint = hub.open_checkpoint(model, tokenizer)
        draft_choice = draft_setup.resolve(draft, checkpoint, draft_length)
        self.input_processor = InputProcessor(checkpoint, template_source)
        if ctx_size > (limit := checkpoint.config.context_length):
            raise InputError(f"-c is {ctx_size}, and the model's context holds {limit}; lower it, or give -c 0")
        self.input_processor.context_length = ctx_size or limit
        loaded = engine.log_summary((cluster or engine).load(checkpoint, kernels, threads, cache_type=cache_type))
        self.draft_setup = draft_setup.load(loaded, draft_choice, length=draft_length)
        self.engine = replace(loaded, model=self.draft_setup.model)
        _log.info("Speculation: %s", self.draft_setup.description)
        for notice in self.draft_setup.notices:
            _log.warning("%s", notice.message)
        self._conversation, self._completion = PrefixCache(self.engine.model), PrefixCache(self.engine.model)
        self._unused_variables: set[str] = set()
        self._warned_of_budget = False

    def logits(self, prompt: str | Sequence[int]) -> np.ndarray:
        self._require_room(tokens := self.input_processor.ids(prompt))
        return decode_loop.prefill_logits(self.engine.model, self.engine.model.sequence(), tokens)

    def generate(self, prompt: str | Sequence[int], params: GenerationParams) -> tuple[RequestState, Pieces]:
        state = self.input_processor.completion(prompt, params)
        # Unless the kernels are batch-invariant, reusing a prefix would make an answer depend on the previous prompt.
        prefix_cache = self._completion if self.engine.kernels.batch_invariant else PrefixCache(self.engine.model)
        return state, self._start(state, prefix_cache)

    def chat(self, chat: ChatRequest, params: GenerationParams) -> tuple[RequestState, Pieces, OutputParser]:
        state, parser = self.input_processor.chat_choices(chat, [params])[0]
        for name in chat.template_vars:
            self.warn_if_unused(str(name))
        self.warn_if_never_reasons(chat.reasoning_budget)
        return state, self._start(state, self._conversation), parser

    def warn_if_unused(self, variable: str) -> None:
        if not (self.input_processor.template.uses(variable) or variable in self._unused_variables):
            self._unused_variables.add(variable)
            _log.warning("The chat template has no variable %s, so it has no effect.", variable)

    def warn_if_never_reasons(self, budget: int | None) -> None:
        if budget is not None and not (self.input_processor.chat_format.reasons or self._warned_of_budget):
            self._warned_of_budget = True
            _log.warning("The model has no reasoning tags that we know, so --reasoning-budget has no effect.")

    def _start(self, state: RequestState, prefix_cache: PrefixCache) -> Pieces:
        self._require_room(state.prompt_tokens)
        sampling.warn_if_filters_unused(state.config.sampling)
        return generate(self.engine.model, prefix_cache, self.draft_setup.speculation, state)

    def _require_room(self, tokens: Sequence[int]) -> None:
        claim_mlx()
        self.engine.require_room(len(tokens))
