"""Converts a Llama, Mistral, Qwen or Granite safetensors model to GGUF, as llama.cpp's convert_hf_to_gguf.py would."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np

from metal_decode.errors import ModelError, first_line
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.config import Config
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.models.hparams import MAX_HEAD_DIM, OUTPUT, ROPE_FACTORS
from metal_decode.formats.tensor_map import tensor_refs
from metal_decode.hub import cache, convert_granite, gguf_writer
from metal_decode.hub.convert_vocabulary import add_vocabulary
from metal_decode.hub.source import SafetensorsModel

_FAMILIES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_FAMILIES |= {"granite": "granite", "granitemoe": "granitemoe"}
_REMEDY = "convert it with llama.cpp's convert_hf_to_gguf.py, or download a GGUF"
_MAX_LAYERS = 4096
_MAX_MAGNITUDE = {"F32": float(np.finfo(np.float32).max), "F16": 65504.0, "Q8_0": 127 * 65504.0}
# The sampling settings of generation_config.json, and their keys under general.sampling.
_SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING_KEYS |= {"repetition_penalty": "penalty_repeat"}


@contextmanager
def _config_errors(source: SafetensorsModel) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise ModelError(f"{source.origin} has a configuration that cannot be read ({cause}); {_REMEDY}") from None


def _rope(hf: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings: rope_theta and rope_scaling, or rope_parameters, which replaces both in transformers 5."""
    rope = {"rope_theta": hf.get("rope_theta", 10000.0), **(hf.get("rope_scaling") or {})}
    rope |= hf.get("rope_parameters") or {}
    return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def _unsupported(hf: dict[str, Any]) -> Iterator[str]:
    kind, rope = hf.get("model_type"), _rope(hf)
    if kind not in _FAMILIES:
        yield f"the model type {str(kind)[:40]} (only {', '.join(_FAMILIES)} are converted)"
    if hf.get("quantization_config") or hf.get("quantization"):
        yield "weights that are quantized already"
    if hf.get("hidden_act", "silu") != "silu":
        yield f"the activation {str(hf['hidden_act'])[:40]}"
    if hf.get("sliding_window") and hf.get("use_sliding_window", kind == "mistral"):
        yield "a sliding window"
    if rope["rope_type"] not in (("default", "linear", "llama3") if kind == "llama" else ("default", "linear")):
        yield f"the RoPE scaling {str(rope['rope_type'])[:40]}"
    if rope.get("partial_rotary_factor", hf.get("partial_rotary_factor", 1)) != 1:
        yield "partial RoPE"


def _config(source: SafetensorsModel, hf: dict[str, Any]) -> Config:
    for feature in _unsupported(hf):
        raise ModelError(f"{source.origin} has {feature}, which is not supported; use another model, or its GGUF")
    heads = int(hf["num_attention_heads"])
    config = Config(
        architecture=_FAMILIES[hf["model_type"]],
        hidden_size=int(hf["hidden_size"]),
        intermediate_size=int(hf["intermediate_size"]),
        layers=int(hf["num_hidden_layers"]),
        heads=heads,
        kv_heads=int(hf.get("num_key_value_heads") or heads),
        head_dim=int(hf.get("head_dim") or hf["hidden_size"] // heads),
        vocab_size=int(hf["vocab_size"]),
        context_length=int(hf["max_position_embeddings"]),
        norm_epsilon=float(hf["rms_norm_eps"]),
        rope_base=float(_rope(hf)["rope_theta"]),
    )
    context = config.context_length
    if not (0 < config.layers <= _MAX_LAYERS and 0 < config.head_dim <= MAX_HEAD_DIM and 0 < context < 2**31):
        raise ValueError("its layers, head size or context are out of range")
    return config


def _llama3_factors(config: Config, rope: dict[str, Any]) -> np.ndarray:
    """Llama 3's RoPE scaling: keep the high frequencies, divide the low ones by `factor`, and blend those between."""
    frequencies = config.rope_base ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    rotations = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((rotations - low) / (high - low), 0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _lazy_weights(source: SafetensorsModel, config: Config) -> dict[str, mx.array]:
    """The model's tensors by GGUF name. Each is read from disk only when it is evaluated."""
    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config.architecture)
    names, weights = gguf.get_tensor_name_map(family, config.layers), dict[str, mx.array]()
    for path in source.weight_files():
        try:
            arrays: Any = mx.load(str(path), format="safetensors", stream=mx.cpu)
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"{path} is damaged ({first_line(error)}); delete it, and download it again") from None
        for name, array in arrays.items():
            if matrices := convert_granite.mlp_tensors(config.architecture, name, array):
                weights |= matrices
            elif not name.endswith("rotary_emb.inv_freq"):
                weights[names.get_name(name, try_suffixes=(".weight", ".bias")) or name] = array
    return weights


def read(source: SafetensorsModel) -> tuple[Config, dict[str, mx.array]]:
    """The config, and the weights by GGUF name, with the tensors and their rows in GGUF's order."""
    with _config_errors(source):
        hf = convert_granite.simplified(source.json("config.json"))
        config, rope = _config(source, hf), _rope(hf)
        weights, keys = _lazy_weights(source, config), convert_granite.metadata(config.architecture, hf)
        if rope["rope_type"] == "llama3":
            weights[ROPE_FACTORS] = mx.array(_llama3_factors(config, rope))
    if tied := bool(hf.get("tie_word_embeddings")):
        weights.pop(OUTPUT, None)
    refs = {ref.name: ref for ref in tensor_refs(tensor_map_of(config, tied, keys))}
    for name in sorted(weights.keys() | {name for name, ref in refs.items() if not ref.optional}):
        if name not in weights or name not in refs or weights[name].shape != refs[name].shape:
            raise ModelError(f"{source.origin}: the tensor {name} is missing, unknown or misshapen; {_REMEDY}")
        if not mx.issubdtype(weights[name].dtype, mx.floating):
            raise ModelError(f"{source.origin}: the tensor {name} is quantized already; {_REMEDY}")
        # Hugging Face's RoPE pairs the two halves of a head, but GGUF's Llama and Granite pair adjacent elements.
        if config.architecture.startswith(("llama", "granite")) and name.split(".")[-2] in ("attn_q", "attn_k"):
            shape = weights[name].shape
            weights[name] = weights[name].reshape(-1, 2, config.head_dim // 2, *shape[1:]).swapaxes(1, 2).reshape(shape)
    return config, {name: weights[name] for name in refs if name in weights}


def _add_advised_sampling(writer: gguf.GGUFWriter, source: SafetensorsModel) -> None:
    settings = source.json("generation_config.json", required=False)
    for name, key in _SAMPLING_KEYS.items():
        if (value := settings.get(name)) is None:
            continue
        if key == "top_k":
            writer.add_int32("general.sampling.top_k", np.int32(value).item())
        else:
            writer.add_float32(f"general.sampling.{key}", np.float32(value).item())


def write(source: SafetensorsModel, path: Path, kind: str = "Q8_0") -> None:
    """Write the model as a GGUF of `kind`, Q8_0 or F16. A matrix whose rows are not whole blocks is always F16."""
    with mx.stream(mx.Device(mx.cpu)):
        config, weights = read(source)
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        n_weights = sum(array.size for array in weights.values())
        cache.require_space(path.parent, n_weights * block_bytes // block_size, source.title)
        writer = gguf_writer.start(path, source.title, config, gguf.LlamaFileType[f"MOSTLY_{kind}"])
        with _config_errors(source):
            for key, value in convert_granite.metadata(config.architecture, hf := source.json("config.json")).items():
                stored = gguf.GGUFValueType.FLOAT32 if isinstance(value, float) else gguf.GGUFValueType.UINT32
                writer.add_key_value(f"{config.architecture}.{key}", value, stored)
            if (rope := _rope(hf))["rope_type"] == "linear":
                writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
                writer.add_rope_scaling_factor(float(rope["factor"]))
            add_vocabulary(writer, source, config.vocab_size)
            _add_advised_sampling(writer, source)

        def convert(name: str, kind: str, shape: tuple[int, ...]) -> Tensor:
            try:
                values = np.array(weights.pop(name).astype(mx.float32))
            except RuntimeError as error:
                raise ModelError(f"{source.origin} is damaged ({first_line(error)}); download it again") from None
            finally:
                mx.clear_cache()
            if not max(values.max(), -values.min()) <= _MAX_MAGNITUDE[kind]:  # A NaN fails the comparison too.
                raise ModelError(
                    f"{source.origin}: the tensor {name} has weights that are not finite, or too large for {kind}; "
                    "download the model again, or use another checkpoint"
                )
            return Tensor.of(name, values, kind)

        shapes = {name: array.shape for name, array in weights.items()}

        def type_of(name: str) -> str:
            is_router = name.endswith("ffn_gate_inp.weight")  # Rounding a router would change which experts it picks.
            return "F32" if is_router else "F16" if shapes[name][-1] % block_size else kind

        gguf_writer.finish(writer, shapes, type_of, convert, f"Converting {source.title}")
