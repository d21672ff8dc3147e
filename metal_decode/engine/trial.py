"""First contact with a GPU: check the `metal` kernels on it, race them against `mlx`, remember the result."""

import hashlib
import logging
import platform
import statistics
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import mlx.core as mx
import msgspec

from metal_decode import files
from metal_decode.catalog import cache as disk
from metal_decode.engine import selfcheck
from metal_decode.errors import CheckError, first_line
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels import apple
from metal_decode.kernels.check import check_operations
from metal_decode.kernels.metal import MetalKernels, launch
from metal_decode.kernels.stock import MlxKernels
from metal_decode.kernels.weights import Weights, load_weights
from metal_decode.model import Cache, Model

_log = logging.getLogger(__name__)

# Enough layers to overflow any Apple chip's last-level cache at 7B, and few enough to load twice.
_RACE_LAYERS = 4
_RACE_ROUNDS, _RACE_STEPS = 3, 6


@dataclass(frozen=True)
class Outcome:
    failure: str | None = None
    shape: launch.Shape = launch.SHAPES[0]
    metal_ms: float = 0.0
    mlx_ms: float = 0.0


def note_path(checkpoint: Checkpoint) -> Path:
    """Where the outcome is kept: it holds for one chip, system, MLX version, kernel source and model shape."""
    layout = [(tensor.name, tensor.type, tensor.shape) for tensor in checkpoint.tensors.values()]
    versions = platform.mac_ver()[0], mx.__version__  # type: ignore[attr-defined]
    key = repr((apple.chip(), versions, launch.source_digest(), checkpoint.config, layout))
    return disk.directory() / f"trial-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def outcome(checkpoint: Checkpoint, retry_failure: bool) -> Outcome:
    path = note_path(checkpoint)
    with disk.lock(path):
        known = _remembered(path)
        if known and not (known.failure and retry_failure):
            return known
        _log.info("Checking the metal kernels on this GPU and racing them against mlx (once for each model shape)")
        # A GPU fault can end the process, and then this note is what keeps the next run safe.
        _remember(path, Outcome(failure="the process ended in the middle of their trial"))
        try:
            result = _trial(checkpoint)
        except BaseException:
            path.unlink()
            raise
        finally:
            mx.clear_cache()
        _remember(path, result)
        return result


def _remembered(path: Path) -> Outcome | None:
    note = disk.read_note(path)
    try:
        known = msgspec.convert(note, Outcome)
    except msgspec.ValidationError:
        return None
    return known if "failure" in note and known.shape in launch.SHAPES else None


def _remember(path: Path, result: Outcome) -> None:
    files.write_text(path, msgspec.json.encode(result).decode())


def _trial(checkpoint: Checkpoint) -> Outcome:
    try:
        _check(launch.SHAPES[0])
        sample = _some_layers(checkpoint)
        weights = load_weights(sample, MetalKernels(sample.config))
        result = _race(checkpoint, sample, weights)
        if result.shape != launch.SHAPES[0]:
            _check(result.shape)
        selfcheck.require_passed("metal", check_operations(sample, MetalKernels(sample.config, result.shape), weights))
    except CheckError as error:
        return Outcome(failure=str(error))
    except Exception as error:  # Metal's compiler and driver speak through several kinds of exception.
        return Outcome(failure=f"they did not compile or run ({_compiler_message(error)})")
    return result


def _compiler_message(error: Exception) -> str:
    """MLX's first line only says that a library did not build; the cause is further down."""
    causes = [line for line in str(error).splitlines() if "error:" in line]
    return first_line(causes[0] if causes else error)


def _check(shape: launch.Shape) -> None:
    factory = partial(MetalKernels, shape=shape)
    for kind in launch.TYPES:
        selfcheck.require_passed("metal", selfcheck.check_type(factory, kind))
    selfcheck.require_passed("metal", [selfcheck.check_steps(factory)])


def _some_layers(checkpoint: Checkpoint) -> Checkpoint:
    """The same model with a few of its layers, evenly spaced."""
    layers = checkpoint.config.layers
    count = min(layers, _RACE_LAYERS)
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith("blk.")}
    for index in range(count):
        prefix = f"blk.{index * layers // count}."
        for name, tensor in checkpoint.tensors.items():
            if name.startswith(prefix):
                tensors[f"blk.{index}.{name.removeprefix(prefix)}"] = tensor
    return replace(checkpoint, config=replace(checkpoint.config, layers=count), tensors=tensors)


def _race(checkpoint: Checkpoint, sample: Checkpoint, metal_weights: Weights) -> Outcome:
    """Time steps of full depth, in which the sampled layers repeat, for `mlx` and each launch shape in turn."""
    config = checkpoint.config

    def full_depth(weights: Weights) -> Weights:
        return replace(weights, layers=list(islice(cycle(weights.layers), config.layers)))

    stock = MlxKernels(config)
    models = [Model(stock, full_depth(load_weights(sample, stock)))]
    models += [Model(MetalKernels(config, shape), full_depth(metal_weights)) for shape in launch.SHAPES]
    rounds = [[step_ms(model) for model in models] for _ in range(_RACE_ROUNDS)]
    mlx_ms, *metal_ms = (min(times) for times in zip(*rounds, strict=True))
    best = min(metal_ms)
    return Outcome(shape=launch.SHAPES[metal_ms.index(best)], metal_ms=best, mlx_ms=mlx_ms)


def step_ms(model: Model) -> float:
    """The median step, which leaves out the first one's compiling. Repeated layers give meaningless logits."""
    cache, times_ns = Cache(model.kernels), []
    for _ in range(_RACE_STEPS):
        start_ns = time.perf_counter_ns()
        mx.eval(model(mx.array([0], mx.uint32), cache))
        times_ns.append(time.perf_counter_ns() - start_ns)
    return statistics.median(times_ns) / 1e6
