"""Prefix caching: reuse the KV cache of the tokens that a prompt shares with an earlier sequence."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from weakref import WeakKeyDictionary

from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence

# A prompt's last tokens may change next turn: a chat template may open an answer differently once it is history.
_UNSTABLE_TAIL_TOKENS = 16
MIN_USEFUL_PREFIX = 64  # Tokens. A smaller saving is not worth a snapshot, or waiting for another job's prefill.
_MAX_DISCARDED_TOKENS = 256  # A sequence is forked, not rewound, if a rewind would discard more than this.
MAX_IDLE_SEQUENCES = 32  # Limits the cost of comparing each prompt with every cached sequence.


def common_prefix_length(cached: Sequence[int], prompt: Sequence[int]) -> int:
    """Count the shared tokens, except the prompt's last, which must be run again to get its logits."""
    limit = max(min(len(cached), len(prompt) - 1), 0)
    return next(compress(range(limit), map(operator.ne, cached, prompt)), limit)


@dataclass(frozen=True)
class CacheBudget:
    size: Callable[[int], int]  # A sequence's number of positions -> its bytes.
    total: int  # Bytes for all sequences.
    idle: int  # Bytes for the sequences that are not in use.


class PrefixCache:
    """Keeps the most recent sequence or, given a budget, as many recent sequences as fit."""

    def __init__(self, model: Model, budget: CacheBudget | None = None) -> None:
        self._model, self._budget = model, budget
        self.sequences: list[TokenSequence] = []  # Oldest first, including those in use.
        self._in_use: set[TokenSequence] = set()
        self._owners: WeakKeyDictionary[TokenSequence, Hashable] = WeakKeyDictionary()

    @contextmanager
    def acquire(self, prompt: Sequence[int], reuse: bool = True, owner: Hashable = None) -> Iterator[TokenSequence]:
        """Yield a sequence that holds a prefix of the prompt, for the caller's exclusive use until the block ends.

        Only sequences that the same `owner` acquired are reused.
        """
        sequence, shared = self._find_sequence(prompt if reuse else (), owner)
        self._owners[sequence] = owner
        if sequence.needs_snapshots:  # The next prompt will probably diverge where this one did, or near its end.
            divergence = shared if shared > sequence.length + MIN_USEFUL_PREFIX else 0
            sequence.snapshot_lengths = {len(prompt) - _UNSTABLE_TAIL_TOKENS, divergence}
        self.sequences = [*(cached for cached in self.sequences if self._budget and cached is not sequence), sequence]
        self._in_use.add(sequence)
        try:
            yield sequence
        except Exception:  # The sequence's KV cache may hold values that are not finite.
            self.sequences = [cached for cached in self.sequences if cached is not sequence]
            raise
        finally:
            self._in_use.remove(sequence)
            self.sequences.sort(key=lambda cached: cached is sequence)

    def _find_sequence(self, prompt: Sequence[int], owner: Hashable) -> tuple[TokenSequence, int]:
        """Return the cached sequence to continue from, and the length of the longest prefix match."""
        candidates = (cached for cached in reversed(self.sequences) if self._owners[cached] == owner)
        matches = {cached: common_prefix_length(cached.tokens, prompt) for cached in candidates}
        best = max(matches, key=lambda seq: (seq.rewind_target(matches[seq]), seq not in self._in_use), default=None)
        longest_match, shared = max(matches.values(), default=0), matches[best] if best else 0
        if best is None or not best.rewind_target(shared):
            return self._model.sequence(), longest_match
        in_use = best in self._in_use  # An unfinished generation may still resume.
        if budget := self._budget:
            should_fork = in_use or best.length - shared > min(shared, _MAX_DISCARDED_TOKENS)
            if should_fork and self._make_room(budget, best, shared):
                return best.fork(shared), longest_match
            if in_use:
                return self._model.sequence(), longest_match
        sequence = best.fork() if in_use else best
        sequence.rewind(shared)
        return sequence, longest_match

    def _make_room(self, budget: CacheBudget, original: TokenSequence, length: int) -> bool:
        """Evict the oldest idle sequences until a fork of `original` fits. If it cannot fit, evict none."""
        evictable = [cached for cached in self.sequences if cached is not original and cached not in self._in_use]
        cached_bytes = sum(budget.size(cached.capacity) for cached in self.sequences)
        excess_bytes = budget.size(length) + cached_bytes - budget.total
        if excess_bytes > sum(budget.size(cached.capacity) for cached in evictable):
            return False
        while excess_bytes > 0:
            self.sequences.remove(oldest := evictable.pop(0))
            excess_bytes -= budget.size(oldest.capacity)
        return True

    def trim(self, used_bytes: int) -> None:
        """Evict idle sequences, keeping the newest that fit both the idle budget and what `used_bytes` leaves."""
        assert self._budget
        free_bytes, idle = min(self._budget.idle, self._budget.total - used_bytes), 0
        for sequence in [cached for cached in reversed(self.sequences) if cached not in self._in_use]:
            size = self._budget.size(sequence.capacity)
            if size <= free_bytes and idle < MAX_IDLE_SEQUENCES and sequence.length:
                free_bytes, idle = free_bytes - size, idle + 1
            else:
                self.sequences.remove(sequence)
