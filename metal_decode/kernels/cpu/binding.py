"""The compiled module of native/module.cpp, and its types."""

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NewType, Protocol

import mlx.core as mx
import numpy as np

from metal_decode.errors import SetupError, first_line
from metal_decode.kernels.state import State

Mixer = NewType("Mixer", object)  # A layer's attention, as the module keeps it.


class Weights(Protocol):
    def fill(self, matrix: int, top: int, rows: np.ndarray, /) -> None: ...


class Native(Protocol):
    def allocate(self, width: int, types_and_rows: Sequence[tuple[str, int]], /) -> Weights: ...

    def embed(self, tokens: mx.array, table: Weights, /) -> mx.array: ...

    def project(self, x: mx.array, matrix: Weights, norm: mx.array, epsilon: float, /) -> mx.array: ...

    def project_add(self, x: mx.array, matrix: Weights, residual: mx.array, /) -> mx.array: ...

    def swiglu(self, x: mx.array, gate_up: Weights, norm: mx.array, epsilon: float, /) -> mx.array: ...

    def attention(
        self, x: mx.array, mixer: Mixer, states: Sequence[State], starts: tuple[int, ...], spans: tuple[int, ...], /
    ) -> mx.array: ...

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
