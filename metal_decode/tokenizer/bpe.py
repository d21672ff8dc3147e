"""Byte-level BPE, which GGUF calls `gpt2`, with the pre-tokenizer that the file names."""

from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from metal_decode.errors import ModelError
from metal_decode.formats.checkpoint import Vocabulary
from metal_decode.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, inferred_name, publishers_name

_BYTE_OF = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
_SAMPLE_TEXT = (
    "Hello, world! HE'LL pay $1234567 (it's 3.5%)... x+=2;\r\n\n    café\t你好 😀 #tag cafe\u0301s camelCase a/\n/b end"
)


def _splitter(pre: PreTokenizer) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def name_of(hf_pre_tokenizer: pre_tokenizers.PreTokenizer | None, ignore_merges: bool) -> str | None:
    """Find llama.cpp's name for a Hugging Face pre-tokenizer, by comparing how they split a sample text."""
    expected = hf_pre_tokenizer and hf_pre_tokenizer.pre_tokenize_str(_SAMPLE_TEXT)
    for name, pre in PRE_TOKENIZERS.items():
        if pre.ignore_merges == ignore_merges and _splitter(pre).pre_tokenize_str(_SAMPLE_TEXT) == expected:
            return name
    return None


def bpe(vocabulary: Vocabulary, **options: bool) -> Tokenizer:
    """Build the BPE model without the control tokens, so that merging plain text can never produce one."""
    ids = {text: token for token, text in enumerate(vocabulary.tokens) if vocabulary.types[token] != TokenType.CONTROL}
    # A merge is "left right", where the left token may itself be a space.
    pairs = ((merge[:1] + a, b) for merge in vocabulary.merges for a, _, b in [merge[1:].partition(" ")])
    merges = [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]
    if not merges:
        raise ModelError("the model's BPE vocabulary has no merges; convert it again, or give ids with -T")
    return Tokenizer(models.BPE(ids, merges, **options))


class BpeTokenizer:
    adds_space = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = vocabulary.tokens
        if not (name := vocabulary.pre_tokenizer or inferred_name(vocabulary.tokens)):
            raise ModelError(
                "the GGUF names no pre-tokenizer, and its vocabulary is not one that we know; "
                "convert the model again with a current llama.cpp, or give ids with -T"
            )
        if not (pre := PRE_TOKENIZERS.get(publishers_name(name, vocabulary.tokens))):
            raise ModelError(f"the pre-tokenizer {name[:40]} is not supported; give ids with -T")
        self.adds_bos, self.normalizer = pre.adds_bos, pre.normalizer
        self._tokenizer = bpe(vocabulary, ignore_merges=pre.ignore_merges)
        self._tokenizer.pre_tokenizer = _splitter(pre)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def piece(self, token: int) -> bytes:
        return b"".join(_BYTE_OF.get(character) or character.encode() for character in self._tokens[token])
