"""Prompt lookup (n-gram) speculative decoding: draft the token that followed the recent tokens earlier in the text."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence

from metal_decode.runtime.speculative.answer_history import AnswerHistory
from metal_decode.runtime.speculative.planner import DraftToken

_ORDERS = (8, 4, 2, 1)  # The lengths of the indexed n-grams.
_MAX_OCCURRENCES, _MAX_MATCH = 8, 32  # Recent occurrences kept for an n-gram, and tokens compared. They bound the work.

# Acceptance rates measured on SmolLM2-1.7B's greedy answers to prompts that no benchmark uses, by minimum match length.
# The columns are for when the longest matches give the token no majority, a majority (or there is one match), and
# several unanimous votes.
_ACCEPTANCE_RATES = {
    1: (0.14, 0.32, 0.55),
    2: (0.15, 0.48, 0.65),
    3: (0.24, 0.56, 0.75),
    4: (0.3, 0.6, 0.8),
    6: (0.3, 0.77, 0.85),
    10: (0.3, 0.8, 0.9),
    20: (0.3, 0.97, 0.97),
}
_LENGTHS = list(_ACCEPTANCE_RATES)


class PromptLookupDrafter:
    accuracy = 0.4

    def __init__(self, text: Iterable[int]) -> None:
        self._text: list[int] = []
        self._index: dict[int, tuple[int, ...]] = {}  # N-gram hash (saves memory) -> where it ended, latest first.
        for token in text:
            self.append(token)

    def append(self, token: int) -> None:
        end, recent = len(self._text), tuple(self._text[-_ORDERS[0] :])
        for order in _ORDERS:
            if order <= end:
                key = hash(recent[-order:])
                self._index[key] = (end, *self._index.get(key, ())[: _MAX_OCCURRENCES - 1])
        self._text.append(token)

    def cost(self) -> float:
        return 0.0

    def propose(self, ahead: Sequence[int]) -> DraftToken | None:
        recent = (*self._text[-_MAX_MATCH:], *ahead)[-_MAX_MATCH:]
        ends = next(filter(None, (self._index.get(hash(recent[-order:])) for order in _ORDERS)), ())
        return _continuation(recent, [(self._text, end) for end in ends], "lookup")


class HistoryDrafter:
    """Lookup in the answers to the same owner's earlier requests."""

    accuracy = 0.4

    def __init__(self, history: AnswerHistory, owner: Hashable, prompt: Sequence[int]) -> None:
        self._history, self._owner, self._recent = history, owner, deque(prompt[-_MAX_MATCH:], _MAX_MATCH)

    def append(self, token: int) -> None:
        self._recent.append(token)

    def cost(self) -> float:
        return 0.0

    def propose(self, ahead: Sequence[int]) -> DraftToken | None:
        recent = (*self._recent, *ahead)[-_MAX_MATCH:]
        return _continuation(recent, self._history.find(self._owner, recent), "history")


def _continuation(recent: Sequence[int], places: Sequence[tuple[Sequence[int], int]], source: str) -> DraftToken | None:
    """Return the token at most of the places, each a text and a position, that match `recent` furthest back."""
    lengths = [_match_length(recent, *place) for place in places]
    if not (longest := max(lengths, default=0)):
        return None
    votes = Counter(text[end] for (text, end), length in zip(places, lengths, strict=True) if length == longest)
    token = max(votes, key=votes.__getitem__)  # The most recent wins a tie.
    support = 0 if 2 * votes[token] <= votes.total() else 2 if votes[token] == votes.total() > 1 else 1
    min_length = _LENGTHS[bisect_right(_LENGTHS, longest) - 1]
    return DraftToken(token, (source, min_length, support), _ACCEPTANCE_RATES[min_length][support])


def _match_length(recent: Sequence[int], text: Sequence[int], end: int) -> int:
    limit = min(end, len(recent))
    return next((back for back in range(limit) if text[end - 1 - back] != recent[-1 - back]), limit)
