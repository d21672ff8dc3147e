"""Finds out what a peer server runs, from its command, its routes and its log, and notes what stays unknown."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from metal_decode.bench.peers.base import missing_instructions
from metal_decode.bench.servers.launch import Launch, Running
from metal_decode.bench.servers.target import Target
from metal_decode.results import llama_bench_json
from metal_decode.results.record import UNKNOWN, Arm

# llama-server logs its set-up only at a high verbosity, which would slow a timed run. Builds differ in the name.
VERBOSE_LOG = {"LLAMA_ARG_LOG_VERBOSITY": "5", "LLAMA_LOG_VERBOSITY": "5"}


async def describe(target: Target, server: Running, launch: Launch) -> Arm:
    """Return an arm that describes the server, with no workload or samples yet."""
    async with server.client() as client:
        properties = await client.get("../props")  # Only llama-server has this route.
    build = properties.get("build_info")
    arm = Arm(
        engine=target.name,
        label=target.name,
        peer_args=target.settings or None,
        mode="chat",
        device=UNKNOWN,
        kernels=UNKNOWN,
        cache_type=UNKNOWN,
        threads=_threads_in_command(target, launch),
        n_gen=0,
        depth=0,
        samples_ns=[],
        detail=target.redact(f"model {server.model}" + (f", build {build}" if build else "")),
        build=target.redact(str(build)) if build else None,
        url=target.shown if target.url else None,
        command=[target.redact(word) for word in target.words],
    )
    arm = _with_llama_cpp_log(arm, server.log(), launch.threads)
    other_file = _other_file(target, server, properties, launch.model)
    is_given_file = any("{model}" in word or _is_file(word.rpartition("=")[2], launch.model) for word in target.words)
    known = {
        "file": bool(other_file or is_given_file),
        "threads": bool(arm.threads),
        "device": arm.device != UNKNOWN,
        "KV cache type": arm.cache_type != UNKNOWN,
        "instruction sets": arm.missing_instructions is not None,
        "token counts": server.counts_tokens,
    }
    return replace(
        arm,
        other_file=other_file and target.redact(other_file),
        checked=[name for name in known if known[name]],
        unchecked=[name for name in known if not known[name]],
    )


def _is_file(text: str, model: Path) -> bool:
    with suppress(OSError, ValueError):
        return model.samefile(text)
    return False


def _other_file(target: Target, server: Running, properties: dict[str, Any], model: Path) -> str | None:
    """Return the name of the server's model file, if anything shows that it is not ours."""
    in_command = target.value_of("-m", "--model")
    if in_command and "{model}" not in in_command and not _is_file(in_command, model):
        return Path(in_command).name
    for text in (properties.get("model_path"), server.model):
        if isinstance(text, str) and _is_file(text, model):
            return None
        path = Path(str(text))
        if path.suffix.lower() == ".gguf" and (path.name != model.name or (path.is_absolute() and path.is_file())):
            return path.name
    return None


def _threads_in_command(target: Target, launch: Launch) -> int:
    if (value := target.value_of("-t", "--threads") or "").isdecimal():
        return int(value)
    return launch.threads if any("{threads}" in word for word in target.words) else 0


def _with_llama_cpp_log(arm: Arm, log: str, our_threads: int) -> Arm:
    """Add what llama.cpp logs as it loads a model. A draft model's lines come later, so the first match counts."""
    if not (system_info := re.search(r"system_info: n_threads = (\d+)(?: \(n_threads_batch = (\d+)\))?.*", log)):
        return arm
    counts = [int(count) for count in system_info.groups() if count]
    arm = replace(
        arm,
        kernels="ggml",
        threads=next((count for count in counts if count != our_threads), our_threads),
        missing_instructions=missing_instructions(system_info[0]),
        debug_build=llama_bench_json.warns_of_debug_build(log) or bool(re.search(r"build\b.* \(debug\)", log)),
    )
    if types := re.search(r"K \((\w+)\):.*V \((\w+)\):", log):
        arm = replace(arm, cache_type="/".join(dict.fromkeys(types.groups())))
    if buffers := re.findall(r"(\S+) +model buffer size", log):
        on_gpu = any(not re.match(r"CPU|BLAS|AMX|.*_Host", name) for name in buffers)
        layers = re.search(r"offloaded (\d+)/(\d+) layers", log)
        is_split = bool(layers and layers[1] != layers[2]) or bool(re.search(r"CPU +KV buffer size", log))
        uses_rpc = any(name.startswith("RPC") for name in buffers)
        arm = replace(arm, device="gpu" if on_gpu else "cpu", partly_on_cpu=on_gpu and is_split, uses_rpc=uses_rpc)
    return arm
