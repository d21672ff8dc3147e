"""What a `--draft` value means for a loaded model, on this machine."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

from gguf import TokenType

from metal_decode import catalog, engine
from metal_decode.engine import memory
from metal_decode.errors import ModelError, SetupError
from metal_decode.findings import Notice
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.model import COMPILED_TOKENS, Model
from metal_decode.runtime.draft_model import DraftModel
from metal_decode.runtime.prefixes import Prefixes
from metal_decode.runtime.speculation import Speculation
from metal_decode.runtime.widths import Widths

Draft: TypeAlias = Literal["auto", "off", "lookup"] | Checkpoint

# Where no trial has timed them, until a generation has: reading the weights and multiplying, of which the slower rules.
_USUAL_COSTS = {
    width: ((1 + (0.38 * width) ** 3) / (1 + 0.38**3)) ** (1 / 3) for width in range(1, COMPILED_TOKENS + 1)
}
_PAYS = 0.75  # Of a step, for each token of a pass.
_LARGEST_SHARE = 0.5  # Of the target's bytes.


@dataclass(frozen=True)
class Drafting:
    speculation: Speculation | None
    description: str
    notices: tuple[Notice, ...] = ()


def resolve(spec: str | os.PathLike[str], target: Checkpoint) -> Draft:
    """Everything that can refuse it, before the target loads."""
    if spec in ("auto", "off", "lookup"):
        return cast(Draft, spec)
    try:
        draft = catalog.open_checkpoint(spec)
    except ModelError as error:
        raise ModelError(f"--draft takes auto, off, lookup or a model, and {error}") from None
    if difference := _difference(draft, target):
        raise ModelError(
            f"{draft.name} cannot draft for {target.name}, because its vocabulary differs ({difference}); "
            "choose a smaller model of the same family, or --draft lookup"
        )
    return draft


def _difference(draft: Checkpoint, target: Checkpoint) -> str | None:
    """Sizes of one family pad their vocabularies differently, with unused tokens."""
    sizes = f"{draft.config.vocab_size:,} tokens against {target.config.vocab_size:,}"
    own, other = draft.vocabulary, target.vocabulary
    if own is None or other is None:
        return None if draft.config.vocab_size == target.config.vocab_size else sizes
    common = min(len(own.tokens), len(other.tokens))
    if any(kind != TokenType.UNUSED for each in (own, other) for kind in each.types[common:]):
        return sizes
    differing = (
        token
        for token in range(common)
        if own.tokens[token] != other.tokens[token] and TokenType.UNUSED not in (own.types[token], other.types[token])
    )
    if (token := next(differing, None)) is None:
        return None
    return f"token {token} is {own.tokens[token][:40]!r} against {other.tokens[token][:40]!r}"


def load(loaded: engine.Engine, draft: Draft, positions: int = 0) -> Drafting:
    if draft == "off":
        return Drafting(None, "off")
    widths, why_not = _widths(loaded)
    if draft == "auto" and why_not:
        return Drafting(
            None, f"off, because on the {loaded.kernels.name} kernels a wide pass is not known to {why_not}"
        )
    notices = []
    if not widths.exact:
        message = f"Wide passes on the {loaded.kernels.name} kernels may round differently from single steps"
        notices.append(Notice("near_ties", f"{message}, so near-ties may differ from those of --draft off."))
    if isinstance(draft, str):
        return Drafting(Speculation(widths), "lookup", tuple(notices))
    model, own_notices = _draft_model(loaded, draft, positions)
    speculation = Speculation(widths, DraftModel(draft, loaded.checkpoint, model, Prefixes(model)))
    notices += [*own_notices, *_limits(draft, loaded.checkpoint)]
    return Drafting(speculation, f"{draft.name} and lookup", tuple(notices))


def _widths(loaded: engine.Engine) -> tuple[Widths, str | None]:
    """And what, if anything, they are not known to do."""
    kernels, trial = loaded.kernels, loaded.costs
    if kernels.same_bits:
        return Widths(_USUAL_COSTS, exact=True), None if kernels.wide_pays else "pay"
    if not (trial and trial.pass_ms.get(1, 0) > 0):
        return Widths(_USUAL_COSTS, exact=False), "give the same bits"
    costs = {width: ms / trial.pass_ms[1] for width, ms in trial.pass_ms.items() if 1 <= width <= COMPILED_TOKENS}
    same = {width: cost for width, cost in costs.items() if width == 1 or width in trial.same_bits}
    if any(cost < _PAYS * width for width, cost in same.items()):
        return Widths(same, exact=True), None
    return Widths(costs, exact=same == costs), "pay" if same == costs else "give the same bits and pay"


def _draft_model(loaded: engine.Engine, draft: Checkpoint, positions: int) -> tuple[Model, list[Notice]]:
    kernels = loaded.kernels
    needed = sum(memory.needed_bytes(each, kernels, positions) for each in (loaded.checkpoint, draft))
    if needed > (there := memory.available_bytes(kernels)):
        raise SetupError(
            f"{loaded.checkpoint.name} and {draft.name} need {needed / 1e9:.2f} GB together, and there are "
            f"{there / 1e9:.2f} GB; use a smaller draft model, or --draft lookup"
        )
    if kernels.device == "gpu":  # Its shapes need a trial of their own.
        own = engine.load(draft, "mlx" if kernels.name == "mlx" else "auto", positions=positions)
        model, notices = own.model, list(own.notices)
    else:  # Two pools of threads would take each other's cores.
        model, notices = Model.load(draft, kernels), list(engine.weight_notices(draft, kernels))
    return model, [Notice(notice.code, f"The draft model: {notice.message}") for notice in notices]


def _limits(draft: Checkpoint, target: Checkpoint) -> Iterator[Notice]:
    if (share := draft.weight_bytes_per_token / target.weight_bytes_per_token) > _LARGEST_SHARE:
        message = f"{draft.name} reads {share:.0%} of the bytes that {target.name} does, so it will seldom be asked."
        yield Notice("draft_model", f"{message} Choose a smaller one.")
    if (context := draft.config.context_length) < target.config.context_length:
        yield Notice("draft_model", f"Past {context} positions, {draft.name} drafts no more and lookup goes on alone.")
