"""The server's KV cache budget: the memory that the weights leave for requests and the prefix cache."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from metal_decode.engine import memory
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels.base import Kernels
from metal_decode.model.sequence import GROWTH, capacity_for
from metal_decode.runtime.prefix_cache import CacheBudget
from metal_decode.serving.session import Session

_log = logging.getLogger(__name__)

_USABLE_FRACTION = 0.75  # Of the memory that is left after the weights and a forward pass.
_MAX_IDLE_BYTES = 8 << 30


def _fit(stage: Checkpoint, drafts: Sequence[Checkpoint], kernels: Kernels, available: int) -> tuple[int, CacheBudget]:
    @cache
    def capacity_bytes(capacity: int) -> int:
        return sum(memory.sequence_bytes(model, kernels, capacity) for model in (stage, *drafts))

    def size(positions: int) -> int:
        return capacity_bytes(capacity_for(positions))

    def free_bytes(positions: int) -> int:
        needed = sum(memory.needed_bytes(model, kernels, positions) for model in (stage, *drafts))
        return int(_USABLE_FRACTION * (available - needed + size(positions)))

    lengths = range(GROWTH, stage.config.context_length + GROWTH, GROWTH)
    fitting = bisect_right(lengths, False, key=lambda length: size(length) > free_bytes(length))
    context = min(GROWTH * max(fitting, 1), stage.config.context_length)
    total = max(free_bytes(context), size(context))
    return context, CacheBudget(size, total, min(total // 2, _MAX_IDLE_BYTES))


def plan_cache(session: Session, idle_bytes: int | None) -> tuple[int, CacheBudget]:
    """Return a request's maximum context length, and the cache budget. The rank with the least room decides."""
    engine, speculation = session.engine, session.draft_setup.speculation
    draft = [speculation.draft.checkpoint] if speculation and speculation.draft else []
    stages = enumerate(engine.stage_memory)
    fits = [_fit(stage, [] if rank else draft, engine.kernels, available) for rank, (stage, available) in stages]
    context = min(context for context, _ in fits)
    budget = min((budget for _, budget in fits), key=lambda option: option.total / option.size(context))
    if idle_bytes is not None:
        budget = replace(budget, idle=min(idle_bytes, budget.total))
    if context < (full := session.input_processor.context_length):
        _log.warning("Memory holds a context of %s tokens, less than the full %s.", f"{context:,}", f"{full:,}")
    message = "KV cache budget: %d MiB, of which the prefix cache may keep %d MiB between requests."
    _log.info(message, budget.total >> 20, budget.idle >> 20)
    return context, budget
