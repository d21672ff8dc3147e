"""A GGUF decode engine on Apple MLX. Only `__version__` and the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from metal_decode.errors import CheckError, Error, InputError, ModelError, SetupError

if TYPE_CHECKING:
    from metal_decode.api import LLM, Generation, Sampling, load
    from metal_decode.bench_api import benchmark, compare, report

    __version__: str

__all__ = [
    "LLM",
    "CheckError",
    "Error",
    "Generation",
    "InputError",
    "ModelError",
    "Sampling",
    "SetupError",
    "benchmark",
    "compare",
    "load",
    "report",
]


def __getattr__(name: str) -> Any:
    """Import the engine on first use, so that commands which do not need it start at once."""
    if name == "__version__":
        from importlib import metadata

        return metadata.version("metal-decode")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "bench_api" if name in ("benchmark", "compare", "report") else "api"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
