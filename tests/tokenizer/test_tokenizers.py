import json
import re
import subprocess
from dataclasses import replace

import pytest

from metal_decode import formats, hub
from metal_decode.chat.template import ChatTemplate
from metal_decode.errors import InputError, ModelError
from metal_decode.tokenizer import Tokenizer
from metal_decode.tokenizer.detokenizer import Detokenizer
from metal_decode.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tests.models import TINY, TOKENS, write_gguf
from tests.recorded import words
from tests.recorded.words import llama_cpp_ids
from tests.support import cli_json, data_file, tool


def tokenizer_of(path, **changes):
    return Tokenizer(replace(formats.read_vocabulary(path), **changes))


def vector_texts(path):
    return path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3", "starcoder"])
def test_llama_cpps_vectors_pass(name):
    path = data_file(f"vocab/ggml-vocab-{name}.gguf")
    tokenizer, texts = tokenizer_of(path), vector_texts(path)
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_bos=False, special=False) for text in texts] == expected
    for text, tokens in zip(texts, expected, strict=True):
        stream = Detokenizer(tokenizer, starts_text=True)
        assert "".join(map(stream.push, tokens)) + stream.finish() == text


@pytest.mark.parametrize("name", words.NAMES)
def test_each_tokenizer_gives_llama_cpps_ids_on_hard_text_and_the_text_back(tmp_path, name):
    tokenizer = tokenizer_of(words.write(name, tmp_path / "vocab.gguf"))
    tokens, stream = tokenizer.encode(words.TEXT, special=False), Detokenizer(tokenizer, starts_text=True)
    assert words.digest(tokens) == json.loads(words.RECORDED.read_text())[name]
    expected = words.TEXT.replace("▁", " ") if name.startswith("gemma") else words.TEXT
    assert "".join(map(stream.push, tokens)) + stream.finish() == expected


def test_the_hard_text_tells_the_pre_tokenizers_apart():
    recorded = json.loads(words.RECORDED.read_text())
    names = recorded.keys() & PRE_TOKENIZERS.keys()
    assert len({recorded[name] for name in names}) == len({PRE_TOKENIZERS[name] for name in names})


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", ["openchat", "phi-3"])
def test_special_tokens_and_the_space_after_them_match_llama_cpp(openchat_header, tmp_path, name, special):
    path = openchat_header if name == "openchat" else data_file("vocab/ggml-vocab-phi-3.gguf")
    text = "<s>Hi<|end_of_turn|>there <|end_of_turn|> you<|user|>\n  a<|end|> b </s><unk>c"
    expected = llama_cpp_ids(path, text, tmp_path, *(["--no-parse-special"] if not special else []))
    assert cli_json("tokenize", path, text, *(["--no-special"] if not special else [])) == expected


def test_openchats_header_gives_the_published_ids():
    tokenizer = tokenizer_of(data_file("openchat/header.gguf"))
    assert tokenizer.encode("The capital of France is") == [1, 415, 5565, 302, 4843, 349]
    assert tokenizer.encode("def fibonacci(n):\n") == [1, 801, 16182, 266, 28127, 28732, 28711, 1329, 13]
    conversation = json.loads(data_file("openchat/conversations.json").read_text())[0]
    text = "".join(f"GPT4 {m['role'].title()}: {m['content']}<|end_of_turn|>" for m in conversation["items"])
    assert tokenizer.encode(text) == conversation["ids"]


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}"], ids=["adds BOS", "does not"])
def test_a_chat_prompt_has_one_bos(template):
    tokenizer = tokenizer_of(data_file("openchat/header.gguf"), **({"chat_template": template} if template else {}))
    tokens = ChatTemplate(tokenizer, 8192).render([{"role": "user", "content": "Hello"}]).tokens
    assert (tokens[0], tokens.count(1)) == (1, 1)
    assert (32000 in tokens) == (template is None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "error", "named"),
    [
        ("novel-v9", ModelError, "only a name that we do not know, novel-v9"),
        ("{{ messages.__class__.__mro__ }}", ModelError, "unsafe"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", ModelError, "limit of 3 s"),
        ("{{ 9 ** (9 ** (messages | length + 11)) }}", ModelError, "limit of"),
        ("{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", ModelError, "limit of 16,777,216 characters"),
        (
            "{% set s = namespace(v='x') %}{% for a in range(31) %}{% set s.v = s.v ~ s.v %}{% endfor %}",
            ModelError,
            "limit of",
        ),
        ("{% if %}", ModelError, "template failed"),
        ("{{ raise_exception('no system role') }}", InputError, "no system role"),
    ],
)
def test_a_template_runs_in_a_sandbox_and_fails_in_one_line(tiny, template, error, named):
    with pytest.raises(error, match=named):
        ChatTemplate(tokenizer_of(tiny, chat_template=template), 64).render([{"role": "user", "content": "hi"}])
    working = tokenizer_of(tiny, chat_template="{{ messages[0].content }}")
    assert ChatTemplate(working, 64).render([{"role": "user", "content": "été\n"}]).text == "été\n"


def streamed(tiny, pieces, stops=()):
    stream, texts = Detokenizer(tokenizer_of(tiny), stops), []
    for piece in pieces.split():
        if not stream.stopped:
            texts.append(stream.push(TOKENS.index(piece)))
    return [*texts, stream.finish()]


@pytest.mark.parametrize(
    ("pieces", "stops", "expected"),
    [
        ("<0xE7> <0xA7> <0x81>", (), ["", "", "私", ""]),
        ("<0xF0> <0x9F> ▁the", (), ["", "", "\ufffd the", ""]),
        ("a <0xF0> <0x9F>", (), ["a", "", "", "\ufffd"]),
        ("a <|end_of_turn|> b", (), ["a", "", "b", ""]),
        ("a th e n", ("he",), ["a", "t", "", ""]),
        ("a th a", ("he",), ["a", "t", "ha", ""]),
        ("a th", ("he",), ["a", "t", "h"]),
    ],
)
def test_the_stream_gives_whole_characters_and_nothing_of_a_stop_string(tiny, pieces, stops, expected):
    assert streamed(tiny, pieces, stops) == expected


# A vocabulary's extra tokens, and those that end nothing.
END_CASES = {
    "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <end_of_turn> <|endoftext|> <|end_of_text|> <EOT> _<EOT> [EOT] [EOS]": "",
    "<end_of_utterance> <eos> <turn|> <|fim_pad|> <|repo_name|> <|file_sep|> <PRE> <|other|>": "<PRE> <|other|>",
    "<\uff5cend▁of▁sentence\uff5c> <PAD> <reponame>": "",
    "<|return|> <|call|> <|end|>": "<|end|>",
    "<|flush|> <|calls|> <|end|>": "<|end|>",
    "<|tool_response> <eos>": "</s>",
}


def with_tokens(path, texts):
    tokens = TOKENS + texts.split()
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": len(TOKENS) - 1}
    return write_gguf(path, replace(TINY, vocab_size=len(tokens)), keys=keys), tokens


@pytest.mark.parametrize("texts", END_CASES)
def test_end_tokens_are_known_by_their_text(tmp_path, texts):
    path, tokens = with_tokens(tmp_path / "m.gguf", texts)
    expected = {"</s>", TOKENS[-1], *texts.split()} - set(END_CASES[texts].split())
    assert {tokens[token] for token in hub.describe(path).end_tokens} == expected


def test_llama_cpp_finds_the_same_end_and_control_tokens(tmp_path):
    for index, texts in enumerate(END_CASES):
        path, _ = with_tokens(tmp_path / f"{index}.gguf", texts)
        log = subprocess.run([tool("llama-tokenize"), "-m", path, "-p", "a"], capture_output=True, text=True).stderr
        assert hub.describe(path).end_tokens == set(map(int, re.findall(r"EOG token += (\d+)", log)))
        text = "a" + "b".join(texts.split())
        assert tokenizer_of(path).encode(text) == llama_cpp_ids(path, text, tmp_path)
