"""How the memory beside the weights is shared among requests and kept prefixes."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from metal_decode.engine import memory
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels.base import Kernels
from metal_decode.model.sequence import GROWTH
from metal_decode.runtime.prefix_cache import CacheBudget
from metal_decode.serving.session import Session

_log = logging.getLogger(__name__)

_USABLE = 0.75  # Of what the weights and a pass leave.
_MOST_IDLE_BYTES = 8 << 30


def _fit(held: Checkpoint, others: Sequence[Checkpoint], kernels: Kernels, available: int) -> tuple[int, CacheBudget]:
    @cache
    def of_growths(count: int) -> int:
        return memory.sequence_bytes(held, kernels, count * GROWTH)

    def size(positions: int) -> int:
        return of_growths(-(-positions // GROWTH))

    def room(positions: int) -> int:
        needed = sum(memory.needed_bytes(each, kernels, positions) for each in (held, *others))
        return int(_USABLE * (available - needed + memory.sequence_bytes(held, kernels, positions)))

    lengths = range(GROWTH, held.config.context_length + GROWTH, GROWTH)
    fitting = bisect_right(lengths, False, key=lambda each: size(each) > room(each))
    context = min(GROWTH * max(fitting, 1), held.config.context_length)
    total = max(room(context), size(context))
    return context, CacheBudget(size, total, min(total // 2, _MOST_IDLE_BYTES))


def share(session: Session, idle_bytes: int | None) -> tuple[int, CacheBudget]:
    """The most positions that a request may have, and the budget. Of several ranks, the one with least room rules."""
    engine, speculation = session.engine, session.draft_setup.speculation
    draft = [speculation.draft.checkpoint] if speculation and speculation.draft else []
    fits = [
        _fit(held, draft * (rank == 0), engine.kernels, available)
        for rank, (held, available) in enumerate(engine.stage_memory)
    ]
    context = min(context for context, _ in fits)
    budget = min((budget for _, budget in fits), key=lambda each: each.total / each.size(context))
    if idle_bytes is not None:
        budget = replace(budget, idle=min(idle_bytes, budget.total))
    if context < (most := engine.checkpoint.config.context_length):
        _log.warning("Memory holds a context of %s tokens, and not the model's %s.", f"{context:,}", f"{most:,}")
    message = "Memory for caches: %d MiB, of which %d MiB may keep prefixes between requests."
    _log.info(message, budget.total >> 20, budget.idle >> 20)
    return context, budget
