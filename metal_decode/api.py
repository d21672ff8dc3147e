"""The public Python API. docs/python.md describes it."""

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from metal_decode import catalog, files
from metal_decode.asking import Asking, Chat, Request
from metal_decode.errors import InputError
from metal_decode.replies.reader import Reply
from metal_decode.runtime import steps
from metal_decode.runtime.generation import Stop, Transcript
from metal_decode.runtime.sampling import Sampling
from metal_decode.session import Session
from metal_decode.text.messages import Message

_GREEDY = Sampling()


class Generation:
    """Iterate over it for the text as it arrives, or call `read()` for all of it. Attributes are of the run so far."""

    def __init__(self, asking: Asking, run: Transcript, pieces: Iterator[str], reply: Reply | None = None) -> None:
        self.prompt_tokens = run.prompt_tokens
        self.tokens = run.tokens  # Without the end token.
        self.text = ""
        self.stop: Stop | None = None  # At the end: "eos", "length", "context" or "stop" (a stop string).
        self._asking, self._run, self._pieces, self._reply = asking, run, filter(None, pieces), reply

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        try:
            self.text += (piece := next(self._pieces))
            return piece
        finally:
            self.stop = self._run.stop

    @property
    def message(self) -> dict[str, Any]:
        """For the next chat, in OpenAI's form: its `content`, and any `reasoning_content` and `tool_calls`."""
        return (self._reply or Reply(content=self.text)).message()

    @property
    def logprobs(self) -> list[dict[str, Any]]:
        """For each of `tokens`, if they were asked for."""
        return list(map(self._asking.described, self._run.scores[: len(self.tokens)]))

    def read(self) -> str:
        """Run to the end, and return the whole text."""
        for _ in self:
            pass
        return self.text


class LLM:
    """A loaded model. Get one from `load`."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def kernels(self) -> str:
        """The name of the kernel set in use."""
        return self._session.engine.kernels.name

    @property
    def context_length(self) -> int:
        return self._session.asking.context_length

    def tokenize(self, text: str, *, add_bos: bool = True, special: bool = True) -> list[int]:
        return self._session.asking.tokenizer.encode(text, add_bos, special)

    def detokenize(self, tokens: Sequence[int], *, special: bool = False) -> str:
        """The text of these ids. Control tokens have none, unless `special`."""
        ids = list(map(operator.index, tokens))
        steps.require_ids(self._session.engine.checkpoint.config, ids)
        return self._session.asking.tokenizer.decode(ids, special)

    def logits(self, prompt: str | Sequence[int]) -> np.ndarray:
        """The logits after each token of the prompt: float32, (tokens, vocabulary)."""
        return self._session.logits(prompt)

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
        request = Request(max_tokens, sampling, stop, logprobs, json_schema)
        return Generation(self._session.asking, *self._session.generate(prompt, request))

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
        """Answer as the assistant. What these messages share with the last chat is not computed again.

        With tools or a schema the text is the message's content alone. Otherwise it has the thoughts too.
        A control token that a message or a tool spells is plain text, unless `parse_special`.
        """
        request = Request(max_tokens, sampling, stop, logprobs, json_schema)
        chat = Chat(messages, tools or (), template_vars or {}, parse_special=parse_special)
        run, pieces, reader = self._session.chat(chat, request)
        bare = bool(tools) or json_schema is not None
        read = ((piece, reader.push(piece, last=run.stop is not None)) for piece in pieces)
        return Generation(
            self._session.asking, run, (new.content if bare else piece for piece, new in read), reader.reply
        )


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    kernels: str = "auto",
    threads: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    draft: str | os.PathLike[str] = "auto",
    template: str | os.PathLike[str] | None = None,
) -> LLM:
    """Load a path, a built-in name or owner/repo:QUANT.

    `tokenizer` is a llama2.c checkpoint's. `draft` is "auto", "off", "lookup", or a smaller model to speculate with.
    `template` is a Jinja file or a format's name, in place of the model's chat template.
    """
    return LLM(Session(model, kernels, threads, files.expanded(tokenizer) if tokenizer else None, draft, template))


def benchmark(
    model: str | os.PathLike[str] | None = None,
    *,
    n_gen: int = 32,
    repetitions: int = 5,
    n_prompt: int = 0,
    depths: Sequence[int] = (0,),
    widths: Sequence[int] = (1,),
    modes: Sequence[Literal["sync", "pipelined", "speculative"]] = ("sync", "pipelined"),
    kernels: str = "auto",
    threads: int | None = None,
    draft: str | os.PathLike[str] | None = None,
    prompts: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Run what `metal-decode bench` runs, and return the record that its `--json` prints."""
    from metal_decode.bench import prompting, runs, workload
    from metal_decode.results import storage

    speculates, timed = "speculative" in modes, tuple(mode for mode in modes if mode != "speculative")
    if not speculates and (draft or prompts):
        raise InputError("draft and prompts are for the speculative mode; add it to modes, or leave them out")
    if speculates and not timed and (n_prompt or any(depths)):
        raise InputError("the speculative mode has no n_prompt or depths; add another mode, or leave them out")
    asked = workload.Workload(
        n_gen=operator.index(n_gen),
        repetitions=operator.index(repetitions),
        n_prompt=operator.index(n_prompt),
        depths=tuple(map(operator.index, depths)),
        widths=tuple(dict.fromkeys(map(operator.index, widths))),
        modes=timed or workload.MODES * speculates,
        kernels=kernels,
        threads=threads,
    )
    checkpoint = catalog.open_checkpoint(model)
    if speculates:
        path, drafts = files.expanded(prompts) if prompts else None, (draft,) if draft else ()
        prepared = prompting.prepare(checkpoint, path, drafts, asked.n_gen, asked.repetitions)
        asked = replace(asked, modes=timed, prompting=prepared)
    *_, record = runs.Run(checkpoint, [asked]).bench()
    return storage.to_data(record)
