"""Hugging Face's tokenizer.json as a GGUF's vocabulary."""

import json
import logging
import re
from typing import Any

import gguf
import tokenizers
from gguf import TokenType

from metal_decode.catalog.source import Source
from metal_decode.errors import first_line
from metal_decode.text import byte_level

_log = logging.getLogger(__name__)


def add_vocabulary(writer: gguf.GGUFWriter, source: Source, size: int) -> None:
    described = source.json("tokenizer.json", required=False)
    if described.get("model", {}).get("type") != "BPE":
        _log.warning("%s has no tokenizer.json of the BPE kind, so its model takes only ids.", source.place)
        return
    try:
        theirs = tokenizers.Tokenizer.from_str(json.dumps(described))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"tokenizer.json: {first_line(error)}") from None
    ids, model = theirs.get_vocab(), described["model"]
    if max(ids.values()) >= size:
        raise ValueError(f"tokenizer.json has more tokens than the model's {size}")
    tokens, types = [f"[PAD{token}]" for token in range(size)], [TokenType.UNUSED] * size
    for text, token in ids.items():
        is_byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", text)
        tokens[token], types[token] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for token, added in theirs.get_added_tokens_decoder().items():
        types[token] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if model.get("byte_fallback"):
        # SentencePiece makes the piece with the best score first, and tokenizer.json lists its merges in that order.
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
        writer.add_add_space_prefix(theirs.encode("a", add_special_tokens=False).tokens[0].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(
            byte_level.name_of(theirs.pre_tokenizer, bool(model.get("ignore_merges"))) or "unknown"
        )
        writer.add_token_merges([" ".join(merge) for merge in merges])
    _add_special_tokens(writer, source, theirs)


def _add_special_tokens(writer: gguf.GGUFWriter, source: Source, theirs: Any) -> None:
    settings, config = source.json("tokenizer_config.json", required=False), source.json("config.json")

    def ids_of(role: str) -> list[int]:
        text, listed = settings.get(f"{role}_token"), config.get(f"{role}_token_id")
        text = text.get("content") if isinstance(text, dict) else text
        found = [theirs.token_to_id(text) if text else None, *(listed if isinstance(listed, list) else [listed])]
        return list(dict.fromkeys(token for token in found if isinstance(token, int) and token >= 0))

    bos = ids_of("bos")[:1]
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in [*zip([writer.add_bos_token_id], bos, strict=False), *zip(adders, ids_of("eos"), strict=False)]:
        add(token)
    writer.add_add_bos_token(bool(bos) and (theirs.encode("a").ids[:1] == bos or settings.get("add_bos_token") is True))
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    if not template and (path := source.find("chat_template.jinja")):
        template = path.read_text(encoding="utf-8")
    if template:
        writer.add_chat_template(str(template))
