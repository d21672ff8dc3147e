"""Coverage-guided fuzzing of a parser. It needs atheris:  python -m tests.formats.fuzz gguf|llama2.c SECONDS"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import atheris

from tests.formats.reading import read_or_refuse
from tests.models import TINY, write_gguf, write_llama2c

kind, seconds = sys.argv[1:]
config = replace(
    TINY, hidden_size=4, intermediate_size=2, layers=1, heads=2, kv_heads=1, head_dim=2, vocab_size=5, context_length=2
)

with tempfile.TemporaryDirectory() as scratch:
    corpus, path = Path(scratch, "corpus"), Path(scratch, "model")
    corpus.mkdir()
    if kind == "gguf":
        words = {
            "tokenizer.ggml.tokens": ["<unk>", "<s>", "a", "b", "ab"],
            "tokenizer.ggml.token_type": [2, 3, 1, 1, 1],
        }
        write_gguf(corpus / "spm", config, keys=words | {"llama.rope.scaling.factor": 2.0, "split.count": 1})
        bpe = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.merges": ["a b"]}
        write_gguf(corpus / "bpe", replace(config, architecture="qwen3"), keys=words | bpe)
    else:
        write_llama2c(corpus / "shared", config)
        write_llama2c(corpus / "separate", config, shared_classifier=False)
        (corpus / "tokenizer").write_bytes(bytes(4) + b"".join(bytes(4) + b"\1\0\0\0" + bytes([c]) for c in b"xyz ab"))

    limits = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=1024", f"-artifact_prefix={Path.cwd()}/"]
    atheris.instrument_all()  # Its import hook does not see through an editable install.
    atheris.Setup([sys.argv[0], str(corpus), *limits], partial(read_or_refuse, path))
    atheris.Fuzz()
