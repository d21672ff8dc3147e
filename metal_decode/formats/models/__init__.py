"""The families that the one forward pass runs. Each is a module with a `tensor_map`."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np

from metal_decode.formats.config import Config
from metal_decode.formats.metadata import Metadata
from metal_decode.formats.models import gemma3, gemma4, gpt_oss, llama, mistral3, phi3, qwen2, qwen3, qwen35
from metal_decode.formats.models.hparams import OUTPUT, ModelHeader
from metal_decode.formats.tensor_map import TensorMap

ARCHITECTURES: dict[str, Callable[[ModelHeader], TensorMap]] = {
    "llama": llama.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3moe": qwen3.build,
    "qwen35": qwen35.build,
    "qwen35moe": qwen35.build,
    "gemma3": gemma3.build,
    "gemma4": gemma4.build,
    "gpt-oss": gpt_oss.build,
    "mistral3": mistral3.build,
    "phi3": phi3.build,
}


def tensor_map_of(
    config: Config, tied: bool = False, keys: Mapping[str, object] | None = None, names: Collection[str] = ()
) -> TensorMap:
    """For a model that is no GGUF yet. A `tied` one has no output matrix, and uses its embedding table.

    `keys` are the family's further ones, and `names` the tensors that it has of those that a file may lack.
    """
    name = config.architecture
    values = {f"{name}.{key}": np.array(v) if isinstance(v, list) else v for key, v in (keys or {}).items()}
    return ARCHITECTURES[name](
        ModelHeader(config, Metadata(Path(name), values).within(name), {*names, *[OUTPUT] * (not tied)})
    )
