"""Detect an unfinished download by its runs of zeros, without refusing a model that has zeros on purpose.

A downloader may reserve the whole file, and fill it from the start or in several parts. The zeros that it leaves start
and end anywhere. A merged model zeroes whole matrices, and a padded one whole rows or the last columns.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise, takewhile
from operator import itemgetter

import numpy as np
from gguf import TokenType

from metal_decode.errors import ModelError
from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.formats.tensor_map import embedding_tables

_MIN_RUN_BYTES = 256  # Trained weights can have a few zero bytes in a row, but not so many.
_PROBE_STRIDE = 1 << 20
_MIN_GAP_BYTES = 1 << 16
_MAX_PADDING = 1 / 16  # As a fraction of a matrix's rows.
_ZEROED_BY_MERGES = ("attn_output.weight", "ffn_down.weight", "ffn_down_exps.weight")


def _count_zeros(tensor: Tensor, at: int, backwards: bool = False) -> int:
    """The length of the run of zero bytes that starts at the offset `at`, or that ends there if `backwards`."""
    count, step, limit = 0, _MIN_RUN_BYTES, at if backwards else tensor.data.size - at
    while count < limit:
        end = min(count + step, limit)
        if (chunk := tensor.read(slice(at - end, at - count) if backwards else slice(at + count, at + end))).any():
            return count + int(((chunk[::-1] if backwards else chunk) != 0).argmax())
        count, step = end, min(4 * step, _PROBE_STRIDE)
    return limit


def _has_unwritten_tail(last: Tensor, padding_rows: int) -> bool:
    size, zeros = last.data.size, _count_zeros(last, last.data.size, backwards=True)
    if len(last.shape) == 1:
        return 2 * zeros >= size
    if zeros == size:
        return not last.name.endswith(_ZEROED_BY_MERGES)
    zeros -= padding_rows * last.row_bytes
    is_padding = zeros % last.row_bytes < 4 and zeros < _MAX_PADDING * size
    return zeros >= max(last.row_bytes, _MIN_RUN_BYTES) and not is_padding


def _has_inner_gap(matrix: Tensor) -> bool:
    """Whether a long run of zeros both starts and ends inside a row of real weights."""
    end = 0
    for probe in range(_PROBE_STRIDE, matrix.data.size, _PROBE_STRIDE):
        if probe >= end and (after := _count_zeros(matrix, probe)) >= _MIN_RUN_BYTES:
            start, end, row = probe - _count_zeros(matrix, probe, backwards=True), probe + after, matrix.row_bytes
            is_dense = np.count_nonzero(matrix.read(slice(end, min(end + 64, matrix.data.size)))) > 32
            if end - start >= _MIN_GAP_BYTES and is_dense and all(16 < edge % row < row - 16 for edge in (start, end)):
                return True
    return False


def _unwritten(weights: list[Tensor], tables: set[str], padding_rows: int) -> Iterator[Tensor]:
    """Yield the tensors of a file that the download has not filled. An embedding table may have zero rows anywhere."""
    if _has_unwritten_tail(weights[-1], padding_rows if weights[-1].name in tables else 0):
        yield weights[-1]
    for first, second in pairwise(weights):
        before, after = _count_zeros(first, first.data.size, backwards=True), _count_zeros(second, 0)
        has_vector = 1 in (len(first.shape), len(second.shape))
        for tensor, zeros in ((first, before), (second, after)):
            is_partial = zeros < tensor.data.size and (has_vector or zeros % tensor.row_bytes >= 4)
            if min(before, after) >= _MIN_RUN_BYTES and is_partial and tensor.name not in tables:
                yield tensor
    yield from filter(_has_inner_gap, weights)


def _weights(checkpoint: Checkpoint) -> list[Tensor]:
    """Leave out the tensors that the model does not read. An MTP block is checked when it is loaded to draft."""
    unused = checkpoint.tensor_map.skipped
    return [tensor for name, tensor in checkpoint.tensors.items() if name.endswith(".weight") and name not in unused]


def require_downloaded(checkpoint: Checkpoint) -> None:
    tensor_map, types = checkpoint.tensor_map, checkpoint.vocabulary.types if checkpoint.vocabulary else ()
    tables = {ref.name for group in (*embedding_tables(tensor_map), tensor_map.output) for ref in group.refs}
    added_tokens = sum(1 for _ in takewhile(lambda kind: kind != TokenType.NORMAL, reversed(types)))
    padding_rows = checkpoint.config.vocab_size - len(types) + added_tokens if types else 0
    located = ((at[0].path, at[1], tensor) for tensor in _weights(checkpoint) if (at := tensor.mapped_at))
    for path, entries in groupby(sorted(located, key=itemgetter(0, 1)), itemgetter(0)):
        for tensor in _unwritten([tensor for _, _, tensor in entries], tables, padding_rows):
            raise ModelError(
                f"{path} looks like an unfinished download: it has zeros where the weights of {tensor.name} should be; "
                "let the download finish, or download the file again"
            )


def blank_tensors(checkpoint: Checkpoint) -> list[str]:
    """The names of the weights that are all zeros."""
    return [tensor.name for tensor in _weights(checkpoint) if _count_zeros(tensor, 0) == tensor.data.size]
