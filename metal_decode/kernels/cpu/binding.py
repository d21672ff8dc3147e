"""The compiled module of native/module.cpp, and its types."""

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Protocol

import mlx.core as mx
import numpy as np

from metal_decode.errors import SetupError, first_line
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.state import State


class Strips(Matrix, Protocol):
    def fill(self, matrix: int, top: int, rows: np.ndarray, /) -> None: ...


class Glu(Protocol):
    def run(self, x: mx.array, /) -> mx.array: ...


class Mixer(Protocol):
    def run(
        self, x: mx.array, states: Sequence[State], starts: tuple[int, ...], spans: tuple[int, ...], /
    ) -> mx.array: ...


class Native(Protocol):
    def allocate(self, width: int, types_and_rows: Sequence[tuple[str, int]], /) -> Strips: ...

    def read(self, data: np.ndarray, /) -> int: ...

    def record(self, on: bool, /) -> list[tuple[int, int]]: ...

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
