"""Converts Hugging Face's tokenizer.json and chat templates to GGUF metadata."""

import json
import logging
import re
from typing import Any

import gguf
import tokenizers
from gguf import TokenType

from metal_decode.errors import first_line
from metal_decode.formats.vocabulary import END_TOKENS_KEY, NORMALIZER_KEY
from metal_decode.hub.source import TEMPLATE_FILES, SafetensorsModel
from metal_decode.tokenizer import bpe
from metal_decode.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from metal_decode.utils import files

_log = logging.getLogger(__name__)


def add_vocabulary(writer: gguf.GGUFWriter, source: SafetensorsModel, size: int) -> None:
    spec = source.json("tokenizer.json", required=False)
    if spec.get("model", {}).get("type") != "BPE":
        _log.warning("%s has no BPE tokenizer.json, so the model accepts only token ids.", source.origin)
        return
    try:
        hf = tokenizers.Tokenizer.from_str(json.dumps(spec))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"tokenizer.json: {first_line(error)}") from None
    ids, model = hf.get_vocab(), spec["model"]
    if max(ids.values()) >= size:
        raise ValueError(f"tokenizer.json has more tokens than the model's {size}")
    tokens, types = [f"[PAD{token}]" for token in range(size)], [TokenType.UNUSED] * size
    for text, token in ids.items():
        is_byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", text)
        tokens[token], types[token] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for token, added in hf.get_added_tokens_decoder().items():
        types[token] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    implied_normalizer = "none"
    if model.get("byte_fallback"):
        # SentencePiece merges the highest-scoring piece first, and tokenizer.json lists its merges in that order.
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
        writer.add_add_space_prefix(hf.encode("a", add_special_tokens=False).tokens[0].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        name = bpe.name_of(hf.pre_tokenizer, bool(model.get("ignore_merges")))
        implied_normalizer = PRE_TOKENIZERS[name].normalizer if name else "none"
        writer.add_tokenizer_pre(name or "unknown")
        writer.add_token_merges([" ".join(merge) for merge in merges])
    if (normalizer := "+".join(_normalizers(spec.get("normalizer"))) or "none") != implied_normalizer:
        writer.add_string(NORMALIZER_KEY, normalizer)
    _add_special_tokens(writer, source, hf)
    _add_chat_templates(writer, source)


def _normalizers(spec: dict[str, Any] | None) -> list[str]:
    """The type of each normalizer step, except the steps that write spaces as SentencePiece's "▁"."""
    if not spec or "▁" in (spec.get("prepend"), spec.get("content")):
        return []
    if spec["type"] == "Sequence":
        return [kind for step in spec["normalizers"] for kind in _normalizers(step)]
    return [spec["type"]]


def _add_special_tokens(writer: gguf.GGUFWriter, source: SafetensorsModel, hf: Any) -> None:
    settings = source.json("tokenizer_config.json", required=False)
    configs = source.json("config.json"), source.json("generation_config.json", required=False)

    def ids_of(role: str) -> list[int]:
        text = settings.get(f"{role}_token")
        text = text.get("content") if isinstance(text, dict) else text
        ids = [hf.token_to_id(text) if text else None]
        for listed in (config.get(f"{role}_token_id") for config in configs):
            ids += listed if isinstance(listed, list) else [listed]
        return list(dict.fromkeys(token for token in ids if isinstance(token, int) and token >= 0))

    bos, eos = ids_of("bos")[:1], ids_of("eos")
    if bos:
        writer.add_bos_token_id(bos[0])
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(adders, eos, strict=False):
        add(token)
    if len(eos) > len(adders):
        writer.add_array(END_TOKENS_KEY, eos)
    writer.add_add_bos_token(bool(bos) and (hf.encode("a").ids[:1] == bos or settings.get("add_bos_token") is True))


def _add_chat_templates(writer: gguf.GGUFWriter, source: SafetensorsModel) -> None:
    """As in transformers, template files override all the templates in tokenizer_config.json."""
    templates = {name: files.read_text(path) for name, file in TEMPLATE_FILES.items() if (path := source.find(file))}
    if not templates and (inline := source.json("tokenizer_config.json", required=False).get("chat_template")):
        templates = {"default": inline} if isinstance(inline, str) else inline
        if isinstance(inline, list):
            templates = {entry["name"]: entry["template"] for entry in inline}
    if default := templates.get("default"):
        writer.add_chat_template(str(default))
    if tool_use := templates.get("tool_use"):
        writer.add_string(gguf.Keys.Tokenizer.CHAT_TEMPLATE_N.format(name="tool_use"), str(tool_use))
