"""Not computing again what a prompt shares with an earlier one."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from weakref import WeakKeyDictionary

from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence

_ENDING = 16  # Tokens. A template may open an answer in one way, and show it in the history in another.
MIN_USEFUL_PREFIX = 64
_DISPOSABLE = 256  # Tokens. To keep an ending of no more, a sequence is not copied.
MAX_IDLE_SEQUENCES = 32  # Idle sequences. Each prompt is compared with them all.


def common_prefix_length(known: Sequence[int], prompt: Sequence[int]) -> int:
    """Short of the prompt's last token, whose logits are needed."""
    most = max(min(len(known), len(prompt) - 1), 0)
    return next(compress(range(most), map(operator.ne, known, prompt)), most)


@dataclass(frozen=True)
class CacheBudget:
    """In bytes."""

    size: Callable[[int], int]  # Of a sequence of so many positions.
    total: int
    idle: int  # For those that nothing is using.


class PrefixCache:
    """It keeps the latest sequence, or with a budget as many of the latest as fit."""

    def __init__(self, model: Model, budget: CacheBudget | None = None) -> None:
        self._model, self._budget = model, budget
        self.kept: list[TokenSequence] = []  # The latest last. It has the lent ones too.
        self._in_use: set[TokenSequence] = set()
        self._owners: WeakKeyDictionary[TokenSequence, Hashable] = WeakKeyDictionary()

    @contextmanager
    def acquire(self, prompt: Sequence[int], reuse: bool = True, owner: Hashable = None) -> Iterator[TokenSequence]:
        """A sequence that holds a start of the prompt, for the caller alone. It comes back however the block ends.

        Only the sequences that were lent to the same `owner` are reused.
        """
        sequence, shared = self._start(prompt if reuse else (), owner)
        self._owners[sequence] = owner
        if sequence.needs_snapshots:  # The next prompt is likely to part from this one where this did, or near its end.
            sequence.snapshot_lengths = {len(prompt) - _ENDING, shared * (shared > sequence.length + MIN_USEFUL_PREFIX)}
        self.kept = [*(each for each in self.kept if self._budget and each is not sequence), sequence]
        self._in_use.add(sequence)
        try:
            yield sequence
        except Exception:  # Its states may hold values that are not finite.
            self.kept = [each for each in self.kept if each is not sequence]
            raise
        finally:
            self._in_use.remove(sequence)
            self.kept.sort(key=lambda each: each is sequence)

    def _start(self, prompt: Sequence[int], owner: Hashable) -> tuple[TokenSequence, int]:
        """Return the cached sequence to continue from, and the length of the longest prefix match."""
        own = (each for each in reversed(self.kept) if self._owners[each] == owner)
        shares = {each: common_prefix_length(each.tokens, prompt) for each in own}
        best = max(shares, key=lambda each: (each.rewind_target(shares[each]), each not in self._in_use), default=None)
        most, shared = max(shares.values(), default=0), shares[best] if best else 0
        if best is None or not best.rewind_target(shared):
            return self._model.sequence(), most
        in_use = best in self._in_use  # A generation that was left unfinished may yet go on.
        if budget := self._budget:
            if (in_use or best.length - shared > min(shared, _DISPOSABLE)) and self._make_room(budget, best, shared):
                return best.fork(shared), most
            if in_use:
                return self._model.sequence(), most
        sequence = best.fork() if in_use else best
        # As a step that was queued ahead has, since on a GPU the cache's size can change the rounding.
        sequence.reserve(sequence.length + (budget is None))
        sequence.rewind(shared)
        return sequence, most

    def _make_room(self, budget: CacheBudget, original: TokenSequence, length: int) -> bool:
        """For a fork, at the cost of the oldest others."""
        spare = [each for each in self.kept if each is not original and each not in self._in_use]
        over = budget.size(length) + sum(budget.size(each.capacity) for each in self.kept) - budget.total
        if over > sum(budget.size(each.capacity) for each in spare):
            return False
        while over > 0:
            self.kept.remove(oldest := spare.pop(0))
            over -= budget.size(oldest.capacity)
        return True

    def trim(self, used_bytes: int) -> None:
        """Drop the oldest idle ones, until they fit their budget beside those in use."""
        assert self._budget
        room, idle = min(self._budget.idle, self._budget.total - used_bytes), 0
        for sequence in [each for each in reversed(self.kept) if each not in self._in_use]:
            size = self._budget.size(sequence.capacity)
            if size <= room and idle < MAX_IDLE_SEQUENCES and sequence.length:
                room, idle = room - size, idle + 1
            else:
                self.kept.remove(sequence)
