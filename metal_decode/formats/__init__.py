"""Read a model file into a Checkpoint. The format is detected from the file's content, never from its name."""

from pathlib import Path

from metal_decode.errors import InputError, ModelError
from metal_decode.formats import gguf, llama2c
from metal_decode.formats.checkpoint import Checkpoint, Vocabulary
from metal_decode.formats.gguf_header import MAGIC
from metal_decode.formats.mmap import MappedFile, describe_wrong_format, map_file


def read_checkpoint(path: Path, tokenizer: Path | None = None) -> Checkpoint:
    """Read and validate the header. `tokenizer` is for llama2.c checkpoints, which do not include one."""
    mapping = map_file(path)
    if _is_gguf(path, mapping, tokenizer):
        return gguf.read_checkpoint(path, mapping)
    return llama2c.read_checkpoint(path, mapping, tokenizer)


def read_vocabulary(path: Path, tokenizer: Path | None = None) -> Vocabulary | None:
    """Read the vocabulary alone, from a file of any architecture, with or without tensors."""
    mapping = map_file(path)
    if _is_gguf(path, mapping, tokenizer):
        return gguf.read_vocabulary(path, mapping)
    try:
        return llama2c.read_tokenizer(path)
    except ModelError:
        return llama2c.read_checkpoint(path, mapping, tokenizer).vocabulary


def _is_gguf(path: Path, mapping: MappedFile, tokenizer: Path | None) -> bool:
    if mapping[:4] == MAGIC:
        if tokenizer:
            raise InputError(f"{path} is a GGUF, which holds its own tokenizer; leave out --tokenizer")
        return True
    if description := describe_wrong_format(mapping[:64]):
        raise ModelError(f"{path} is {description}")
    return False
