"""The interface between `compare` and a peer: the peer takes a PeerContext and returns Runners."""

import re
import shlex
import shutil
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from metal_decode.bench import host
from metal_decode.bench.worker import WorkerRequest
from metal_decode.bench.workload import Measurement, Workload
from metal_decode.errors import InputError
from metal_decode.formats.checkpoint import Checkpoint

PROBE_TIMEOUT_S = 120  # For a run that only asks a peer about its build.
GPU_THREADS = 8  # The -t that reference/llama_reference/run.sh gives llama-bench.


@dataclass(frozen=True, kw_only=True)
class PeerOptions:
    llama_bench: tuple[Path, ...] = ()
    require_pin: bool = False
    flash_attention: bool = False
    peer_python: Path | None = None
    peer_args: tuple[str, ...] = ()  # The words of --peer-args.
    own_changes: Mapping[str, Any] = field(default_factory=dict)  # What they change in our own second arm's Workload.
    peer_model: Checkpoint | None = None
    timeout_s: float = 3600
    tokenizer: Path | None = None  # The tokenizer file of a llama2.c checkpoint.

    def argv(self) -> list[str]:
        argv = [arg for binary in self.llama_bench for arg in ("--llama-bench", str(binary.absolute()))]
        argv += ["--flash-attention"] if self.flash_attention else []
        argv += ["--require-pin"] if self.require_pin else []
        argv += ["--peer-python", str(self.peer_python.absolute())] if self.peer_python else []
        argv += ["--peer-args", shlex.join(self.peer_args)] if self.peer_args else []
        argv += ["--peer-model", self.peer_model.portable_name] if self.peer_model else []
        argv += ["--tokenizer", self.tokenizer.name] if self.tokenizer else []
        return argv + (["--timeout", f"{self.timeout_s:g}"] if self.timeout_s != PeerOptions.timeout_s else [])


@dataclass(frozen=True)
class PeerContext:
    checkpoint: Checkpoint
    workload: Workload  # `threads` is llama.cpp's count: the same as ours on a CPU, and -t or GPU_THREADS on a GPU.
    options: PeerOptions
    on_gpu: bool
    our_threads: int
    rounds: int  # The speculative mode's prompts are dealt over this many rounds.
    requested_threads: int | None = None  # The user's -t.
    short_turns: bool = False

    def require_gguf(self, peer: str) -> None:
        if self.checkpoint.format != "gguf":
            raise InputError(f"{peer} reads only GGUF; convert the file with llama-convert-llama2c-to-ggml")


@dataclass(frozen=True)
class Runner:
    """One engine at one setting. It runs once in each round, in its own process."""

    name: str
    run: Callable[[int], Measurement]  # Takes the round's number.
    dedup_key: Hashable = None  # Runners with equal keys do the same work (they ignore -t, say), so only one is run.
    request: Callable[[int], WorkerRequest] | None = None  # Set if `run` only starts a worker, which can take turns.
    is_peer: bool = False
    marks: Mapping[str, Any] = field(default_factory=dict)  # Fields to set on each arm that the runner measures.
    setup: Mapping[str, Any] = field(default_factory=dict)  # The fields of its arms that are known before it runs.


def locate(program: Path) -> Path:
    """Look in the working directory, then on the PATH. Symlinks are not resolved: that would break a venv's Python."""
    return Path(shutil.which(program.absolute()) or shutil.which(program) or program).absolute()


def missing_instructions(system_info: str) -> list[str]:
    """List this CPU's vector extensions that llama.cpp's `system_info` line does not report as used."""
    used = set(re.findall(r"(\w+) = 1\b", system_info))
    return [name for name in host.vector_instructions() if name not in used]
