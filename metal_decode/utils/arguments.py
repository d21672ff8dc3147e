"""Checks the types of the Python API's arguments, so that a wrong one raises InputError with its name."""

import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

from metal_decode.errors import InputError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Kind(NamedTuple):
    description: str
    matches: Callable[[Any], bool]

    def __or__(self, other: "Kind") -> "Kind":
        return Kind(f"{self.description} or {other.description}", lambda x: self.matches(x) or other.matches(x))


def instance(description: str, *types: type) -> Kind:
    return Kind(description, lambda value: isinstance(value, types))


def list_of(description: str, item: Kind) -> Kind:
    def matches(value: object) -> bool:
        is_list = isinstance(value, Iterable) and hasattr(value, "__len__") and not isinstance(value, str | Mapping)
        return is_list and all(map(item.matches, value))  # type: ignore[call-overload]

    return Kind(f"a list of {description}", matches)


INTEGER = Kind("an integer", lambda value: hasattr(value, "__index__") and not getattr(value, "ndim", 0))
NUMBER, TEXT = instance("a number", numbers.Real), instance("a string", str)
PATH, MAPPING = instance("a name or a path", str, os.PathLike), instance("a dict", Mapping)
INTEGERS, TEXTS = list_of("integers", INTEGER), list_of("strings", TEXT)


def checked(**kinds: Kind) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Check the named arguments of a function, where it has them. An argument may always be its default of None."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        signature = inspect.signature(function)

        @wraps(function)
        def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            for name, value in signature.bind(*args, **kwargs).arguments.items():
                is_default = value is None and signature.parameters[name].default is None
                if name in kinds and not is_default and not kinds[name].matches(value):
                    raise InputError(f"{name} cannot be this {type(value).__name__}; give {kinds[name].description}")
            return function(*args, **kwargs)

        return call

    return decorate
