"""What every model file becomes: a config, a plan, a vocabulary and tensors that are read on first touch."""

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

FLOAT_TYPES = ("F32", "F16", "BF16")
# What `gguf.quants` can dequantize. It has no public list; a test holds this one to what works.
READABLE_TYPES = frozenset({"F32", "F16", *(kind.name for kind in gguf.quants._type_traits)})


@dataclass(frozen=True, eq=False)
class Transform:
    """The scales and the Hadamard rotation that are applied to a matrix after it is dequantized."""

    stored_type: str
    scales: np.ndarray  # One for each of that many equal runs of rows: the whole matrix, each expert, or each row.
    hadamard_size: int = 1  # Each row was multiplied by `signs`, and then rotated in blocks of this size.
    signs: np.ndarray | None = None

    def of_rows(self, rows: np.ndarray, row_count: int) -> "Transform":
        return replace(self, scales=self.scales[rows // (row_count // self.scales.size)])

    def applied(self, values: np.ndarray) -> np.ndarray:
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
    # Flat bytes. Those of a file are for their size, and may be evenly spaced runs: `read` gives them safely.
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
        """A plain matrix is a stack of one."""
        return prod(self.shape[:-2])

    @property
    def row_count(self) -> int:
        """Through the whole stack, as `take` counts them."""
        return prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.data.size // self.row_count

    def read(self, part: slice = slice(None)) -> np.ndarray:
        """Some of the bytes, safe from any change to the file."""
        if self.mapped_at is None:
            return self.data[part]
        (mapping, offset), (start, stop, _) = self.mapped_at, part.indices(self.data.size)
        if self.data.ndim == 1:
            return mapping.copy(offset + start, stop - start)
        run, gap = self.data.shape[1], self.data.strides[0] - self.data.shape[1]
        cuts = pairwise([start, *range(start - start % run + run, stop, run), stop])
        return np.concatenate([mapping.copy(offset + at + at // run * gap, end - at) for at, end in cuts])

    def part(self, rows: tensor_maps.RowSlice) -> "Tensor":
        """One of the matrices that it holds. Nothing is read."""
        size = self.row_bytes
        used = self.data[: rows.periods * rows.period * size] if rows.periods else self.data
        data = used.reshape(-1, rows.period * size)[:, rows.start * size : rows.stop * size]
        shape = (*self.shape[:-2], data.size // size // self.experts, self.shape[-1])
        if self.mapped_at is None:
            return replace(self, shape=shape, data=data.reshape(-1))
        mapped_at = self.mapped_at[0], self.mapped_at[1] + rows.start * size
        return replace(self, shape=shape, data=data[0] if len(data) == 1 else data, mapped_at=mapped_at)

    def take(self, rows: slice | np.ndarray) -> "Tensor":
        size = self.row_bytes
        if isinstance(rows, slice):
            top, bottom, _ = rows.indices(self.row_count)
            data = self.read(slice(top * size, bottom * size))
        else:
            data = np.concatenate([self.read(slice(row * size, (row + 1) * size)) for row in rows.tolist()])
        taken = np.arange(top, bottom) if isinstance(rows, slice) else rows
        transform = self.transform and self.transform.of_rows(taken, self.row_count)
        return replace(self, shape=(data.size // size, self.shape[-1]), data=data, mapped_at=None, transform=transform)

    def expert(self, index: int) -> "Tensor":
        return self.take(slice(index * self.shape[-2], (index + 1) * self.shape[-2]))

    def bands(self, values: int = 1 << 20) -> Iterator["Tensor"]:
        """The matrix in runs of whole rows, so that a conversion needs little scratch memory."""
        n_rows = max(1, values // self.shape[-1])
        return (self.take(slice(top, top + n_rows)) for top in range(0, self.row_count, n_rows))

    def dequantize(self) -> np.ndarray:
        with np.errstate(all="ignore"):  # A damaged scale shows up later, as non-finite logits.
            kind = gguf.GGMLQuantizationType[self.transform.stored_type if self.transform else self.type]
            values = gguf.quants.dequantize(self.read().reshape(self.row_count, -1), kind)
            values = self.transform.applied(values) if self.transform else values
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

    model: str  # "llama" is SentencePiece, "gpt2" is byte-level BPE, and "gemma4" is a cross of the two.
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
    tool_template: str | None = None  # Some models have another for a chat with tools.
    named: tuple[tuple[str, int], ...] = ()  # Other tokens that a template may ask for, by transformers' names.
    suppressed: tuple[int, ...] = ()  # Tokens that are never to be chosen.
    modelfile: Modelfile = field(default_factory=Modelfile)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    files: tuple[MappedFile, ...] = field(
        repr=False
    )  # Every shard, in order. Empty for a model that is made in memory.
    config: Config
    tensor_map: tensor_maps.TensorMap = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)  # By GGUF name, in the file's order.
    vocabulary: Vocabulary | None = None
    end_tokens: frozenset[int] = frozenset()
    synthetic: bool = False
    format: str = "gguf"
    known_as: str | None = None  # The built-in or hub name that it was asked for by.
    transforms: Mapping[str, Transform] = field(default_factory=dict, repr=False)  # By the matrix's name.

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    @property
    def spelling(self) -> str:
        """For a command that is to be repeated elsewhere."""
        return self.known_as or self.paths[0].name

    def tensors_of(self, group: tensor_maps.TensorGroup) -> tuple[Tensor, ...]:
        def shaped(ref: tensor_maps.TensorRef) -> Tensor:
            tensor = self.tensors[ref.name]
            if transform := self.transforms.get(ref.name):  # No kernel knows this type, so each dequantizes it.
                how = "rotated" if transform.hadamard_size > 1 else "scaled"
                scales = transform.scales[: tensor.experts]  # `engine.sample.of` keeps only the first experts.
                tensor = replace(tensor, type=f"{how} {tensor.type}", transform=replace(transform, scales=scales))
            if len(tensor.shape) != len(ref.shape):
                tensor = replace(tensor, shape=ref.shape)
            return tensor.part(ref.rows) if ref.rows else tensor

        return tuple(shaped(ref) for ref in group.refs if ref.name in self.tensors)

    def matrices(self) -> list[tuple[Tensor, ...]]:
        """Every group of matrices."""
        return [self.tensors_of(group) for group in tensor_maps.matrices(self.tensor_map)]

    @cached_property
    def _step_shares(self) -> dict[tensor_maps.TensorGroup, Fraction]:
        return tensor_maps.step_shares(self.tensor_map)

    @property
    def step_matrices(self) -> list[tuple[Tensor, Fraction]]:
        """Those that a step multiplies by, and how much of each: of a stack, only the chosen experts."""
        looked_up = set(tensor_maps.tables(self.tensor_map)) - {self.tensor_map.output}
        return [
            (tensor, min(share, Fraction(1)))
            for group, share in self._step_shares.items()
            if group.is_matrix and group not in looked_up
            for tensor in self.tensors_of(group)
        ]

    @property
    def weight_bytes_per_token(self) -> int:
        return int(
            sum(t.data.size * share for group, share in self._step_shares.items() for t in self.tensors_of(group))
        )

    @property
    def macs_per_token(self) -> int:
        return int(sum(tensor.size * share for tensor, share in self.step_matrices))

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
