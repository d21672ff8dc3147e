"""GGUF files, whole or split, as a Checkpoint."""

import mmap
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import TokenType

from metal_decode.errors import ModelError
from metal_decode.formats.architectures import ARCHITECTURES, expected_tensors
from metal_decode.formats.checkpoint import Checkpoint, Config, Tensor, Vocabulary, require_readable
from metal_decode.formats.gguf_header import Header
from metal_decode.formats.mapping import map_file
from metal_decode.formats.metadata import Metadata

SYNTHETIC_KEY = "metal_decode.synthetic"
SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
MAX_HEAD_SIZE = 1024

# llama.cpp ends a turn at these, whatever the header names as its end token.
_END_TEXTS = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
)
_CONTROL_TEXTS = _END_TEXTS | {"</s>"}  # It takes these as control tokens, whatever type the header gives them.
_SUPPORTED = f"use a dense model of one of these architectures: {', '.join(ARCHITECTURES)}"


def read_checkpoint(path: Path, mapping: mmap.mmap) -> Checkpoint:
    headers = _shards(Header(path, mapping))
    metadata = Metadata(headers[0])
    listed = [tensor for header in headers for tensor in header.tensors()]
    tensors = {tensor.name: tensor for tensor in listed}
    if len(tensors) < len(listed):
        raise ModelError(f"{path} names a tensor twice; download it again")
    config = _config(metadata, tensors)
    _check_tensors(path, config, tensors)
    vocabulary = _vocabulary(metadata)
    if vocabulary and len(vocabulary.tokens) > config.vocab_size:
        raise ModelError(
            f"{path} has {len(vocabulary.tokens):,} tokens but {config.vocab_size:,} rows in "
            "token_embd.weight; download or convert it again"
        )
    return Checkpoint(
        name=SHARD_SUFFIX.sub("", path.name).removesuffix(".gguf"),
        paths=tuple(header.path for header in headers),
        config=replace(config, rope_divisors=_rope_divisors(metadata, config, tensors)),
        tensors=tensors,
        vocabulary=vocabulary,
        end_tokens=_end_tokens(metadata, vocabulary) if vocabulary else frozenset(),
        synthetic=metadata.flag(SYNTHETIC_KEY, False),
    )


def read_vocabulary(path: Path, mapping: mmap.mmap) -> Vocabulary | None:
    return _vocabulary(Metadata(_shards(Header(path, mapping))[0]))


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


def _token_id(metadata: Metadata, name: str, count: int, default: int | None = None) -> int | None:
    """A special token's id. As in llama.cpp, one outside the vocabulary counts as unset."""
    token = metadata.integer(f"tokenizer.ggml.{name}_token_id", -1, low=-(2**63), high=2**64)
    return next((t for t in (token, default) if t is not None and 0 <= t < count), None)


def _vocabulary(metadata: Metadata) -> Vocabulary | None:
    tokens = metadata.strings("tokenizer.ggml.tokens")
    if not tokens:
        return None
    model = metadata.text("tokenizer.ggml.model")
    types = metadata.numbers("tokenizer.ggml.token_type", len(tokens), TokenType.NORMAL)
    add_bos = "tokenizer.ggml.add_bos_token"
    return Vocabulary(
        model=model,
        tokens=tokens,
        types=[TokenType.CONTROL if t in _CONTROL_TEXTS else kind for t, kind in zip(tokens, types, strict=True)],
        scores=metadata.numbers("tokenizer.ggml.scores", len(tokens), 0.0),
        merges=metadata.strings("tokenizer.ggml.merges"),
        pre_tokenizer=metadata.text("tokenizer.ggml.pre", "") or "default",
        bos=_token_id(metadata, "bos", len(tokens), 1 if model == "llama" else None),
        eos=_token_id(metadata, "eos", len(tokens), 2 if model == "llama" else None),
        add_bos=metadata.flag(add_bos) if add_bos in metadata else None,
        add_eos=metadata.flag("tokenizer.ggml.add_eos_token", False),
        add_space_prefix=metadata.flag("tokenizer.ggml.add_space_prefix", True),
        specials_eat_spaces=bool(re.search("phi-?3", metadata.text("general.name", "").lower())),
        chat_template=metadata.text("tokenizer.chat_template", "") or None,
    )


def _end_tokens(metadata: Metadata, vocabulary: Vocabulary) -> frozenset[int]:
    named = [vocabulary.eos, *(_token_id(metadata, name, len(vocabulary.tokens)) for name in ("eot", "eom"))]
    by_text = [token for token, text in enumerate(vocabulary.tokens) if text in _END_TEXTS]
    return frozenset(token for token in named + by_text if token is not None)
