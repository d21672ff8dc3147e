"""Tells the zeros of an unfinished download from those that a model has on purpose.

A downloader may reserve the whole file, and fill it from the start or in several parts. The zeros that it leaves start
and end anywhere. A merged model zeroes whole matrices, and a padded one whole rows or the last columns.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise, takewhile

import numpy as np
from gguf import TokenType

from metal_decode.errors import ModelError
from metal_decode.formats import tensor_map as tensor_maps
from metal_decode.formats.checkpoint import Checkpoint, Tensor

_EDGE_BYTES = 256  # Trained weights can have a few zero bytes in a row, but not so many.
_PROBE_STRIDE = 1 << 20
_LEAST_GAP = 1 << 16
_MOST_PADDING = 1 / 16  # Of a matrix's rows.
_ZEROED_BY_MERGES = ("attn_output.weight", "ffn_down.weight", "ffn_down_exps.weight")


def _zeros_from(tensor: Tensor, start: int) -> int:
    """The length of the run of zero bytes that starts here."""
    at, step = start, _EDGE_BYTES
    while at < tensor.data.size:
        if (piece := tensor.read(slice(at, at + step))).any():
            return at + int((piece != 0).argmax()) - start
        at, step = at + step, min(4 * step, _PROBE_STRIDE)
    return tensor.data.size - start


def _zeros_before(tensor: Tensor, end: int) -> int:
    """The length of the run of zero bytes that ends here."""
    at, step = end, _EDGE_BYTES
    while at > 0:
        if (piece := tensor.read(slice(max(at - step, 0), at))).any():
            return end - at + int((piece[::-1] != 0).argmax())
        at, step = at - step, min(4 * step, _PROBE_STRIDE)
    return end


def _is_blank(tensor: Tensor) -> bool:
    return _zeros_from(tensor, 0) == tensor.data.size


def _has_unwritten_tail(last: Tensor, padding_rows: int) -> bool:
    size, zeros = last.data.size, _zeros_before(last, last.data.size)
    if len(last.shape) == 1:
        return 2 * zeros >= size
    if zeros == size:
        return not last.name.endswith(_ZEROED_BY_MERGES)
    zeros -= padding_rows * last.row_bytes
    is_padding = zeros % last.row_bytes < 4 and zeros < _MOST_PADDING * size
    return zeros >= max(last.row_bytes, _EDGE_BYTES) and not is_padding


def _has_inner_gap(matrix: Tensor) -> bool:
    """Whether a long run of zeros both starts and ends inside a row of real weights."""
    end = 0
    for probe in range(_PROBE_STRIDE, matrix.data.size, _PROBE_STRIDE):
        if probe >= end and (after := _zeros_from(matrix, probe)) >= _EDGE_BYTES:
            start, end, row = probe - _zeros_before(matrix, probe), probe + after, matrix.row_bytes
            is_dense = np.count_nonzero(matrix.read(slice(end, min(end + 64, matrix.data.size)))) > 32
            if end - start >= _LEAST_GAP and is_dense and all(16 < edge % row < row - 16 for edge in (start, end)):
                return True
    return False


def _unwritten(weights: list[Tensor], tables: set[str], padding_rows: int) -> Iterator[Tensor]:
    """The tensors of one file that a download has not filled. An embedding table may have zero rows anywhere."""
    if _has_unwritten_tail(weights[-1], padding_rows if weights[-1].name in tables else 0):
        yield weights[-1]
    for first, second in pairwise(weights):
        before, after = _zeros_before(first, first.data.size), _zeros_from(second, 0)
        has_vector = 1 in (len(first.shape), len(second.shape))
        for tensor, zeros in ((first, before), (second, after)):
            is_partial = zeros < tensor.data.size and (has_vector or zeros % tensor.row_bytes >= 4)
            if min(before, after) >= _EDGE_BYTES and is_partial and tensor.name not in tables:
                yield tensor
    yield from filter(_has_inner_gap, weights)


def _weights(checkpoint: Checkpoint) -> list[Tensor]:
    return [tensor for tensor in checkpoint.tensors.values() if tensor.name.endswith(".weight")]


def require_downloaded(checkpoint: Checkpoint) -> None:
    tensor_map, types = checkpoint.tensor_map, checkpoint.vocabulary.types if checkpoint.vocabulary else ()
    tables = {ref.name for group in (*tensor_maps.tables(tensor_map), tensor_map.output) for ref in group.refs}
    added_tokens = sum(1 for _ in takewhile(lambda kind: kind != TokenType.NORMAL, reversed(types)))
    padding_rows = checkpoint.config.vocab_size - len(types) + added_tokens if types else 0
    places = ((tensor.mapped_at, tensor) for tensor in _weights(checkpoint) if tensor.mapped_at)
    in_order = sorted(places, key=lambda each: (each[0][0].path, each[0][1]))
    for path, entries in groupby(in_order, lambda each: each[0][0].path):
        for tensor in _unwritten([tensor for _, tensor in entries], tables, padding_rows):
            raise ModelError(
                f"{path} looks like an unfinished download: it has zeros where the weights of {tensor.name} should be; "
                "let the download finish, or download the file again"
            )


def blank_tensors(checkpoint: Checkpoint) -> list[str]:
    """The names of the weights that are all zeros."""
    return [tensor.name for tensor in _weights(checkpoint) if _is_blank(tensor)]
