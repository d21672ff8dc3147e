"""The `cpu` set: our threaded C++ kernels (in native/), on the file's own bits."""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar, cast

import mlx.core as mx
import numpy as np

from metal_decode import machine
from metal_decode.errors import SetupError, first_line
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.base import Attention, Ffn, Kernels, Norm
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.cpu.binding import Glu, Mixer, Native, Strips, native
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.state import KvCache, State

_Q8_0_BYTES_PER_VALUE = 34 / 32
_QUEUED_TOKENS = 16
_LOADING_THREADS = 8
_BAND_BYTES = 1 << 19  # Read and packed at once, so it stays in a core's cache.

_Bound = TypeVar("_Bound", Glu, Mixer)


def _values(norm: Norm | None) -> tuple[object, float]:
    return (norm.weight.tolist(), norm.epsilon) if norm else ([], 0.0)


def _mixer(mixer: Attention) -> Mixer:
    spec, bias = mixer.spec, [] if mixer.bias is None else mixer.bias.tolist()
    geometry = spec.heads, spec.kv_heads, spec.head_size, spec.scale, spec.rope.halves, spec.rope.frequencies
    norms = map(_values, (mixer.norm, *(mixer.head_norms or (None, None))))
    return cast(Mixer, native().Mixer(mixer.qkv, *geometry, bias, *norms))


def _keep(kept: dict[int, _Bound], part: Attention | Ffn, bound: _Bound) -> _Bound:
    kept[id(part)] = bound
    weakref.finalize(part, kept.pop, id(part))
    return bound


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
        self.wide_pays = self.detail != "portable"  # Those are bound by arithmetic.
        self._types = frozenset(module.TYPES)
        self._project: Callable[[Matrix, mx.array, mx.array, float], mx.array] = module.Strips.project
        self._project_add: Callable[[Matrix, mx.array, mx.array], mx.array] = module.Strips.project_add
        # By the id of a layer's part, while it lives. Handing its pieces over at each step costs more than the call.
        self._mixers: dict[int, Mixer] = {}
        self._glus: dict[int, Glu] = {}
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
        return weights

    def state(self, spec: AttentionSpec) -> LaneCache:
        return LaneCache(spec, self.cache_dtype)

    def loaded_bytes(self, *tensors: Tensor) -> int:
        return sum(t.data.size if t.type in self._types else int(t.size * _Q8_0_BYTES_PER_VALUE) for t in tensors)

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor for tensor in tensors if tensor.type not in self._types]

    def adds_within(self, matrix: Matrix) -> bool:
        return True

    def busy_ns(self) -> int:
        return self._native.busy_ns()

    def clocked(self, run: Callable[[], object]) -> list[tuple[int, int]]:
        self._native.record(True)
        try:
            run()
        finally:
            events = self._native.record(False)
        return events

    def read(self, data: np.ndarray) -> int:
        """Sum bytes as 32-bit words on all threads, as fast as memory gives them."""
        return self._native.read(data)

    def project(self, x: mx.array, matrix: Matrix, norm: Norm) -> mx.array:
        return self._project(matrix, x, norm.weight, norm.epsilon)

    def project_add(self, x: mx.array, matrix: Matrix, residual: mx.array) -> mx.array:
        return self._project_add(matrix, x, residual)

    def glu(self, x: mx.array, ffn: Ffn) -> mx.array:
        glu = self._glus.get(id(ffn)) or _keep(self._glus, ffn, native().Glu(ffn.gate_up, _values(ffn.norm)))
        return glu.run(x)

    def mix(self, x: mx.array, mixer: Attention, states: Sequence[State], at: Batch) -> mx.array:
        if at.count > _QUEUED_TOKENS:
            mx.eval(x)  # Otherwise MLX allocates the outputs of a dozen layers ahead.
        bound = self._mixers.get(id(mixer)) or _keep(self._mixers, mixer, _mixer(mixer))
        return bound.run(x, states, at.starts, at.spans)
