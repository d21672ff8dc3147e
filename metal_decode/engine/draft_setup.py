"""Sets up speculative decoding from a `--draft` value: off, lookup (n-gram), or a draft model or draft head as well."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, cast

from metal_decode import engine, hub
from metal_decode.engine import memory
from metal_decode.errors import InputError, ModelError, SetupError
from metal_decode.formats import draft_head, tensor_map, vocabulary, zeros
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.layers import DeltaNet
from metal_decode.formats.models import MTP_ARCHITECTURES
from metal_decode.model import COMPILED_TOKENS, Model
from metal_decode.model.gemma4_assistant import Gemma4Assistant
from metal_decode.model.mtp import MtpHead
from metal_decode.model.weights import load_weights
from metal_decode.runtime.prefix_cache import PrefixCache
from metal_decode.runtime.speculative.draft_head import HeadConfig
from metal_decode.runtime.speculative.draft_model import DraftModel
from metal_decode.runtime.speculative.speculator import SpeculativeConfig
from metal_decode.runtime.speculative.verify_widths import VerifyWidths
from metal_decode.utils.diagnostics import Notice

Draft: TypeAlias = Literal["auto", "off", "lookup"] | Checkpoint  # A draft head's tensor map has `nextn`.

# The default cost of verifying n tokens, relative to one, from the AVX2 kernels, which multiply four tokens at a time.
# Measurements from autotuning or from generation replace it.
_DEFAULT_COSTS = {1: 1.0, 2: 1.08, 3: 1.23, 4: 1.47, 5: 1.95, 6: 2.15, 7: 2.4, 8: 2.55}
_LONG_COSTS = {16: 4.7, 32: 8.6}
_MAX_COST_PER_TOKEN = 0.75  # Speculation is worthwhile if a verified token costs less than this much of a decode step.
_MAX_DRAFT_SIZE = 0.5  # Warn if the draft model reads more than this fraction of the target model's bytes.


@dataclass(frozen=True)
class DraftSetup:
    model: Model  # The target model. With a draft head, its sequences also keep the head's states.
    speculation: SpeculativeConfig | None
    description: str
    notices: tuple[Notice, ...] = ()


def resolve(spec: str | os.PathLike[str], target: Checkpoint, length: int | None = None) -> Draft:
    """Validate `--draft` and `--draft-length`, so that any error comes before the target model loads."""
    if length is not None and not 1 <= length < COMPILED_TOKENS:
        raise InputError(f"the draft length is {length}; give a number from 1 to {COMPILED_TOKENS - 1}")
    if length and spec == "off":
        raise InputError("--draft off has no draft length; leave out one of the two")
    if spec in ("auto", "off", "lookup"):
        return cast(Draft, spec)
    if spec == "mtp":
        return _mtp(target)
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f'draft is {spec!r}; give "auto", "off", "lookup", "mtp" or a model')
    try:
        path = hub.resolve(spec)
        draft = draft_head.read(path) if draft_head.is_head_file(path) else hub.open_checkpoint(spec)
    except ModelError as error:
        raise ModelError(f"--draft takes auto, off, lookup, mtp or a model, and {error}") from None
    if draft.tensor_map.nextn:
        draft_head.require_match(draft, target)
    elif difference := vocabulary.difference(draft, target):
        raise ModelError(
            f"{draft.name} cannot draft for {target.name}, because its vocabulary differs ({difference}); "
            "choose a smaller model of the same family, or --draft lookup"
        )
    return draft


def _mtp(target: Checkpoint) -> Checkpoint:
    """Return the first MTP block that fits the target. If none does, raise the first one's error."""
    errors = []
    for path in draft_head.mtp_files(target):
        try:
            draft_head.require_match(head := draft_head.read(path), target)
            return replace(head, name="mtp", known_as="mtp") if path == target.paths[0] else head
        except ModelError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    if target.config.architecture not in MTP_ARCHITECTURES:
        raise ModelError(f"--draft mtp needs Qwen 3.5 or later, and {target.name} is not; use --draft lookup")
    raise ModelError(f"{target.name} has no MTP block; put its mtp-*.gguf in the same folder, or use --draft lookup")


def load(loaded: engine.Engine, draft: Draft, positions: int = 0, length: int | None = None) -> DraftSetup:
    if draft == "off":
        return DraftSetup(loaded.model, None, "off")
    widths, unproven = _verify_widths(loaded)
    if draft == "auto" and unproven:
        reason = f"on the {loaded.kernels.name} kernels, verifying several tokens at once is not known to be {unproven}"
        ignored = Notice(
            "ignored_option", "The draft length has no effect, because --draft auto is off. Name a drafter."
        )
        return DraftSetup(loaded.model, None, f"off, because {reason}", (ignored,) if length else ())
    if length and length + 1 not in widths.costs:
        lengths = ", ".join(str(width - 1) for width in widths.costs if width > 1)
        raise InputError(f"this GPU rounds a draft of {length} tokens unlike single steps; choose one of {lengths}")
    notices = []
    if not widths.exact:
        message = f"Verifying draft tokens on the {loaded.kernels.name} kernels may round differently from single steps"
        notices.append(Notice("near_ties", f"{message}, so near-ties may differ from those of --draft off."))
    if draft == "auto" and draft_head.mtp_files(loaded.checkpoint):
        try:
            return _with_head(loaded, _mtp(loaded.checkpoint), positions, widths, length, notices)
        except (InputError, ModelError, SetupError) as error:
            notices.append(Notice("draft_model", f"Drafting without the MTP block: {error}."))
    if isinstance(draft, str):
        return DraftSetup(
            loaded.model,
            SpeculativeConfig(_with_long_copies(widths, loaded), None, length),
            _description("lookup", length),
            tuple(notices),
        )
    if draft.tensor_map.nextn:
        return _with_head(loaded, draft, positions, widths, length, notices)
    draft_engine = engine.load_alongside(loaded, draft, positions)
    draft_model = DraftModel(draft, loaded.checkpoint, draft_engine.model, PrefixCache(draft_engine.model))
    notices += [Notice(notice.code, f"The draft model: {notice.message}") for notice in draft_engine.notices]
    notices += _draft_notices(draft, loaded.checkpoint)
    config = SpeculativeConfig(_with_long_copies(widths, loaded), draft_model, length)
    return DraftSetup(loaded.model, config, _description(draft.name, length), tuple(notices))


def _description(name: str, length: int | None) -> str:
    if length:
        return f"{name}, with a draft length of {length}"
    return name if name == "lookup" else f"{name} and lookup"


def _with_head(
    loaded: engine.Engine,
    checkpoint: Checkpoint,
    positions: int,
    widths: VerifyWidths,
    length: int | None,
    notices: list[Notice],
) -> DraftSetup:
    """A draft head runs on the target's kernel set, because it shares the target's states."""
    target, model = loaded.checkpoint, loaded.model
    if loaded.part:
        raise InputError(
            f"{checkpoint.name} needs the last layer's hidden state, which another rank has; "
            "use --draft lookup, or leave out --distributed"
        )
    memory.require_memory(checkpoint, model.kernels, positions, other_model=target)
    # The input projection may be sparse, which would look like a gap. A real gap reaches other tensors too.
    assert checkpoint.tensor_map.nextn
    sparse = frozenset(ref.name for ref in checkpoint.tensor_map.nextn.input_proj.refs)
    zeros.require_downloaded(replace(checkpoint, tensor_map=replace(checkpoint.tensor_map, skipped=sparse)))
    weights = load_weights(checkpoint, model.kernels, tensor_map.by_group(target.tensor_map, model.weights))
    head = (MtpHead if checkpoint.config.architecture in MTP_ARCHITECTURES else Gemma4Assistant)(weights, model.weights)
    n_bytes = replace(checkpoint, tensors={**target.tensors, **checkpoint.tensors}).weight_bytes_per_token
    config = SpeculativeConfig(widths, HeadConfig(checkpoint, n_bytes / target.weight_bytes_per_token), length)
    return DraftSetup(model.with_head(head), config, _description(checkpoint.name, length), tuple(notices))


def _with_long_copies(widths: VerifyWidths, loaded: engine.Engine) -> VerifyWidths:
    """Add widths for copying a long run. Such a pass must be batch-invariant, and a rewind must reach into it."""
    is_recurrent = any(isinstance(attn, DeltaNet) for attn in loaded.checkpoint.tensor_map.stateful_attention)
    if is_recurrent or not loaded.kernels.batch_invariant:
        return widths
    return VerifyWidths({**widths.costs, **_LONG_COSTS}, widths.exact)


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
