"""GGUF files, whole or split, as a Checkpoint."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from metal_decode.errors import ModelError
from metal_decode.formats.architectures import ARCHITECTURES, expected_tensors
from metal_decode.formats.checkpoint import Checkpoint, Config, Tensor, Vocabulary, require_readable
from metal_decode.formats.gguf_header import Header
from metal_decode.formats.mapping import MappedFile, map_file
from metal_decode.formats.metadata import Metadata
from metal_decode.formats.vocabulary import read_words

SYNTHETIC_KEY = "metal_decode.synthetic"
SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
MAX_HEAD_SIZE = 1024

_SUPPORTED = f"use a dense model of one of these architectures: {', '.join(ARCHITECTURES)}"


def read_checkpoint(path: Path, mapping: MappedFile) -> Checkpoint:
    headers = _shards(Header(path, mapping))
    metadata = Metadata(headers[0])
    listed = [tensor for header in headers for tensor in header.tensors()]
    tensors = {tensor.name: tensor for tensor in listed}
    if len(tensors) < len(listed):
        raise ModelError(f"{path} names a tensor twice; download it again")
    config = _config(metadata, tensors)
    _check_tensors(path, config, tensors)
    vocabulary, end_tokens = read_words(metadata)
    if vocabulary and len(vocabulary.tokens) > config.vocab_size:
        raise ModelError(
            f"{path} has {len(vocabulary.tokens):,} tokens but {config.vocab_size:,} rows in "
            "token_embd.weight; download or convert it again"
        )
    return Checkpoint(
        name=SHARD_SUFFIX.sub("", os.fsencode(path.name).decode(errors="replace")).removesuffix(".gguf"),
        files=tuple(header.mapping for header in headers),
        config=replace(config, rope_divisors=_rope_divisors(metadata, config, tensors)),
        tensors=tensors,
        vocabulary=vocabulary,
        end_tokens=end_tokens,
        synthetic=metadata.flag(SYNTHETIC_KEY, False),
    )


def read_vocabulary(path: Path, mapping: MappedFile) -> Vocabulary | None:
    return read_words(Metadata(_shards(Header(path, mapping))[0]))[0]


def _shards(given: Header) -> list[Header]:
    count = Metadata(given).integer("split.count", 1, low=0, high=9999)
    if count <= 1:
        return [given]
    path = next((p for p in (given.path, given.path.resolve()) if SHARD_SUFFIX.search(p.name)), None)
    if path is None:
        raise ModelError(f"{given.path} is one of {count} shards; name them all like model-00001-of-{count:05}.gguf")
    headers = []
    for index in range(count):
        shard = path.with_name(SHARD_SUFFIX.sub(f"-{index + 1:05}-of-{count:05}.gguf", path.name))
        if not shard.exists():
            raise ModelError(f"shard {index + 1} of {count} is missing; download it to {shard}")
        headers.append(given if shard == path else Header(shard, map_file(shard)))
        if (metadata := Metadata(headers[-1])).integer("split.no", low=0) != index:
            raise metadata.invalid("split.no", f"{index} in a shard of this name")
    return headers


def _config(metadata: Metadata, tensors: dict[str, Tensor]) -> Config:
    path, name = metadata.path, metadata.text("general.architecture")
    if name not in ARCHITECTURES:
        raise ModelError(f"{path} has the architecture {name[:40]}, which is not supported; {_SUPPORTED}")
    if experts := metadata.integer(f"{name}.expert_count", 0, low=0):
        raise ModelError(f"{path} is a mixture of {experts} experts, which is not supported; {_SUPPORTED}")
    if not metadata.flag(f"{name}.attention.causal", True):
        raise ModelError(f"{path} is an encoder (its attention is not causal); {_SUPPORTED}")
    if "token_embd.weight" not in tensors:
        raise _missing(path, "token_embd.weight")
    width = metadata.integer(f"{name}.embedding_length")
    heads = metadata.integer(f"{name}.attention.head_count")
    kv_heads = metadata.integer(f"{name}.attention.head_count_kv", heads)
    if heads % kv_heads:
        raise metadata.invalid(f"{name}.attention.head_count_kv", f"a divisor of the {heads} heads")
    head_size = metadata.integer(f"{name}.attention.key_length", width // heads, low=2, high=MAX_HEAD_SIZE)
    if head_size % 2:
        raise metadata.invalid(f"{name}.attention.key_length", f"even for RoPE, not {head_size}")
    for key in (f"{name}.attention.value_length", f"{name}.rope.dimension_count"):
        if metadata.integer(key, head_size) != head_size:
            raise metadata.invalid(key, f"the head size, {head_size}")
    return Config(
        architecture=name,
        width=width,
        ffn_width=metadata.integer(f"{name}.feed_forward_length"),
        layers=metadata.integer(f"{name}.block_count"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocab_size=tensors["token_embd.weight"].shape[0],
        context_length=metadata.integer(f"{name}.context_length", high=2**31 - 1),
        norm_epsilon=metadata.number(f"{name}.attention.layer_norm_rms_epsilon"),
        rope_base=metadata.number(f"{name}.rope.freq_base", 10000.0),
        rope_halves=ARCHITECTURES[name].rope_halves,
    )


def _rope_divisors(metadata: Metadata, config: Config, tensors: dict[str, Tensor]) -> tuple[float, ...]:
    prefix = f"{config.architecture}.rope"
    scaling = metadata.text(f"{prefix}.scaling.type", "linear")
    if metadata.number(f"{prefix}.scaling.attn_factor", 1.0) != 1.0:
        scaling = "attn_factor"
    if scaling not in ("none", "linear"):
        raise ModelError(
            f"{metadata.path} uses the RoPE scaling {scaling[:40]}, which is not supported; "
            "use a build of the model with none, linear or Llama 3 scaling"
        )
    old_factor = metadata.number(f"{prefix}.scale_linear", 0.0, low=0)
    factor = metadata.number(f"{prefix}.scaling.factor", old_factor, low=0)  # Zero means unset.
    divisors = np.full(config.head_size // 2, factor if factor and scaling == "linear" else 1.0)
    if factors := tensors.get("rope_freqs.weight"):
        require_readable(factors)
        values = factors.dequantize()
        if not (np.isfinite(values).all() and (values > 0).all()):
            raise ModelError(f"{metadata.path}: rope_freqs.weight is not all positive; download it again")
        divisors *= values
    return () if (divisors == 1).all() else tuple(divisors.tolist())


def _check_tensors(path: Path, config: Config, tensors: dict[str, Tensor]) -> None:
    unused = dict(tensors)
    for name, shape, required in expected_tensors(config):
        tensor = unused.pop(name, None)
        if tensor is None and required:
            raise _missing(path, name)
        if tensor and tensor.shape != shape:
            raise ModelError(
                f"{path}: tensor {name} has the shape {tensor.shape}, but the header's sizes give {shape}; "
                "download or convert it again"
            )
    if unused:
        raise ModelError(
            f"{path} has the tensor {next(iter(unused))}, which our {config.architecture} would ignore; {_SUPPORTED}"
        )


def _missing(path: Path, name: str) -> ModelError:
    return ModelError(f"{path} lacks the tensor {name}; give a complete model, or download it again")
