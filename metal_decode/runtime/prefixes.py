"""Not computing again what a prompt shares with the last one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence

_ENDING = 16  # Tokens. A template may open an answer in one way, and show it in the history in another.
_WORTH_A_PASS = 64


def shared_length(known: Sequence[int], prompt: Sequence[int]) -> int:
    """Short of the prompt's last token, whose logits are needed."""
    most = min(len(known), len(prompt) - 1)
    return next((at for at in range(most) if known[at] != prompt[at]), most)


class Prefixes:
    """It keeps the latest sequence."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._latest: TokenSequence | None = None
        self._lent = False

    @contextmanager
    def lend(self, prompt: Sequence[int]) -> Iterator[TokenSequence]:
        """A sequence that holds a start of the prompt, for the caller alone. It comes back however the block ends."""
        latest, self._latest = self._latest, None
        shared = shared_length(latest.tokens, prompt) if latest else 0
        if latest and shared:  # A generation that was left unfinished may yet go on.
            sequence = latest.fork() if self._lent else latest
            # As a step that was queued ahead has, since on a GPU the cache's size can change the rounding.
            sequence.reserve(sequence.length + 1)
            sequence.rewind(shared)
        else:
            sequence = self._model.sequence()
        if sequence.forgets:  # The next prompt is likely to part from this one where this did, or near its end.
            sequence.marks = {len(prompt) - _ENDING, shared * (shared > sequence.length + _WORTH_A_PASS)}
        del latest  # Or it would stay in memory for the whole block.
        self._latest, self._lent = sequence, True
        try:
            yield sequence
        except Exception:  # Its states may hold values that are not finite.
            if self._latest is sequence:
                self._latest = None
            raise
        finally:
            self._lent &= self._latest is not sequence
