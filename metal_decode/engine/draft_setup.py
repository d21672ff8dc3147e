"""What a `--draft` value means for a loaded model, on this machine."""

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
from metal_decode.runtime.speculative.verify_sizes import VerifySizes
from metal_decode.utils.diagnostics import Notice

Draft: TypeAlias = Literal["auto", "off", "lookup"] | Checkpoint

# Where no trial has timed them, until a generation has: reading the weights and multiplying, of which the slower rules.
_USUAL_COSTS = {
    width: ((1 + (0.38 * width) ** 3) / (1 + 0.38**3)) ** (1 / 3) for width in range(1, COMPILED_TOKENS + 1)
}
_PAYS = 0.75  # Of a step, for each token of a pass.
_LARGEST_SHARE = 0.5  # Of the target's bytes.


@dataclass(frozen=True)
class DraftSetup:
    speculation: SpeculativeConfig | None
    description: str
    notices: tuple[Notice, ...] = ()


def resolve(spec: str | os.PathLike[str], target: Checkpoint) -> Draft:
    """Everything that can refuse it, before the target loads."""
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
    widths, why_not = _widths(loaded)
    if draft == "auto" and why_not:
        return DraftSetup(
            None, f"off, because on the {loaded.kernels.name} kernels a wide pass is not known to {why_not}"
        )
    notices = []
    if not widths.exact:
        message = f"Wide passes on the {loaded.kernels.name} kernels may round differently from single steps"
        notices.append(Notice("near_ties", f"{message}, so near-ties may differ from those of --draft off."))
    if isinstance(draft, str):
        return DraftSetup(SpeculativeConfig(widths), "lookup", tuple(notices))
    own = engine.load_alongside(loaded, draft, positions)
    speculation = SpeculativeConfig(widths, DraftModel(draft, loaded.checkpoint, own.model, PrefixCache(own.model)))
    notices += [Notice(notice.code, f"The draft model: {notice.message}") for notice in own.notices]
    notices += _limits(draft, loaded.checkpoint)
    return DraftSetup(speculation, f"{draft.name} and lookup", tuple(notices))


def _widths(loaded: engine.Engine) -> tuple[VerifySizes, str | None]:
    """And what, if anything, they are not known to do."""
    kernels, trial = loaded.kernels, loaded.pass_timings
    if kernels.batch_invariant:
        return VerifySizes(_USUAL_COSTS, exact=True), None if kernels.batching_is_faster else "pay"
    if not (trial and trial.pass_ms.get(1, 0) > 0):
        return VerifySizes(_USUAL_COSTS, exact=False), "give the same bits"
    costs = {width: ms / trial.pass_ms[1] for width, ms in trial.pass_ms.items() if 1 <= width <= COMPILED_TOKENS}
    same = {width: cost for width, cost in costs.items() if width == 1 or width in trial.batch_invariant_widths}
    if any(cost < _PAYS * width for width, cost in same.items()):
        return VerifySizes(same, exact=True), None
    return VerifySizes(costs, exact=same == costs), "pay" if same == costs else "give the same bits and pay"


def _limits(draft: Checkpoint, target: Checkpoint) -> Iterator[Notice]:
    if (share := draft.weight_bytes_per_token / target.weight_bytes_per_token) > _LARGEST_SHARE:
        message = f"{draft.name} reads {share:.0%} of the bytes that {target.name} does, so it will seldom be asked."
        yield Notice("draft_model", f"{message} Choose a smaller one.")
    if (context := draft.config.context_length) < target.config.context_length:
        yield Notice("draft_model", f"Past {context} positions, {draft.name} drafts no more and lookup goes on alone.")
