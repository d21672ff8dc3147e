"""Prompt lookup (n-gram) speculative decoding: draft the token that followed the recent tokens earlier in the text."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence

from metal_decode.runtime.speculative.planner import DraftToken

_ORDERS = (8, 4, 2, 1)  # The lengths of the indexed n-grams.
_MAX_OCCURRENCES, _MAX_MATCH = 8, 32  # Recent occurrences kept for an n-gram, and tokens compared. They bound the work.

# Acceptance rates measured on SmolLM2-1.7B's greedy answers, by minimum match length. The columns are for when the
# longest matches give the token no majority, a majority (or there is one match), and several unanimous votes.
_ACCEPTANCE_RATES = {
    1: (0.09, 0.24, 0.44),
    2: (0.19, 0.45, 0.72),
    3: (0.2, 0.65, 0.75),
    4: (0.3, 0.72, 0.8),
    6: (0.4, 0.84, 0.88),
    10: (0.4, 0.89, 0.92),
    20: (0.4, 0.94, 0.95),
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
        lengths = [self._match_length(recent, end) for end in ends]
        if not (longest := max(lengths, default=0)):
            return None
        votes = Counter(self._text[end] for end, length in zip(ends, lengths, strict=True) if length == longest)
        token = max(votes, key=votes.__getitem__)  # The most recent wins a tie.
        support = 0 if 2 * votes[token] <= votes.total() else 2 if votes[token] == votes.total() > 1 else 1
        min_length = _LENGTHS[bisect_right(_LENGTHS, longest) - 1]
        return DraftToken(token, ("lookup", min_length, support), _ACCEPTANCE_RATES[min_length][support])

    def _match_length(self, recent: Sequence[int], end: int) -> int:
        limit = min(end, len(recent))
        return next((back for back in range(limit) if self._text[end - 1 - back] != recent[-1 - back]), limit)
