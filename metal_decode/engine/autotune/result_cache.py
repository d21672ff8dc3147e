"""The result of the first-run check, and the one file that caches it for a chip and a model shape."""

import hashlib
import logging
import platform
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import mlx.core as mx
import msgspec

from metal_decode.errors import SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.hub import cache as disk
from metal_decode.kernels import apple
from metal_decode.kernels.metal import source
from metal_decode.kernels.metal.tuning import OPTIONAL, Tuning
from metal_decode.utils import files
from metal_decode.utils.diagnostics import Check

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PassTimings:
    pass_ms: dict[int, float] = field(default_factory=dict)  # The time of a compiled forward pass, by width.
    batch_invariant_widths: list[int] = field(default_factory=list)
    prefill_ms: float | None = None  # The time of one whole prefill chunk.


@dataclass(frozen=True)
class Race:
    """The times of an optional kernel and of its fallback, in each round."""

    n_tokens: int
    kernel_ms: list[float] = field(default_factory=list)
    fallback_ms: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class TuningResult:
    tuning: Tuning = field(default_factory=lambda: Tuning(frozenset(OPTIONAL)))
    costs: dict[str, PassTimings] = field(default_factory=dict)  # The timings of "metal", and of "mlx" if it ran.
    failures: dict[str, str] = field(default_factory=dict)  # Each stage that failed, and how.
    failure: str | None = None  # Why the `metal` set cannot run at all.
    races: dict[str, Race] = field(default_factory=dict)  # By kernel.
    checks: dict[str, list[Check]] = field(default_factory=dict)  # By stage.

    @property
    def is_complete(self) -> bool:
        timings = self.costs.get("metal", PassTimings())
        return 1 in timings.pass_ms and timings.prefill_ms is not None and self.tuning.disabled <= set(OPTIONAL)

    @property
    def failed_kernels(self) -> dict[str, str]:
        return {name: failure for name, failure in self.failures.items() if name in OPTIONAL}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def cache_file(checkpoint: Checkpoint, cache_type: str = "f16") -> Path:
    """Return the path for this chip, macOS and MLX version, kernel source, model shape and KV cache type."""
    layout = [(tensor.name, tensor.type, tensor.shape) for tensor in checkpoint.tensors.values()]
    specs = list(dict.fromkeys(layer.attention.spec for layer in checkpoint.tensor_map.layers))
    versions = platform.mac_ver()[0], mx.__version__  # type: ignore[attr-defined]
    key = digest(
        apple.chip(), versions, source.digest(), apple.attention_splits(), checkpoint.config, specs, layout, cache_type
    )
    return disk.directory() / f"trial-{key}.json"


def read(path: Path | None) -> TuningResult:
    """A missing or damaged file gives an empty result."""
    with suppress(msgspec.ValidationError):
        if path:
            return msgspec.convert(disk.read_json_entry(path), TuningResult, str_keys=True)
    return TuningResult()


def write(path: Path | None, result: TuningResult) -> None:
    try:
        if path:
            files.write_text(path, msgspec.json.encode(result).decode())
    except (SetupError, OSError) as error:
        _log.warning("The first-run check of the metal kernels cannot be cached: %s.", error)
