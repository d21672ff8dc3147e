"""A safetensors model of the llama or qwen families, written as llama.cpp's converter would write it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np

from metal_decode.errors import ModelError, first_line
from metal_decode.formats import tensor_map as tensor_maps
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.config import Config
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.models.hparams import MAX_HEAD_DIM, OUTPUT, ROPE_FACTORS
from metal_decode.hub import cache, writing
from metal_decode.hub.convert_vocabulary import add_vocabulary
from metal_decode.hub.source import SafetensorsModel

_FAMILIES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_REMEDY = "convert it with llama.cpp's convert_hf_to_gguf.py, or download a GGUF"
_MOST_LAYERS = 4096
_LARGEST = {"F32": float(np.finfo(np.float32).max), "F16": 65504.0, "Q8_0": 127 * 65504.0}


@contextmanager
def _understood(source: SafetensorsModel) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise ModelError(f"{source.place} has a configuration that cannot be read ({cause}); {_REMEDY}") from None


def _rope(given: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 joins rope_theta and rope_scaling into rope_parameters."""
    rope = {"rope_theta": given.get("rope_theta", 10000.0), **(given.get("rope_scaling") or {})}
    rope |= given.get("rope_parameters") or {}
    return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def _unsupported(given: dict[str, Any]) -> Iterator[str]:
    kind, rope = given.get("model_type"), _rope(given)
    if kind not in _FAMILIES:
        yield f"the model type {str(kind)[:40]} (only {', '.join(_FAMILIES)} are converted)"
    if given.get("quantization_config") or given.get("quantization"):
        yield "weights that are quantized already"
    if given.get("hidden_act", "silu") != "silu":
        yield f"the activation {str(given['hidden_act'])[:40]}"
    if given.get("sliding_window") and given.get("use_sliding_window", kind == "mistral"):
        yield "a sliding window"
    if rope["rope_type"] not in ("default", "linear", *["llama3"] * (kind == "llama")):
        yield f"the RoPE scaling {str(rope['rope_type'])[:40]}"
    if rope.get("partial_rotary_factor", given.get("partial_rotary_factor", 1)) != 1:
        yield "partial RoPE"


def _config(source: SafetensorsModel, given: dict[str, Any]) -> Config:
    for what in _unsupported(given):
        raise ModelError(f"{source.place} has {what}, which is not supported; use another model, or its GGUF")
    heads = int(given["num_attention_heads"])
    config = Config(
        architecture=_FAMILIES[given["model_type"]],
        hidden_size=int(given["hidden_size"]),
        intermediate_size=int(given["intermediate_size"]),
        layers=int(given["num_hidden_layers"]),
        heads=heads,
        kv_heads=int(given.get("num_key_value_heads") or heads),
        head_dim=int(given.get("head_dim") or given["hidden_size"] // heads),
        vocab_size=int(given["vocab_size"]),
        context_length=int(given["max_position_embeddings"]),
        norm_epsilon=float(given["rms_norm_eps"]),
        rope_base=float(_rope(given)["rope_theta"]),
    )
    if not (
        0 < config.layers <= _MOST_LAYERS and 0 < config.head_dim <= MAX_HEAD_DIM and 0 < config.context_length < 2**31
    ):
        raise ValueError("its layers, head size or context are out of range")
    return config


def _llama3_factors(config: Config, rope: dict[str, Any]) -> np.ndarray:
    """Pairs that turn often within the original context are left alone, rare ones are slowed, and the rest blended."""
    frequencies = config.rope_base ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _stored(source: SafetensorsModel, config: Config) -> dict[str, mx.array]:
    """By GGUF name. Each is read only when it is evaluated."""
    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config.architecture)
    names, weights = gguf.get_tensor_name_map(family, config.layers), {}
    for path in source.weight_files():
        try:
            arrays: Any = mx.load(str(path), format="safetensors", stream=mx.cpu)
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"{path} is damaged ({first_line(error)}); delete it, and download it again") from None
        for name, array in arrays.items():
            if not name.endswith("rotary_emb.inv_freq"):
                weights[names.get_name(name, try_suffixes=(".weight", ".bias")) or name] = array
    return weights


def read(source: SafetensorsModel) -> tuple[Config, dict[str, mx.array]]:
    """The config, and the weights by GGUF name, in GGUF's row order."""
    given = source.json("config.json")
    with _understood(source):
        config, rope = _config(source, given), _rope(given)
        weights = _stored(source, config)
        if rope["rope_type"] == "llama3":
            weights[ROPE_FACTORS] = mx.array(_llama3_factors(config, rope))
    if given.get("tie_word_embeddings"):
        weights.pop(OUTPUT, None)
    slots = {
        slot.name: slot
        for slot in tensor_maps.tensor_refs(tensor_map_of(config, tied=bool(given.get("tie_word_embeddings"))))
    }
    for name in sorted(weights.keys() | {name for name, slot in slots.items() if not slot.optional}):
        if name not in weights or name not in slots or weights[name].shape != slots[name].shape:
            raise ModelError(f"{source.place}: the tensor {name} is missing, unknown or misshapen; {_REMEDY}")
        if not mx.issubdtype(weights[name].dtype, mx.floating):
            raise ModelError(f"{source.place}: the tensor {name} is quantized already; {_REMEDY}")
        # Hugging Face rotates halves; GGUF's llama, adjacent pairs.
        if config.architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            array = weights[name]
            weights[name] = (
                array.reshape(-1, 2, config.head_dim // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
            )
    return config, weights


def write(source: SafetensorsModel, path: Path, kind: str = "Q8_0") -> None:
    """`kind` is Q8_0 or F16. A matrix whose rows are not whole blocks is F16 either way."""
    with mx.stream(mx.Device(mx.cpu)):
        config, weights = read(source)
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        cache.require_space(path.parent, sum(array.size for array in weights.values()) * size // values, source.title)
        writer = writing.start(path, source.title, config, gguf.LlamaFileType[f"MOSTLY_{kind}"])
        with _understood(source):
            if (rope := _rope(source.json("config.json")))["rope_type"] == "linear":
                writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
                writer.add_rope_scaling_factor(float(rope["factor"]))
            add_vocabulary(writer, source, config.vocab_size)

        def convert(name: str, kind: str, shape: tuple[int, ...]) -> Tensor:
            try:
                values = np.array(weights.pop(name).astype(mx.float32))
            except RuntimeError as error:
                raise ModelError(f"{source.place} is damaged ({first_line(error)}); download it again") from None
            finally:
                mx.clear_cache()
            if not max(values.max(), -values.min()) <= _LARGEST[kind]:  # A NaN fails the comparison too.
                raise ModelError(
                    f"{source.place}: the tensor {name} has weights that are not finite, or too large for {kind}; "
                    "download the model again, or use another checkpoint"
                )
            return Tensor.of(name, values, kind)

        order = tensor_maps.tensor_refs(tensor_map_of(config, tied=OUTPUT not in weights))
        shapes = {slot.name: slot.shape for slot in order if slot.name in weights}
        writing.finish(
            writer,
            shapes,
            lambda name: "F16" if shapes[name][1] % values else kind,
            convert,
            f"Converting {source.title}",
        )
