"""What the property tests and the fuzzer both ask of any bytes."""

from metal_decode import formats
from metal_decode.errors import Error
from metal_decode.formats import zeros
from metal_decode.tokenizer import Tokenizer


def _read_model(path):
    checkpoint = formats.read_checkpoint(path)
    checkpoint.require_readable()
    zeros.require_downloaded(checkpoint)
    for tensor in checkpoint.tensors.values():
        assert tensor.dequantize().shape == tensor.shape


def _read_words(path):
    Tokenizer(formats.read_vocabulary(path)).encode("ab a")


def read_or_refuse(path, content):
    path.unlink(missing_ok=True)  # The last model may still have it mapped.
    path.write_bytes(content)
    for read in (_read_model, _read_words):
        try:
            read(path)
        except Error as error:
            assert "; " in str(error)
