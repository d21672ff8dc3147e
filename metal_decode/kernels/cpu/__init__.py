"""The `cpu` set: our threaded C++ kernels (in native/), which read the mapped file's blocks in place."""

import copy
from collections.abc import Sequence
from typing import Self

import mlx.core as mx
import numpy as np

from metal_decode import machine
from metal_decode.errors import SetupError, first_line
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.base import Attention, Ffn, Kernels, Norm
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.cpu.binding import Handle, Native, native
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.state import KvCache, State

_Q8_0_BYTES_PER_VALUE = 34 / 32


class NativeMatrix:
    def __init__(self, kernels: Native, loaded: Handle) -> None:
        self._kernels = kernels
        self.loaded = loaded

    def __call__(self, x: mx.array) -> mx.array:
        return self._kernels.project(x, self.loaded, None, 0.0, None)

    def rows(self, ids: mx.array) -> mx.array:
        return self._kernels.embed(ids, self.loaded)


class NativeCache(KvCache):
    """The kernels write to it in place, behind MLX's back."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec, mx.float16)
        sizes = spec.heads, spec.kv_heads, spec.head_size
        self.geometry: Handle = native().Geometry(*sizes, spec.scale, spec.rope.halves, spec.rope.frequencies)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.storage = mx.array(np.array(self.storage))
        return twin


class CpuKernels(Kernels):
    name = "cpu"
    cache_dtype = mx.float16
    holds_scores = False
    reads_file = True
    prefill_tokens = 128  # Enough to hide the unpacking of a tile. More only costs memory.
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

    def load(self, *tensors: Tensor) -> NativeMatrix:
        readable = [tensor if tensor.type in self._types else _as_q8_0(tensor) for tensor in tensors]
        loaded = self._native.load(tensors[0].shape[1], [(t.type, t.shape[0], t.data) for t in readable])
        return NativeMatrix(self._native, loaded)

    def state(self, spec: AttentionSpec) -> NativeCache:
        return NativeCache(spec)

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
        assert isinstance(matrix, NativeMatrix)
        return self._native.project(x, matrix.loaded, norm.weight, norm.epsilon, None)

    def project_add(self, x: mx.array, matrix: Matrix, residual: mx.array) -> mx.array:
        assert isinstance(matrix, NativeMatrix)
        return self._native.project(x, matrix.loaded, None, 0.0, residual)

    def glu(self, x: mx.array, ffn: Ffn) -> mx.array:
        assert isinstance(ffn.gate_up, NativeMatrix)
        return self._native.swiglu(x, ffn.gate_up.loaded, ffn.norm.weight, ffn.norm.epsilon)

    def mix(self, x: mx.array, mixer: Attention, states: Sequence[State], at: Batch) -> mx.array:
        first, norms = states[0], [(mixer.norm.weight, mixer.norm.epsilon)]
        assert isinstance(mixer.qkv, NativeMatrix) and isinstance(first, NativeCache) and at.starts
        if at.spans[0] > 1:
            mx.eval(x)  # Otherwise MLX allocates the outputs of a dozen layers ahead.
        if mixer.head_norms:
            norms += [(norm.weight, norm.epsilon) for norm in mixer.head_norms]
        caches = [state.storage for state in states]
        outputs = self._native.attention(
            x, mixer.qkv.loaded, first.geometry, norms, mixer.bias, caches, at.starts, at.spans
        )
        for index, state in enumerate(states, 1):
            state.storage = outputs[index]
        return outputs[0]


def _as_q8_0(tensor: Tensor) -> Tensor:
    bands = [Tensor.of(tensor.name, band.dequantize(), "Q8_0").data for band in tensor.bands()]
    return Tensor(tensor.name, "Q8_0", tensor.shape, np.concatenate(bands))
