"""The `cpu` set: our threaded C++ kernels (in native/), on the file's own bits."""

import copy
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import mlx.core as mx
import numpy as np

from metal_decode import machine
from metal_decode.errors import SetupError, first_line
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.base import Attention, Ffn, Kernels, Norm
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.cpu.binding import Mixer, Native, Weights, native
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.state import KvCache, State

_Q8_0_BYTES_PER_VALUE = 34 / 32
_QUEUED_TOKENS = 16
_LOADING_THREADS = 8
_BAND_BYTES = 1 << 19  # Read and packed at once, so it stays in a core's cache.


class Strips:
    """The file's bytes, sixteen rows at a time, with a lane for each row."""

    def __init__(self, kernels: Native, weights: Weights, height: int) -> None:
        self.weights = weights
        self._kernels = kernels
        self._height = height
        self.bound: tuple[weakref.ref[Attention], Mixer] | None = None

    def __call__(self, x: mx.array) -> mx.array:
        return self._kernels.project_add(x, self.weights, mx.zeros((x.shape[0], self._height)))

    def rows(self, ids: mx.array) -> mx.array:
        return self._kernels.embed(ids, self.weights)

    def bind(self, mixer: Attention) -> tuple[weakref.ref[Attention], Mixer]:
        """As this layer's Q, K and V. Handing over its parts at each step would cost more than the rest of the call."""
        spec, bias = mixer.spec, [] if mixer.bias is None else mixer.bias.tolist()
        geometry = spec.heads, spec.kv_heads, spec.head_size, spec.scale, spec.rope.halves, spec.rope.frequencies
        norms = (mixer.norm, *(mixer.head_norms or (None, None)))
        values = [(norm.weight.tolist(), norm.epsilon) if norm else ([], 0.0) for norm in norms]
        self.bound = weakref.ref(mixer), native().Mixer(self.weights, *geometry, bias, *values)
        return self.bound


class LaneCache(KvCache):
    """Keys lie in blocks, with a lane for each position. The kernels write to it in place, behind MLX's back."""

    def reserve(self, positions: int) -> None:
        super().reserve(positions + -positions % native().KEY_BLOCK)

    def attend(self, q: mx.array, kv: mx.array, at: Batch) -> mx.array:
        raise NotImplementedError("only CpuKernels.mix reads this layout")

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.storage = mx.array(np.array(self.storage))
        return twin


class CpuKernels(Kernels):
    name = "cpu"
    cache_dtype = mx.float16
    holds_scores = False
    same_bits = True
    prefill_tokens = 128  # Enough to hide the unpacking of a block. More only costs memory.
    tolerance = 3e-2  # Rounding activations to 8 bits costs about 6e-3 of each product.
    kl_limit = 7e-3

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        module = native()
        self.threads = threads
        self.detail = instruction_set or module.INSTRUCTION_SETS[0]
        self._types = frozenset(module.TYPES)
        try:
            self._native: Native = module.Kernels(self.detail, threads)
        except RuntimeError as error:
            raise SetupError(f"cannot start {threads} threads ({first_line(error)}); lower -t") from None

    @classmethod
    def create(cls, threads: int | None) -> Self:
        return cls(threads or machine.cores())

    def load(self, *tensors: Tensor) -> Strips:
        kinds = [tensor.type if tensor.type in self._types else "Q8_0" for tensor in tensors]
        heights, strip = [tensor.shape[0] for tensor in tensors], native().STRIP_ROWS
        weights = self._native.allocate(tensors[0].shape[1], list(zip(kinds, heights, strict=True)))
        bands = [
            (index, slice(top, top + rows))
            for index, tensor in enumerate(tensors)
            for rows in [max(1, _BAND_BYTES // (strip * tensor.rows.shape[1])) * strip]
            for top in range(0, heights[index], rows)
        ]

        def fill(some: Sequence[tuple[int, slice]]) -> None:
            for index, rows in some:
                band = tensors[index].take(rows)
                if band.type != kinds[index]:
                    band = Tensor.of(band.name, band.dequantize(), kinds[index])
                weights.fill(index, rows.start, band.data)

        share = -(-len(bands) // min(self.threads, _LOADING_THREADS))
        with ThreadPoolExecutor(_LOADING_THREADS) as pool:
            deque(pool.map(fill, (bands[at : at + share] for at in range(0, len(bands), share))), maxlen=0)
        return Strips(self._native, weights, sum(heights))

    def state(self, spec: AttentionSpec) -> LaneCache:
        return LaneCache(spec, self.cache_dtype)

    def loaded_bytes(self, *tensors: Tensor) -> int:
        return sum(t.data.size if t.type in self._types else int(t.size * _Q8_0_BYTES_PER_VALUE) for t in tensors)

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor for tensor in tensors if tensor.type not in self._types]

    def busy_ns(self) -> int:
        return self._native.busy_ns()

    def read(self, data: np.ndarray) -> int:
        """Sum bytes as 32-bit words on all threads, as fast as memory gives them."""
        return self._native.read(data)

    def project(self, x: mx.array, matrix: Matrix, norm: Norm) -> mx.array:
        assert isinstance(matrix, Strips)
        return self._native.project(x, matrix.weights, norm.weight, norm.epsilon)

    def project_add(self, x: mx.array, matrix: Matrix, residual: mx.array) -> mx.array:
        assert isinstance(matrix, Strips)
        return self._native.project_add(x, matrix.weights, residual)

    def glu(self, x: mx.array, ffn: Ffn) -> mx.array:
        assert isinstance(ffn.gate_up, Strips)
        return self._native.swiglu(x, ffn.gate_up.weights, ffn.norm.weight, ffn.norm.epsilon)

    def mix(self, x: mx.array, mixer: Attention, states: Sequence[State], at: Batch) -> mx.array:
        qkv = mixer.qkv
        assert isinstance(qkv, Strips)
        if at.count > _QUEUED_TOKENS:
            mx.eval(x)  # Otherwise MLX allocates the outputs of a dozen layers ahead.
        bound = qkv.bound if qkv.bound and qkv.bound[0]() is mixer else qkv.bind(mixer)
        return self._native.attention(x, bound[1], states, at.starts, at.spans)
