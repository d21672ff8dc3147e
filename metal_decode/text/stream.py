"""Tokens to text as they arrive: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Sequence

from metal_decode.text.tokenizer import Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), starts_text: bool = False) -> None:
        self._tokenizer = tokenizer
        self._stops = [stop for stop in stops if stop]
        self._drop_space = starts_text and tokenizer.adds_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # An ending that may yet become a stop string.
        self.stopped = False

    def push(self, token: int) -> str:
        piece = self._tokenizer.piece(token)
        if piece and self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._held + self._decoder.decode(piece)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        sizes = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        cut = len(text) - max(sizes, default=0)
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        """Whatever was held back. An unfinished character becomes U+FFFD."""
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)
