"""Tokens to text as they arrive: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Mapping, Sequence

from metal_decode.tokenizer import Tokenizer

_FIRST_SURROGATE = 0xD800


def sure_length(text: str, marks: Sequence[str]) -> int:
    """Without an ending that may yet become one of the marks."""
    starts = (mark[:size] for mark in marks for size in range(1, min(len(mark), len(text) + 1)))
    return len(text) - max((len(start) for start in starts if text.endswith(start)), default=0)


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        starts_text: bool = False,
        shown: Mapping[int, str] | None = None,
    ) -> None:
        """`shown` gives text to some control tokens."""
        self._tokenizer, self._shown = tokenizer, shown or {}
        # A control token has no text. One that a stop string spells gets a mark that no decoded text can hold.
        self._marks: dict[int, str] = {}
        self._stops = [stop for stop in stops if stop]
        for stop in list(self._stops):
            for token, text in tokenizer.controls_in(stop).items():
                if token not in self._shown:
                    mark = self._marks.setdefault(token, chr(_FIRST_SURROGATE + len(self._marks) % 2048))
                    stop = stop.replace(text, mark)
            self._stops += [stop] * (stop not in self._stops)
        self._unmarked = dict.fromkeys(map(ord, self._marks.values()))
        self._drop_space = starts_text and tokenizer.adds_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # An ending that may yet become a stop string.
        self.stopped = False

    def push(self, token: int) -> str:
        piece = self._shown[token].encode() if token in self._shown else self._tokenizer.piece(token)
        if piece and self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._held + self._decoder.decode(piece) + self._marks.get(token, "")
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)].translate(self._unmarked)
        cut = sure_length(text, self._stops)
        self._held = text[cut:]
        return text[:cut].translate(self._unmarked)

    def finish(self) -> str:
        """Whatever was held back. An unfinished character becomes U+FFFD."""
        return "" if self.stopped else self._held.translate(self._unmarked) + self._decoder.decode(b"", final=True)
