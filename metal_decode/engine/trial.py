"""First contact with a GPU: check the `metal` kernels on it, race them, and remember the result."""

import hashlib
import logging
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import mlx.core as mx
import msgspec

from metal_decode import files, progress
from metal_decode.catalog import cache as disk
from metal_decode.engine import race, selfcheck
from metal_decode.engine import sample as samples
from metal_decode.engine.check import check_operations
from metal_decode.errors import CheckError, Error, SetupError, first_line
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.layers import Attention
from metal_decode.kernels import apple
from metal_decode.kernels.metal import MATVEC_TOKENS, MetalKernels, attention_kernel, launch, source
from metal_decode.kernels.metal.tuning import FOR_LAYERS, OPTIONAL, Tuning
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.model import Model

_log = logging.getLogger(__name__)

_ROUNDS = 3
_LAYERS = "kernels for layers"
_TUNED = "tuned step"  # Optional too: without it, steps keep their default launches.
# Token counts that take each form of an optional kernel, full and ragged.
_WIDE_PASSES, _TILE_PASSES = (2, 5, 7), (13, 37)
# MLX's and Metal's words for a GPU that is full or busy.
_PASSING = re.compile(r"malloc\]|Insufficient Memory|OutOfMemory|InnocentVictim|Interactivity")


@dataclass(frozen=True)
class Costs:
    """Of one set's compiled passes."""

    pass_ms: dict[int, float] = field(default_factory=dict)  # By width.
    same_bits: list[int] = field(default_factory=list)  # The widths that gave the logits of single steps.


@dataclass(frozen=True)
class Outcome:
    failure: str | None = None
    tuning: Tuning = field(default_factory=lambda: Tuning(off=frozenset(OPTIONAL)))
    lost: dict[str, str] = field(default_factory=dict)  # The optional kernels that failed, and how.
    costs: dict[str, Costs] = field(default_factory=dict)  # Of `metal`, and of `mlx` if it ran.


def note_path(checkpoint: Checkpoint, part: str = "") -> Path:
    """Where an outcome is kept: it holds for one chip, system, MLX version, kernel source and model shape.

    A failure that is less than the whole set's is kept apart: that of an optional kernel, by its name, and one on
    the model's own tensors, which may be the fault of that copy of the "file".
    """
    layout = [(tensor.name, tensor.type, tensor.shape) for tensor in checkpoint.tensors.values()]
    specs = list(dict.fromkeys(layer.mixer.spec for layer in checkpoint.plan.layers))
    versions = platform.mac_ver()[0], mx.__version__  # type: ignore[attr-defined]
    which = [file.stamp for file in checkpoint.files] if part == "file" else part
    key = repr((apple.chip(), versions, source.digest(), checkpoint.config, specs, layout, which))
    return disk.directory() / f"trial-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def outcome(checkpoint: Checkpoint, retry_failure: bool) -> Outcome:
    try:
        notes = {part: note_path(checkpoint, part) for part in ("", "file", _LAYERS, _TUNED, *OPTIONAL)}
        if known := _remembered([notes[""], notes["file"]], retry_failure):
            return known
        held = disk.lock(notes[""])
    except SetupError as error:
        _log.warning("The metal kernels' trial cannot be remembered, so every run repeats it: %s.", error)
        return _trial(checkpoint, {}, retry_failure)
    with held:
        return _remembered([notes[""], notes["file"]], retry_failure) or _trial(checkpoint, notes, retry_failure)


def _remembered(paths: list[Path], retry_failure: bool) -> Outcome | None:
    for note in map(disk.read_note, paths):
        with suppress(msgspec.ValidationError):
            known = msgspec.convert(note, Outcome, str_keys=True)
            raced = 1 in known.costs.get("metal", Costs()).pass_ms
            if (not retry_failure) if known.failure else raced and known.tuning.is_usable():
                return known
    return None


def _remember(path: Path | None, result: Outcome | None) -> None:
    try:
        if path and result:
            files.write_text(path, msgspec.json.encode(result).decode())
        elif path:
            path.unlink(missing_ok=True)
    except (SetupError, OSError) as error:
        _log.warning("The metal kernels' trial cannot be remembered: %s.", error)


def _trial(checkpoint: Checkpoint, notes: dict[str, Path], retry_failure: bool) -> Outcome:
    _log.info("Checking and tuning the metal kernels on this GPU. It takes about a minute, once for each model shape.")
    sample, needed = samples.of(checkpoint), _layer_kernels(checkpoint)
    plain = Outcome(tuning=Tuning(off=frozenset(OPTIONAL) - (set(FOR_LAYERS) - needed)))
    result = None
    if needed:  # All at once first: that repacks no experts, and does not depend on the fallbacks.
        hopeful = Outcome(tuning=Tuning(off=plain.tuning.off - needed))
        known = _remembered([notes[_LAYERS]], retry_failure) if notes else None
        result = known or _check_required(checkpoint, sample, hopeful, notes.get(_LAYERS), notes.get(_LAYERS))
    if result is None or result.failure:
        result = _check_required(checkpoint, sample, plain, notes.get(""), notes.get("file"))
    if result.failure:
        return result
    untried = (_TUNED, *(name for name in OPTIONAL if name in result.tuning.off))
    for name in sorted(untried, key=lambda name: name not in needed):
        known = _remembered([notes[name]], retry_failure) if notes else None
        stage = (
            partial(_tune_steps, checkpoint, sample, result)
            if name == _TUNED
            else partial(_add, name, checkpoint, sample, result)
        )
        tried = known or _attempt(stage, notes.get(name))
        result = replace(result, lost=result.lost | {name: tried.failure}) if tried.failure else tried
    result = _attempt(partial(_race_sets, sample, result), notes.get("file"))
    # A kernel that was lost to a full or busy GPU has no note of its own, and gets another try.
    if not result.failure and all(name in notes and notes[name].exists() for name in result.lost):
        _remember(notes.get(""), result)
    return result


def _check_required(
    checkpoint: Checkpoint, sample: Checkpoint, start: Outcome, note: Path | None, files_note: Path | None
) -> Outcome:
    result = _attempt(partial(_check_types, checkpoint, start), note)
    return result if result.failure else _attempt(partial(_check_own_tensors, sample, start), files_note)


def _attempt(stage: Callable[[], Outcome], note: Path | None) -> Outcome:
    """Run a stage. Its failure is remembered, unless it comes from the machine's state or the user."""
    # A GPU fault can end the process, and then this note is what keeps the next run safe.
    _remember(note, Outcome(failure="the process ended in the middle of their trial"))
    lasting = None
    try:
        return stage()
    except CheckError as error:
        return (lasting := Outcome(failure=str(error)))
    except (Error, MemoryError):
        raise
    except Exception as error:  # Metal's compiler and driver speak through several kinds of exception.
        result = Outcome(failure=f"they did not compile or run ({_compiler_message(error)})")
        lasting = None if _PASSING.search(str(error)) else result
        return result
    finally:
        _remember(note, lasting)
        mx.clear_cache()


def _compiler_message(error: Exception) -> str:
    """MLX's first line only says that a library did not build; the cause is further down."""
    causes = [line for line in str(error).splitlines() if "error:" in line]
    return first_line(causes[0] if causes else error)


def _layer_kernels(checkpoint: Checkpoint) -> set[str]:
    """Those of FOR_LAYERS that this model uses."""
    layers = checkpoint.plan.layers
    used = {attention_kernel(each.mixer) if isinstance(each.mixer, Attention) else "delta" for each in layers}
    used |= {"experts" for layer in layers for ffn in layer.ffns if ffn.router}
    return {name for name in FOR_LAYERS if name in used}


def _check_types(checkpoint: Checkpoint, start: Outcome) -> Outcome:
    """The model's types and kinds of layer, on small models of our own, so that a failure is the kernels'."""
    kernels, kinds = MetalKernels(start.tuning), [kind for kind in launch.TYPES if kind in checkpoint.tensor_types]
    with progress.task("Checking each tensor type", len(kinds)) as advance:
        for kind in kinds:
            selfcheck.require_passed("metal", selfcheck.check_type(kernels, kind))
            advance(1)
    selfcheck.require_passed("metal", [selfcheck.check_steps(kernels, checkpoint)])
    return start


def _check_tuning(sample: Checkpoint, tuning: Tuning, passes: tuple[int, ...]) -> None:
    model = Model.load(sample, MetalKernels(tuning))
    selfcheck.require_passed("metal", check_operations(sample, model.kernels, model.weights, passes))


def _prompt_passes(sample: Checkpoint) -> tuple[int, ...]:
    """Long enough for the experts' stacks to be written out; then a short pass, and a step."""
    routed = (
        (ffn.gate_up.experts, ffn.router.used) for layer in sample.plan.layers for ffn in layer.ffns if ffn.router
    )
    return max([13, *(MATVEC_TOKENS * experts // used + 1 for experts, used in routed)]), 2, 1


def _check_own_tensors(sample: Checkpoint, start: Outcome) -> Outcome:
    _check_tuning(sample, start.tuning, _prompt_passes(sample))
    return start


def _tune_steps(checkpoint: Checkpoint, sample: Checkpoint, so_far: Outcome) -> Outcome:
    tuning = race.tune_steps(checkpoint, so_far.tuning)
    _check_tuning(sample, tuning, (2, 1))
    return replace(so_far, tuning=tuning)


def _add(name: str, checkpoint: Checkpoint, sample: Checkpoint, so_far: Outcome) -> Outcome:
    """Turn one optional kernel on."""
    tuning = race.tune_optional(checkpoint, replace(so_far.tuning, off=so_far.tuning.off - {name}), name)
    passes = _prompt_passes(sample) if name in FOR_LAYERS else _TILE_PASSES if name == "tile" else _WIDE_PASSES
    _check_tuning(sample, tuning, passes)
    selfcheck.require_passed("metal", [selfcheck.check_steps(MetalKernels(tuning), checkpoint)])
    return replace(so_far, tuning=tuning)


def _race_sets(sample: Checkpoint, so_far: Outcome) -> Outcome:
    """Only a failure of our own single step is fatal. Any other just leaves its figure out."""
    models = {"metal": Model.load(sample, MetalKernels(so_far.tuning))}
    with _expendable("Loading for mlx"):
        models["mlx"] = Model.load(sample, MlxKernels())
    costs = {name: Costs() for name in models}
    widths = [*race.WIDTHS, *[1] * (_ROUNDS - 1)]  # The single step chooses the set, so it gets more rounds.
    with progress.task("Timing passes of each width", len(widths)) as advance:
        for width in widths:
            for name, model in models.items():
                with nullcontext() if (name, width) == ("metal", 1) else _expendable(f"A pass of {width} on {name}"):
                    times = costs[name].pass_ms
                    times[width] = min(race.pass_ms(model, width), times.get(width, float("inf")))
            advance(1)
    for name, model in models.items():
        with _expendable(f"Comparing wide passes on {name}"):
            costs[name].same_bits.extend(race.same_bits(model, min(sample.config.vocab_size, samples.TOKENS)))
    return replace(so_far, costs=costs)


@contextmanager
def _expendable(what: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        _log.warning("%s failed in the trial: %s.", what, _compiler_message(error))
