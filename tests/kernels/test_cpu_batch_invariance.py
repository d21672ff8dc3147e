"""On `cpu`, a token's logits are the same bits whatever else is in its pass, and however many threads compute."""

import zlib
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import metal_decode
from metal_decode.formats.checkpoint import FLOAT_TYPES, READABLE_TYPES, Checkpoint
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.synthetic import random_tensor
from metal_decode.formats.tensor_map import tensor_refs
from metal_decode.kernels import cpu
from metal_decode.model import Model
from metal_decode.runtime import decode_loop
from tests.models import BLOCKY, random_blocks
from tests.sets import instruction_sets

pytestmark = pytest.mark.usefixtures("native")
LENGTH = 290  # Past one span of attention, and one growth of the cache.
TEXTS = np.random.default_rng(0).integers(0, 37, (3, LENGTH)).tolist()
BEST, *OTHER_SETS = instruction_sets()
SHAPES = [
    {"heads": 4, "kv_heads": 4},
    {"architecture": "qwen2", "heads": 8, "kv_heads": 1, "head_dim": 96},
    {"architecture": "qwen3", "heads": 128, "kv_heads": 64, "head_dim": 10},
]


def some_rows(name, kind, shape):
    """Drawing random blocks is slow, so the matrices of one column count share a pool of rows."""
    rows = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, shape[0])
    return replace(random_blocks("pool", kind, (256, shape[1])).take(rows), name=name)


@lru_cache(1)  # The examples of one test share the models, and the next test drops them.
def prepared(kind, name):
    """Models of 1, 2 and 3 threads; and each text's logits from single steps, on the best set that rounds alike."""
    config = replace(BLOCKY, intermediate_size=256, vocab_size=37, **SHAPES[sorted(READABLE_TYPES).index(kind) % 3])
    tensor_map, make = tensor_map_of(config), random_tensor if kind in FLOAT_TYPES else some_rows
    tensors = {
        slot.name: make(slot.name, kind, slot.shape)
        if len(slot.shape) == 2
        else random_tensor(slot.name, "F32", slot.shape)
        for slot in tensor_refs(tensor_map)
    }
    checkpoint = Checkpoint("random", (), config, tensor_map, tensors)
    models = [Model.load(checkpoint, cpu.CpuKernels(threads, name)) for threads in (1, 2, 3)]
    first = Model.load(checkpoint, cpu.CpuKernels(1, name if name == "portable" else BEST))
    return models, [np.concatenate(list(decode_loop.sync_steps(first, first.sequence(), text))) for text in TEXTS]


widths = st.integers(1, 9) | st.integers(0, 140)


@pytest.mark.slow(except_ids=f"^(Q4_K|Q8_0|F16)-{BEST}$")
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, BEST) for kind in sorted(READABLE_TYPES)),
        *((kind, name) for name in OTHER_SETS for kind in ("F16", "Q8_0", "Q5_1", "Q4_K", "Q6_K")),
    ],
)
@settings(max_examples=6, phases=[Phase.generate])  # Shrinking would take minutes.
@given(threads=st.integers(0, 2), passes=st.lists(st.tuples(widths, widths, widths), min_size=3, max_size=8))
def test_any_way_of_sharing_passes_gives_the_bits_of_single_steps(kind, name, threads, passes):
    models, expected = prepared(kind, name)
    sequences = [models[threads].sequence() for _ in TEXTS]
    for sizes in [*passes, (LENGTH - 20,) * 3, (3, 8, LENGTH), (LENGTH,) * 3]:
        slices = [slice(each.length, each.length + size) for each, size in zip(sequences, sizes, strict=True)]
        feeds = [(each, text[rows]) for each, text, rows in zip(sequences, TEXTS, slices, strict=True) if text[rows]]
        if feeds:
            wanted = np.concatenate([logits[rows] for logits, rows in zip(expected, slices, strict=True)])
            assert np.array_equal(models[threads](*feeds, all_logits=True), wanted)
    sequences[0].rewind(253)  # A short pass across the span's edge, over what later tokens left behind.
    assert np.array_equal(models[threads]((sequences[0], TEXTS[0][253:259]), all_logits=True), expected[0][253:259])


@pytest.mark.parametrize(("kernels", "reused"), [("cpu", 30), ("reference", 0)])
def test_generate_reuses_a_prefix_only_where_that_cannot_change_a_bit(endless, kernels, reused):
    prompt, llm = list(range(260, 290)), metal_decode.load(endless, kernels=kernels)
    llm.generate([*prompt, 300], max_tokens=3).read()
    again, fresh = (
        each.generate([*prompt, 301], max_tokens=9) for each in (llm, metal_decode.load(endless, kernels=kernels))
    )
    assert (again.read(), again._state.cached_tokens) == (fresh.read(), reused)
    assert np.array_equal(again._state.first_logits, fresh._state.first_logits)
