"""Captures one decode step as a .gputrace for Xcode, in a separate process because capturing slows all GPU work."""

import gc
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from metal_decode import hub
from metal_decode.bench import process
from metal_decode.errors import SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.profiler import profile

SUFFIX = ".gputrace"
_TIMEOUT_S = 3600


def write(
    checkpoint: Checkpoint, kernels: str, cache_type: str, depth: int, folder: Path, claim: Callable[[], Path]
) -> None:
    """Capture in a scratch folder, since Metal will not write over a capture. `claim` then gives the final path."""
    gc.collect()  # The other process needs the memory of the model that was profiled.
    mx.clear_cache()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        capture = Path(scratch, f"step{SUFFIX}").absolute()
        command = [
            sys.executable,
            "-P",
            "-m",
            __name__,
            str(checkpoint.paths[0]),
            kernels,
            cache_type,
            str(depth),
            str(capture),
        ]
        environment = os.environ | {"MTL_CAPTURE_ENABLED": "1"}  # Metal reads it once, on a process's first GPU use.
        finished = process.run(command, _TIMEOUT_S, "the capture", environment=environment)
        if finished.status or not capture.exists():
            raise SetupError(f"the Metal capture {finished.failure}; check the disk and Xcode, or give -o a .json name")
        if (path := claim()).exists():
            shutil.move(path, Path(scratch, "replaced"))
        capture.rename(path)


def _main(model: str, kernels: str, cache_type: str, depth: str, path: str) -> None:
    loaded, sequence = profile.at_depth(hub.open_checkpoint(Path(model)), kernels, None, int(depth), cache_type)
    profile.step(loaded, sequence)  # A warm-up step, which compiles the kernels.
    mx.synchronize()
    mx.metal.start_capture(path)
    profile.step(loaded, sequence)
    mx.synchronize()
    mx.metal.stop_capture()


if __name__ == "__main__":
    _main(*sys.argv[1:])
