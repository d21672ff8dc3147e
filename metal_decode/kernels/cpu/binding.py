"""Imports the extension module that is built from native/module.cpp, and declares its types."""

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Protocol

import mlx.core as mx
import numpy as np

from metal_decode.errors import SetupError, first_line
from metal_decode.kernels.matrix import Matrix


class PackedMatrix(Matrix, Protocol):
    """A matrix packed into strips. It has no `gather_matmul`, because MoE experts run through `Bound` operations."""

    def address(self) -> int: ...
    def fill(self, matrix: int, expert: int, top: int, rows: np.ndarray, /) -> None: ...


class Bound(Protocol):
    """An operation of native/bindings.h, bound to the weights of one dataclass of layers.py."""

    def run(self, *arguments: object) -> mx.array: ...


class Native(Protocol):
    def allocate(
        self, experts: int, n_cols: int, matrices: Sequence[tuple[str, int, np.ndarray]], splits_inputs: bool, /
    ) -> PackedMatrix: ...
    def rms_norm(self, x: mx.array, weight: mx.array, epsilon: float, /) -> mx.array: ...
    def activate(self, gate: mx.array, up: mx.array, activation: str, /) -> mx.array: ...
    def softcap(self, x: mx.array, limit: float, /) -> mx.array: ...
    def read(self, data: np.ndarray, /) -> int: ...
    def record(self, on: bool, /) -> list[tuple[int, int, int]]: ...
    def busy_ns(self) -> int: ...


def native() -> ModuleType:
    """Return the extension module, or raise a SetupError that says why it is unavailable."""
    if sys.platform != "linux":
        raise SetupError("the cpu kernels are built on Linux only; use --kernels auto")
    try:
        return importlib.import_module("metal_decode.kernels.cpu._native")
    except ModuleNotFoundError:
        cause = "were not built, because the install found no working C++20 compiler"
    except ImportError as error:
        cause = f"do not load ({first_line(error)})"
    raise SetupError(f"the cpu kernels {cause}; install g++ and Python's headers, then reinstall metal-decode")
