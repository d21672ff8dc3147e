"""llama.cpp's own benchmark, found and run as reference/llama_reference/run.sh does it."""

import logging
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from metal_decode import files
from metal_decode.bench import host, process
from metal_decode.bench.peers.contender import Contender, Setting, located, missing_instructions
from metal_decode.bench.workload import Measurement, model_facts
from metal_decode.errors import InputError, SetupError
from metal_decode.results import imported, parsing
from metal_decode.results.record import PIN, is_pin

_log = logging.getLogger(__name__)
_DEFAULT_CHECKOUT = "~/repos/others/llama.cpp"
_PROBE_TIMEOUT_S = 120


@dataclass(frozen=True)
class _Build:
    binary: Path
    commit: str
    missing_instructions: list[str] | None


def find() -> Path | None:
    """$LLAMA_BENCH, else the build in $LLAMA_CPP_CHECKOUT, else the default checkout's, else the PATH's."""
    if named := os.environ.get("LLAMA_BENCH"):
        candidates = [named]
    elif checkout := os.environ.get("LLAMA_CPP_CHECKOUT"):
        candidates = [f"{checkout}/build/bin/llama-bench"]
    else:
        candidates = [f"{_DEFAULT_CHECKOUT}/build/bin/llama-bench", "llama-bench"]
    found = (shutil.which(files.expanded(candidate)) for candidate in candidates)
    return next((Path(path) for path in found if path), None)


def commit_of(binary: Path) -> str:
    """It has no --version, but it names its build even when it has nothing to run."""
    finished = process.run([str(binary), "-m", "none", "-p", "0", "-n", "0"], _PROBE_TIMEOUT_S)
    if match := re.search(r"^build: (\w+)", finished.stdout, re.MULTILINE):
        return match[1]
    raise SetupError(f"{binary} did not name its build and {finished.failure}; check that it is a working llama-bench")


def command(binary: Path, setting: Setting, threads: int, flash_attention: bool) -> list[str]:
    """run.sh's command, and then the settings that it leaves to defaults which differ between builds."""
    w, cache = setting.workload, setting.workload.cache_type
    words = [binary, "-m", setting.checkpoint.paths[0], "-n", w.n_gen, "-r", w.repetitions, "-t", threads]
    words += ["-ngl", 99, "-b", 2048, "-ub", 512, "-p", w.n_prompt, "-d", ",".join(map(str, w.depths))]
    words += ["-fa", int(flash_attention), "-ctk", cache, "-ctv", cache, "-o", "json"]
    return [str(word) for word in words]


def contenders(setting: Setting) -> list[Contender]:
    setting.require_gguf("llama-bench")
    binaries: list[Path | None] = [*map(located, setting.options.llama_bench)] or [find()]
    threads, found = setting.workload.threads or 1, []
    for index, binary in enumerate(binaries):
        build = _inspect(binary, setting)
        variants = [(threads, False, False)] + [(threads, True, False)] * setting.options.flash_attention
        variants += [(1, False, True)] * (setting.on_gpu and threads > 1 and index == 0)
        for count, flash_attention, control in variants:
            words = command(build.binary, setting, count, flash_attention)
            _log.info("Peer: %s", shlex.join(words))
            name = imported.label(build.commit, flash_attention) + " -t 1 control" * control
            found.append(Contender(name, partial(_run, words, build, setting, name, control), (name, *words)))
    return found


def _inspect(binary: Path | None, setting: Setting) -> _Build:
    if binary is None:
        raise SetupError(
            f"llama-bench was not found; build llama.cpp at {PIN[:9]}, then set LLAMA_BENCH to the binary "
            "or LLAMA_CPP_CHECKOUT to the checkout (or choose another --peer)"
        )
    commit = commit_of(binary)
    if setting.options.require_pin and not is_pin(commit):
        raise SetupError(f"{binary} is build {commit}, not the pin {PIN[:9]}; build the pin, or drop --require-pin")
    return _Build(binary, commit, _missing_instructions(binary, setting))


def _missing_instructions(binary: Path, setting: Setting) -> list[str] | None:
    """llama-bench never prints its instruction sets, but a program built beside it does, once it has a model."""
    if not host.vector_instructions():
        return []
    for name in ("llama-completion", "llama-cli"):
        words = [str(binary.resolve().with_name(name)), "-m", str(setting.checkpoint.paths[0])]
        with suppress(SetupError):
            finished = process.run(
                [*words, "-n", "0", "-p", "a", "-c", "64", "--no-warmup", "-no-cnv"], _PROBE_TIMEOUT_S
            )
            if match := re.search(r"system_info:.*", finished.stderr + finished.stdout):
                return missing_instructions(match[0])
    return None


@contextmanager
def _without_commas(shards: Sequence[Path]) -> Iterator[Path]:
    """llama-bench reads a comma as a list of models, so such a path is given through links."""
    if "," not in str(shards[0]):
        yield shards[0]
        return
    with tempfile.TemporaryDirectory() as folder:
        links = [Path(folder, shard.name.replace(",", "_")) for shard in shards]
        for link, shard in zip(links, shards, strict=True):
            link.symlink_to(shard)
        yield links[0]


def _run(words: list[str], build: _Build, setting: Setting, name: str, control: bool, number: int) -> Measurement:
    with _without_commas(setting.checkpoint.paths) as model:
        finished = process.run([*words[:2], str(model), *words[3:]], setting.options.timeout_s)
    if finished.status:
        raise SetupError(f"llama-bench {finished.failure}; run `{shlex.join(words)} -v` to see why")
    try:
        rows = parsing.parse(finished.stdout, "llama-bench's output").rows
    except InputError as error:
        raise SetupError(str(error)) from None
    recorded = [Path(word).name for word in words]  # Without folders, which can name the user.
    arms = imported.arms(rows, replace(model_facts(setting.checkpoint), file=model.name), chip=None)
    if build.missing_instructions is not None:
        arms = [replace(arm, missing_instructions=build.missing_instructions) for arm in arms]
    return Measurement([replace(arm, label=name, control=control, command=recorded) for arm in arms])
