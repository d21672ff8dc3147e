"""A model file in any format: its config, tensor map, vocabulary and lazily read tensors."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from math import prod
from pathlib import Path

import gguf
import numpy as np

from metal_decode.errors import ModelError
from metal_decode.formats import tensor_map as tensor_maps
from metal_decode.formats.config import Config
from metal_decode.formats.mmap import MappedFile
from metal_decode.formats.tensor_map import RowSlice, TensorGroup, TensorMap, TensorRef

FLOAT_TYPES = ("F32", "F16", "BF16")
# The types that `gguf.quants` can dequantize. It has no public list, so a test checks this one.
READABLE_TYPES = frozenset({"F32", "F16", *(kind.name for kind in gguf.quants._type_traits)})


@dataclass(frozen=True, eq=False)
class Transform:
    """The scales and the Hadamard rotation that are applied to a matrix after it is dequantized."""

    stored_type: str
    scales: np.ndarray  # One scale for the whole matrix, or one for each expert, or one for each row.
    hadamard_size: int = 1  # Each row was multiplied by `signs`, and then rotated in blocks of this size.
    signs: np.ndarray | None = None

    def for_rows(self, rows: np.ndarray, row_count: int) -> "Transform":
        return replace(self, scales=self.scales[rows // (row_count // self.scales.size)])

    def apply(self, values: np.ndarray) -> np.ndarray:
        """`values` has the shape (rows, columns). The normalized Walsh-Hadamard transform is its own inverse."""
        shape = values.shape
        for level in range(self.hadamard_size.bit_length() - 1):
            low, high = values.reshape(-1, 2, 1 << level).swapaxes(0, 1)
            values = np.stack([low + high, low - high], axis=1)
        factors = self.scales[:, None] * np.float32(self.hadamard_size**-0.5)
        values = (values.reshape(self.scales.size, -1) * factors).reshape(shape)
        return values if self.signs is None else values * self.signs


@dataclass(frozen=True, eq=False)
class Tensor:
    """A vector, a matrix of shape (rows, columns), or a stack of matrices, as the file stores it."""

    name: str
    type: str  # llama.cpp's name for it, such as "Q4_K".
    shape: tuple[int, ...]
    # Raw bytes. For a mapped file, use only their size and call `read`. A fused tensor's slice is 2-D and strided.
    data: np.ndarray = field(repr=False)
    mapped_at: tuple[MappedFile, int] | None = field(default=None, repr=False)
    transform: Transform | None = field(default=None, repr=False)

    @classmethod
    def of(cls, name: str, values: np.ndarray, kind: str = "F32") -> "Tensor":
        stored = gguf.quants.quantize(values.astype(np.float32, copy=False), gguf.GGMLQuantizationType[kind])
        return cls(name, kind, values.shape, np.ascontiguousarray(stored).reshape(-1).view(np.uint8))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def experts(self) -> int:
        """The number of matrices in the stack: 1 for a plain matrix."""
        return prod(self.shape[:-2])

    @property
    def row_count(self) -> int:
        """The rows of all matrices in the stack. `take` indexes these."""
        return prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.data.size // self.row_count

    def read(self, byte_range: slice = slice(None)) -> np.ndarray:
        """Return a range of the bytes. If the file has changed, this raises an error instead of crashing."""
        if self.mapped_at is None:
            return self.data[byte_range]
        (mapping, offset), (start, stop, _) = self.mapped_at, byte_range.indices(self.data.size)
        if self.data.ndim == 1:
            return mapping.copy(offset + start, stop - start)
        run, gap = self.data.shape[1], self.data.strides[0] - self.data.shape[1]
        cuts = pairwise([start, *range(start - start % run + run, stop, run), stop])
        return np.concatenate([mapping.copy(offset + at + at // run * gap, end - at) for at, end in cuts])

    def slice_rows(self, rows: RowSlice) -> "Tensor":
        """Select one matrix of a fused tensor, without reading it."""
        row_bytes = self.row_bytes
        used = self.data[: rows.periods * rows.period * row_bytes] if rows.periods else self.data
        data = used.reshape(-1, rows.period * row_bytes)[:, rows.start * row_bytes : rows.stop * row_bytes]
        shape = (*self.shape[:-2], data.size // row_bytes // self.experts, self.shape[-1])
        if self.mapped_at is None:
            return replace(self, shape=shape, data=data.reshape(-1))
        mapped_at = self.mapped_at[0], self.mapped_at[1] + rows.start * row_bytes
        return replace(self, shape=shape, data=data[0] if len(data) == 1 else data, mapped_at=mapped_at)

    def take(self, rows: slice | np.ndarray) -> "Tensor":
        size = self.row_bytes
        if isinstance(rows, slice):
            top, bottom, _ = rows.indices(self.row_count)
            rows, data = np.arange(top, bottom), self.read(slice(top * size, bottom * size))
        else:
            data = np.concatenate([self.read(slice(row * size, (row + 1) * size)) for row in rows.tolist()])
        transform = self.transform and self.transform.for_rows(rows, self.row_count)
        return replace(self, shape=(data.size // size, self.shape[-1]), data=data, mapped_at=None, transform=transform)

    def expert(self, index: int) -> "Tensor":
        return self.take(slice(index * self.shape[-2], (index + 1) * self.shape[-2]))

    def row_chunks(self, values: int = 1 << 20) -> Iterator["Tensor"]:
        """Split the matrix into runs of whole rows, so that a conversion needs little scratch memory."""
        n_rows = max(1, values // self.shape[-1])
        return (self.take(slice(top, top + n_rows)) for top in range(0, self.row_count, n_rows))

    def dequantize(self) -> np.ndarray:
        with np.errstate(all="ignore"):  # A damaged scale shows up later, as non-finite logits.
            kind = gguf.GGMLQuantizationType[self.transform.stored_type if self.transform else self.type]
            values = gguf.quants.dequantize(self.read().reshape(self.row_count, -1), kind)
            values = self.transform.apply(values) if self.transform else values
        return values.reshape(self.shape)


@dataclass(frozen=True)
class Modelfile:
    """What an Ollama model adds to every chat."""

    system: str = ""  # The system message of a chat that has none.
    messages: tuple[tuple[str, str], ...] = ()  # The role and content of each message that opens a chat.
    stops: tuple[str, ...] = ()
    template: str = ""  # In Go's template language.


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's data, in GGUF's terms."""

    model: str  # "llama" is SentencePiece, "gpt2" is byte-level BPE, and "gemma4" is a hybrid of the two.
    tokens: Sequence[str] = field(repr=False)
    types: Sequence[int] = field(repr=False)  # gguf.TokenType
    scores: Sequence[float] = field(default=(), repr=False)
    merges: Sequence[str] = field(default=(), repr=False)
    pre_tokenizer: str | None = None
    normalizer: str | None = None  # A Unicode form such as "NFC", or "none". None leaves it to the pre-tokenizer.
    bos: int | None = None
    eos: int | None = None
    add_bos: bool | None = None  # None leaves it to the kind of tokenizer.
    add_eos: bool = False
    add_space_prefix: bool = True
    specials_eat_spaces: bool = False  # Phi-3 drops the white space after a special token.
    chat_template: str | None = None
    tool_template: str | None = None  # Some models have a separate template for chats with tools.
    template_tokens: tuple[tuple[str, int], ...] = ()  # (transformers' name, id) of unk, pad, sep and mask.
    suppressed: tuple[int, ...] = ()  # Tokens that must never be sampled.
    modelfile: Modelfile = field(default_factory=Modelfile)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    files: tuple[MappedFile, ...] = field(repr=False)  # Every shard, in order. Empty for an in-memory model.
    config: Config
    tensor_map: TensorMap = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)  # By GGUF name, in the file's order.
    vocabulary: Vocabulary | None = None
    end_tokens: frozenset[int] = frozenset()
    synthetic: bool = False
    format: str = "gguf"
    known_as: str | None = None  # The built-in or hub name that the user gave for the model.
    transforms: Mapping[str, Transform] = field(default_factory=dict, repr=False)  # By the matrix's name.
    advised_sampling: Mapping[str, object] = field(default_factory=dict)  # The keys under general.sampling, unchecked.

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    @property
    def portable_name(self) -> str:
        """The model's name in a command that must also work on another machine."""
        return self.known_as or self.paths[0].name

    def tensors_of(self, group: TensorGroup) -> tuple[Tensor, ...]:
        def resolve(ref: TensorRef) -> Tensor:
            tensor = self.tensors[ref.name]
            if transform := self.transforms.get(ref.name):  # No kernel knows the new type, so all dequantize it.
                prefix = "rotated" if transform.hadamard_size > 1 else "scaled"
                scales = transform.scales[: tensor.experts]  # A proxy model keeps only the first experts.
                tensor = replace(tensor, type=f"{prefix} {tensor.type}", transform=replace(transform, scales=scales))
            if len(tensor.shape) != len(ref.shape):
                tensor = replace(tensor, shape=ref.shape)
            return tensor.slice_rows(ref.rows) if ref.rows else tensor

        return tuple(resolve(ref) for ref in group.refs if ref.name in self.tensors)

    def matrices(self) -> list[tuple[Tensor, ...]]:
        return [self.tensors_of(group) for group in tensor_maps.matrices(self.tensor_map)]

    @cached_property
    def _read_per_step(self) -> dict[TensorGroup, Fraction]:
        return tensor_maps.read_per_step(self.tensor_map)

    @property
    def step_matrices(self) -> list[tuple[Tensor, Fraction]]:
        """Each matrix that a decode step multiplies by, with the fraction used: for MoE, only the top-k experts."""
        lookup_only = set(tensor_maps.embedding_tables(self.tensor_map)) - {self.tensor_map.output}
        return [
            (tensor, min(fraction, Fraction(1)))
            for group, fraction in self._read_per_step.items()
            if group.is_matrix and group not in lookup_only
            for tensor in self.tensors_of(group)
        ]

    @property
    def weight_bytes_per_token(self) -> int:
        fractions = self._read_per_step.items()
        return int(sum(t.data.size * fraction for group, fraction in fractions for t in self.tensors_of(group)))

    @property
    def macs_per_token(self) -> int:
        return int(sum(tensor.size * fraction for tensor, fraction in self.step_matrices))

    @property
    def file_bytes(self) -> int:
        return sum(map(len, self.files))

    @property
    def tensor_types(self) -> dict[str, int]:
        return dict(Counter(tensor.type for tensor in self.tensors.values()).most_common())

    def require_readable(self) -> None:
        for tensor in self.tensors.values():
            if tensor.name not in self.tensor_map.skipped:
                require_readable(tensor)


def require_readable(tensor: Tensor) -> None:
    if tensor.type not in READABLE_TYPES:
        raise ModelError(
            f"tensor {tensor.name} has a type that cannot be read ({tensor.type}); "
            "use another quantization of this model, such as Q4_K_M"
        )
