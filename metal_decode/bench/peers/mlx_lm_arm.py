"""mlx-lm's own model and generation loop, on a checkpoint's weights, repacked as for our `mlx` set."""

import importlib
import time
from collections import deque
from itertools import islice
from typing import Any

import gguf
import mlx.core as mx
import mlx_lm
from mlx.utils import tree_unflatten
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import KVCache

from metal_decode import decode
from metal_decode.bench.ours import cache_type
from metal_decode.bench.workload import Measurement, RandomTokens, Workload
from metal_decode.formats.checkpoint import Checkpoint, Config, Tensor
from metal_decode.kernels import repack
from metal_decode.kernels.stock import MlxKernels
from metal_decode.kernels.weights import vector
from metal_decode.results.record import Arm


def _arguments(config: Config, tied: bool) -> dict[str, object]:
    return {
        "model_type": config.architecture,
        "hidden_size": config.width,
        "intermediate_size": config.ffn_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context_length,
        "rms_norm_eps": config.norm_epsilon,
        "rope_theta": config.rope_base,
        "rope_traditional": not config.rope_halves,
        "tie_word_embeddings": tied,
    }


def _fill(module: Any, tensor: Tensor, dtype: mx.Dtype) -> Any:
    """The module, or its quantized twin, with the tensor as its weight. Its random weights are never computed."""
    if len(tensor.shape) == 1:
        module.weight = vector(tensor).astype(dtype)
        return module
    matrix = repack.repack([tensor], dtype)
    if matrix.scales is None:
        module.weight = matrix.weight.astype(dtype)
        return module
    quantized = module.to_quantized(group_size=repack.GROUP, bits=matrix.bits)
    quantized.weight, quantized.scales, quantized.biases = matrix.weight, matrix.scales, matrix.biases
    return quantized


def build_model(checkpoint: Checkpoint, kernels: MlxKernels) -> Any:
    config, tensors = checkpoint.config, checkpoint.tensors
    family = importlib.import_module(f"mlx_lm.models.{config.architecture}")
    model = family.Model(family.ModelArgs.from_dict(_arguments(config, "output.weight" not in tensors)))
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config.architecture)
    names = gguf.get_tensor_name_map(architecture, config.layers)
    filled = []
    for path, module in model.named_modules():
        if "weight" in module:
            name = names.get_name(path)
            module = _fill(module, tensors[f"{name}.weight"], kernels.dtype)
            module.pop("bias", None)
            if bias := tensors.get(f"{name}.bias"):
                module.bias = vector(bias).astype(kernels.dtype)
            filled.append((path, module))
    model.update_modules(tree_unflatten(filled))
    for layer in model.layers:
        layer.self_attn.scale = config.head_size**-0.5
        if config.rope_divisors:  # The file has the factors, and not the settings that mlx-lm derives them from.
            layer.self_attn.rope = lambda x, offset=0: kernels.rope(x, kernels.positions(offset, x.shape[2], 0))
    mx.eval(model.parameters())
    return model


class _HalfCache(KVCache):
    """Like our `cpu` kernels', it is float16 even where the arithmetic is float32. On a GPU the casts do nothing."""

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        return super().update_and_fetch(keys.astype(mx.float16), values.astype(mx.float16))


class _AtDepth:
    def __init__(self, model: Any, checkpoint: Checkpoint, depth: int, half_cache: bool) -> None:
        self._model, self._depth, self._tokens = model, depth, RandomTokens(checkpoint)
        self.cache = [_HalfCache() if half_cache else KVCache() for _ in model.layers]
        if depth:
            self.prefill_ns(depth)

    def _steps(self, prompt_tokens: int, count: int) -> Any:
        for layer in self.cache:
            layer.trim(max(0, layer.offset - self._depth))
        prompt = mx.array(self._tokens.take(prompt_tokens))
        return generate_step(prompt, self._model, max_tokens=count, prompt_cache=self.cache)

    def prefill_ns(self, count: int) -> int:
        steps = self._steps(count, 0)
        start_ns = time.perf_counter_ns()
        deque(steps, maxlen=0)
        return time.perf_counter_ns() - start_ns

    def decode_ns(self, count: int) -> int:
        """From one token's arrival to the arrival of the token `count` later, as for our pipelined arm."""
        steps = self._steps(1, count + 1)
        next(steps)
        start_ns = time.perf_counter_ns()
        _, log_probabilities = deque(islice(steps, count), maxlen=1)[0]
        elapsed_ns = time.perf_counter_ns() - start_ns
        deque(steps, maxlen=0)
        mx.eval([layer.state for layer in self.cache])  # The step that is still queued.
        decode.finite(log_probabilities.max().astype(mx.float32))
        return elapsed_ns


def measure(checkpoint: Checkpoint, workload: Workload) -> Measurement:
    kernels = MlxKernels(checkpoint.config)  # It also raises the wired limit, as mlx-lm does when it generates.
    model, arms = build_model(checkpoint, kernels), []
    for depth in workload.depths:
        runner = _AtDepth(model, checkpoint, depth, workload.cache_type == "f16")
        runner.decode_ns(min(2, workload.n_gen))
        samples = [runner.decode_ns(workload.n_gen) for _ in range(workload.repetitions)]
        prefills = [runner.prefill_ns(workload.n_prompt) for _ in range(1 + workload.repetitions) if workload.n_prompt]
        arm = Arm(
            engine="mlx-lm",
            mode="pipelined",
            device=kernels.device,
            kernels="mlx",
            threads=1,
            n_gen=workload.n_gen,
            depth=depth,
            samples_ns=samples,
            label=f"mlx-lm {mlx_lm.__version__}",
            cache_type=cache_type(runner.cache[0].keys.dtype),
            n_prompt=workload.n_prompt,
            prefill_samples_ns=prefills[1:],  # After a warm-up.
            build=mlx_lm.__version__,
        )
        arms.append(arm)
    return Measurement(arms)
