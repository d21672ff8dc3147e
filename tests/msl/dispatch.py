"""One kernel dispatch, in both scheduling orders."""

import os
import re
import struct
import subprocess
from collections import Counter
from contextlib import contextmanager
from functools import cache

import mlx.core as mx
import numpy as np

from tests.msl.compiler import Fault, build, runner

_OPTIONS = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:symbolize=0"}
_counts = []
FLUSHES_SUBNORMAL_HALVES = False  # Metal allows a GPU to read a subnormal half as zero.


@contextmanager
def counting_loads():
    """Yields the bytes that all threads have loaded, by the name of the input."""
    _counts.append(Counter())
    try:
        yield _counts[-1]
    finally:
        _counts.pop()


@cache
def _buffer_names(source):
    return re.findall(r"\b(\w+) \[\[buffer", source)


def dispatch(name, source, grid, threadgroup, inputs, outputs):
    """`inputs` are arrays, and `outputs` are (shape, dtype) pairs."""
    library = build(name, source, counting=bool(_counts))
    data = [np.array(array).tobytes() for array in inputs]
    blanks = [np.empty(shape, str(dtype).rpartition(".")[2]) for shape, dtype in outputs]
    numbers = [*grid, *threadgroup, len(data), len(blanks), *map(len, data), *(blank.nbytes for blank in blanks)]
    # 0xFF is a valid byte, so an output of bytes starts with another value in the second run, and then the runs differ.
    numbers += [0 if blank.itemsize == 1 else 0xFF for blank in blanks]
    job = b"".join([struct.pack(f"<{len(numbers)}Q", *numbers), *data])
    command = [runner(), library, *(["flush"] if FLUSHES_SUBNORMAL_HALVES else [])]
    finished = subprocess.run(command, input=job, capture_output=True, env=os.environ | _OPTIONS)
    if finished.returncode:
        raise Fault(finished.stderr.decode()[:2000])
    half = len(finished.stdout) // 2
    results = finished.stdout[:half], finished.stdout[half:]
    if results[0] != results[1]:
        raise Fault("the result depends on the order in which threads run, or an output byte was never written")
    arrays, at, names = [], 0, _buffer_names(source)
    for blank, output in zip(blanks, names[len(inputs) :], strict=True):
        values = np.frombuffer(results[0], blank.dtype, blank.size, at)
        # An output named scratch_* may keep unwritten elements. They are NaNs, so a kernel that reads one shows it.
        unwritten = (values.view(np.uint8).reshape(blank.size, -1) == 0xFF).all(axis=1)
        if unwritten.any() and blank.itemsize > 1 and not output.startswith("scratch_"):
            raise Fault("an output element was never written, or came from uninitialised threadgroup memory")
        arrays.append(mx.array(values.reshape(blank.shape)))
        at += blank.nbytes
    for counts in _counts:
        counts.update(dict(zip(names, np.frombuffer(results[0], np.uint64, offset=at).tolist(), strict=False)))
    return arrays
