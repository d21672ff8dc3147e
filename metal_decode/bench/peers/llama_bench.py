"""The llama-bench peer. It finds and runs the binary as reference/llama_reference/run.sh does."""

import logging
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from metal_decode.bench import host, process
from metal_decode.bench.peers.base import PROBE_TIMEOUT_S, PeerContext, Runner, locate, missing_instructions
from metal_decode.bench.workload import Measurement, Workload, model_facts
from metal_decode.errors import InputError, SetupError
from metal_decode.results import llama_bench_json, parsing
from metal_decode.results.comparison import PHASES
from metal_decode.results.record import PINNED_COMMIT, Arm, is_pinned_commit
from metal_decode.utils import files
from metal_decode.utils.diagnostics import Notice

_log = logging.getLogger(__name__)
_DEFAULT_CHECKOUT = "~/repos/others/llama.cpp"
_MULTI_COMMAND = "llama"  # llama.cpp's installer ships this one program, with each tool as a subcommand.
_WORKLOAD_FLAGS = {"--model": "-m", "--n-gen": "-n", "--n-prompt": "-p", "--n-depth": "-d", "--repetitions": "-r"}
_WORKLOAD_FLAGS |= {"--output": "-o", "-pg": "-pg"}
_SHORT_NAMES = _WORKLOAD_FLAGS | {"--threads": "-t", "--n-gpu-layers": "-ngl", "--flash-attn": "-fa"}
_SHORT_NAMES |= {"--batch-size": "-b", "--ubatch-size": "-ub", "--cache-type-k": "-ctk", "--cache-type-v": "-ctv"}


@dataclass(frozen=True)
class _Build:
    binary: Path
    commit: str
    missing_instructions: list[str] | None
    is_debug: bool
    # The flash attention settings that the build reported when run without -fa. Empty until that run.
    default_flash_attention: set[bool | None] = field(default_factory=set)


def _tool(binary: Path, name: str) -> list[str]:
    """Return the argv that starts the llama.cpp tool `name`, such as "cli", from the same build as `binary`."""
    if binary.name == _MULTI_COMMAND:
        return [str(binary), name]
    return [str(binary if name == "bench" else binary.resolve().with_name(f"llama-{name}"))]


def find() -> Path | None:
    """Try $LLAMA_BENCH if set, else $LLAMA_CPP_CHECKOUT if set, else the default checkout and then the PATH."""
    if named := os.environ.get("LLAMA_BENCH"):
        candidates = [named]
    elif checkout := os.environ.get("LLAMA_CPP_CHECKOUT"):
        candidates = [f"{checkout}/build/bin/llama-bench"]
    else:
        candidates = [f"{_DEFAULT_CHECKOUT}/build/bin/llama-bench", "llama-bench", _MULTI_COMMAND]
    paths = (shutil.which(files.expand_user(candidate)) for candidate in candidates)
    return next((Path(path) for path in paths if path), None)


def identify(binary: Path) -> tuple[str, bool]:
    """Return the build's commit, and whether it is a debug build. llama-bench prints both even with nothing to run."""
    finished = process.run([*_tool(binary, "bench"), "-m", "none", "-p", "0", "-n", "0"], PROBE_TIMEOUT_S)
    if match := re.search(r"^build: (\w+)", finished.stdout, re.MULTILINE):
        return match[1], llama_bench_json.warns_of_debug_build(finished.stderr)
    raise SetupError(f"{binary} did not name its build and {finished.failure}; check that it is a working llama-bench")


def command(binary: Path, context: PeerContext, threads: int, flash_attention: bool | None) -> list[str]:
    """Return run.sh's command, plus the settings whose defaults vary by build. `flash_attention=None` omits -fa."""
    workload, cache_type = context.workload, context.workload.peer_cache_type
    argv: list[object] = [*_tool(binary, "bench"), "-m", context.checkpoint.paths[0], "-n", workload.n_gen]
    argv += ["-r", workload.repetitions, "-t", threads, "-ngl", 99, "-b", 2048, "-ub", 512]
    argv += ["-p", workload.n_prompt, "-d", ",".join(map(str, workload.depths))]
    argv += [] if flash_attention is None else ["-fa", int(flash_attention)]
    words = [str(arg) for arg in [*argv, "-ctk", cache_type, "-ctv", cache_type, "-o", "json"]]
    # llama-bench would sweep over a repeated option, so the user's value must replace ours.
    for flag in _user_flags(context) & set(words[1:]):
        del words[(at := words.index(flag)) : at + 2]
    return [*words, *context.options.peer_args]


def _user_flags(context: PeerContext) -> set[str]:
    """The options in --peer-args, by their short names."""
    flags = {word.replace("_", "-") for word in context.options.peer_args if re.match(r"--?[a-z]", word)}
    return {_SHORT_NAMES.get(flag, flag) for flag in flags}


def runners(context: PeerContext) -> list[Runner]:
    """Each build runs with its default flash attention setting, and again with -fa 0 unless that is the default."""
    context.require_gguf("llama-bench")
    user_flags = _user_flags(context)
    if shared := sorted(user_flags & set(_WORKLOAD_FLAGS.values())):
        raise InputError(f"compare sets llama-bench's {shared[0]} itself; leave it out of --peer-args")
    if "-fa" in user_flags and context.options.flash_attention:
        raise InputError("--flash-attention and -fa in --peer-args both set flash attention; give only one")
    binaries: list[Path | None] = [*map(locate, context.options.llama_bench)] or [find()]
    threads, result = context.workload.threads or 1, []
    for index, binary in enumerate(binaries):
        build = _inspect(binary, context)
        # The pinned build is known to default to -fa 0.
        choices: list[bool | None] = [False] if is_pinned_commit(build.commit) else [None, False]
        choices = [None] if "-fa" in user_flags else [True] if context.workload.needs_flash_attention else choices
        variants = [(threads, choice, False) for choice in choices]
        if context.options.flash_attention and True not in choices:
            variants.append((threads, True, False))
        if context.on_gpu and threads > 1 and index == 0 and "-t" not in user_flags:
            variants.append((1, choices[0], True))
        for n_threads, flash_attention, control in variants:
            argv = command(build.binary, context, n_threads, flash_attention)
            name = _label(build, bool(flash_attention), control)
            run = partial(_run, argv, build, context, flash_attention, control)
            result.append(Runner(name, run, (name, *argv), setup=_setup(argv, build, context)))
    return result


def _setup(argv: Sequence[str], build: _Build, context: PeerContext) -> dict[str, object]:
    """Return what the command and the build show of llama-bench's arms. Only a run shows whether it finds a GPU."""
    given = {_SHORT_NAMES.get(flag, flag): value for flag, value in pairwise(argv)}
    on_cpu = not context.on_gpu or given["-ngl"] == "0" or "none" in (given.get("-dev"), given.get("--device"))
    return {
        "engine": "llama-bench",
        "command": argv,
        "device": "cpu" if on_cpu else "gpu",
        "threads": int(given["-t"]) if given["-t"].isdecimal() else context.workload.threads,
        "cache_type": "/".join(dict.fromkeys([given["-ctk"], given["-ctv"]])),
        "missing_instructions": build.missing_instructions,
        "debug_build": build.is_debug,
    }


def _label(build: _Build, flash_attention: bool | None, control: bool) -> str:
    return llama_bench_json.label(build.commit, flash_attention) + (" -t 1 control" if control else "")


def _inspect(binary: Path | None, context: PeerContext) -> _Build:
    if binary is None:
        raise SetupError(
            f"llama-bench was not found; build llama.cpp at {PINNED_COMMIT[:9]}, then set LLAMA_BENCH to the binary "
            "or LLAMA_CPP_CHECKOUT to the checkout (or choose another --peer)"
        )
    commit, is_debug = identify(binary)
    if context.options.require_pin and not is_pinned_commit(commit):
        raise SetupError(
            f"{binary} is build {commit}, not the pinned {PINNED_COMMIT[:9]}; build that, or drop --require-pin"
        )
    return _Build(binary, commit, missing_instructions_of(binary, context.checkpoint.paths[0]), is_debug)


def missing_instructions_of(binary: Path, model: Path | None) -> list[str] | None:
    """llama-bench never prints its instruction sets, so ask another tool of the same build.

    llama-completion and llama-cli print them once they load a model. llama-server does so before it fails to find one.
    """
    if not host.vector_instructions():
        return []
    # Each tool has its own options for exiting without input and for showing its log.
    briefly = ["-m", str(model), "-n", "0", "-p", "a", "-c", "64", "--no-warmup"]
    tools = {"completion": [*briefly, "-no-cnv"], "cli": [*briefly, "-st", "-v"]} if model else {}
    for name, options in (tools | {"server": ["-m", os.devnull, "--host", "127.0.0.1", "--port", "0", "-v"]}).items():
        with suppress(SetupError):
            finished = process.run([*_tool(binary, name), *options], PROBE_TIMEOUT_S)
            if match := re.search(r"system_info:.*", finished.stderr + finished.stdout):
                return missing_instructions(match[0])
    return None


@contextmanager
def _without_commas(shards: Sequence[Path]) -> Iterator[Path]:
    """llama-bench splits -m at commas, so yield a symlink without any if the model's path has one."""
    if "," not in str(shards[0]):
        yield shards[0]
        return
    with tempfile.TemporaryDirectory() as folder:
        links = [Path(folder, shard.name.replace(",", "_")) for shard in shards]
        for link, shard in zip(links, shards, strict=True):
            link.symlink_to(shard)
        yield links[0]


def _missing_tests(arms: Sequence[Arm], workload: Workload) -> list[Notice]:
    """A wrapper script may exit with status 0 although llama-bench failed partway."""
    phases = [phase for phase, tokens in zip(PHASES, (workload.n_gen, workload.n_prompt), strict=False) if tokens]
    return [
        Notice("incomplete", f"llama-bench gave no {phase} test at depth {depth}.")
        for depth in workload.depths
        for phase in phases
        if not any(arm.depth == depth and arm.samples(phase) for arm in arms)
    ]


def _run(
    argv: list[str], build: _Build, context: PeerContext, flash_attention: bool | None, control: bool, number: int
) -> Measurement:
    if flash_attention is not None and not control and build.default_flash_attention == {flash_attention}:
        return Measurement([])  # The run without -fa already measured this setting.
    if not number:
        _log.info("Peer: %s", shlex.join(argv))
    model_index = argv.index("-m") + 1
    with _without_commas(context.checkpoint.paths) as model:
        finished = process.run([*argv[:model_index], str(model), *argv[model_index + 1 :]], context.options.timeout_s)
    if finished.status:
        raise SetupError(f"llama-bench {finished.failure}; run `{shlex.join(argv)} -v` to see why")
    try:
        output = parsing.parse(finished.stdout, "llama-bench's output")
    except InputError as error:
        raise SetupError(str(error)) from None
    model_as_run = replace(model_facts(context.checkpoint), file=model.name)
    missing = build.missing_instructions
    suffix = " -fa 0" if flash_attention is False and build.default_flash_attention else ""  # It is not the default.
    arms = [
        replace(
            arm,
            label=_label(build, arm.flash_attention, control) + suffix,
            control=control,
            command=argv,
            debug_build=arm.debug_build or llama_bench_json.warns_of_debug_build(finished.stderr),
            missing_instructions=arm.missing_instructions if missing is None else missing,
        )
        for arm in llama_bench_json.arms(output.rows, model_as_run, chip=None)
    ]
    if flash_attention is None:
        build.default_flash_attention.update(arm.flash_attention for arm in arms)
    return Measurement(arms, output.notices + _missing_tests(arms, context.workload))
