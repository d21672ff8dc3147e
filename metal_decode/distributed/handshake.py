"""The handshake, in which the ranks check that they have the same version, model file and options."""

import hashlib
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import msgspec

from metal_decode.errors import SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.hub import cache
from metal_decode.kernels import apple
from metal_decode.utils import machine


class Handshake(msgspec.Struct):
    """Keep these fields readable by other releases, so that they can report that the versions differ."""

    version: str
    file: str
    digest: str
    options: dict[str, str]  # A digest of each option's value, since the ring is not private.
    memory_bytes: int


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def handshake_of(checkpoint: Checkpoint, options: Mapping[str, str], kernels: str) -> Handshake:
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    on_gpu = apple.has_gpu() and kernels != "reference"
    return Handshake(
        f"metal-decode {metadata.version('metal-decode')} (code {_digest(code)[:8]}) on MLX {metadata.version('mlx')}",
        checkpoint.paths[0].name.encode(errors="replace").decode(),
        cache.digest(checkpoint),
        {name: _digest(value.encode(errors="backslashreplace")) for name, value in options.items()},
        apple.working_set_bytes() if on_gpu else machine.memory_bytes(),
    )


def require_agreement(handshakes: Sequence[Handshake]) -> None:
    first = handshakes[0]
    for rank, other in enumerate(handshakes):
        if other.version != first.version:
            raise SetupError(f"rank {rank} runs version {other.version}, and rank 0 {first.version}; install the same")
        if other.digest != first.digest:
            raise SetupError(
                f"rank {rank} has another model file ({other.file}, SHA-256 {other.digest[:12]}) than rank 0 "
                f"({first.file}, {first.digest[:12]}); copy the same one to every machine"
            )
        if names := [name for name in first.options if other.options.get(name) != first.options[name]]:
            raise SetupError(
                f"rank {rank} was given other options than rank 0 ({', '.join(names[:4])}); start each with the same"
            )
