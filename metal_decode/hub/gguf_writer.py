"""Writes a GGUF file with only one tensor in memory at a time."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.config import Config
from metal_decode.utils import progress

_Shape = tuple[int, ...]
_Make = Callable[[str, str, _Shape], Tensor]


def start(path: Path, name: str, config: Config, file_type: gguf.LlamaFileType) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, config.architecture)
    writer.add_name(name)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_rope_dimension_count(config.head_dim)
    if config.head_dim * config.heads != config.hidden_size:
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    return writer


def finish(
    writer: gguf.GGUFWriter, shapes: Mapping[str, _Shape], type_of: Callable[[str], str], make: _Make, task: str
) -> None:
    """Write the file. `type_of(name)` gives a matrix's type, and `make(name, type, shape)` builds each tensor."""
    entries = [(name, type_of(name) if shape[1:] else "F32", shape) for name, shape in shapes.items()]
    total = 0
    for name, kind, shape in entries:
        stored = gguf.GGMLQuantizationType[kind]
        byte_shape = gguf.quant_shape_to_byte_shape(shape, stored)
        size = int(np.prod(byte_shape))
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), size, stored)
        total += size
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress.task(task, total) as advance:
            for entry in entries:
                data = make(*entry).data
                writer.write_tensor_data(data)
                advance(data.size)


def add_placeholder_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    kind = gguf.TokenType
    first = [("<unk>", kind.UNKNOWN), ("<s>", kind.CONTROL), ("</s>", kind.CONTROL)]
    first += [(f"<0x{byte:02X}>", kind.BYTE) for byte in range(256)] + [("▁", kind.NORMAL)]
    last = [("<|end_of_turn|>", kind.CONTROL), ("<|pad_0|>", kind.CONTROL)]
    filler = [(f"▁t{token}", kind.NORMAL) for token in range(len(first), size - len(last))]
    tokens, types = zip(*first, *filler, *last, strict=True)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(tokens.index("<|end_of_turn|>"))
