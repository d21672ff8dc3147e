"""The families that the one forward pass runs. Each is a module with a `plan`."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np

from metal_decode.formats.architectures import gemma3, gemma4, gpt_oss, llama, mistral3, phi3, qwen2, qwen3, qwen35
from metal_decode.formats.architectures.given import OUTPUT, Given
from metal_decode.formats.config import Config
from metal_decode.formats.metadata import Metadata
from metal_decode.formats.plan import Plan

ARCHITECTURES: dict[str, Callable[[Given], Plan]] = {
    "llama": llama.plan,
    "qwen2": qwen2.plan,
    "qwen3": qwen3.plan,
    "qwen3moe": qwen3.plan,
    "qwen35": qwen35.plan,
    "qwen35moe": qwen35.plan,
    "gemma3": gemma3.plan,
    "gemma4": gemma4.plan,
    "gpt-oss": gpt_oss.plan,
    "mistral3": mistral3.plan,
    "phi3": phi3.plan,
}


def plan_of(
    config: Config, tied: bool = False, keys: Mapping[str, object] | None = None, names: Collection[str] = ()
) -> Plan:
    """For a model that is no GGUF yet. A `tied` one has no output matrix, and uses its embedding table.

    `keys` are the family's further ones, and `names` the tensors that it has of those that a file may lack.
    """
    name = config.architecture
    values = {f"{name}.{key}": np.array(v) if isinstance(v, list) else v for key, v in (keys or {}).items()}
    return ARCHITECTURES[name](
        Given(config, Metadata(Path(name), values).within(name), {*names, *[OUTPUT] * (not tied)})
    )
