"""Reads draft heads: trained drafters that take the target's hidden state, and so cannot run without the target."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

from metal_decode.errors import ModelError
from metal_decode.formats import gguf, vocabulary
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.gguf_header import MAGIC
from metal_decode.formats.layers import Attention, AttentionSpec
from metal_decode.formats.metadata import Metadata
from metal_decode.formats.mmap import map_file
from metal_decode.formats.models import MTP_ARCHITECTURES, gemma4_assistant, qwen35
from metal_decode.formats.models.hparams import EMBEDDING, OUTPUT, ModelHeader, read_config
from metal_decode.formats.tensor_map import tensor_refs


def is_head_file(path: Path) -> bool:
    """Whether the file holds a draft head and no model."""
    if (mapping := map_file(path))[:4] != MAGIC:
        return False
    headers, tensors = gguf.read_contents(path, mapping)
    return gguf.holds_only_a_head(Metadata.of(headers[0]), tensors)


def read(path: Path) -> Checkpoint:
    """Read Gemma's assistant, or the MTP block of a Qwen file. The result's tensor map has `nextn`."""
    headers, tensors = gguf.read_contents(path, map_file(path))
    metadata = Metadata.of(headers[0])
    name = metadata.text("general.architecture")
    is_assistant, keys = name == gemma4_assistant.ARCHITECTURE, metadata.within(name)
    if not (is_assistant or name in MTP_ARCHITECTURES):
        raise ModelError(f"{path} is an MTP block for {name[:40]}, which is not supported; use --draft lookup")
    if EMBEDDING not in tensors:
        raise gguf.missing(path, EMBEDDING)
    header = ModelHeader(read_config(name, keys, tensors, has_trunk=False), keys, tensors, tensors)
    head = gguf.checkpoint_of(
        path, headers, header, (gemma4_assistant.build if is_assistant else qwen35.build_mtp)(header)
    )
    head.require_readable()
    used = {ref.name for ref in tensor_refs(head.tensor_map)}
    if not gguf.holds_only_a_head(metadata, tensors):
        used -= {EMBEDDING, OUTPUT}  # The target has loaded them already.
    return replace(head, tensors={name: tensor for name, tensor in tensors.items() if name in used})


def mtp_files(target: Checkpoint) -> list[Path]:
    """List the files that may hold the target's MTP block, the likeliest first."""
    if target.config.architecture not in MTP_ARCHITECTURES or not target.files:
        return []
    own = target.paths[0]
    if f"blk.{target.config.layers}.nextn.eh_proj.weight" in target.tensors:
        return [own]
    # A folder may hold several models. Fine-tunes have the same shapes, so only the names tell their blocks apart.
    words = set(own.stem.lower().replace(".", "-").split("-"))
    beside = sorted(own.parent.glob("mtp-*.gguf"))
    return sorted(beside, key=lambda path: -len(words & set(path.stem.lower().replace(".", "-").split("-"))))


def require_match(head: Checkpoint, target: Checkpoint) -> None:
    if difference := _difference(head, target):
        raise ModelError(
            f"{head.name} cannot draft for {target.name}, because it was made for another model ({difference}); "
            "use the one that was published with this model, or --draft lookup"
        )


def _difference(head: Checkpoint, target: Checkpoint) -> str | None:
    family, theirs = head.config.architecture.removesuffix("-assistant"), target.config
    if family != theirs.architecture:
        return f"its architecture is {family}, and not {theirs.architecture}"
    unequal = ((what, ours, other) for what, ours, other in _properties(head, target) if ours != other)
    described = (f"that model's {what} is {ours}, and not {other}" for what, ours, other in unequal)
    return next(described, None) or vocabulary.difference(head, target)


def _properties(head: Checkpoint, target: Checkpoint) -> Iterator[tuple[str, object, object]]:
    """Yield each property that must agree, with its value in the head's file and in the target."""
    assert head.tensor_map.nextn
    yield "hidden size", head.tensor_map.nextn.input_proj.refs[0].shape[1] // 2, target.config.hidden_size
    yield "vocabulary size", head.config.vocab_size, target.config.vocab_size
    yield "RoPE base", head.config.rope_base, target.config.rope_base
    if head.config.architecture in MTP_ARCHITECTURES:
        yield "number of layers", head.config.layers, target.config.layers
    caches = [attn.spec for attn in target.tensor_map.stateful_attention if isinstance(attn, Attention)]
    for layer in head.tensor_map.layers:
        spec, source = cast(AttentionSpec, layer.attention.spec), layer.kv_source_layer
        if source is not None:
            yield "least number of KV caches", -source, min(-source, len(caches))
            kind, cache = "sliding" if spec.window else "full", caches[source]
            yield f"{kind} attention's window", spec.window and spec.window + 1, cache.window
            yield f"{kind} attention's head size", spec.head_dim, cache.head_dim
            yield f"{kind} attention's number of KV heads", spec.kv_heads, cache.kv_heads
        for cache in caches[source or -1 :][:1]:
            yield "number of RoPE pairs", len(spec.rope.frequencies), len(cache.rope.frequencies)
