"""Read a GGUF file, single or sharded, into a Checkpoint."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from metal_decode.errors import ModelError, UnsupportedError
from metal_decode.formats import transforms
from metal_decode.formats.checkpoint import Checkpoint, Tensor, Vocabulary
from metal_decode.formats.config import Config
from metal_decode.formats.gguf_header import GgufHeader
from metal_decode.formats.metadata import Metadata
from metal_decode.formats.mmap import MappedFile, map_file
from metal_decode.formats.models import ARCHITECTURES, gemma4_assistant
from metal_decode.formats.models.hparams import EMBEDDING, ModelHeader, read_config
from metal_decode.formats.tensor_map import TensorMap, tensor_refs
from metal_decode.formats.vocabulary import read_vocabulary_and_end_tokens

SYNTHETIC_KEY = "metal_decode.synthetic"
SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

# Metadata keys and tensor prefixes that identify Ollama's own conversions.
_OLLAMA_KEYS, _OLLAMA_TENSORS = ("rope.global.freq_base", "ssm.v_head_reordered"), ("v.", "mm.", "mtp.")
_USE_SUPPORTED = f"use a model of one of these architectures: {', '.join(ARCHITECTURES)}"


def read_contents(path: Path, mapping: MappedFile) -> tuple[list[GgufHeader], dict[str, Tensor]]:
    """Return the headers and tensors of all shards. This works for any architecture."""
    headers = _shards(GgufHeader(path, mapping))
    listed = [tensor for header in headers for tensor in header.tensors()]
    tensors = {tensor.name: tensor for tensor in listed}
    if len(tensors) < len(listed):
        raise ModelError(f"{path} names a tensor twice; download it again")
    return headers, tensors


def name_of(path: Path) -> str:
    return SHARD_SUFFIX.sub("", os.fsencode(path.name).decode(errors="replace")).removesuffix(".gguf")


def holds_only_a_head(metadata: Metadata, tensors: Mapping[str, Tensor]) -> bool:
    is_assistant = metadata.text("general.architecture") == gemma4_assistant.ARCHITECTURE
    has_mtp = any(name.endswith(".nextn.eh_proj.weight") for name in tensors)
    return is_assistant or (has_mtp and "blk.0.attn_norm.weight" not in tensors)


def read_checkpoint(path: Path, mapping: MappedFile) -> Checkpoint:
    headers, tensors = read_contents(path, mapping)
    metadata = Metadata.of(headers[0])
    config = _config(metadata, tensors)
    model_header = ModelHeader(config, metadata.within(config.architecture), tensors, tensors)
    return checkpoint_of(path, headers, model_header, ARCHITECTURES[config.architecture](model_header))


def checkpoint_of(
    path: Path, headers: list[GgufHeader], model_header: ModelHeader, tensor_map: TensorMap
) -> Checkpoint:
    """Check the file's tensors against the tensor map, and read the vocabulary."""
    metadata, config, tensors = Metadata.of(headers[0]), model_header.config, model_header.tensors
    matrix_transforms, scale_names = transforms.read(metadata, tensor_map, tensors)
    tensor_map = replace(tensor_map, skipped=tensor_map.skipped | scale_names)
    _check_tensors(path, config, tensor_map, tensors)
    vocabulary, end_tokens = read_vocabulary_and_end_tokens(metadata)
    if vocabulary and len(vocabulary.tokens) > config.vocab_size:
        raise ModelError(
            f"{path} has {len(vocabulary.tokens):,} tokens but {config.vocab_size:,} rows in "
            "token_embd.weight; download or convert it again"
        )
    return Checkpoint(
        name=name_of(path),
        files=tuple(header.mapping for header in headers),
        config=config,
        tensor_map=tensor_map,
        tensors=tensors,
        vocabulary=vocabulary,
        end_tokens=end_tokens,
        synthetic=metadata.flag(SYNTHETIC_KEY, False),
        transforms=matrix_transforms,
        advised_sampling=metadata.within("general.sampling").scalars(),
    )


def read_vocabulary(path: Path, mapping: MappedFile) -> Vocabulary | None:
    return read_vocabulary_and_end_tokens(Metadata.of(_shards(GgufHeader(path, mapping))[0]))[0]


def _shards(opened: GgufHeader) -> list[GgufHeader]:
    count = Metadata.of(opened).integer("split.count", 1, low=0, high=9999)
    if count <= 1:
        return [opened]
    path = next((p for p in (opened.path, opened.path.resolve()) if SHARD_SUFFIX.search(p.name)), None)
    if path is None:
        raise ModelError(f"{opened.path} is one of {count} shards; name them all like model-00001-of-{count:05}.gguf")
    headers = []
    for index in range(count):
        shard = path.with_name(SHARD_SUFFIX.sub(f"-{index + 1:05}-of-{count:05}.gguf", path.name))
        if not shard.exists():
            raise ModelError(f"shard {index + 1} of {count} is missing; download it to {shard}")
        headers.append(opened if shard == path else GgufHeader(shard, map_file(shard)))
        if (metadata := Metadata.of(headers[-1])).integer("split.no", low=0) != index:
            raise metadata.invalid("split.no", f"{index} in a shard of this name")
    return headers


def _config(metadata: Metadata, tensors: dict[str, Tensor]) -> Config:
    path, name = metadata.path, metadata.text("general.architecture")
    if holds_only_a_head(metadata, tensors):
        raise UnsupportedError(f"{path} is a draft head and not a model; give its model, and this file with --draft")
    has_ollama_key = any(f"{name}.{key}" in metadata for key in _OLLAMA_KEYS)
    has_ollama_tensor = any(tensor.startswith(_OLLAMA_TENSORS) for tensor in tensors)
    if name == "gptoss" or (name in ARCHITECTURES and (has_ollama_key or has_ollama_tensor)):
        raise UnsupportedError(
            f"{path} is Ollama's own conversion of {name}, whose keys and tensors are not llama.cpp's; "
            "use a GGUF of this model from Hugging Face, as owner/repo:QUANT"
        )
    if name not in ARCHITECTURES:
        raise UnsupportedError(f"{path} has the architecture {name[:40]}, which is not supported; {_USE_SUPPORTED}")
    if not metadata.flag(f"{name}.attention.causal", True):
        raise UnsupportedError(f"{path} is an encoder (its attention is not causal); {_USE_SUPPORTED}")
    if EMBEDDING not in tensors:
        raise missing(path, EMBEDDING)
    return read_config(name, metadata.within(name), tensors)


def _check_tensors(path: Path, config: Config, tensor_map: TensorMap, tensors: Mapping[str, Tensor]) -> None:
    unused = {name: tensor for name, tensor in tensors.items() if name not in tensor_map.skipped}
    for ref in tensor_refs(tensor_map):
        tensor = unused.pop(ref.name, None)
        if tensor is None and not ref.optional:
            raise missing(path, ref.name)
        if tensor and not ref.fits(tensor.shape):
            raise ModelError(
                f"{path}: tensor {ref.name} has the shape {tensor.shape}, but the header's sizes give {ref.shape}; "
                "download or convert it again"
            )
    if unused:
        name, family = next(iter(unused)), config.architecture
        raise UnsupportedError(f"{path} has the tensor {name}, which our {family} would ignore; {_USE_SUPPORTED}")


def missing(path: Path, name: str) -> ModelError:
    return ModelError(f"{path} lacks the tensor {name}; give a complete model, or download it again")
