"""Runners for the engines that are Python packages. Each engine is measured by its own module, in a worker process."""

import sys
from dataclasses import replace
from importlib.util import find_spec

from metal_decode.bench import process, worker
from metal_decode.bench.peers.base import PROBE_TIMEOUT_S, PeerContext, Runner, missing_instructions
from metal_decode.bench.workload import Measurement
from metal_decode.errors import InputError, SetupError
from metal_decode.formats.tensor_map import tensor_refs
from metal_decode.results.record import OURS

_MLX_LM_FAMILIES = "llama", "qwen2", "qwen3"


def runner(name: str, module: str, context: PeerContext) -> Runner:
    def request(number: int) -> worker.WorkerRequest:
        path, workload = bytes(context.checkpoint.paths[0]), context.workload.for_round(number, context.rounds)
        return worker.WorkerRequest(f"metal_decode.bench.{module}", path, workload)

    def run(number: int) -> Measurement:
        return worker.run(name, request(number), context.options.timeout_s)

    return Runner(name, run, (module, context.workload), request, setup={"threads": context.workload.threads})


def ours(context: PeerContext) -> Runner:
    return runner(OURS, "decode", replace(context, workload=replace(context.workload, threads=context.our_threads)))


def llama_cpp_python(context: PeerContext) -> list[Runner]:
    context.require_gguf("llama-cpp-python")
    if find_spec("llama_cpp") is None:
        raise SetupError("llama-cpp-python is not installed; run `pip install llama-cpp-python`, which compiles it")
    # With short turns, each setting gets its own process, so that both keep step with our engine.
    settings = [(False,), (True,)] if context.short_turns else [(False, True)]
    settings = [(True,)] if context.workload.needs_flash_attention else settings
    contexts = (replace(context, workload=replace(context.workload, flash_attention=each)) for each in settings)
    runners, setup = (runner("llama-cpp-python", "peers.llama_cpp_arm", each) for each in contexts), _llama_cpp_setup()
    return [replace(each, setup={**each.setup, **setup}) for each in runners]


def _llama_cpp_setup() -> dict[str, object]:
    """Ask the library in another process, because loading it would start its back ends in ours."""
    script = "import llama_cpp as l; print(l.llama_supports_gpu_offload(), l.llama_print_system_info().decode())"
    finished = process.run([sys.executable, "-P", "-c", script], PROBE_TIMEOUT_S)
    setup: dict[str, object] = {"engine": "llama-cpp-python"}
    if finished.status:  # The first round reports why.
        return setup
    device = "gpu" if finished.stdout.startswith("True") else "cpu"
    return setup | {"device": device, "missing_instructions": missing_instructions(finished.stdout)}


def mlx_lm(context: PeerContext) -> list[Runner]:
    tensor_map, name = context.checkpoint.tensor_map, context.checkpoint.config.architecture
    if name not in _MLX_LM_FAMILIES or any(mlp.router for mlp in tensor_map.mlps):
        families = ", ".join(_MLX_LM_FAMILIES)
        raise InputError(f"the mlx-lm peer takes dense {families} models, not {name}; choose another --peer")
    if any(ref.rows for ref in tensor_refs(tensor_map)):
        raise InputError("the mlx-lm peer cannot load a fused QKV tensor; choose another --peer")
    if context.workload.cache_type != "f16":
        raise InputError(f"mlx-lm has no {context.workload.cache_type} KV cache; choose another --peer or --cache-type")
    if context.checkpoint.transforms:
        raise InputError("the mlx-lm peer cannot load scaled or rotated weights; choose another --peer")
    single = runner("mlx-lm", "peers.mlx_lm_arm", replace(context, workload=replace(context.workload, threads=1)))
    return [replace(single, setup={**single.setup, "engine": "mlx-lm"})]
