"""The compiled module of native/module.cpp, and its types."""

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NewType, Protocol

import mlx.core as mx
import numpy as np

from metal_decode.errors import SetupError, first_line

Handle = NewType("Handle", object)  # Something that only the module can look into.


class Native(Protocol):
    def load(self, width: int, matrices: Sequence[tuple[str, int, np.ndarray]], /) -> Handle: ...

    def embed(self, tokens: mx.array, table: Handle, /) -> mx.array: ...

    def project(
        self, x: mx.array, matrix: Handle, norm: mx.array | None, epsilon: float, residual: mx.array | None, /
    ) -> mx.array: ...

    def swiglu(self, x: mx.array, gate_up: Handle, norm: mx.array, epsilon: float, /) -> mx.array: ...

    def attention(
        self,
        x: mx.array,
        qkv: Handle,
        geometry: Handle,
        norms: Sequence[tuple[mx.array, float]],
        bias: mx.array | None,
        caches: Sequence[mx.array],
        starts: Sequence[int],
        spans: Sequence[int],
        /,
    ) -> list[mx.array]:
        """The heads, then each cache. `norms` are of x, and then of each query and key if they have any."""

    def read(self, data: np.ndarray, /) -> int: ...

    def busy_ns(self) -> int: ...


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
