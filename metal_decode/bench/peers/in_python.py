"""The engines that are Python packages. Each is measured by a module of its own, in a worker process."""

from dataclasses import replace
from importlib.util import find_spec

from metal_decode.bench import worker
from metal_decode.bench.peers.contender import Contender, Setting
from metal_decode.bench.workload import Measurement
from metal_decode.errors import InputError, SetupError
from metal_decode.formats.plan import slots
from metal_decode.results.record import OURS

_MLX_LM_FAMILIES = "llama", "qwen2", "qwen3"


def _contender(name: str, module: str, setting: Setting) -> Contender:
    def run(number: int) -> Measurement:
        path, workload = bytes(setting.checkpoint.paths[0]), setting.workload.share(number, setting.rounds)
        return worker.run(name, worker.Job(f"metal_decode.bench.{module}", path, workload), setting.options.timeout_s)

    return Contender(name, run, (module, setting.workload))


def ours(setting: Setting) -> Contender:
    return _contender(OURS, "ours", replace(setting, workload=replace(setting.workload, threads=setting.our_threads)))


def llama_cpp_python(setting: Setting) -> list[Contender]:
    setting.require_gguf("llama-cpp-python")
    if find_spec("llama_cpp") is None:
        raise SetupError("llama-cpp-python is not installed; run `pip install llama-cpp-python`, which compiles it")
    return [_contender("llama-cpp-python", "peers.llama_cpp_arm", setting)]


def mlx_lm(setting: Setting) -> list[Contender]:
    plan, name = setting.checkpoint.plan, setting.checkpoint.config.architecture
    if name not in _MLX_LM_FAMILIES or any(ffn.router for layer in plan.layers for ffn in layer.ffns):
        raise InputError(
            f"the mlx-lm peer takes dense {', '.join(_MLX_LM_FAMILIES)} models, not {name}; choose another --peer"
        )
    if any(slot.rows for slot in slots(plan)):
        raise InputError("the mlx-lm peer takes no file whose Q, K and V are one tensor; choose another --peer")
    if setting.checkpoint.transforms:
        raise InputError("the mlx-lm peer takes no file with scaled or rotated weights; choose another --peer")
    return [_contender("mlx-lm", "peers.mlx_lm_arm", replace(setting, workload=replace(setting.workload, threads=1)))]
