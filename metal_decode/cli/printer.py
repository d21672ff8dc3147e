"""An answer as it arrives, and the line that follows it."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from metal_decode.cli import console, streams
from metal_decode.results.render.tables import Table

if TYPE_CHECKING:
    from metal_decode.chat.output_parser import OutputParser
    from metal_decode.runtime.generation import RequestState
    from metal_decode.serving.input_processor import InputProcessor

_STOPS = {
    "eos": "at the model's end token",
    "length": "at -n",
    "context": "at the context length",
    "stop": "at a stop string",
    None: "by Ctrl-C",
}


class Printer:
    def __init__(self, input_processor: "InputProcessor", as_json: bool = False, split_reasoning: bool = False) -> None:
        """With `split_reasoning` they go to stderr, and only the content to stdout."""
        self._input_processor, self._as_json, self._split_reasoning = input_processor, as_json, split_reasoning
        self._wrote = self._thinks = False

    def stream(self, state: "RequestState", pieces: Iterator[str], parser: "OutputParser | None" = None) -> None:
        self._wrote = self._thinks = False
        preserved_tokens = 0
        try:
            for piece in pieces:
                new = parser.push(piece, last=state.stop is not None) if parser else None
                if not state.has_text:
                    piece, preserved_tokens = (
                        "".join(f"{',' * bool(preserved_tokens)}{token}" for token in state.tokens[preserved_tokens:]),
                        len(state.tokens),
                    )
                if not self._as_json:
                    self._write(*((new.reasoning, new.content) if new and self._split_reasoning else ("", piece)))
                if not console.stdout.is_open:
                    break
        finally:
            self._end(state, parser)
            if not isinstance(sys.exception(), Exception) and console.stdout.is_open:
                console.say(_summary(state))

    def _write(self, thoughts: str, text: str) -> None:
        if thoughts:
            self._thinks = True
            streams.write_error(click.style(thoughts, dim=True) if streams.is_terminal(sys.stderr) else thoughts)
        if text:
            streams.write_error("\n\n" * self._thinks)
            self._wrote, self._thinks = True, False
            console.stdout.write(text)

    def _end(self, state: "RequestState", parser: "OutputParser | None") -> None:
        scores = state.logprobs[: len(state.tokens)]
        if not self._as_json:
            streams.write_error("\n" * self._thinks)
            console.stdout.write("\n" * self._wrote)
            if scores:
                console.show_table(self._table(state))
        elif state.stop:
            data = {key: getattr(state, key) for key in ("prompt_tokens", "tokens", "text", "stop", "passes")}
            data |= asdict(state.draft_stats)
            if parser:
                data |= {
                    "message": parser.message.to_openai(),
                    "text": parser.message.content if self._split_reasoning else state.text,
                }
            if state.config.top_logprobs is not None:
                data["logprobs"] = list(map(self._input_processor.format_logprob, scores))
            console.show_json(data)

    def _table(self, state: "RequestState") -> Table:
        def name(token: int) -> str:
            return repr(self._input_processor.tokenizer.spelling(token)) if state.has_text else str(token)

        rows = [
            [name(each.token), f"{each.logprob:.3f}", *(f"{name(token)} {logprob:.3f}" for token, logprob in each.top)]
            for each in state.logprobs[: len(state.tokens)]
        ]
        return Table(
            "Log-probabilities", ["Token", "Own", *(f"Top {at + 1}" for at in range(len(rows[0]) - 2))], rows, []
        )


def _summary(state: "RequestState") -> str:
    fed, steps = len(state.prompt_tokens) - state.cached_tokens, len(state.chosen) - 1
    parts = [f"Prompt: {fed} tokens" + f" after {state.cached_tokens} cached" * bool(state.cached_tokens)]
    if state.prefill_s:
        parts[0] += f" at {fed / state.prefill_s:.1f} tokens/s"
    parts.append(f"Generated: {len(state.tokens)} tokens")
    if steps > 0:
        parts[1] += f" at {steps / state.decode_s:.1f} tokens/s"
    if state.draft_stats.drafted:
        parts.append(
            f"Drafted: {state.draft_stats.drafted} tokens, of which {state.draft_stats.accepted} were accepted"
        )
    return ". ".join([*parts, f"Stopped {_STOPS[state.stop]} ({state.stop or 'interrupted'})."])
