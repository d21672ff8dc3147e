"""Where llama.cpp only approximates a tokenizer, the ids are those of the publisher's tokenizer.json."""

import unicodedata

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from metal_decode.errors import ModelError
from tests.recorded import words
from tests.tokenizer.test_tokenizers import tokenizer_of

_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_ENDING, _SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
PATTERNS = {
    "tekken": [rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*{_SPACES}"],
    "gpt-4o": [
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}?|\p{{N}}{{1,3}}|"
        rf"{_SIGNS}[\r\n/]*{_SPACES}"
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"[!\"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"
        r" ?[\p{P}\p{S}]+[\r\n]*" + _SPACES,
    ],
    "qwen2": [rf"{_ENDING}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*{_SPACES}"],
    "qwen35": [rf"{_ENDING}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*{_SPACES}"],
}
TEXT = words.TEXT.replace("<|channel|>", "").replace("<|end|>", "")


@pytest.mark.parametrize("name", words.AS_PUBLISHED)
def test_hard_text_gets_the_publishers_ids(tmp_path, name):
    ours, family = tokenizer_of(words.write(name, tmp_path / "vocab.gguf")), words.AS_PUBLISHED[name]
    ids = {text: token for token, text in enumerate(ours.vocabulary.tokens)}
    merges = [tuple(merge.split(" ")) for merge in ours.vocabulary.merges]
    theirs = Tokenizer(models.BPE(ids, merges, ignore_merges=family == "tekken"))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[family]]
    theirs.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    if family.startswith("qwen"):
        theirs.normalizer = normalizers.NFC()
    assert unicodedata.normalize("NFC", TEXT) != TEXT
    assert ours.encode(TEXT, add_bos=False) == theirs.encode(TEXT).ids


def test_a_missing_pre_tokenizer_is_told_from_a_known_vocabulary_or_refused(tmp_path):
    named = tokenizer_of(path := words.write("llama-bpe", tmp_path / "vocab.gguf"))
    with pytest.raises(ModelError, match="names no pre-tokenizer"):
        tokenizer_of(path, pre_tokenizer=None)
    tokens = [*named.vocabulary.tokens[:-2], "<|begin_of_text|>", "<|start_header_id|>"]
    assert tokenizer_of(path, pre_tokenizer=None, tokens=tokens).encode(TEXT) == named.encode(TEXT)


def test_granites_vocabulary_is_split_as_ibm_splits_it_though_llama_cpp_names_it_refact(tmp_path):
    path, text = words.write("refact", tmp_path / "vocab.gguf"), "a  1"
    tokens = [*tokenizer_of(path).vocabulary.tokens[:-1], "<|start_of_role|>"]
    theirs = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(text)
    granite, refact = (tokenizer_of(path, tokens=each, merges=["Ġ Ġ"]) for each in (tokens, [*tokens[:-1], "other"]))
    assert [word for word, _ in theirs] == ["a", "Ġ", "Ġ1"]
    assert [tokens[token] for token in granite.encode(text, add_bos=False)] == ["a", "Ġ", "Ġ", "1"]
    assert [tokens[token] for token in refact.encode(text, add_bos=False)] == ["a", "ĠĠ", "1"]
