"""Incremental detokenization. It emits only whole characters, and never any part of a stop string."""

import codecs
from collections.abc import Mapping, Sequence

from metal_decode.tokenizer import Tokenizer

_FIRST_SURROGATE = 0xD800


def safe_length(text: str, delimiters: Sequence[str]) -> int:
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
    ) -> None:
        """`preserved_tokens` has the text of the control tokens that must appear in the output."""
        self._tokenizer, self._preserved = tokenizer, preserved_tokens or {}
        # A control token has no text. If a stop string includes one, a lone surrogate stands in for it in both.
        self._stand_ins: dict[int, str] = {}
        self._stops = [stop for stop in stops if stop]
        for stop in list(self._stops):
            for token, text in tokenizer.controls_in(stop).items():
                if token not in self._preserved:
                    stand_in = self._stand_ins.setdefault(token, chr(_FIRST_SURROGATE + len(self._stand_ins) % 2048))
                    stop = stop.replace(text, stand_in)
            if stop not in self._stops:
                self._stops.append(stop)
        self._drop_stand_ins = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._drop_space = starts_text and tokenizer.adds_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending = ""  # A suffix that could still grow into a stop string.
        self.stopped = False

    def push(self, token: int) -> str:
        piece = self._preserved[token].encode() if token in self._preserved else self._tokenizer.piece(token)
        if piece and self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._pending + self._decoder.decode(piece) + self._stand_ins.get(token, "")
        if stop_offsets := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(stop_offsets)].translate(self._drop_stand_ins)
        cut = safe_length(text, self._stops)
        self._pending = text[cut:]
        return text[:cut].translate(self._drop_stand_ins)

    def finish(self) -> str:
        """Return the text that was held back. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        return self._pending.translate(self._drop_stand_ins) + self._decoder.decode(b"", final=True)
