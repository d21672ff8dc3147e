"""The supported model architectures. Each family is a module whose `build` makes the tensor map from a header."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np

from metal_decode.formats.config import Config
from metal_decode.formats.metadata import Metadata
from metal_decode.formats.models import gemma3, gemma4, gpt_oss, granite, llama, mistral3, phi3, qwen2, qwen3, qwen35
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
    "granite": granite.build,
    "granitemoe": granite.build,
    "mistral3": mistral3.build,
    "phi3": phi3.build,
}
MTP_ARCHITECTURES = ("qwen35", "qwen35moe")  # Those whose multi-token prediction block can draft.


def tensor_map_of(
    config: Config, tied: bool = False, keys: Mapping[str, object] | None = None, names: Collection[str] = ()
) -> TensorMap:
    """Build the tensor map of a model that has no GGUF. If `tied`, the embedding table is also the LM head.

    `keys` is the architecture's metadata beyond `config`, and `names` lists the optional tensors that the model has.
    """
    name = config.architecture
    values = {f"{name}.{key}": np.array(v) if isinstance(v, list) else v for key, v in (keys or {}).items()}
    tensor_names = set(names) if tied else {*names, OUTPUT}
    return ARCHITECTURES[name](ModelHeader(config, Metadata(Path(name), values).within(name), tensor_names))
