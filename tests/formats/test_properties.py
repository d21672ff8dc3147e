"""Any damage to a header gives a model or our own error: no other exception, and no large allocation."""

import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metal_decode import formats
from metal_decode.errors import Error, ModelError
from metal_decode.text.tokenizer import Tokenizer
from tests.models import TINY, write_gguf, write_llama2c
from tests.support import data_file


@pytest.fixture(scope="module", params=["gguf", "llama2.c", "tokenizer.bin"])
def sample(request, tmp_path_factory):
    """A scratch path, a valid file's bytes, and the length of its header."""
    path = tmp_path_factory.mktemp("damaged") / "model"
    if request.param == "tokenizer.bin":
        content = data_file("llama2c/tok512.bin").read_bytes()
        return path, content, len(content)
    write = write_gguf if request.param == "gguf" else write_llama2c
    content = write(path, replace(TINY, layers=1)).read_bytes()
    return path, content, len(content) - sum(t.data.size for t in formats.read_checkpoint(path).tensors.values())


def survive(path, content):
    path.unlink(missing_ok=True)  # The last model may still have it mapped.
    path.write_bytes(content)
    tracemalloc.start()
    try:
        for read in (_read_model, _read_words):
            try:
                read(path)
            except Error as error:
                assert "; " in str(error)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def _read_model(path):
    checkpoint = formats.read_checkpoint(path)
    checkpoint.require_readable()
    checkpoint.zeroed_part()
    for tensor in checkpoint.tensors.values():
        assert tensor.dequantize().shape == tensor.shape


def _read_words(path):
    Tokenizer(formats.read_vocabulary(path)).encode("the fox")


@given(data=st.data())
def test_changed_header_bytes(sample, data):
    path, content, header_bytes = sample
    damaged = bytearray(content)
    # The counts and the tensor table lie at the two ends, and the vocabulary between them.
    ends = st.integers(0, min(600, header_bytes - 1)) | st.integers(max(0, header_bytes - 800), header_bytes - 1)
    for at in data.draw(st.lists(ends | st.integers(0, header_bytes - 1), min_size=1, max_size=3)):
        damaged[at] = data.draw(st.integers(0, 255))
    survive(path, damaged)


@given(data=st.data())
def test_truncation(sample, data):
    path, content, header_bytes = sample
    length = data.draw(st.integers(1, header_bytes - 1) | st.integers(1, len(content) - 1))
    survive(path, content[:length])
    if header_bytes < len(content):
        with pytest.raises(ModelError, match=f"truncated: {length:,} bytes found"):
            formats.read_checkpoint(path)
