"""Any damage to a header gives a model or our own error: no other exception, and no large allocation."""

import struct
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metal_decode import formats
from metal_decode.errors import ModelError
from tests.formats.reading import read_or_refuse
from tests.models import TINY, TOKENS, write_gguf, write_llama2c


@pytest.fixture(scope="module", params=["gguf", "llama2.c", "tokenizer.bin"])
def sample(request, tmp_path_factory):
    """A scratch path, a valid file's bytes, and the length of its header."""
    path = tmp_path_factory.mktemp("damaged") / "model"
    if request.param == "tokenizer.bin":
        content = bytes(4) + b"".join(struct.pack("<fi", 0, len(text.encode())) + text.encode() for text in TOKENS)
        return path, content, len(content)
    write = write_gguf if request.param == "gguf" else write_llama2c
    content = write(path, replace(TINY, layers=1)).read_bytes()
    return path, content, len(content) - sum(t.data.size for t in formats.read_checkpoint(path).tensors.values())


def survive(path, content):
    tracemalloc.start()
    try:
        read_or_refuse(path, content)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@given(data=st.data())
def test_changed_header_bytes(sample, data):
    path, content, header_bytes = sample
    damaged = bytearray(content)
    # The counts and the tensor table lie at the two ends, and the vocabulary between them.
    ends = st.integers(0, min(600, header_bytes - 1)) | st.integers(max(0, header_bytes - 800), header_bytes - 1)
    for at in data.draw(st.lists(ends | st.integers(0, header_bytes - 1), min_size=1, max_size=3)):
        damaged[at] = data.draw(st.integers(0, 255))
    survive(path, damaged)


@pytest.mark.slow
@given(data=st.data())
def test_truncation(sample, data):
    path, content, header_bytes = sample
    length = data.draw(st.integers(1, header_bytes - 1) | st.integers(1, len(content) - 1))
    survive(path, content[:length])
    if header_bytes < len(content):
        with pytest.raises(ModelError, match=f"truncated: {length:,} bytes found"):
            formats.read_checkpoint(path)
