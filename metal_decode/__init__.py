"""A GGUF decode engine on Apple MLX. Only `__version__` and the names in `__all__` are public."""

from typing import TYPE_CHECKING, Any

from metal_decode.errors import CheckError, Error, InputError, ModelError, SetupError

if TYPE_CHECKING:
    from metal_decode.api import LLM, Generation, Sampling, benchmark, load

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
    "load",
]


def __getattr__(name: str) -> Any:
    """Import the engine on first use, so that commands which do not need it start at once."""
    if name == "__version__":
        from importlib import metadata

        return metadata.version("metal-decode")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from metal_decode import api

    return getattr(api, name)
