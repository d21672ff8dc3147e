"""Read a GGUF's vocabulary, and detect its special tokens as llama.cpp does (src/llama-vocab.cpp)."""

import re

from gguf import TokenType

from metal_decode.formats.checkpoint import Checkpoint, Vocabulary
from metal_decode.formats.metadata import Metadata

# Our converter writes these keys for settings that GGUF has no key for.
NORMALIZER_KEY = "metal_decode.tokenizer.normalizer"
END_TOKENS_KEY = "metal_decode.tokenizer.end_token_ids"

# Each of these tokens ends generation, whichever token the header names as EOS.
_END_TEXTS = frozenset(
    """<|eot_id|> <|eot|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> </s>
    <|endoftext|> <|end_of_text|> <EOT> _<EOT> [EOT] [EOS] <end_of_utterance> <eos> <turn|> <|tool_response> [e~[
    <｜end▁of▁sentence｜>""".split()  # noqa: RUF001, SIM905
)
# Each fill-in-the-middle (FIM) role goes to the token that the header names, or else to one with these texts.
_FIM_TEXTS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",  # noqa: RUF001
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",  # noqa: RUF001
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",  # noqa: RUF001
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
# gpt-oss separates its reasoning from its answer with these tokens, so they must appear in the decoded text.
_HARMONY_TEXTS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
_LEGACY_FIM_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_GGUF_NAMES = {"unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}  # The misspelling is GGUF's.
_ENDING_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")


def _token_id(metadata: Metadata, name: str, count: int, default: int | None = None) -> int | None:
    """A special token's id. As in llama.cpp, one outside the vocabulary counts as unset."""
    token = metadata.integer(f"tokenizer.ggml.{name}_token_id", -1, low=-(2**63), high=2**64)
    return next((t for t in (token, default) if t is not None and 0 <= t < count), None)


def _special_tokens(metadata: Metadata, tokens: list[str], eos: int | None) -> tuple[frozenset[int], dict[int, int]]:
    """Return the end-of-generation tokens, and the token types that override the header's."""
    ids = {text: token for token, text in enumerate(tokens)}
    role_names = ("eot", "eom", *_LEGACY_FIM_NAMES.values(), *_FIM_TEXTS)
    roles = {role: _token_id(metadata, role, len(tokens)) for role in role_names}
    ends = {ids[text] for text in _END_TEXTS if text in ids}
    types: dict[int, int] = dict.fromkeys(ends, TokenType.CONTROL)
    for role, texts in _FIM_TEXTS.items():
        candidates = [ids[text] for text in texts.split() if text in ids]
        if candidates and roles[role] is None and roles.get(_LEGACY_FIM_NAMES.get(role, "")) is None:
            roles[role], types[candidates[0]] = candidates[0], TokenType.CONTROL
    ends |= {token for token in (eos, *map(roles.get, _ENDING_ROLES)) if token is not None}
    types |= {ids[text]: TokenType.USER_DEFINED for text in _HARMONY_TEXTS if text in ids}
    # In gpt-oss and Solar, <|end|> only closes one part of an answer. In Gemma 4, </s> is plain text.
    if "<|end|>" in ids and ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}:
        ends.remove(ids["<|end|>"])
        types[ids["<|end|>"]] = TokenType.USER_DEFINED
    if ids.keys() >= {"<|tool_response>", "</s>"}:
        ends.remove(ids["</s>"])
        types[ids["</s>"]] = TokenType.NORMAL
    return frozenset(ends), types


def read_vocabulary_and_end_tokens(metadata: Metadata) -> tuple[Vocabulary | None, frozenset[int]]:
    tokens = metadata.strings("tokenizer.ggml.tokens")
    if not tokens:
        return None, frozenset()
    model = metadata.text("tokenizer.ggml.model")
    types = metadata.numbers("tokenizer.ggml.token_type", len(tokens), TokenType.NORMAL)
    eos = _token_id(metadata, "eos", len(tokens), 2 if model == "llama" else None)
    ends, overrides = _special_tokens(metadata, tokens, eos)
    add_bos = "tokenizer.ggml.add_bos_token"  # Ignored for Gemma 4, whose early files wrongly set it to false.
    template_tokens = ((name, _token_id(metadata, key, len(tokens))) for name, key in _GGUF_NAMES.items())
    vocabulary = Vocabulary(
        model=model,
        tokens=tokens,
        types=[overrides.get(token, kind) for token, kind in enumerate(types)],
        scores=metadata.numbers("tokenizer.ggml.scores", len(tokens), 0.0),
        merges=metadata.strings("tokenizer.ggml.merges"),
        pre_tokenizer=metadata.text("tokenizer.ggml.pre", "") or None,
        normalizer=metadata.text(NORMALIZER_KEY, "") or None,
        bos=_token_id(metadata, "bos", len(tokens), 1 if model == "llama" else None),
        eos=eos,
        add_bos=metadata.flag(add_bos) if add_bos in metadata and model != "gemma4" else None,
        add_eos=metadata.flag("tokenizer.ggml.add_eos_token", False),
        add_space_prefix=metadata.flag("tokenizer.ggml.add_space_prefix", True),
        specials_eat_spaces=bool(re.search("phi-?3", metadata.text("general.name", "").lower())),
        chat_template=metadata.text("tokenizer.chat_template", "") or None,
        tool_template=metadata.text("tokenizer.chat_template.tool_use", "") or None,
        template_tokens=tuple((name, token) for name, token in template_tokens if token is not None),
        suppressed=metadata.ids("tokenizer.ggml.suppress_tokens", len(tokens)),
    )
    return vocabulary, ends.union(metadata.ids(END_TOKENS_KEY, len(tokens)))


def difference(first: Checkpoint, second: Checkpoint) -> str | None:
    """Describe how two vocabularies differ, or return None. Unused tokens are ignored: padding varies in a family."""
    sizes = f"{first.config.vocab_size:,} tokens against {second.config.vocab_size:,}"
    a, b = first.vocabulary, second.vocabulary
    if a is None or b is None:
        return None if first.config.vocab_size == second.config.vocab_size else sizes
    common = min(len(a.tokens), len(b.tokens))
    if any(kind != TokenType.UNUSED for kind in (*a.types[common:], *b.types[common:])):
        return sizes
    for token in range(common):
        if a.tokens[token] != b.tokens[token] and TokenType.UNUSED not in (a.types[token], b.types[token]):
            return f"token {token} is {a.tokens[token][:40]!r} against {b.tokens[token][:40]!r}"
    return None
