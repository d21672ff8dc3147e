"""Incremental detokenization. It emits only whole characters, and never any part of a stop string."""

import codecs
import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from metal_decode.tokenizer import Tokenizer
from metal_decode.tokenizer.reasoning_span import ReasoningSpan

_FIRST_SURROGATE = 0xD800


def safe_length(text: str, delimiters: Iterable[str]) -> int:
    """The length of `text` without a suffix that could still grow into one of the delimiters."""
    prefixes = (delim[:size] for delim in delimiters for size in range(1, min(len(delim), len(text) + 1)))
    return len(text) - max((len(prefix) for prefix in prefixes if text.endswith(prefix)), default=0)


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        starts_text: bool = False,
        preserved_tokens: Mapping[int, str] | None = None,
        reasoning: ReasoningSpan | None = None,
        end_of_turn: Sequence[str] = (),
    ) -> None:
        """`preserved_tokens` has the text of the control tokens that must appear in the output.

        Inside the `reasoning`, only the strings in `end_of_turn` stop the text, and any of `stops` that spell its end.
        """
        self._tokenizer, self._preserved = tokenizer, preserved_tokens or {}
        # A control token has no text. If a stop string includes one, a lone surrogate stands in for it in both.
        self._stand_ins: dict[int, str] = {}
        self._stops = {stop: stop for stop in (*stops, *end_of_turn) if stop}  # Each form that may occur -> its string.
        for stop in list(self._stops):
            form = stop
            for token, text in tokenizer.controls_in(stop).items():
                if token not in self._preserved:
                    stand_in = self._stand_ins.setdefault(token, chr(_FIRST_SURROGATE + len(self._stand_ins) % 2048))
                    form = form.replace(text, stand_in)
            self._stops.setdefault(form, stop)
        self._reasoning = reasoning
        self._in_reasoning_too = [
            form
            for form, stop in self._stops.items()
            if stop in end_of_turn or (reasoning and reasoning.closing in stop)
        ]
        self._n_pending_reasoning = 0  # How many of the first characters of `_pending` are reasoning.
        self._drop_stand_ins = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._drop_space = starts_text and tokenizer.adds_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending = ""  # A suffix that could still grow into a stop string.
        self.stop_string: str | None = None  # The one that ended the text.

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _reasoning=copy.copy(self._reasoning), _decoder=copy.copy(self._decoder))
        return twin

    def without_stops(self) -> Self:
        """Return a copy that holds no text back, apart from unfinished characters."""
        twin = copy.copy(self)
        twin._stops, twin._in_reasoning_too = {}, []
        return twin

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def is_reasoning(self) -> bool:
        return bool(self._reasoning and self._reasoning.is_open)

    @property
    def n_reasoning_tokens(self) -> int:
        """The tokens of the reasoning so far, with its tags."""
        return self._reasoning.n_pieces if self._reasoning else 0

    def push(self, token: int) -> str:
        piece = self._preserved[token].encode() if token in self._preserved else self._tokenizer.piece(token)
        if piece and self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        new, answer_start = self._decoder.decode(piece) + self._stand_ins.get(token, ""), self._n_pending_reasoning
        if self._reasoning and (n_reasoning := self._reasoning.consume(new)):
            answer_start = len(self._pending) + n_reasoning
        text = self._pending + new
        offsets = (
            (text.find(form, 0 if form in self._in_reasoning_too else answer_start), form) for form in self._stops
        )
        if found := [(at, form) for at, form in offsets if at >= 0]:
            at, form = min(found)
            self.stop_string = self._stops[form]
            return text[:at].translate(self._drop_stand_ins)
        cut = min(
            safe_length(text, self._in_reasoning_too), answer_start + safe_length(text[answer_start:], self._stops)
        )
        self._pending, self._n_pending_reasoning = text[cut:], max(answer_start - cut, 0)
        return text[:cut].translate(self._drop_stand_ins)

    def finish(self) -> str:
        """Return the text that was held back. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        return self._pending.translate(self._drop_stand_ins) + self._decoder.decode(b"", final=True)
