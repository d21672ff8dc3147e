"""What a peer is given, and what it gives back."""

import re
import shutil
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path

from metal_decode.bench import host
from metal_decode.bench.workload import Measurement, Workload
from metal_decode.errors import InputError
from metal_decode.formats.checkpoint import Checkpoint

GPU_THREADS = 8  # What the reference command gives llama-bench.


@dataclass(frozen=True, kw_only=True)
class PeerOptions:
    llama_bench: tuple[Path, ...] = ()
    require_pin: bool = False
    flash_attention: bool = False
    peer_python: Path | None = None
    timeout_s: float = 3600
    tokenizer: Path | None = None  # Of a llama2.c checkpoint.

    def words(self) -> list[str]:
        """As the command line spells them."""
        words = [word for binary in self.llama_bench for word in ("--llama-bench", str(binary.absolute()))]
        words += ["--flash-attention"] * self.flash_attention + ["--require-pin"] * self.require_pin
        words += ["--peer-python", str(self.peer_python.absolute())] if self.peer_python else []
        words += ["--tokenizer", self.tokenizer.name] if self.tokenizer else []
        return words + ["--timeout", f"{self.timeout_s:g}"] * (self.timeout_s != PeerOptions.timeout_s)


@dataclass(frozen=True)
class PeerContext:
    checkpoint: Checkpoint
    workload: Workload  # Its threads are llama.cpp's: ours on a CPU, and GPU_THREADS or -t on a GPU.
    options: PeerOptions
    on_gpu: bool
    our_threads: int
    rounds: int

    def require_gguf(self, peer: str) -> None:
        if self.checkpoint.format != "gguf":
            raise InputError(f"{peer} reads only GGUF; convert the file with llama-convert-llama2c-to-ggml")


@dataclass(frozen=True)
class Runner:
    """Something that runs once in each round, in a process of its own."""

    name: str
    run: Callable[[int], Measurement]  # Given the round's number.
    work: Hashable = None  # Equal for those that a sweep would run twice, as when -t does not concern them.


def located(program: Path) -> Path:
    """A bare name that is not in this folder is looked for on the PATH. A link stays one, as a venv's Python must."""
    return Path(shutil.which(program.absolute()) or shutil.which(program) or program).absolute()


def missing_instructions(system_info: str) -> list[str]:
    """This CPU's vector instructions that llama.cpp's `system_info` line does not list as used."""
    used = set(re.findall(r"(\w+) = 1\b", system_info))
    return [name for name in host.vector_instructions() if name not in used]
