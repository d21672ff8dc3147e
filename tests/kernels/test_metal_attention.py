"""Attention on a GPU, ours and MLX's: the right values, and the same bits at any width, depth and cache capacity."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from metal_decode.engine.selftest import SMALL
from metal_decode.engine.selftest.attention import check_attention
from metal_decode.formats.layers import AttentionSpec, Rope
from metal_decode.formats.synthetic import random_checkpoint
from metal_decode.kernels import apple
from metal_decode.kernels.batch import Batch, positions_of
from metal_decode.kernels.metal import MetalKernels, source
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.model import Model
from tests.msl.dispatch import counting_loads
from tests.msl.graph import Graph
from tests.support import relative_error

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("gpu")]
WITH_MLX_ATTENTION = Tuning(frozenset({"attention"}))


def spec_of(gqa, head_dim, window=None, kv_heads=2):
    return AttentionSpec(gqa * kv_heads, kv_heads, head_dim, head_dim**-0.5, Rope((), False), window)


# The query heads for each KV head, the head size and the window of published models.
SPECS = {
    "openchat": spec_of(4, 128),
    "smollm2": spec_of(3, 64),
    "phi3": spec_of(1, 96, 2047),
    "head size 80": spec_of(1, 80),
    "qwen2": spec_of(7, 128),
    "qwen3-235b": spec_of(16, 128),
    "qwen3.5": spec_of(8, 256),
    "gemma3": spec_of(2, 256, 1024),
    "gemma4 global": spec_of(8, 512, kv_heads=1),
    "gpt-oss": spec_of(8, 64, 128),
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


class Sequence:
    """Queries, keys and values for each position, and a cache that holds a prefix of them and NaN everywhere else."""

    def __init__(self, spec, length):
        self.spec, self.kernels = spec, MetalKernels()
        self.q = 2 * normal(1, spec.heads, length, spec.head_dim)
        self.kv = normal(2, spec.kv_heads, length, spec.head_dim).astype(np.float16)

    def cache(self, depth, spare=8):
        cache = self.kernels.cache(self.spec)
        capacity = min(depth + spare, cache.ring_size or depth + spare)
        storage = np.full((2, self.spec.kv_heads, capacity, self.spec.head_dim), np.nan, np.float16)
        visible = np.arange(max(depth - (self.spec.window or depth + 1) + 1, 0), depth)
        storage[:, :, visible % capacity] = self.kv[:, :, visible]
        cache.storage = mx.array(storage)
        return cache

    def attend(self, cache, start, width, sinks=None):
        """As in a compiled pass. The queries are float32, since rounding to float16 would hide a last bit."""
        rows, batch = slice(start, start + width), Batch(mx.zeros(width), (width,), positions_of((start,), (width,)))
        return np.array(cache.attend(mx.array(self.q[:, :, rows]), mx.array(self.kv[:, :, rows]), batch, sinks))

    def expected(self, position, sinks):
        spec, first = self.spec, max(position + 1 - (self.spec.window or position + 1), 0)
        keys, values = np.repeat(self.kv[:, :, first : position + 1].astype(np.float64), spec.heads // spec.kv_heads, 1)
        weights = np.exp(np.einsum("hd,hpd->hp", self.q[0, :, position], keys) * spec.scale)
        return np.einsum("hp,hpd->hd", weights, values) / (weights.sum(axis=1) + np.exp(sinks))[:, None]


@pytest.mark.slow(except_ids="openchat|gpt-oss|gemma4")
@pytest.mark.parametrize("name", SPECS)
def test_our_attention_is_softmax_over_the_visible_positions_and_reads_no_other(name):
    spec = SPECS[name]
    depths = 0, 62, 300 + (spec.window + 512 if spec.window else 0)
    sequence, sinks = Sequence(spec, depths[-1] + 3), 3 * normal(spec.heads) if name == "gpt-oss" else None
    for depth in depths:
        got = sequence.attend(sequence.cache(depth), depth, 3, None if sinks is None else mx.array(sinks))
        expected = [sequence.expected(depth + token, -np.inf if sinks is None else sinks) for token in range(3)]
        assert relative_error(got[0], np.stack(expected, axis=1)) < 1e-5, depth


@pytest.mark.slow(except_ids="openchat")
@pytest.mark.parametrize("name", SPECS)
def test_a_step_loads_each_visible_key_and_value_once_for_all_its_query_heads(name, emulated_gpu):
    spec = SPECS[name]
    sequence = Sequence(spec, 200)
    with counting_loads() as loaded:
        sequence.attend(sequence.cache(199, spare=300), 199, 1)
    assert loaded["cache"] == min(spec.window or 200, 200) * 2 * spec.kv_heads * spec.head_dim * 2


@pytest.mark.slow(except_ids="openchat")
@pytest.mark.parametrize("name", ["openchat", "gpt-oss", "qwen3.5"])
def test_our_attention_has_the_same_bits_at_any_width_depth_and_capacity_and_after_a_rewind(name):
    sequence = Sequence(replace(SPECS[name], heads=SPECS[name].heads // 2, kv_heads=1), 1520)

    @settings(max_examples=8)
    @given(st.integers(0, 1500), st.integers(2, 8), st.integers(8, 5000), st.integers(0, 7))
    @example(60, 8, 8, 3)
    @example(1020, 8, 4000, 7)
    def check(depth, width, spare, rewound):
        wide_cache, step_cache, rewound = sequence.cache(depth, spare), sequence.cache(depth), rewound % width
        wide = sequence.attend(wide_cache, depth, width)
        steps = [sequence.attend(step_cache, depth + token, 1) for token in range(width)]
        assert np.array_equal(wide, np.concatenate(steps, axis=2))
        assert np.array_equal(sequence.attend(wide_cache, depth + rewound, 1), steps[rewound])

    check()


def test_every_width_and_capacity_runs_the_same_compiled_attention_kernels():
    def sources(width, capacity):
        cache = MetalKernels().cache(SPECS["openchat"])
        cache.reserve(capacity)

        def attend(q, positions):
            return cache.attend(q, None, Batch(positions, (width,), positions))

        return [text for _, text, *_ in Graph(attend, mx.zeros((1, 8, width, 128)), mx.arange(width)).kernels()]

    assert len(sources(1, 256)) == 2
    assert sources(1, 256) == sources(7, 512) == sources(8, 4096)


def logits_by_width(tuning, depth, width, capacity):
    """The logits of eight tokens after a random KV cache. As in openchat, four query heads share a KV head."""
    checkpoint = random_checkpoint(replace(SMALL, layers=1, kv_heads=1), lambda name: "Q8_0")
    model = Model.load(checkpoint, MetalKernels(tuning))
    sequence = model.sequence()
    sequence.reserve(capacity)
    sequence.states[0].storage[:, :, :depth] = mx.array(normal(2, 1, depth, 64), mx.float16)
    sequence.extend([0] * depth)
    mx.eval(model((sequence, [9] * width), all_logits=True))
    sequence.rewind(depth)
    return np.concatenate([model((sequence, range(at, at + width)), all_logits=True) for at in range(0, 8, width)])


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [Tuning(), WITH_MLX_ATTENTION], ids=["our attention", "MLX's attention"])
@pytest.mark.parametrize("depth", [100, 1016, 1500])
def test_a_tokens_logits_have_the_same_bits_at_any_width_and_capacity(tuning, depth):
    steps = logits_by_width(tuning, depth, 1, depth)
    for width, capacity in ((1, 4096), (2, 2048), (8, depth)):
        assert np.array_equal(logits_by_width(tuning, depth, width, capacity), steps), (width, capacity)


@pytest.mark.slow
def test_unless_it_is_pinned_mlxs_attention_changes_its_sums_with_the_width(emulated_gpu, monkeypatch):
    """This shows that the test above can fail."""
    monkeypatch.setattr(apple, "pin_attention", lambda: None)
    with mx.config.scoped_update(MLX_SDPA_BLOCKS=0):
        steps, wide = (logits_by_width(WITH_MLX_ATTENTION, 1500, width, 1500) for width in (1, 4))
    assert 0 < relative_error(wide, steps) < 1e-2


@pytest.mark.parametrize("fault", [None, "position += TILE * SPLITS", "p % uint(capacity)", "HAS_SINKS ? 1.0f"])
def test_the_check_at_depth_catches_faults_that_a_short_sequence_cannot_show(fault, monkeypatch):
    planted = {
        "position += TILE * SPLITS": "position += 2 * TILE * SPLITS",
        "p % uint(capacity)": "min(p, uint(capacity) - 1)",
        "HAS_SINKS ? 1.0f": "HAS_SINKS ? 0.0f",
    }
    text = source._text
    if fault:
        monkeypatch.setattr(source, "_text", lambda name: text(name).replace(fault, planted[fault]))
    assert check_attention(MetalKernels(), spec_of(2, 64, 600, kv_heads=1), has_sinks=True).passed == (fault is None)
