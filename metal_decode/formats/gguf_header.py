"""The GGUF container: metadata and the tensor table, with every count and offset checked.

`gguf.GGUFReader` needs 25 s and 490 MB for a large vocabulary, and trusts what it reads.
"""

import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from metal_decode.errors import ModelError
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.mmap import MappedFile, truncated

MAGIC = b"GGUF"

# docs/models.md states these limits.
MAX_TENSORS = 65_536
MAX_KEYS = 16_384
MAX_STRING_BYTES = 64 << 20
MAX_NAME_BYTES = 1024
MAX_ARRAY_ITEMS = 4 << 20  # For each array, and for the total of the strings and arrays inside all arrays.
MAX_NESTING = 4
MAX_DIMENSIONS = 4
MAX_DIMENSION = 1 << 24

_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class _TensorInfo:
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


class GgufHeader:
    """One file's header. `metadata` holds numbers, strings, NumPy arrays of numbers, and lists."""

    def __init__(self, path: Path, mapping: MappedFile) -> None:
        self.path, self.mapping = path, mapping
        self._offset = 0
        self._array_items = 0
        self._read_version()
        tensor_count = self._count("the tensor count", MAX_TENSORS)
        self.metadata: dict[str, Any] = {}
        for _ in range(self._count("the metadata count", MAX_KEYS)):
            key = self._string("a metadata key", MAX_NAME_BYTES)
            if key in self.metadata:
                raise self._damaged(f"the key {key} appears twice")
            self.metadata[key] = self._value(key, self._scalar("I"), depth=0)
        self._tensor_infos = [self._tensor_info() for _ in range(tensor_count)]

    def tensors(self) -> list[Tensor]:
        """Return the file's tensors, after checking that they lie inside the file and do not overlap."""
        alignment = self.metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise self._damaged("general.alignment is not a power of two")
        start = self._offset + -self._offset % alignment
        file_bytes = len(self.mapping)
        entries = sorted(self._tensor_infos, key=lambda entry: entry.offset)
        tensors = []
        for entry, following in zip(entries, [*entries[1:], None], strict=False):
            room = following.offset - entry.offset if following else max(1, file_bytes - start - entry.offset)
            kind, size = self._type_and_bytes(entry, room)
            if entry.offset % alignment or (following and size > room):
                raise self._damaged(f"tensor {entry.name} is misaligned or overlaps the next")
            tensors.append((entry, kind, start + entry.offset, size))
        if tensors and (end := tensors[-1][2] + tensors[-1][3]) > file_bytes:
            raise truncated(self.path, file_bytes, end)
        data = np.frombuffer(self.mapping, np.uint8)
        return [Tensor(e.name, kind, e.shape, data[at:][:size], (self.mapping, at)) for e, kind, at, size in tensors]

    def _type_and_bytes(self, entry: _TensorInfo, room: int) -> tuple[str, int]:
        try:
            kind = gguf.GGMLQuantizationType(entry.type_id)
        except ValueError:
            return f"unknown id {entry.type_id}", room  # So that `inspect` can still show the rest.
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if entry.shape[-1] % block_values:
            raise self._damaged(f"the rows of {entry.name} ({entry.shape[-1]}) are not whole {kind.name} blocks")
        return kind.name, prod(entry.shape) // block_values * block_bytes

    def _read_version(self) -> None:
        if self.mapping[self._skip(4) : 4] != MAGIC:
            raise self._damaged("it does not start with GGUF")
        version = self._scalar("I")
        if version and not version & 0xFFFFFF:
            remedy = "download the usual one, or run gguf-convert-endian on it"
            raise ModelError(f"{self.path} is a big-endian GGUF; {remedy}")
        if version not in (2, 3):
            raise ModelError(f"{self.path} is GGUF version {version}; use a file of version 2 or 3")

    def _tensor_info(self) -> _TensorInfo:
        name = self._string("a tensor name", MAX_NAME_BYTES)
        rank = self._count(f"the dimension count of {name}", MAX_DIMENSIONS, "I")
        sizes = [self._count(f"a dimension of {name}", MAX_DIMENSION) for _ in range(rank)]
        if not sizes or 0 in sizes:
            raise self._damaged(f"tensor {name} is empty")
        return _TensorInfo(name, tuple(reversed(sizes)), self._scalar("I"), self._scalar("Q"))

    def _value(self, key: str, kind: int, depth: int) -> Any:
        if kind == _STRING:
            return self._string(key)
        if kind != _ARRAY:
            return self._scalar(self._struct_code(key, kind))
        if depth == MAX_NESTING:
            raise self._damaged(f"the arrays in {key} nest deeper than the limit of {MAX_NESTING}")
        kind = self._scalar("I")
        count = self._count(f"the length of {key}", MAX_ARRAY_ITEMS)
        if kind not in (_STRING, _ARRAY):
            dtype = np.dtype("<" + self._struct_code(key, kind))
            return np.frombuffer(self.mapping, dtype, count, self._skip(count * dtype.itemsize))
        self._array_items += count
        if self._array_items > MAX_ARRAY_ITEMS:
            raise self._damaged(f"with {key}, its arrays pass the limit of {MAX_ARRAY_ITEMS:,} items")
        self._require_bytes(count * _LENGTH.size)
        if kind == _STRING:
            return self._strings(key, count)
        return [self._value(key, kind, depth + 1) for _ in range(count)]

    def _strings(self, key: str, count: int) -> list[str]:
        """Read `count` strings. On a large vocabulary, this is four times as fast as `_string` in a loop."""
        mapping, offset, strings = self.mapping, self._offset, []
        end = len(mapping) - _LENGTH.size
        for _ in range(count):
            if offset > end or (size := _LENGTH.unpack_from(mapping, offset)[0]) > min(end - offset, MAX_STRING_BYTES):
                self._offset = offset
                self._string(key)  # Raises the error that describes the damage.
            offset += _LENGTH.size + size
            strings.append(mapping[offset - size : offset].decode(errors="replace"))
        self._offset = offset
        return strings

    def _string(self, field: str, limit: int = MAX_STRING_BYTES) -> str:
        start = self._skip(self._count(f"the length of {field}", limit))
        return self.mapping[start : self._offset].decode(errors="replace")

    def _count(self, field: str, limit: int, code: str = "Q") -> int:
        count: int = self._scalar(code)
        if count > limit:
            raise self._damaged(f"{field} is {count:,}, past the limit of {limit:,}")
        return count

    def _struct_code(self, key: str, kind: int) -> str:
        if kind not in _SCALAR_CODES:
            raise self._damaged(f"{key} has the unknown value type {kind}")
        return _SCALAR_CODES[kind]

    def _scalar(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.mapping, self._skip(struct.calcsize("<" + code)))[0]

    def _skip(self, size: int) -> int:
        """Move past `size` bytes, and return where they start."""
        self._require_bytes(size)
        self._offset += size
        return self._offset - size

    def _require_bytes(self, size: int) -> None:
        if self._offset + size > len(self.mapping):
            raise truncated(self.path, len(self.mapping), f"at least {self._offset + size:,}")

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} has a damaged header: {cause}; download it again")
