"""The `cpu` set: our threaded C++ kernels (in native/), which read the mapped file's blocks in place."""

import importlib
import sys
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from metal_decode.errors import SetupError, first_line
from metal_decode.formats.checkpoint import Config, Tensor
from metal_decode.kernels.base import AttentionWeights, Kernels, Matrices, Positions

_Q8_0_BYTES_PER_VALUE = 34 / 32


def native() -> ModuleType:
    """The compiled kernels, or an error that says why there are none."""
    if sys.platform != "linux":
        raise SetupError("the cpu kernels are built on Linux only; use --kernels auto")
    try:
        return importlib.import_module("metal_decode.kernels.cpu._native")
    except ModuleNotFoundError:
        cause = "were not built, because the install found no working C++20 compiler"
    except ImportError as error:
        cause = f"do not load ({first_line(error)})"
    raise SetupError(f"the cpu kernels {cause}; install g++ and Python's headers, then reinstall metal-decode")


class CpuKernels(Kernels):
    name = "cpu"
    holds_scores = False
    reads_file = True
    cache_dtype = mx.float16
    prefill_tokens = 128  # Enough to hide the unpacking of a tile. More only costs memory.
    tolerance = 3e-2  # Rounding activations to 8 bits costs about 6e-3 of each product.
    kl_limit = 7e-3

    def __init__(self, config: Config, threads: int, instruction_set: str | None = None) -> None:
        super().__init__(config)
        module = native()
        self.threads = threads
        self._types = frozenset(module.TYPES)
        self._instruction_set: str = instruction_set or module.INSTRUCTION_SETS[0]
        heads = config.heads, config.kv_heads, config.head_size
        rope = config.rope_halves, config.rope_frequencies.tolist()
        try:
            self._native = module.Kernels(self._instruction_set, threads, *heads, config.norm_epsilon, *rope)
        except RuntimeError as error:
            raise SetupError(f"cannot start {threads} threads ({first_line(error)}); lower -t") from None

    @property
    def detail(self) -> str:
        return self._instruction_set

    def load(self, *tensors: Tensor) -> Matrices:
        readable = [tensor if tensor.type in self._types else _as_q8_0(tensor) for tensor in tensors]
        return self._native.load(tensors[0].shape[1], [(t.type, t.shape[0], t.data) for t in readable])

    def loaded_bytes(self, *tensors: Tensor) -> int:
        return sum(t.data.size if t.type in self._types else int(t.size * _Q8_0_BYTES_PER_VALUE) for t in tensors)

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor for tensor in tensors if tensor.type not in self._types]

    def busy_ns(self) -> int:
        return self._native.busy_ns()

    def read(self, data: np.ndarray) -> int:
        """Sum bytes as 32-bit words on all threads, as fast as memory gives them."""
        return self._native.read(data)

    def positions(self, start: Any, count: int, capacity: int) -> Positions:
        return Positions(start, count)

    def embed(self, tokens: mx.array, table: Matrices) -> mx.array:
        return self._native.embed(tokens, table)

    def project(self, x: mx.array, norm: mx.array, matrices: Matrices) -> mx.array:
        return self._native.project(x, norm, matrices)

    def project_add(self, x: mx.array, matrices: Matrices, residual: mx.array) -> mx.array:
        return self._native.project_add(x, matrices, residual)

    def swiglu(self, x: mx.array, norm: mx.array, gate_up: Matrices) -> mx.array:
        return self._native.swiglu(x, norm, gate_up)

    def attention(
        self, x: mx.array, weights: AttentionWeights, cache: mx.array, at: Positions
    ) -> tuple[mx.array, mx.array]:
        if at.count > 1:
            mx.eval(x)  # Otherwise MLX allocates the outputs of a dozen layers ahead.
        w = weights
        return self._native.attention(x, w.norm, w.qkv, w.bias, w.q_norm, w.k_norm, cache, at.start)


def _as_q8_0(tensor: Tensor) -> Tensor:
    bands = [Tensor.of(tensor.name, band.dequantize(), "Q8_0").data for band in tensor.bands()]
    return Tensor(tensor.name, "Q8_0", tensor.shape, np.concatenate(bands))
