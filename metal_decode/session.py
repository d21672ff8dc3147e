"""A loaded model with its last conversation: what the API, the command line and the server drive."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from metal_decode import catalog, engine
from metal_decode.asking import Asking, Chat, Request
from metal_decode.engine import drafting
from metal_decode.kernels.mlx_threads import claim_mlx
from metal_decode.ranks import Cluster
from metal_decode.replies.reader import Reader
from metal_decode.runtime import sampling, steps
from metal_decode.runtime.generation import Pieces, Transcript, generate
from metal_decode.runtime.prefixes import Prefixes
from metal_decode.text.chat import read_template

_log = logging.getLogger(__name__)


class Session:
    """A generation computes nothing until its pieces are read, and ends when they are dropped."""

    def __init__(
        self,
        model: catalog.Spec,
        kernels: str,
        threads: int | None,
        tokenizer: Path | None,
        draft: str | os.PathLike[str],
        template: str | os.PathLike[str] | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        source = None if template is None else read_template(template)
        checkpoint = catalog.open_checkpoint(model, tokenizer)
        chosen = drafting.resolve(draft, checkpoint)
        self.asking = Asking(checkpoint, source)
        self.engine = engine.announced((cluster or engine).load(checkpoint, kernels, threads))
        self.drafting = drafting.load(self.engine, chosen)
        _log.info("Speculation: %s", self.drafting.description)
        for notice in self.drafting.notices:
            _log.warning("%s", notice.message)
        self._conversation, self._completion = Prefixes(self.engine.model), Prefixes(self.engine.model)
        self._unused_variables: set[str] = set()

    def logits(self, prompt: str | Sequence[int]) -> np.ndarray:
        self._require_room(tokens := self.asking.ids(prompt))
        return steps.prefill_logits(self.engine.model, self.engine.model.sequence(), tokens)

    def generate(self, prompt: str | Sequence[int], request: Request) -> tuple[Transcript, Pieces]:
        run = self.asking.completion(prompt, request)
        # Elsewhere, a prompt's answer could depend on the prompt before it.
        return run, self._start(run, self._completion if self.engine.kernels.same_bits else Prefixes(self.engine.model))

    def chat(self, chat: Chat, request: Request) -> tuple[Transcript, Pieces, Reader]:
        run, reader = self.asking.chat(chat, request)
        for name in chat.template_vars:
            self.warn_if_unused(str(name))
        return run, self._start(run, self._conversation), reader

    def warn_if_unused(self, variable: str) -> None:
        if not (self.asking.template.uses(variable) or variable in self._unused_variables):
            self._unused_variables.add(variable)
            _log.warning("The chat template has no variable %s, so it has no effect.", variable)

    def _start(self, run: Transcript, prefixes: Prefixes) -> Pieces:
        self._require_room(run.prompt_tokens)
        sampling.warn_of_idle_filters(run.rules.sampling)
        return generate(self.engine.model, prefixes, self.drafting.speculation, run)

    def _require_room(self, tokens: Sequence[int]) -> None:
        claim_mlx()
        self.engine.require_room(len(tokens))
