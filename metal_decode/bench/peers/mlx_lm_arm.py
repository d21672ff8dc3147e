"""The mlx-lm peer: mlx-lm's own model and generation loop, in two arms.

One keeps the file's quantized values, repacked as for our `mlx` kernels, which takes more bytes than the file.
The other is what an mlx-lm user would run: MLX's native quantization, at the bits per weight nearest to the file's.
"""

import gc
import importlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, cast

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import KVCache

from metal_decode.bench import accuracy, turns
from metal_decode.bench.workload import Measurement, RandomTokens, Workload
from metal_decode.engine import memory
from metal_decode.formats.checkpoint import FLOAT_TYPES, Checkpoint, Tensor
from metal_decode.formats.layers import AttentionSpec
from metal_decode.formats.models import tensor_map_of
from metal_decode.kernels import repack
from metal_decode.kernels.cache_type import of_floats
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.kernels.ops import apply_rope
from metal_decode.results.record import Arm
from metal_decode.runtime.decode_loop import require_finite

_NATIVE_BITS, _NATIVE_GROUP = (2, 3, 4, 5, 6, 8), 64


def _spec(checkpoint: Checkpoint) -> AttentionSpec:
    return cast(AttentionSpec, checkpoint.tensor_map.layers[0].attention.spec)


def _arguments(checkpoint: Checkpoint) -> dict[str, object]:
    config, tensor_map = checkpoint.config, checkpoint.tensor_map
    return {
        "model_type": config.architecture,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context_length,
        "rms_norm_eps": config.norm_epsilon,
        "rope_theta": config.rope_base,
        "rope_traditional": not _spec(checkpoint).rope.neox,
        "tie_word_embeddings": tensor_map.output == tensor_map.embed,
    }


def native_bits(checkpoint: Checkpoint) -> int | None:
    """Return the MLX bit width that is nearest in size to the file's weights, or None if they are not quantized."""
    matrices = [tensor for tensor, _ in checkpoint.step_matrices]
    if all(tensor.type in FLOAT_TYPES for tensor in matrices):
        return None
    stored = 8 * sum(tensor.data.size for tensor in matrices) / sum(tensor.size for tensor in matrices)
    return min(_NATIVE_BITS, key=lambda bits: abs(bits + 32 / _NATIVE_GROUP - stored))  # 32: a scale and a bias.


def _fill(module: Any, tensor: Tensor, dtype: mx.Dtype, bits: int | None) -> Any:
    """Return the module, quantized if need be, with the tensor as its weight. Its random init is never evaluated."""
    if len(tensor.shape) == 1:
        module.weight = mx.array(tensor.dequantize()).astype(dtype)
    elif bits and tensor.shape[1] % repack.GROUP == 0:
        group = _NATIVE_GROUP if tensor.shape[1] % _NATIVE_GROUP == 0 else repack.GROUP
        bands = []
        for band in tensor.row_chunks():
            bands.append(mx.quantize(mx.array(band.dequantize()).astype(dtype), group_size=group, bits=bits))
            mx.eval(bands[-1])
        module = module.to_quantized(group_size=group, bits=bits)
        module.weight, module.scales, module.biases = (mx.concatenate(list(p)) for p in zip(*bands, strict=True))
        mx.eval(module.parameters())
    elif isinstance(matrix := repack.repack([tensor], dtype), repack.Dense):
        module.weight = matrix.weight.astype(dtype)
    else:
        module = module.to_quantized(group_size=repack.GROUP, bits=matrix.bits)
        module.weight, module.scales, module.biases = matrix.weight, matrix.scales, matrix.biases
    return module


def build_model(checkpoint: Checkpoint, kernels: MlxKernels, bits: int | None = None) -> Any:
    """Build mlx-lm's model from the checkpoint. With `bits`, requantize the weights to MLX's native format."""
    config, tensors = checkpoint.config, checkpoint.tensors
    family = importlib.import_module(f"mlx_lm.models.{config.architecture}")
    model = family.Model(family.ModelArgs.from_dict(_arguments(checkpoint)))
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config.architecture)
    names = gguf.get_tensor_name_map(architecture, config.layers)
    filled = []
    for path, module in model.named_modules():
        if "weight" in module:
            name = names.get_name(path)
            module = _fill(module, tensors[f"{name}.weight"], kernels.dtype, bits)
            module.pop("bias", None)
            if bias := tensors.get(f"{name}.bias"):
                module.bias = mx.array(bias.dequantize()).astype(kernels.dtype)
            filled.append((path, module))
    model.update_modules(tree_unflatten(filled))
    spec, default_spec = _spec(checkpoint), _spec(replace(checkpoint, tensor_map=tensor_map_of(config)))
    for layer in model.layers:
        layer.self_attn.scale = spec.scale
        if spec.rope != default_spec.rope:  # GGUF stores RoPE's factors, not the settings mlx-lm derives them from.
            layer.self_attn.rope = partial(apply_rope, rope=spec.rope, offset=0)
    mx.eval(model.parameters())
    return model


class _HalfCache(KVCache):
    """A float16 KV cache for float32 arithmetic, as our `cpu` kernels have. On a GPU the casts do nothing."""

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        return super().update_and_fetch(keys.astype(mx.float16), values.astype(mx.float16))


class _MlxLmTimer:
    def __init__(self, model: Any, checkpoint: Checkpoint, half_cache: bool) -> None:
        self._model, self._depth, self._tokens = model, 0, RandomTokens(checkpoint)
        self.cache = [_HalfCache() if half_cache else KVCache() for _ in model.layers]

    def fill_to(self, depth: int) -> None:
        """Grow the KV cache to this depth, keeping the tokens that the last timing left in it."""
        self._depth = depth
        if (missing := depth - self.cache[0].offset) > 0:
            self.prefill_ns(missing)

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
        """Time from one token's arrival to the arrival of the token `count` later, as our pipelined arm does."""
        steps = self._steps(1, count + 2)
        deque(islice(steps, 2), maxlen=0)  # mlx-lm clears MLX's buffer cache after the first token: leave that untimed.
        start_ns = time.perf_counter_ns()
        _, log_probabilities = deque(islice(steps, count), maxlen=1)[0]
        elapsed_ns = time.perf_counter_ns() - start_ns
        deque(steps, maxlen=0)
        mx.eval([layer.state for layer in self.cache])  # Finish the step that is still queued.
        require_finite(log_probabilities.max().astype(mx.float32))
        return elapsed_ns

    def time(self, workload: Workload) -> tuple[list[int], list[int]]:
        """Return the time of each decode repetition, and of each prefill."""
        warm_up = partial(self.decode_ns, min(2, workload.n_gen) or 1)

        def repetition_ns(run: Callable[[int], int], count: int) -> int:
            turns.wait(warm_up)
            return run(count)

        warm_up()
        samples = [repetition_ns(self.decode_ns, workload.n_gen) for _ in range(workload.repetitions) if workload.n_gen]
        time_prefill = partial(repetition_ns, self.prefill_ns, workload.n_prompt)
        return samples, workload.prefill_samples(self._depth, time_prefill)


def _streamed_bytes(model: Any, checkpoint: Checkpoint) -> int:
    """A step reads one row of the embedding table, plus the whole table if the LM head is tied to it."""
    parameters: Any = (tree_flatten(module.parameters()) for module in (model, model.model.embed_tokens))
    total_bytes, table_bytes = (sum(array.nbytes for _, array in arrays) for arrays in parameters)
    is_tied = checkpoint.tensor_map.output == checkpoint.tensor_map.embed
    return total_bytes - (0 if is_tied else table_bytes) + table_bytes // checkpoint.config.vocab_size


def measure(checkpoint: Checkpoint, workload: Workload) -> Measurement:
    kernels = MlxKernels()  # This also raises the wired memory limit, as mlx-lm does when it generates.
    memory.require_memory(checkpoint, kernels, workload.max_positions)
    arms = _arms(checkpoint, workload, kernels, None)
    if bits := native_bits(checkpoint):
        gc.collect()  # One model in memory at a time.
        mx.clear_cache()
        arms += _arms(checkpoint, workload, kernels, bits)
    return Measurement(arms)


def _arms(checkpoint: Checkpoint, workload: Workload, kernels: MlxKernels, bits: int | None) -> list[Arm]:
    memory.reset_peak()
    model, arms = build_model(checkpoint, kernels, bits), []
    runner = _MlxLmTimer(model, checkpoint, workload.peer_cache_type == "f16")
    for depth in sorted(workload.depths):
        mx.synchronize()
        mx.reset_peak_memory()  # Loading and other depths do not count, as in our own arms on a GPU.
        runner.fill_to(depth)
        samples, prefills = runner.time(workload)
        arm = Arm(
            engine="mlx-lm",
            mode="pipelined",
            device=kernels.device,
            kernels="mlx",
            threads=1,
            n_gen=workload.n_gen,
            depth=depth,
            samples_ns=samples,
            label=f"mlx-lm {mlx_lm.__version__}" + (f" native {bits}-bit" if bits else ""),
            detail="different weights: the file's, requantized by MLX" if bits else "the file's weights, repacked",
            streamed_bytes_per_token=_streamed_bytes(model, checkpoint),
            cache_type=of_floats(runner.cache[0].keys.dtype).name,
            n_prompt=workload.n_prompt,
            prefill_samples_ns=prefills,
            build=mlx_lm.__version__,
            peak_memory_bytes=memory.peak_bytes(kernels.device),
        )
        arms.append(arm)
    del runner

    def single_steps(tokens: Sequence[int]) -> Iterator[np.ndarray]:
        cache = _MlxLmTimer(model, checkpoint, workload.peer_cache_type == "f16").cache
        return (require_finite(model(mx.array([[token]]), cache=cache)[0, 0].astype(mx.float32)) for token in tokens)

    return accuracy.with_kl(arms, workload.reference_logits, single_steps)
