"""The answers that a model wrote earlier, indexed for lookup. Agents repeat themselves from request to request."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

MAX_TOKENS, BYTES_PER_TOKEN = 32_768, 600  # For all owners together: under 20 MB.
CONTEXT_TOKENS = 32  # The end of the prompt that is kept with an answer, so that the answer's start can match.
_ORDERS = (16, 4, 2)  # The lengths of the indexed n-grams.
_MAX_OCCURRENCES = 4


@dataclass(frozen=True, eq=False)
class _Answer:
    owner: Hashable
    text: tuple[int, ...]
    start: int  # Where the prompt's end gives way to the answer.

    def ngrams(self) -> Iterator[tuple[int, list[int]]]:
        """Yield the position of each of the answer's tokens, and the hashes of the n-grams before it."""
        for end in range(self.start, len(self.text)):
            yield end, _keys(self.owner, self.text[max(end - _ORDERS[0], 0) : end])


def _keys(owner: Hashable, recent: Sequence[int]) -> list[int]:
    return [hash((owner, *recent[-order:])) for order in _ORDERS if order <= len(recent)]


class AnswerHistory:
    """Keeps the latest MAX_TOKENS tokens. An owner finds only its own answers, as in the prefix cache."""

    def __init__(self) -> None:
        self._answers: deque[_Answer] = deque()
        self._n_tokens = 0
        self._index: dict[int, tuple[tuple[_Answer, int], ...]] = {}  # N-gram hash -> where it ended, latest first.

    def add(self, owner: Hashable, prompt: Sequence[int], tokens: Sequence[int]) -> None:
        whole = (*prompt[-CONTEXT_TOKENS:], *tokens)
        text = whole[-MAX_TOKENS:]
        answer = _Answer(owner, text, max(len(text) - len(tokens), 0))
        self._n_tokens += len(text)
        while self._n_tokens > MAX_TOKENS:
            self._evict(self._answers.popleft())
        self._answers.append(answer)
        for end, keys in answer.ngrams():
            place = answer, end
            for key in keys:
                self._index[key] = (place, *self._index.get(key, ())[: _MAX_OCCURRENCES - 1])

    def _evict(self, answer: _Answer) -> None:
        self._n_tokens -= len(answer.text)
        for key in {key for _, keys in answer.ngrams() for key in keys}:
            if others := tuple(place for place in self._index.pop(key, ()) if place[0] is not answer):
                self._index[key] = others

    def find(self, owner: Hashable, recent: Sequence[int]) -> list[tuple[Sequence[int], int]]:
        """Return each text, and the position in it, that follows the longest indexed n-gram at the end of `recent`."""
        places = next(filter(None, map(self._index.get, _keys(owner, recent))), ())
        return [(answer.text, end) for answer, end in places if answer.owner == owner]  # Hashes can collide.
