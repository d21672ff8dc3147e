"""Follows generated text, to tell the reasoning at its start from the answer."""

from typing import Literal


class ReasoningSpan:
    """The reasoning runs from its opening tag to the end of the white space after its closing tag."""

    def __init__(self, opening: str, closing: str, is_open: bool) -> None:
        """`is_open` says that the prompt has opened the reasoning already."""
        self.closing, self._opening = closing, opening
        self._state: Literal["before", "open", "closed", "past"] = "open" if is_open else "before"
        self._held = ""  # Earlier text that may be the start of the next tag.
        self.n_pieces = 0  # How many of the pieces so far were at least in part reasoning.

    @property
    def is_open(self) -> bool:
        return self._state == "open"

    def consume(self, piece: str) -> int:
        """Add the text of one token, and return how many of its first characters are reasoning."""
        text = self._held + piece
        if self._state == "before":
            if (text := text.lstrip()).startswith(self._opening):
                self._state, text = "open", text.removeprefix(self._opening)
            else:
                self._state, self._held = ("before", text) if self._opening.startswith(text) else ("past", "")
        if self._state == "open":
            self.n_pieces += 1
            _, found, rest = text.partition(self.closing)
            self._state, self._held, text = ("closed", "", rest) if found else ("open", text[-len(self.closing) :], "")
        elif self._state != "closed":
            return 0
        if answer := text.lstrip():
            self._state = "past"
        return len(piece) - len(answer)
