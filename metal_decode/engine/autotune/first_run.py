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

from metal_decode.engine import selftest
from metal_decode.engine.autotune import proxy_model, search
from metal_decode.engine.recorder import record_forward
from metal_decode.engine.selftest.ops import check_operations
from metal_decode.errors import CheckError, Error, SetupError, first_line
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.hub import cache as disk
from metal_decode.kernels import apple
from metal_decode.kernels.metal import MATVEC_TOKENS, MetalKernels, attention_kernel, launch, source
from metal_decode.kernels.metal.tuning import FOR_LAYERS, OPTIONAL, Tuning
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.model import Model
from metal_decode.utils import files, progress

_log = logging.getLogger(__name__)

_ROUNDS = 3
_LAYERS = "kernels for layers"
_TUNED = "tuned step"  # Optional too: without it, steps keep their default launches.
# Token counts that take each form of an optional kernel, full and ragged.
_WIDE_PASSES, _TILE_PASSES = (2, 5, 7), (13, 37)
# MLX's and Metal's words for a GPU that is full or busy.
_PASSING = re.compile(r"malloc\]|Insufficient Memory|OutOfMemory|InnocentVictim|Interactivity")


@dataclass(frozen=True)
class PassTimings:
    """Of one set's compiled passes."""

    pass_ms: dict[int, float] = field(default_factory=dict)  # By width.
    batch_invariant_widths: list[int] = field(default_factory=list)  # The widths that gave the logits of single steps.


@dataclass(frozen=True)
class TuningResult:
    failure: str | None = None
    tuning: Tuning = field(default_factory=lambda: Tuning(disabled=frozenset(OPTIONAL)))
    failed_kernels: dict[str, str] = field(default_factory=dict)  # The optional kernels that failed, and how.
    costs: dict[str, PassTimings] = field(default_factory=dict)  # Of `metal`, and of `mlx` if it ran.


def cache_file(checkpoint: Checkpoint, part: str = "") -> Path:
    """Where an outcome is kept: it holds for one chip, system, MLX version, kernel source and model shape.

    A failure that is less than the whole set's is kept apart: that of an optional kernel, by its name, and one on
    the model's own tensors, which may be the fault of that copy of the "file".
    """
    layout = [(tensor.name, tensor.type, tensor.shape) for tensor in checkpoint.tensors.values()]
    specs = list(dict.fromkeys(layer.attention.spec for layer in checkpoint.tensor_map.layers))
    versions = platform.mac_ver()[0], mx.__version__  # type: ignore[attr-defined]
    which = [file.stamp for file in checkpoint.files] if part == "file" else part
    key = repr((apple.chip(), versions, source.digest(), checkpoint.config, specs, layout, which))
    return disk.directory() / f"trial-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def load_or_tune(checkpoint: Checkpoint, retry_failure: bool) -> TuningResult:
    try:
        cache_files = {part: cache_file(checkpoint, part) for part in ("", "file", _LAYERS, _TUNED, *OPTIONAL)}
        if known := _remembered([cache_files[""], cache_files["file"]], retry_failure):
            return known
        held = disk.lock(cache_files[""])
    except SetupError as error:
        _log.warning("The metal kernels' trial cannot be remembered, so every run repeats it: %s.", error)
        return _trial(checkpoint, {}, retry_failure)
    with held:
        return _remembered([cache_files[""], cache_files["file"]], retry_failure) or _trial(
            checkpoint, cache_files, retry_failure
        )


def _remembered(paths: list[Path], retry_failure: bool) -> TuningResult | None:
    for path in map(disk.read_json_entry, paths):
        with suppress(msgspec.ValidationError):
            known = msgspec.convert(path, TuningResult, str_keys=True)
            raced = 1 in known.costs.get("metal", PassTimings()).pass_ms
            if (not retry_failure) if known.failure else raced and known.tuning.is_usable():
                return known
    return None


def _remember(path: Path | None, result: TuningResult | None) -> None:
    try:
        if path and result:
            files.write_text(path, msgspec.json.encode(result).decode())
        elif path:
            path.unlink(missing_ok=True)
    except (SetupError, OSError) as error:
        _log.warning("The metal kernels' trial cannot be remembered: %s.", error)


def _trial(checkpoint: Checkpoint, cache_files: dict[str, Path], retry_failure: bool) -> TuningResult:
    _log.info("Checking and tuning the metal kernels on this GPU. It takes about a minute, once for each model shape.")
    proxy, needed = proxy_model.of(checkpoint), _layer_kernels(checkpoint)
    plain = TuningResult(tuning=Tuning(disabled=frozenset(OPTIONAL) - (set(FOR_LAYERS) - needed)))
    result = None
    if needed:  # All at once first: that repacks no experts, and does not depend on the fallbacks.
        hopeful = TuningResult(tuning=Tuning(disabled=plain.tuning.disabled - needed))
        known = _remembered([cache_files[_LAYERS]], retry_failure) if cache_files else None
        result = known or _check_required(
            checkpoint, proxy, hopeful, cache_files.get(_LAYERS), cache_files.get(_LAYERS)
        )
    if result is None or result.failure:
        result = _check_required(checkpoint, proxy, plain, cache_files.get(""), cache_files.get("file"))
    if result.failure:
        return result
    untried = (_TUNED, *(name for name in OPTIONAL if name in result.tuning.disabled))
    for name in sorted(untried, key=lambda name: name not in needed):
        known = _remembered([cache_files[name]], retry_failure) if cache_files else None
        stage = (
            partial(_tune_steps, checkpoint, proxy, result)
            if name == _TUNED
            else partial(_add, name, checkpoint, proxy, result)
        )
        tried = known or _attempt(stage, cache_files.get(name))
        result = (
            replace(result, failed_kernels=result.failed_kernels | {name: tried.failure}) if tried.failure else tried
        )
    result = _attempt(partial(_race_sets, proxy, result), cache_files.get("file"))
    # A kernel that was lost to a full or busy GPU has no note of its own, and gets another try.
    if not result.failure and all(name in cache_files and cache_files[name].exists() for name in result.failed_kernels):
        _remember(cache_files.get(""), result)
    return result


def _check_required(
    checkpoint: Checkpoint, proxy: Checkpoint, start: TuningResult, path: Path | None, tensors_path: Path | None
) -> TuningResult:
    result = _attempt(partial(_check_types, checkpoint, start), path)
    return result if result.failure else _attempt(partial(_check_own_tensors, proxy, start), tensors_path)


def _attempt(stage: Callable[[], TuningResult], path: Path | None) -> TuningResult:
    """Run a stage. Its failure is remembered, unless it comes from the machine's state or the user."""
    # A GPU fault can end the process, and then this note is what keeps the next run safe.
    _remember(path, TuningResult(failure="the process ended in the middle of their trial"))
    lasting = None
    try:
        return stage()
    except CheckError as error:
        return (lasting := TuningResult(failure=str(error)))
    except (Error, MemoryError):
        raise
    except Exception as error:  # Metal's compiler and driver speak through several kinds of exception.
        result = TuningResult(failure=f"they did not compile or run ({_compiler_message(error)})")
        lasting = None if _PASSING.search(str(error)) else result
        return result
    finally:
        _remember(path, lasting)
        mx.clear_cache()


def _compiler_message(error: Exception) -> str:
    """MLX's first line only says that a library did not build; the cause is further down."""
    causes = [line for line in str(error).splitlines() if "error:" in line]
    return first_line(causes[0] if causes else error)


def _layer_kernels(checkpoint: Checkpoint) -> set[str]:
    """Those of FOR_LAYERS that this model uses."""
    calls = record_forward(checkpoint)
    used = {attention_kernel(call.weights[0]) for call in calls if call.op == "qkv"}
    used |= {{"gated_delta_update": "gated_delta", "route": "experts"}.get(call.op) for call in calls}
    return {name for name in FOR_LAYERS if name in used}


def _check_types(checkpoint: Checkpoint, start: TuningResult) -> TuningResult:
    """The model's types and kinds of layer, on small models of our own, so that a failure is the kernels'."""
    kernels, kinds = MetalKernels(start.tuning), [kind for kind in launch.TYPES if kind in checkpoint.tensor_types]
    with progress.task("Checking each tensor type", len(kinds)) as advance:
        for kind in kinds:
            selftest.require_passed("metal", selftest.check_type(kernels, kind))
            advance(1)
    selftest.require_passed("metal", [selftest.check_steps(kernels, checkpoint)])
    return start


def _check_tuning(proxy: Checkpoint, tuning: Tuning, passes: tuple[int, ...]) -> None:
    model = Model.load(proxy, MetalKernels(tuning))
    selftest.require_passed("metal", check_operations(proxy, model.kernels, model.weights, passes))


def _prompt_passes(proxy: Checkpoint) -> tuple[int, ...]:
    """Long enough for the experts' stacks to be written out; then a short pass, and a step."""
    routed = ((mlp.gate_up.experts, mlp.router.top_k) for mlp in proxy.tensor_map.mlps if mlp.router)
    return max([13, *(MATVEC_TOKENS * experts // used + 1 for experts, used in routed)]), 2, 1


def _check_own_tensors(proxy: Checkpoint, start: TuningResult) -> TuningResult:
    _check_tuning(proxy, start.tuning, _prompt_passes(proxy))
    return start


def _tune_steps(checkpoint: Checkpoint, proxy: Checkpoint, so_far: TuningResult) -> TuningResult:
    tuning = search.tune_steps(checkpoint, so_far.tuning)
    _check_tuning(proxy, tuning, (2, 1))
    return replace(so_far, tuning=tuning)


def _add(name: str, checkpoint: Checkpoint, proxy: Checkpoint, so_far: TuningResult) -> TuningResult:
    """Turn one optional kernel on."""
    tuning = search.tune_optional(checkpoint, replace(so_far.tuning, disabled=so_far.tuning.disabled - {name}), name)
    passes = _prompt_passes(proxy) if name in FOR_LAYERS else _TILE_PASSES if name == "tile" else _WIDE_PASSES
    _check_tuning(proxy, tuning, passes)
    selftest.require_passed("metal", [selftest.check_steps(MetalKernels(tuning), checkpoint)])
    return replace(so_far, tuning=tuning)


def _race_sets(proxy: Checkpoint, so_far: TuningResult) -> TuningResult:
    """Only a failure of our own single step is fatal. Any other just leaves its figure out."""
    models = {"metal": Model.load(proxy, MetalKernels(so_far.tuning))}
    with _ignore_failure("Loading for mlx"):
        models["mlx"] = Model.load(proxy, MlxKernels())
    costs = {name: PassTimings() for name in models}
    widths = [*search.WIDTHS, *[1] * (_ROUNDS - 1)]  # The single step chooses the set, so it gets more rounds.
    with progress.task("Timing passes of each width", len(widths)) as advance:
        for width in widths:
            for name, model in models.items():
                with (
                    nullcontext() if (name, width) == ("metal", 1) else _ignore_failure(f"A pass of {width} on {name}")
                ):
                    times = costs[name].pass_ms
                    times[width] = min(search.pass_ms(model, width), times.get(width, float("inf")))
            advance(1)
    for name, model in models.items():
        with _ignore_failure(f"Comparing wide passes on {name}"):
            costs[name].batch_invariant_widths.extend(
                search.batch_invariant_widths(model, min(proxy.config.vocab_size, proxy_model.TOKENS))
            )
    return replace(so_far, costs=costs)


@contextmanager
def _ignore_failure(what: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        _log.warning("%s failed in the trial: %s.", what, _compiler_message(error))
