"""Print generated text as it streams, followed by a line with the speed and the stop reason."""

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

_STOP_REASONS = {
    "eos": "at the model's end token",
    "length": "at -n",
    "context": "at the context length",
    "stop": "at a stop string",
    None: "by Ctrl-C",
}


class Printer:
    def __init__(self, input_processor: "InputProcessor", as_json: bool = False, split_reasoning: bool = False) -> None:
        """Prepare to print one answer. With `split_reasoning`, its reasoning goes to stderr and the rest to stdout."""
        self._input_processor, self._as_json, self._split_reasoning = input_processor, as_json, split_reasoning
        self._wrote_text = self._in_reasoning = False

    def stream(self, state: "RequestState", pieces: Iterator[str], parser: "OutputParser | None" = None) -> None:
        n_printed = 0
        try:
            for piece in pieces:
                delta = parser.push(piece, last=state.stop is not None) if parser else None
                if not state.has_text:  # Without a tokenizer, print comma-separated token ids.
                    piece = "".join(f",{token}" if n_printed else str(token) for token in state.tokens[n_printed:])
                    n_printed = len(state.tokens)
                if not self._as_json:
                    self._write(*((delta.reasoning, delta.content) if delta and self._split_reasoning else ("", piece)))
                if not console.stdout.is_open:
                    break
        finally:
            self._finish(state, parser)
            if not isinstance(sys.exception(), Exception) and console.stdout.is_open:
                console.say(_summary(state))

    def _write(self, reasoning: str, text: str) -> None:
        if reasoning:
            self._in_reasoning = True
            streams.write_error(click.style(reasoning, dim=True) if streams.is_terminal(sys.stderr) else reasoning)
        if text:
            if self._in_reasoning:
                streams.write_error("\n\n")
            self._wrote_text, self._in_reasoning = True, False
            console.stdout.write(text)

    def _finish(self, state: "RequestState", parser: "OutputParser | None") -> None:
        logprobs = state.logprobs[: len(state.tokens)]
        if not self._as_json:
            streams.write_error("\n" if self._in_reasoning else "")
            console.stdout.write("\n" if self._wrote_text else "")
            if logprobs:
                console.show_table(self._logprob_table(state))
        elif state.stop:
            data = {key: getattr(state, key) for key in ("prompt_tokens", "tokens", "text", "stop", "passes")}
            data |= asdict(state.draft_stats)
            if parser:
                text = parser.message.content if self._split_reasoning else state.text
                data |= {"message": parser.message.to_openai(), "text": text}
            if state.config.top_logprobs is not None:
                data["logprobs"] = list(map(self._input_processor.format_logprob, logprobs))
            console.show_json(data)

    def _logprob_table(self, state: "RequestState") -> Table:
        def name(token: int) -> str:
            return repr(self._input_processor.tokenizer.token_text(token)) if state.has_text else str(token)

        rows = [
            [name(entry.token), f"{entry.logprob:.3f}", *(f"{name(token)} {value:.3f}" for token, value in entry.top)]
            for entry in state.logprobs[: len(state.tokens)]
        ]
        headers = ["Token", "Logprob", *(f"Top {index + 1}" for index in range(len(rows[0]) - 2))]
        return Table("Log-probabilities", headers, rows, [])


def _summary(state: "RequestState") -> str:
    prefilled, steps = len(state.prompt_tokens) - state.cached_tokens, len(state.sampled) - 1
    cached = f" after {state.cached_tokens} cached" if state.cached_tokens else ""
    prefill_speed = f" at {prefilled / state.prefill_s:.1f} tokens/s" if state.prefill_s else ""
    decode_speed = f" at {steps / state.decode_s:.1f} tokens/s" if steps > 0 else ""
    text = f"Prompt: {prefilled} tokens{cached}{prefill_speed}. Generated: {len(state.tokens)} tokens{decode_speed}."
    if state.draft_stats.drafted:
        text += f" Drafted: {state.draft_stats.drafted} tokens, of which {state.draft_stats.accepted} were accepted."
    return f"{text} Stopped {_STOP_REASONS[state.stop]} ({state.stop or 'interrupted'})."
