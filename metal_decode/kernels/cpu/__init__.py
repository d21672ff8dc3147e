"""The `cpu` kernel set: multithreaded, batch-invariant C++ kernels (in native/) that read GGUF's quantized blocks."""

import copy
import os
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self, cast

import mlx.core as mx
import numpy as np

from metal_decode.errors import InputError, SetupError, first_line
from metal_decode.formats import layers
from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.formats.layers import Activation, AttentionSpec
from metal_decode.formats.tensor_map import TensorMap
from metal_decode.kernels import codebooks
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.cpu.binding import Bound, Native, PackedMatrix, native
from metal_decode.kernels.kv_cache import KVCache
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.ops import Attention, DeltaNet, Mlp, MlpBlock, Norm, OutProj, Route, Router
from metal_decode.kernels.state import LayerState
from metal_decode.utils import machine

ISA_VARIABLE = "METAL_DECODE_CPU_ISA"
_Q8_0_BYTES_PER_VALUE = 34 / 32
_MAX_QUEUED_TOKENS = 16
_LOADING_THREADS = 8
_BAND_BYTES = 1 << 19  # Loading reads and packs rows in bands of this size, which fit in a core's cache.


def _bind(cache: dict[int, Bound], weights: object, native_class: Callable[[object], Bound]) -> Bound:
    """Make the C++ object for a dataclass of layers.py, and cache it by that dataclass's id for as long as it lives."""
    cache[id(weights)] = bound = native_class(weights)
    weakref.finalize(weights, cache.pop, id(weights))
    return bound


# A model in these types can magnify the rounding of activations to 8 bits far past the KL limit. So their inputs are
# split into two 8-bit terms. The terms share each codebook lookup, but each has its own products.
_COARSE_TYPES = frozenset({"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"})


class BlockedKVCache(KVCache):
    """A KV cache with keys in blocks, one SIMD lane per position. The kernels update it in place, unseen by MLX."""

    def reserve(self, positions: int) -> None:
        super().reserve(positions + -positions % native().KEY_BLOCK)

    def attend(self, q: mx.array, kv: mx.array | None, batch: Batch, sinks: mx.array | None = None) -> mx.array:
        raise NotImplementedError("only CpuKernels.attention reads this layout")

    def fork(self, capacity: int | None = None) -> Self:
        n_positions = capacity and capacity + -capacity % native().KEY_BLOCK
        forked = copy.copy(self)
        forked.storage = mx.array(np.ascontiguousarray(np.asarray(self.storage)[:, :, :n_positions]))
        return forked


class CpuKernels(Kernels):
    name = "cpu"
    attention_dtype = mx.float16
    materializes_scores = False
    batch_invariant = True
    prefill_chunk = 128  # Enough tokens to amortize unpacking a block. More would only cost memory.
    tolerance = 3e-2  # Rounding activations to 8 bits gives each product a relative error of about 6e-3.
    kl_limit = 7e-3

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        module = native()
        self.threads = threads
        self.detail = instruction_set or module.INSTRUCTION_SETS[0]
        self.batching_is_faster = self.detail != "portable"  # The portable kernels are compute-bound.
        self.fuses_multiply_add = self.detail != "portable"
        self._types = frozenset(module.TYPES)
        self._norm_linear: Callable[[Matrix, mx.array, mx.array, float], mx.array] = module.PackedMatrix.norm_linear
        self._bound: dict[int, Bound] = {}
        self._glus: dict[int, Bound] = {}  # Separate from `_bound`, because an Mlp is bound both whole and as a Glu.
        try:
            self._native: Native = module.Kernels(self.detail, threads)
        except RuntimeError as error:
            raise SetupError(f"cannot start {threads} threads ({first_line(error)}); lower -t") from None

    @classmethod
    def create(cls, threads: int | None) -> Self:
        name, supported = os.environ.get(ISA_VARIABLE), native().INSTRUCTION_SETS
        if name and name not in supported:
            raise InputError(
                f"{ISA_VARIABLE} is {name!r}, which is not an instruction set of this CPU; "
                f"unset it, or choose one of {', '.join(supported)}"
            )
        return cls(threads or machine.cores(), name)

    def loader(self, checkpoint: Checkpoint) -> Callable[..., Matrix]:
        """If most of a model's weights have a coarse type, the inputs of its other matrices are split too."""
        sizes = Counter[bool]()
        for tensor in checkpoint.tensors.values():
            sizes[tensor.type in _COARSE_TYPES] += tensor.size
        return partial(self.load, splits_inputs=sizes[True] > sizes[False])

    def load(self, *tensors: Tensor, splits_inputs: bool = False) -> PackedMatrix:
        kinds = [tensor.type if tensor.type in self._types else "Q8_0" for tensor in tensors]
        splits_inputs |= not _COARSE_TYPES.isdisjoint(kinds)
        row_counts = [tensor.shape[-2] for tensor in tensors]
        matrices = [
            (kind, rows, codebooks.ranks(kind).view(np.uint8)) for kind, rows in zip(kinds, row_counts, strict=True)
        ]
        weights = self._native.allocate(tensors[0].experts, tensors[0].shape[-1], matrices, splits_inputs)
        strip = native().STRIP_ROWS
        bands = [
            (index, expert, top, min(rows, row_counts[index] - top))
            for index, tensor in enumerate(tensors)
            for rows in [max(1, _BAND_BYTES // (strip * tensor.row_bytes)) * strip]
            for expert in range(tensor.experts)
            for top in range(0, row_counts[index], rows)
        ]

        def fill(assigned: Sequence[tuple[int, int, int, int]]) -> None:
            for index, expert, top, rows in assigned:
                first = expert * row_counts[index] + top
                band = tensors[index].take(slice(first, first + rows))
                if band.type != kinds[index]:
                    band = Tensor.of(band.name, band.dequantize(), kinds[index])
                weights.fill(index, expert, top, band.data)

        per_thread = -(-len(bands) // min(self.threads, _LOADING_THREADS))
        with ThreadPoolExecutor(_LOADING_THREADS) as pool:
            list(pool.map(fill, (bands[start : start + per_thread] for start in range(0, len(bands), per_thread))))
        return weights

    def swa_cache_size(self, spec: AttentionSpec) -> int | None:
        size = super().swa_cache_size(spec)
        return size and size + -size % native().KV_TILE_POSITIONS

    def cache(self, spec: AttentionSpec) -> BlockedKVCache:
        return BlockedKVCache(spec, self.cache_type, self.swa_cache_size(spec))

    def loaded_bytes(self, *tensors: Tensor) -> int:
        return sum(t.data.size if t.type in self._types else int(t.size * _Q8_0_BYTES_PER_VALUE) for t in tensors)

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor for tensor in tensors if tensor.type not in self._types]

    def checked_passes(self, tensor_map: TensorMap) -> tuple[int, ...]:
        return 32, 7, 1  # From 32 tokens on, every type has its own kernel for prefill.

    def fuses_residual(self, matrix: Matrix) -> bool:
        return True

    def busy_ns(self) -> int:
        return self._native.busy_ns()

    def time_kernels(self, run: Callable[[], object], matrices: Sequence[Matrix | None]) -> list[tuple[int, int]]:
        self._native.record(True)
        try:
            run()
        finally:
            events = self._native.record(False)
        by_matrix: dict[int, deque[tuple[int, int]]] = defaultdict(deque)
        for address, start_ns, end_ns in events:
            by_matrix[address].append((start_ns, end_ns))
        assert len(events) == len(matrices), "the kernels that ran do not match `matrices`"
        return [by_matrix[0 if m is None else cast(PackedMatrix, m).address()].popleft() for m in matrices]

    def read(self, data: np.ndarray) -> int:
        """Sum the data as 32-bit words on all threads, to measure memory bandwidth."""
        return self._native.read(data)

    # Each block is one MLX primitive, because scheduling a primitive is the host's largest cost.

    def attention_block(
        self, x: mx.array, attn: Attention | DeltaNet, states: Sequence[LayerState], batch: Batch
    ) -> mx.array:
        if batch.n_tokens > _MAX_QUEUED_TOKENS:
            mx.eval(x)  # Otherwise MLX allocates the outputs of a dozen layers in advance.
        if type(attn) is layers.DeltaNet:
            return super().attention_block(x, attn, states, batch)
        bound = self._bound.get(id(attn)) or _bind(self._bound, attn, native().Attention)
        return bound.run(x, states, batch.starts, batch.query_lens, True)

    def mlp_block(self, x: mx.array, block: MlpBlock) -> mx.array:
        total = mx.zeros_like(x) if block.post_norm else x
        for mlp in block.branches:
            total = (self._bound.get(id(mlp)) or _bind(self._bound, mlp, native().Mlp)).run(x, total)
        return x + self.rms_norm(total, block.post_norm) if block.post_norm else total

    def attention(self, x: mx.array, attn: Attention, caches: Sequence[KVCache], batch: Batch) -> mx.array:
        bound = self._bound.get(id(attn)) or _bind(self._bound, attn, native().Attention)
        return bound.run(x, caches, batch.starts, batch.query_lens, False)

    def gated_delta_update(
        self, projected: mx.array, net: DeltaNet, before: Sequence[mx.array]
    ) -> tuple[mx.array, list[mx.array]]:
        bound = self._bound.get(id(net)) or _bind(self._bound, net, native().DeltaNet)
        output, *after = bound.run(projected, *before)
        return output, after

    def route(self, x: mx.array, router: Router) -> Route:
        return Route(*(self._bound.get(id(router)) or _bind(self._bound, router, native().Router)).run(x))

    def glu(self, x: mx.array, mlp: Mlp, route: Route | None = None) -> mx.array:
        return (self._glus.get(id(mlp)) or _bind(self._glus, mlp, native().Glu)).run(x, route)

    def activate(self, gate: mx.array, up: mx.array, activation: Activation) -> mx.array:
        return self._native.activate(gate, up, activation)

    def out_proj_add(self, h: mx.array, proj: OutProj, residual: mx.array, route: Route | None = None) -> mx.array:
        return (self._bound.get(id(proj)) or _bind(self._bound, proj, native().OutProj)).run(h, residual, route)

    def norm_linear(self, x: mx.array, matrix: Matrix, norm: Norm) -> mx.array:
        return self._norm_linear(matrix, x, norm.weight, norm.epsilon)

    def softcap(self, logits: mx.array, limit: float) -> mx.array:
        return self._native.softcap(logits, limit)

    def linear(self, h: mx.array, matrix: Matrix) -> mx.array:
        return matrix(h)

    def rms_norm(self, h: mx.array, norm: Norm) -> mx.array:
        return self._native.rms_norm(h, norm.weight, norm.epsilon)
