"""GGUF files, whole or split, as a Checkpoint."""

import os
import re
from pathlib import Path

from metal_decode.errors import ModelError
from metal_decode.formats.architectures import ARCHITECTURES, plan_of
from metal_decode.formats.architectures.dense import EMBEDDING, OUTPUT
from metal_decode.formats.checkpoint import Checkpoint, Tensor, Vocabulary
from metal_decode.formats.config import Config
from metal_decode.formats.gguf_header import Header
from metal_decode.formats.mapping import MappedFile, map_file
from metal_decode.formats.metadata import Metadata
from metal_decode.formats.plan import Plan, slots
from metal_decode.formats.vocabulary import read_words

SYNTHETIC_KEY = "metal_decode.synthetic"
SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

_SUPPORTED = f"use a dense model of one of these architectures: {', '.join(ARCHITECTURES)}"


def read_checkpoint(path: Path, mapping: MappedFile) -> Checkpoint:
    headers = _shards(Header(path, mapping))
    metadata = Metadata(headers[0])
    listed = [tensor for header in headers for tensor in header.tensors()]
    tensors = {tensor.name: tensor for tensor in listed}
    if len(tensors) < len(listed):
        raise ModelError(f"{path} names a tensor twice; download it again")
    config = _config(metadata, tensors)
    if config.layers > len(tensors):  # Before a plan is made for so many.
        raise metadata.invalid(f"{config.architecture}.block_count", f"far fewer than the {len(tensors)} tensors")
    plan = plan_of(config, tied=OUTPUT not in tensors)
    _check_tensors(path, config, plan, tensors)
    vocabulary, end_tokens = read_words(metadata)
    if vocabulary and len(vocabulary.tokens) > config.vocab_size:
        raise ModelError(
            f"{path} has {len(vocabulary.tokens):,} tokens but {config.vocab_size:,} rows in "
            "token_embd.weight; download or convert it again"
        )
    return Checkpoint(
        name=SHARD_SUFFIX.sub("", os.fsencode(path.name).decode(errors="replace")).removesuffix(".gguf"),
        files=tuple(header.mapping for header in headers),
        config=config,
        plan=plan,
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
    if EMBEDDING not in tensors:
        raise _missing(path, EMBEDDING)
    config: Config = ARCHITECTURES[name].read_config(metadata, tensors)
    return config


def _check_tensors(path: Path, config: Config, plan: Plan, tensors: dict[str, Tensor]) -> None:
    unused = dict(tensors)
    for slot in slots(plan):
        tensor = unused.pop(slot.name, None)
        if tensor is None and not slot.optional:
            raise _missing(path, slot.name)
        if tensor and tensor.shape != slot.shape:
            raise ModelError(
                f"{path}: tensor {slot.name} has the shape {tensor.shape}, but the header's sizes give {slot.shape}; "
                "download or convert it again"
            )
    if unused:
        raise ModelError(
            f"{path} has the tensor {next(iter(unused))}, which our {config.architecture} would ignore; {_SUPPORTED}"
        )


def _missing(path: Path, name: str) -> ModelError:
    return ModelError(f"{path} lacks the tensor {name}; give a complete model, or download it again")
