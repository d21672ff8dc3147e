"""The pre-tokenizers of byte-level BPE, under llama.cpp's names: the patterns that split a text into words.

The patterns are llama.cpp's, except where llama.cpp only approximates the publisher's tokenizer.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Applied in order, each to the output of the previous one.
    ignore_merges: bool = False  # A word that is in the vocabulary becomes that token, without any merges.
    adds_bos: bool = False
    normalizer: str = "none"  # A GGUF does not record the Unicode normalization that the publisher applies.


_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SYMBOLS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_BLOOM = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c})]+"
_HAN_AND_KANA = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+"
_EASTERN = r"[[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]&&\S]+"
# The letters that have case, except those that DeepSeek's list lacks.
_CASED = (
    r"[[\p{Lu}\p{Ll}\p{Lt}\x{295}]&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}"
    r"\x{a790}-\x{ab6f}\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df96}]]"
)
_DEEPSEEK_SYMBOLS = r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3001}\x{3002}]+"
_DEEPSEEK_3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
_JAIS_SPACES = "|".join([r"\s*[\r\n]+", *(rf"\s{{{1 << n}}}(?!\S)" for n in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s"])


def _words(digits: str, letters: str = r"\p{L}+", symbols: str = _SYMBOLS + r"[\r\n]*", spaces: str = _SPACES) -> str:
    """Build GPT-4's pattern, or a variation of it."""
    return "|".join([_CONTRACTION, _LEAD + letters, digits, symbols, spaces])


def _by_case(digits: str, suffix: str = "") -> str:
    """Build a pattern in which a capital starts a word. Combining marks and caseless letters count as both cases."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = (f"{_LEAD}{upper}{first}{lower}{second}{suffix}" for first, second in ("*+", "+*"))
    return "|".join([*words, digits, _SYMBOLS + r"[\r\n/]*", _SPACES])


_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_words(_DIGIT),), normalizer="NFC"),
    "kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2": PreTokenizer((_words(_DIGIT),)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2": PreTokenizer(
        (_words(_THREE_DIGITS),), ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe glm4": PreTokenizer((_words(_THREE_DIGITS),)),
    "qwen35": PreTokenizer((_words(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),), normalizer="NFC"),
    "tekken": PreTokenizer((_by_case(_DIGIT),), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer((_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-llm": PreTokenizer((r"[\r\n]", rf"\s?{_CASED}+", _DEEPSEEK_SYMBOLS, r"\s+\z", _EASTERN, r"\p{N}+")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_3)),
    "falcon": PreTokenizer((r"[\p{P}\$\+<=>\^~\|`]+", _GPT2, "[0-9][0-9][0-9]")),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_words(_DIGIT),)),
    "seed-coder": PreTokenizer((_words(_DIGIT, symbols=_SYMBOLS),)),
    "jais-2": PreTokenizer((_words(_THREE_DIGITS, spaces=_JAIS_SPACES),)),
    "exaone-moe": PreTokenizer((_words(_DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", _SYMBOLS + r"[\r\n/]?"),)),
}
PRE_TOKENIZERS = {name: pre for names, pre in _BY_NAMES.items() for name in names.split()}

# Old GGUFs do not name their pre-tokenizer. We recognize each of these vocabularies by one (id, text) pair.
_DEEPSEEK_BOS = "<\uff5cbegin▁of▁sentence\uff5c>"
_BY_TOKEN_ID = {
    "qwen2": (151643, "<|endoftext|>"),
    "gpt-2": (50256, "<|endoftext|>"),
    "starcoder": (1, "<fim_prefix>"),
    "deepseek-coder": (32013, _DEEPSEEK_BOS),
    "deepseek-llm": (100000, _DEEPSEEK_BOS),
}


def inferred_name(tokens: Sequence[str]) -> str | None:
    """The pre-tokenizer of a well-known vocabulary, for a GGUF that names none."""
    if "<|begin_of_text|>" in tokens and "<|start_header_id|>" in tokens:
        return "llama-bpe"
    return next((name for name, (at, text) in _BY_TOKEN_ID.items() if at < len(tokens) and tokens[at] == text), None)


def publishers_name(name: str, tokens: Sequence[str]) -> str:
    """llama.cpp's converter takes Granite 3's tokenizer for Refact's, which also splits white space from digits."""
    return "gpt-2" if name == "refact" and "<|start_of_role|>" in tokens else name
