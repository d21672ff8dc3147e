"""First contact with a GPU: check the `metal` kernels on it, race them against `mlx`, remember the result."""

import hashlib
import logging
import platform
import re
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path

import mlx.core as mx
import msgspec

from metal_decode import files
from metal_decode.catalog import cache as disk
from metal_decode.engine import selfcheck
from metal_decode.engine.check import check_operations
from metal_decode.errors import CheckError, Error, SetupError, first_line
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels import apple
from metal_decode.kernels.metal import MetalKernels, launch
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.model import Model

_log = logging.getLogger(__name__)

# Enough layers to overflow any Apple chip's last-level cache at 7B, and few enough to load twice.
_RACE_LAYERS = 4
_RACE_ROUNDS, _RACE_STEPS = 3, 6
# MLX's and Metal's words for a GPU that is full or busy.
_PASSING = re.compile(r"malloc\]|Insufficient Memory|OutOfMemory|InnocentVictim|Interactivity")


@dataclass(frozen=True)
class Outcome:
    failure: str | None = None
    shape: launch.Shape = launch.SHAPES[0]
    metal_ms: float = 0.0
    mlx_ms: float = 0.0


def note_path(checkpoint: Checkpoint, of_file: bool = False) -> Path:
    """Where an outcome is kept: it holds for one chip, system, MLX version, kernel source and model shape.

    A failure on the model's own tensors may be the file's fault, so it is kept for that copy of that file alone.
    """
    layout = [(tensor.name, tensor.type, tensor.shape) for tensor in checkpoint.tensors.values()]
    versions = platform.mac_ver()[0], mx.__version__  # type: ignore[attr-defined]
    stamps = [file.stamp for file in checkpoint.files] if of_file else None
    key = repr((apple.chip(), versions, launch.source_digest(), checkpoint.config, layout, stamps))
    return disk.directory() / f"trial-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def outcome(checkpoint: Checkpoint, retry_failure: bool) -> Outcome:
    try:
        of_shape, of_file = note_path(checkpoint), note_path(checkpoint, of_file=True)
        if known := _remembered([of_shape, of_file], retry_failure):
            return known
        held = disk.lock(of_shape)
    except SetupError as error:
        _log.warning("The metal kernels' trial cannot be remembered, so every run repeats it: %s.", error)
        return _trial(checkpoint, None, None)
    with held:
        return _remembered([of_shape, of_file], retry_failure) or _trial(checkpoint, of_shape, of_file)


def _remembered(paths: list[Path], retry_failure: bool) -> Outcome | None:
    for note in map(disk.read_note, paths):
        with suppress(msgspec.ValidationError):
            known = msgspec.convert(note, Outcome)
            if "failure" in note and known.shape in launch.SHAPES and not (known.failure and retry_failure):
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


def _trial(checkpoint: Checkpoint, of_shape: Path | None, of_file: Path | None) -> Outcome:
    _log.info("Checking the metal kernels on this GPU and racing them against mlx (once for each model shape)")
    result = _attempt(partial(_checked, Outcome()), of_shape)
    if not result.failure:
        result = _attempt(partial(_on_own_tensors, checkpoint), of_file)
    if not result.failure and result.shape != launch.SHAPES[0]:
        result = _attempt(partial(_checked, result), of_shape)
    if not result.failure:
        _remember(of_shape, result)
    return result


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


def _on_own_tensors(checkpoint: Checkpoint) -> Outcome:
    """Time steps of full depth, in which a few layers repeat, for `mlx` and each launch shape in turn."""
    layers, count = checkpoint.plan.layers, min(len(checkpoint.plan.layers), _RACE_LAYERS)
    some = [layers[index * len(layers) // count] for index in range(count)]
    sample = replace(checkpoint, plan=replace(checkpoint.plan, layers=tuple(islice(cycle(some), len(layers)))))
    upload = cache(launch.Blocks.of)
    rivals = [MlxKernels(), *(MetalKernels(shape, upload) for shape in launch.SHAPES)]
    models = [Model.load(sample, kernels) for kernels in rivals]
    rounds = [[step_ms(model) for model in models] for _ in range(_RACE_ROUNDS)]
    mlx_ms, *metal_ms = (min(times) for times in zip(*rounds, strict=True))
    best = metal_ms.index(min(metal_ms))
    winner = models[1 + best]
    selfcheck.require_passed("metal", check_operations(sample, winner.kernels, winner.weights))
    return Outcome(shape=launch.SHAPES[best], metal_ms=metal_ms[best], mlx_ms=mlx_ms)


def _compiler_message(error: Exception) -> str:
    """MLX's first line only says that a library did not build; the cause is further down."""
    causes = [line for line in str(error).splitlines() if "error:" in line]
    return first_line(causes[0] if causes else error)


def _checked(result: Outcome) -> Outcome:
    """On small models of our own, so that a failure is the kernels'."""
    kernels = MetalKernels(result.shape)
    for kind in launch.TYPES:
        selfcheck.require_passed("metal", selfcheck.check_type(kernels, kind))
    selfcheck.require_passed("metal", [selfcheck.check_steps(kernels)])
    return result


def step_ms(model: Model) -> float:
    """The median step, which leaves out the first one's compiling. Repeated layers give meaningless logits."""
    sequence, times_ns = model.sequence(), []
    for _ in range(_RACE_STEPS):
        start_ns = time.perf_counter_ns()
        mx.eval(model((sequence, [0])))
        times_ns.append(time.perf_counter_ns() - start_ns)
    return statistics.median(times_ns) / 1e6
