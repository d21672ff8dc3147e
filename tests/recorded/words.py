"""A hard text, vocabularies that show where it is cut, and digests of llama-tokenize's ids.

After changing any of them, record again, with llama.cpp's tools on the PATH:  python -m tests.recorded.words
"""

import hashlib
import json
import random
import tempfile
from pathlib import Path

import gguf
from gguf.vocab import bytes_to_unicode

from metal_decode.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tests.support import run_tool

RECORDED = Path(__file__).with_name("words.json")
# llama.cpp departs from the publishers of these, so tests/tokenizer/test_publishers_ids.py has their expected ids.
AS_PUBLISHED = {
    name: names.split()[0]
    for names in (
        "tekken",
        "gpt-4o llama4 kanana2 minimax-m2",
        "deepseek-v3 hunyuan-dense joyai-llm",
        "qwen2 deepseek-r1-qwen",
        "qwen35",
    )
    for name in names.split()
}
NAMES = [*(name for name in PRE_TOKENIZERS if name not in AS_PUBLISHED), "gemma4", "gemma3"]
_BITS = [
    *("the", "The", "HTTP", "camelCase", "HTMLParser", "it's", "HE'LL", "we've", "I'M", "'d", "don\u2019t", "a", "Z"),
    *("1", "12", "1234", "1234567", "3.14", "\u0663\u0664", "\u00b2", "\u2167", "\uff15"),
    *(" ", " ", " ", " ", "  ", "     ", " " * 21, "\t", "\n", "\n\n", "\n\n\n\n\n", "\r\n", " \n", "\u00a0", "\u3000"),
    *(
        "!",
        "?!",
        "...",
        "/",
        "//\n/",
        "+=",
        "$",
        "~",
        "`",
        "^",
        "|",
        "(",
        ")",
        "_",
        "#",
        "<",
        "@x",
        '"',
        ".\n",
        "\\",
        "{",
    ),
    *(
        "caf\u00e9",
        "cafe\u0301",
        "\u00c9T\u00c9",
        "\u01c5",
        "\u041f\u0440\u0438\u0432\u0435\u0442",
        "\u03a9\u03bc",
        "\u0561\u0531",
    ),
    *(
        "\u4f60\u597d",
        "\u3072\u3089\u30ab\u30bf",
        "\ud55c\uad6d",
        "\u0928\u092e\u0938\u094d\u0924\u0947",
        "\u0e19\u0e49\u0e33",
    ),
    *("\u0645\u0631\u062d\u0628\u0627", "\u3002", "\uff0c", "\u2026", "\u201c", "\u20ac", "\u2192", "\u2581", "\u200d"),
    *("\U0001f600", "\u2764\ufe0f", "\U0001d400", "<|end|>", "<|channel|>"),
]
TEXT = "".join(random.Random(0).choices(_BITS, k=6000)) + "  "


def _merges(symbols):
    """Any two neighbours merge, and some triples, in a random order: a cut too few or too many changes the ids."""
    pairs = sorted({(symbols[at], symbols[at + 1]) for at in range(len(symbols) - 1)})
    triples = sorted({(symbols[at] + symbols[at + 1], symbols[at + 2]) for at in range(0, len(symbols) - 2, 7)})
    for each in (pairs, triples):
        random.Random(0).shuffle(each)
    return pairs + triples


def write(name, path):
    is_gemma, spelled = name.startswith("gemma"), bytes_to_unicode()
    if is_gemma:
        symbols = [
            each for each in TEXT.replace(" ", "\u2581") if each not in "\u597d\U0001f600"
        ]  # These fall to bytes.
        first, whole = [f"<0x{byte:02X}>" for byte in range(256)], (["\n" * 5] if name == "gemma4" else [])
    else:
        symbols, first, whole = (
            [spelled[byte] for byte in TEXT.encode()],
            list(spelled.values()),
            ["\u0120HTTP", "camel"],
        )
    merges = _merges(symbols)
    tokens = list(dict.fromkeys([*first, *symbols, *map("".join, merges), *whole]))
    kinds = [6 if is_gemma and index < 256 else 1 for index in range(len(tokens))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model({"gemma3": "llama", "gemma4": "gemma4"}.get(name, "gpt2"))
    writer.add_tokenizer_pre("default" if is_gemma else name)
    writer.add_token_list([*tokens, "<bos>", "<|end|>", "<|channel|>"])
    writer.add_token_types([*kinds, 3, 3, 3])
    writer.add_bos_token_id(len(tokens))
    writer.add_eos_token_id(len(tokens) + 1)
    if name == "gemma3":
        writer.add_token_scores([-float(index) for index in range(len(tokens) + 3)])
        writer.add_add_space_prefix(False)
    else:
        writer.add_token_merges([" ".join(merge) for merge in merges])
    if name == "gemma4":
        writer.add_add_bos_token(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def llama_cpp_ids(path, text, folder, *options):
    (folder / "text").write_bytes(text.encode())
    return json.loads(run_tool("llama-tokenize", "-m", path, "-f", folder / "text", "--ids", "--no-escape", *options))


def digest(ids):
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:12]


def compute(folder):
    return {
        name: digest(llama_cpp_ids(write(name, folder / "v.gguf"), TEXT, folder, "--no-parse-special"))
        for name in NAMES
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        RECORDED.write_text(json.dumps(compute(Path(scratch)), indent=0) + "\n")
