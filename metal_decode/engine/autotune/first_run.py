"""The first-run check on a Mac: check the `metal` kernels on this GPU, autotune them, and cache the result."""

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
from metal_decode.kernels.metal.tuning import LAYER_KERNELS, OPTIONAL, Tuning
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.model import Model
from metal_decode.utils import files, progress

_log = logging.getLogger(__name__)

_ROUNDS = 3
_LAYERS = "kernels for layers"  # The stage that checks all of the model's FOR_LAYERS kernels together.
_TUNED = "tuned step"  # The stage that tunes a decode step. If it fails, steps keep their default launches.
# Token counts that reach each variant of an optional kernel, with both full and partial tiles.
_WIDE_PASSES, _TILE_PASSES = (2, 5, 7), (13, 37)
# Matches MLX's and Metal's errors for a GPU that is out of memory or busy.
_TRANSIENT_ERROR = re.compile(r"malloc\]|Insufficient Memory|OutOfMemory|InnocentVictim|Interactivity")


@dataclass(frozen=True)
class PassTimings:
    pass_ms: dict[int, float] = field(default_factory=dict)  # The time of a compiled forward pass, by width.
    batch_invariant_widths: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class TuningResult:
    failure: str | None = None
    tuning: Tuning = field(default_factory=lambda: Tuning(disabled=frozenset(OPTIONAL)))
    failed_kernels: dict[str, str] = field(default_factory=dict)  # The optional kernels that failed, and how.
    costs: dict[str, PassTimings] = field(default_factory=dict)  # The timings of "metal", and of "mlx" if it ran.


def cache_file(checkpoint: Checkpoint, part: str = "") -> Path:
    """Return the path of the cached result for this chip, macOS and MLX version, kernel source and model shape.

    A partial failure has a separate file. `part` is the stage or optional kernel that failed, or "file" for a failure
    on the model's own tensors, which may be the fault of that copy of the model.
    """
    layout = [(tensor.name, tensor.type, tensor.shape) for tensor in checkpoint.tensors.values()]
    specs = list(dict.fromkeys(layer.attention.spec for layer in checkpoint.tensor_map.layers))
    versions = platform.mac_ver()[0], mx.__version__  # type: ignore[attr-defined]
    scope = [file.stamp for file in checkpoint.files] if part == "file" else part
    key = repr((apple.chip(), versions, source.digest(), checkpoint.config, specs, layout, scope))
    return disk.directory() / f"trial-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def load_or_tune(checkpoint: Checkpoint, retry_failure: bool) -> TuningResult:
    try:
        paths = {part: cache_file(checkpoint, part) for part in ("", "file", _LAYERS, _TUNED, *OPTIONAL)}
        if cached := _read_cached(retry_failure, paths[""], paths["file"]):
            return cached
        lock = disk.lock(paths[""])
    except SetupError as error:
        _log.warning("The metal kernels' autotuning cannot be cached, so every run repeats it: %s.", error)
        return _check_and_tune(checkpoint, {}, retry_failure)
    with lock:
        return _read_cached(retry_failure, paths[""], paths["file"]) or _check_and_tune(
            checkpoint, paths, retry_failure
        )


def _read_cached(retry_failure: bool, *paths: Path | None) -> TuningResult | None:
    for path in filter(None, paths):
        entry = disk.read_json_entry(path)
        with suppress(msgspec.ValidationError):
            cached = msgspec.convert(entry, TuningResult, str_keys=True)
            is_timed = 1 in cached.costs.get("metal", PassTimings()).pass_ms
            if (not retry_failure) if cached.failure else is_timed and cached.tuning.is_usable():
                return cached
    return None


def _write_cached(path: Path | None, result: TuningResult | None) -> None:
    try:
        if path and result:
            files.write_text(path, msgspec.json.encode(result).decode())
        elif path:
            path.unlink(missing_ok=True)
    except (SetupError, OSError) as error:
        _log.warning("The metal kernels' autotuning cannot be cached: %s.", error)


def _check_and_tune(checkpoint: Checkpoint, paths: dict[str, Path], retry_failure: bool) -> TuningResult:
    _log.info("Checking and tuning the metal kernels on this GPU. It takes about a minute, once for each model shape.")
    proxy, needed = proxy_model.of(checkpoint), _layer_kernels(checkpoint)
    minimal = Tuning(disabled=frozenset(OPTIONAL) - (set(LAYER_KERNELS) - needed))

    def check(tuning: Tuning, types_path: Path | None, tensors_path: Path | None) -> TuningResult:
        start = TuningResult(tuning=tuning)
        checked = _attempt(partial(_check_types, checkpoint, start), types_path)
        return checked if checked.failure else _attempt(partial(_check_model_tensors, proxy, start), tensors_path)

    result = None
    if needed:  # Try the layer kernels together first: that repacks no experts, and does not depend on the fallbacks.
        path = paths.get(_LAYERS)
        result = _read_cached(retry_failure, path) or check(Tuning(disabled=minimal.disabled - needed), path, path)
    if result is None or result.failure:
        result = check(minimal, paths.get(""), paths.get("file"))
    if result.failure:
        return result
    untried = (_TUNED, *(name for name in OPTIONAL if name in result.tuning.disabled))
    for name in sorted(untried, key=lambda name: name not in needed):
        stage, path = _tune_steps if name == _TUNED else partial(_enable_kernel, name), paths.get(name)
        tried = _read_cached(retry_failure, path) or _attempt(partial(stage, checkpoint, proxy, result), path)
        if tried.failure:
            tried = replace(result, failed_kernels=result.failed_kernels | {name: tried.failure})
        result = tried
    result = _attempt(partial(_time_kernel_sets, proxy, result), paths.get("file"))
    # A kernel that failed on a full or busy GPU has no cache file. Then cache nothing, so that the next run retries it.
    if not result.failure and all(name in paths and paths[name].exists() for name in result.failed_kernels):
        _write_cached(paths.get(""), result)
    return result


def _attempt(stage: Callable[[], TuningResult], path: Path | None) -> TuningResult:
    """Run a stage, and cache its failure at `path`, unless the cause is the machine's state or the user."""
    # A GPU fault can end the process. This file is then left behind, and keeps the next run from repeating the fault.
    _write_cached(path, TuningResult(failure="the process ended in the middle of autotuning"))
    to_cache = None
    try:
        return stage()
    except CheckError as error:
        return (to_cache := TuningResult(failure=str(error)))
    except (Error, MemoryError):
        raise
    except Exception as error:  # Metal's compiler and driver raise several kinds of exception.
        result = TuningResult(failure=f"the kernels did not compile or run ({_compiler_message(error)})")
        to_cache = None if _TRANSIENT_ERROR.search(str(error)) else result
        return result
    finally:
        _write_cached(path, to_cache)
        mx.clear_cache()


def _compiler_message(error: Exception) -> str:
    """MLX's first line only says that a library did not build; the cause is further down."""
    causes = [line for line in str(error).splitlines() if "error:" in line]
    return first_line(causes[0] if causes else error)


def _layer_kernels(checkpoint: Checkpoint) -> set[str]:
    """Return the kernels in FOR_LAYERS that this model uses."""
    calls = record_forward(checkpoint)
    used = {attention_kernel(call.weights[0]) for call in calls if call.op == "qkv"}
    used |= {{"gated_delta_update": "gated_delta", "route": "experts"}.get(call.op) for call in calls}
    return {name for name in LAYER_KERNELS if name in used}


def _check_types(checkpoint: Checkpoint, start: TuningResult) -> TuningResult:
    """Check the model's tensor types and layer kinds on tiny random models, so that a failure is the kernels' fault."""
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


def _prefill_passes(proxy: Checkpoint) -> tuple[int, ...]:
    """Return the token counts of a prefill long enough to dequantize the experts, a small batch, and a decode step."""
    routed = ((mlp.gate_up.experts, mlp.router.top_k) for mlp in proxy.tensor_map.mlps if mlp.router)
    return max([13, *(MATVEC_TOKENS * experts // top_k + 1 for experts, top_k in routed)]), 2, 1


def _check_model_tensors(proxy: Checkpoint, start: TuningResult) -> TuningResult:
    _check_tuning(proxy, start.tuning, _prefill_passes(proxy))
    return start


def _tune_steps(checkpoint: Checkpoint, proxy: Checkpoint, so_far: TuningResult) -> TuningResult:
    tuning = search.tune_steps(checkpoint, so_far.tuning)
    _check_tuning(proxy, tuning, (2, 1))
    return replace(so_far, tuning=tuning)


def _enable_kernel(name: str, checkpoint: Checkpoint, proxy: Checkpoint, so_far: TuningResult) -> TuningResult:
    tuning = search.tune_optional(checkpoint, replace(so_far.tuning, disabled=so_far.tuning.disabled - {name}), name)
    passes = _prefill_passes(proxy) if name in LAYER_KERNELS else _TILE_PASSES if name == "tile" else _WIDE_PASSES
    _check_tuning(proxy, tuning, passes)
    selftest.require_passed("metal", [selftest.check_steps(MetalKernels(tuning), checkpoint)])
    return replace(so_far, tuning=tuning)


def _time_kernel_sets(proxy: Checkpoint, so_far: TuningResult) -> TuningResult:
    """Time `metal` and `mlx` at each width. Only metal's decode step must work: other failures just omit a timing."""
    models = {"metal": Model.load(proxy, MetalKernels(so_far.tuning))}
    with _ignore_failure("Loading the model on mlx"):
        models["mlx"] = Model.load(proxy, MlxKernels())
    costs = {name: PassTimings() for name in models}
    widths = [*search.WIDTHS, *[1] * (_ROUNDS - 1)]  # Width 1 decides between the sets, so it gets more rounds.
    with progress.task("Timing passes of each width", len(widths)) as advance:
        for width in widths:
            for name, model in models.items():
                is_required = (name, width) == ("metal", 1)
                with nullcontext() if is_required else _ignore_failure(f"A pass of {width} tokens on {name}"):
                    times = costs[name].pass_ms
                    times[width] = min(search.pass_ms(model, width), times.get(width, float("inf")))
            advance(1)
    vocab_size = min(proxy.config.vocab_size, proxy_model.TOKENS)
    for name, model in models.items():
        with _ignore_failure(f"Checking batch invariance on {name}"):
            costs[name].batch_invariant_widths.extend(search.batch_invariant_widths(model, vocab_size))
    return replace(so_far, costs=costs)


@contextmanager
def _ignore_failure(what: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        _log.warning("%s failed during autotuning: %s.", what, _compiler_message(error))
