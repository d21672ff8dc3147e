"""SmolLM2-135M-Instruct, converted from its publisher's safetensors to a Q8_0 GGUF."""

import json
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np

from metal_decode.catalog import hub, writing
from metal_decode.errors import ModelError, first_line
from metal_decode.formats.architectures import plan_of
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.config import Config

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_source() -> tuple[Config, dict[str, mx.array]]:
    """The config, and the weights by GGUF name, in GGUF's row order."""
    source = _read_json("config.json")
    config = Config(
        architecture="llama",
        width=source["hidden_size"],
        ffn_width=source["intermediate_size"],
        layers=source["num_hidden_layers"],
        heads=source["num_attention_heads"],
        kv_heads=source["num_key_value_heads"],
        head_size=source["hidden_size"] // source["num_attention_heads"],
        vocab_size=source["vocab_size"],
        context_length=source["max_position_embeddings"],
        norm_epsilon=source["rms_norm_eps"],
        rope_base=source["rope_theta"],
    )
    path = hub.download(REPOSITORY, "model.safetensors")
    try:
        stored: Any = mx.load(str(path), format="safetensors")
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"{path} is damaged ({first_line(error)}); delete it and run again") from None
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    weights = {}
    for name, array in stored.items():
        if "q_proj" in name or "k_proj" in name:  # Hugging Face rotates halves; GGUF's llama, adjacent pairs.
            array = array.reshape(-1, 2, config.head_size // 2, config.width).swapaxes(1, 2).reshape(array.shape)
        weights[str(names.get_name(name, try_suffixes=(".weight",)))] = array
    return config, weights


def add_vocabulary(writer: gguf.GGUFWriter) -> None:
    source, tokenizer = _read_json("config.json"), _read_json("tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    control = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.CONTROL if i in control else gguf.TokenType.NORMAL for i in range(len(ids))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(source["bos_token_id"])
    writer.add_eos_token_id(source["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read_json("tokenizer_config.json")["chat_template"])


def write(path: Path) -> None:
    config, weights = read_source()
    writer = writing.start(path, "SmolLM2-135M-Instruct", config, gguf.LlamaFileType.MOSTLY_Q8_0)
    add_vocabulary(writer)

    def convert(name: str, kind: str, shape: tuple[int, ...]) -> Tensor:
        return Tensor.of(name, np.array(weights.pop(name).astype(mx.float32)), kind)

    writing.finish(writer, plan_of(config, tied=True), lambda name: "Q8_0", convert, "Converting smollm2")
    mx.clear_cache()


def _read_json(name: str) -> Any:
    path = hub.download(REPOSITORY, name)
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise ModelError(f"{path} is damaged (it is not JSON); delete it and run again") from None
