"""Byte-level BPE, which GGUF calls `gpt2`, with the pre-tokenizer that the file names."""

import logging
from dataclasses import dataclass

from gguf.vocab import bytes_to_unicode
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from metal_decode.errors import ModelError
from metal_decode.formats.checkpoint import Vocabulary

_log = logging.getLogger(__name__)

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_NEWER_WORDS = (
    r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class _PreTokenizer:
    patterns: tuple[str, ...]  # Each one splits the pieces that the one before it left.
    whole_words: bool = False  # A word that is a token skips the merges.
    adds_bos: bool = False


# By llama.cpp's names. "default" is what it applies to a file that names none.
_PRE_TOKENIZERS = {
    "default": _PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", _GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")),
    **dict.fromkeys(("gpt-2", "phi-2"), _PreTokenizer((_GPT2_WORDS,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _PreTokenizer((r"\p{N}", _GPT2_WORDS))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer((_NEWER_WORDS.replace("DIGITS", r"\p{N}"),))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3"),
        _PreTokenizer((_NEWER_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), whole_words=True, adds_bos=True),
    ),
}
_BYTE_OF = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
_HARD_TEXT = "Hello, world! HE'LL pay $1234567 (it's 3.5%)... x+=2;\r\n\n    café\t你好 😀 #tag end"


def _splitter(pre: _PreTokenizer) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def name_of(theirs: pre_tokenizers.PreTokenizer | None, whole_words: bool) -> str | None:
    """llama.cpp's name for a Hugging Face pre-tokenizer, told by how it splits."""
    pieces = theirs and theirs.pre_tokenize_str(_HARD_TEXT)
    for name, pre in _PRE_TOKENIZERS.items():
        if pre.whole_words == whole_words and _splitter(pre).pre_tokenize_str(_HARD_TEXT) == pieces:
            return name
    return None


class ByteLevel:
    adds_space = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = vocabulary.tokens
        if vocabulary.pre_tokenizer is None:
            _log.warning(
                "The model names no pre-tokenizer, so text is split by llama.cpp's default, which may not be how it "
                "was trained. Convert it again with a current llama.cpp."
            )
        pre = _PRE_TOKENIZERS.get(name := vocabulary.pre_tokenizer or "default")
        if pre is None:
            raise ModelError(
                f"the pre-tokenizer {name[:40]} is not supported (these are: "
                f"{', '.join(_PRE_TOKENIZERS)}); give ids with -T"
            )
        self.adds_bos = pre.adds_bos
        ids = {text: token for token, text in enumerate(vocabulary.tokens)}
        pairs = (merge.partition(" ")[::2] for merge in vocabulary.merges)
        merges = [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]
        if not merges:
            raise ModelError("the model's BPE vocabulary has no merges; convert it again, or give ids with -T")
        self._tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre.whole_words))
        self._tokenizer.pre_tokenizer = _splitter(pre)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def piece(self, token: int) -> bytes:
        return b"".join(_BYTE_OF.get(character) or character.encode() for character in self._tokens[token])
