"""Sets up speculative decoding from a `--draft` value: off, prompt lookup (n-gram), or a draft model as well."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

from metal_decode import engine, hub
from metal_decode.errors import InputError, ModelError
from metal_decode.formats import vocabulary
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.model import COMPILED_TOKENS
from metal_decode.runtime.prefix_cache import PrefixCache
from metal_decode.runtime.speculative import SpeculativeConfig
from metal_decode.runtime.speculative.draft_model import DraftModel
from metal_decode.runtime.speculative.verify_widths import VerifyWidths
from metal_decode.utils.diagnostics import Notice

Draft: TypeAlias = Literal["auto", "off", "lookup"] | Checkpoint

# The default cost of verifying n tokens, relative to one: a smooth maximum of memory time and compute time.
# Measurements from autotuning or from generation replace it.
_DEFAULT_COSTS = {n: ((1 + (0.38 * n) ** 3) / (1 + 0.38**3)) ** (1 / 3) for n in range(1, COMPILED_TOKENS + 1)}
_MAX_COST_PER_TOKEN = 0.75  # Speculation is worthwhile if a verified token costs less than this much of a decode step.
_MAX_DRAFT_SIZE = 0.5  # Warn if the draft model reads more than this fraction of the target model's bytes.


@dataclass(frozen=True)
class DraftSetup:
    speculation: SpeculativeConfig | None
    description: str
    notices: tuple[Notice, ...] = ()


def resolve(spec: str | os.PathLike[str], target: Checkpoint) -> Draft:
    """Validate a `--draft` value, so that any error comes before the target model loads."""
    if spec in ("auto", "off", "lookup"):
        return cast(Draft, spec)
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f'draft is {spec!r}; give "auto", "off", "lookup" or a model')
    try:
        draft = hub.open_checkpoint(spec)
    except ModelError as error:
        raise ModelError(f"--draft takes auto, off, lookup or a model, and {error}") from None
    if difference := vocabulary.difference(draft, target):
        raise ModelError(
            f"{draft.name} cannot draft for {target.name}, because its vocabulary differs ({difference}); "
            "choose a smaller model of the same family, or --draft lookup"
        )
    return draft


def load(loaded: engine.Engine, draft: Draft, positions: int = 0) -> DraftSetup:
    if draft == "off":
        return DraftSetup(None, "off")
    widths, unproven = _verify_widths(loaded)
    if draft == "auto" and unproven:
        reason = f"on the {loaded.kernels.name} kernels, verifying several tokens at once is not known to be {unproven}"
        return DraftSetup(None, f"off, because {reason}")
    notices = []
    if not widths.exact:
        message = f"Verifying draft tokens on the {loaded.kernels.name} kernels may round differently from single steps"
        notices.append(Notice("near_ties", f"{message}, so near-ties may differ from those of --draft off."))
    if isinstance(draft, str):
        return DraftSetup(SpeculativeConfig(widths), "lookup", tuple(notices))
    draft_engine = engine.load_alongside(loaded, draft, positions)
    draft_model = DraftModel(draft, loaded.checkpoint, draft_engine.model, PrefixCache(draft_engine.model))
    notices += [Notice(notice.code, f"The draft model: {notice.message}") for notice in draft_engine.notices]
    notices += _draft_notices(draft, loaded.checkpoint)
    return DraftSetup(SpeculativeConfig(widths, draft_model), f"{draft.name} and lookup", tuple(notices))


def _verify_widths(loaded: engine.Engine) -> tuple[VerifyWidths, str | None]:
    """Return the widths that may verify drafts. If `--draft auto` should stay off, also name what is unproven."""
    kernels, timed = loaded.kernels, loaded.pass_timings
    if kernels.batch_invariant:
        return VerifyWidths(_DEFAULT_COSTS, exact=True), None if kernels.batching_is_faster else "faster"
    if not (timed and timed.pass_ms.get(1, 0) > 0):
        return VerifyWidths(_DEFAULT_COSTS, exact=False), "batch-invariant"
    costs = {width: ms / timed.pass_ms[1] for width, ms in timed.pass_ms.items() if 1 <= width <= COMPILED_TOKENS}
    exact = {width: cost for width, cost in costs.items() if width == 1 or width in timed.batch_invariant_widths}
    if any(cost < _MAX_COST_PER_TOKEN * width for width, cost in exact.items()):
        return VerifyWidths(exact, exact=True), None
    return VerifyWidths(costs, exact=exact == costs), "faster" if exact == costs else "both batch-invariant and faster"


def _draft_notices(draft: Checkpoint, target: Checkpoint) -> Iterator[Notice]:
    if (share := draft.weight_bytes_per_token / target.weight_bytes_per_token) > _MAX_DRAFT_SIZE:
        message = f"{draft.name} reads {share:.0%} of the bytes that {target.name} does, so it will seldom be used."
        yield Notice("draft_model", f"{message} Choose a smaller one.")
    if (context := draft.config.context_length) < target.config.context_length:
        yield Notice("draft_model", f"Past {context} positions, {draft.name} drafts no more and lookup goes on alone.")
