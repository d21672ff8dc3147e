"""The drafter that needs no model: what followed the recent tokens when they last appeared."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence

from metal_decode.runtime.speculative.planner import DraftToken

_ORDERS = (8, 4, 2, 1)  # Runs of these lengths are indexed.
_PLACES = 8  # The latest of a run's places that are kept. With `_LONGEST`, it bounds the work for a token.
_LONGEST = 32

# How often a guess was right, by the least length of its match and by whether the matches of that length were
# divided, alone, or several that agreed. From SmolLM2-1.7B's greedy answers.
_ODDS = {
    1: (0.09, 0.24, 0.44),
    2: (0.19, 0.45, 0.72),
    3: (0.2, 0.65, 0.75),
    4: (0.3, 0.72, 0.8),
    6: (0.4, 0.84, 0.88),
    10: (0.4, 0.89, 0.92),
    20: (0.4, 0.94, 0.95),
}
_LENGTHS = list(_ODDS)


class PromptLookupDrafter:
    accuracy = 0.4

    def __init__(self, text: Iterable[int]) -> None:
        self._text: list[int] = []
        self._places: dict[int, tuple[int, ...]] = {}  # By a run's hash, to save memory: where it ended, latest first.
        for token in text:
            self.append(token)

    def append(self, token: int) -> None:
        end, recent = len(self._text), tuple(self._text[-_ORDERS[0] :])
        for order in _ORDERS:
            if order <= end:
                key = hash(recent[-order:])
                self._places[key] = (end, *self._places.get(key, ())[: _PLACES - 1])
        self._text.append(token)

    def cost(self) -> float:
        return 0.0

    def propose(self, ahead: Sequence[int]) -> DraftToken | None:
        recent = (*self._text[-_LONGEST:], *ahead)[-_LONGEST:]
        places = next(filter(None, (self._places.get(hash(recent[-order:])) for order in _ORDERS)), ())
        lengths = [self._matched(recent, end) for end in places]
        if not (longest := max(lengths, default=0)):
            return None
        votes = Counter(self._text[end] for end, length in zip(places, lengths, strict=True) if length == longest)
        token = max(votes, key=votes.__getitem__)  # Of equals, the latest.
        support = 0 if 2 * votes[token] <= votes.total() else 2 if votes[token] == votes.total() > 1 else 1
        least = _LENGTHS[bisect_right(_LENGTHS, longest) - 1]
        return DraftToken(token, ("lookup", least, support), _ODDS[least][support])

    def _matched(self, recent: Sequence[int], end: int) -> int:
        most = min(end, len(recent))
        return next((back for back in range(most) if self._text[end - 1 - back] != recent[-1 - back]), most)
