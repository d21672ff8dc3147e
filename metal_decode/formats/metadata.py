"""Typed access to GGUF metadata. A value of the wrong type or range raises an error that names its key."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from metal_decode.errors import ModelError
from metal_decode.formats.gguf_header import MAX_DIMENSION, GgufHeader


class Metadata:
    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self.path, self._values, self._prefix = path, values, prefix

    @classmethod
    def of(cls, header: GgufHeader) -> "Metadata":
        return cls(header.path, header.metadata)

    def within(self, name: str) -> "Metadata":
        """Return a view in which each key is looked up as `name.key`."""
        return Metadata(self.path, self._values, f"{name}.")

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def names(self) -> set[str]:
        return {key.removeprefix(self._prefix) for key in self._values if key.startswith(self._prefix)}

    def scalars(self) -> dict[str, object]:
        """Return each number, flag and text, unchecked."""
        values = {name: self._values[self._prefix + name] for name in sorted(self.names())}
        return {name: value for name, value in values.items() if isinstance(value, int | float | str)}

    def is_list(self, key: str) -> bool:
        return isinstance(self._get(key, None), np.ndarray)

    def integer(self, key: str, default: int | None = None, low: int = 1, high: int = MAX_DIMENSION) -> int:
        value = self._get(key, default)
        if isinstance(value, np.ndarray) and value.size and (value == value[0]).all():
            value = value[0].item()  # One value for each layer, all equal.
        if type(value) is not int or not low <= value <= high:
            raise self.invalid(key, f"one whole number from {low:,} to {high:,}")
        return value

    def integers(self, key: str, count: int, default: int | None = None, low: int = 1) -> list[int]:
        """Read a list of `count` integers. A single integer is repeated `count` times."""
        if not self.is_list(key):
            return [self.integer(key, default, low)] * count
        values = self.numbers(key, count, 0)
        if not all(isinstance(value, int) and low <= value <= MAX_DIMENSION for value in values):
            raise self.invalid(key, f"whole numbers from {low:,} to {MAX_DIMENSION:,}")
        return list(map(int, values))

    def number(self, key: str, default: float | None = None, low: float = 1e-30) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not math.isfinite(value) or value < low:
            raise self.invalid(key, "a positive number")
        return float(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "text")
        return value

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self._get(key, default)
        if type(value) not in (bool, int):
            raise self.invalid(key, "true or false")
        return bool(value)

    def strings(self, key: str) -> list[str]:
        value = self._get(key, [])
        if not isinstance(value, list) or (value and not isinstance(value[0], str)):
            raise self.invalid(key, "a list of strings")
        return value

    def ids(self, key: str, limit: int) -> tuple[int, ...]:
        """Read a list of integers, and drop those outside `range(limit)`."""
        value = self._get(key, np.zeros(0, int))
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu":
            raise self.invalid(key, "a list of ids")
        return tuple(item for item in value.tolist() if 0 <= item < limit)

    def numbers(self, key: str, count: int, default: float) -> list[Any]:
        if key not in self:
            return [default] * count
        value = self._get(key, None)
        if not isinstance(value, np.ndarray) or len(value) < count:
            raise self.invalid(key, f"a list of {count:,} numbers")
        return list(value[:count].tolist())

    def invalid(self, key: str, expected: str) -> ModelError:
        actual = " ".join(str(self._get(key, "missing")).split())[:40]
        cause = f"{self._prefix}{key} is {actual}, and must be {expected}"
        return ModelError(f"{self.path}: {cause}; download or convert it again")

    def _get(self, key: str, default: Any) -> Any:
        return self._values.get(self._prefix + key, default)
