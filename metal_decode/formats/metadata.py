"""Typed access to GGUF metadata: a key of the wrong type or range is an error that names it."""

import math
from typing import Any

import numpy as np

from metal_decode.errors import ModelError
from metal_decode.formats.gguf_header import MAX_DIMENSION, Header


class Metadata:
    def __init__(self, header: Header) -> None:
        self.path = header.path
        self._values = header.metadata

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def integer(self, key: str, default: int | None = None, low: int = 1, high: int = MAX_DIMENSION) -> int:
        value = self._get(key, default)
        if isinstance(value, np.ndarray) and value.size and (value == value[0]).all():
            value = value[0].item()  # One value for each layer, all equal.
        if type(value) is not int or not low <= value <= high:
            raise self.invalid(key, f"one whole number from {low:,} to {high:,}")
        return value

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

    def numbers(self, key: str, count: int, default: float) -> list[Any]:
        if key not in self:
            return [default] * count
        value = self._values[key]
        if not isinstance(value, np.ndarray) or len(value) < count:
            raise self.invalid(key, f"a list of {count:,} numbers")
        return list(value[:count].tolist())

    def invalid(self, key: str, wanted: str) -> ModelError:
        found = " ".join(str(self._values.get(key, "missing")).split())[:40]
        return ModelError(f"{self.path}: {key} is {found}, and must be {wanted}; download or convert it again")

    def _get(self, key: str, default: Any) -> Any:
        return self._values.get(key, default)
