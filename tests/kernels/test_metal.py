"""The Metal kernels, in float32, against `gguf.quants` at openchat's widths; then whole models."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from metal_decode.formats.layers import Attention, Mlp, Norm
from metal_decode.formats.synthetic import random_checkpoint, random_tensor
from metal_decode.hub import openchat
from metal_decode.kernels.metal import MetalKernels, launch
from metal_decode.model import Model
from tests.models import BLOCKY, llamas_spec
from tests.msl.graph import pass_graph
from tests.sets import batch_at, greedy_ids, load_model, logits_of
from tests.support import relative_error

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("gpu")]
each_type = pytest.mark.parametrize("kind", launch.TYPES)
TOLERANCE = 1e-4


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def exact(x, tensor, norm=None):
    x = x.astype(np.float64)
    if norm is not None:
        x = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 1e-5) * norm
    return x @ tensor.dequantize().T


@each_type
@pytest.mark.parametrize("width", [4096, 14336])
def test_the_matvec_adds_its_residual(kind, width):
    kernels, tensor = MetalKernels(), random_tensor("w", kind, (37, width))
    x, residual = normal(2, width), normal(2, 37)
    got = kernels.linear_add(mx.array(x), kernels.load(tensor), mx.array(residual))
    assert relative_error(got, exact(x, tensor) + residual) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "rows", "width"),
    [*((kind, 11, 4096) for kind in launch.TYPES), ("Q6_K", 32002, 256), ("Q8_0", 1, 32), ("Q4_0", 3, 576)],
)
def test_the_matvec_fuses_its_norm(kind, rows, width):
    kernels, tensor = MetalKernels(), random_tensor("w", kind, (rows, width))
    x, norm = normal(1, width) * 300, normal(width)
    got = kernels.norm_linear(mx.array(x), kernels.load(tensor), Norm(mx.array(norm), 1e-5))
    assert relative_error(got, exact(x, tensor, norm)) < TOLERANCE


@pytest.mark.parametrize("kind", launch.TYPES)
def test_gate_and_up_fuse_with_swiglu(kind):
    kernels = MetalKernels()
    gate, up = (random_tensor(name, kind, (21, 4096)) for name in ("gate", "up"))
    x, norm = normal(2, 4096), normal(4096)
    got = kernels.glu(mx.array(x), Mlp(Norm(mx.array(norm), 1e-5), kernels.load(gate, up), None))
    gated = exact(x, gate, norm)
    assert relative_error(got, gated / (1 + np.exp(-gated)) * exact(x, up, norm)) < TOLERANCE


@pytest.mark.parametrize(
    ("kinds", "head_dim", "neox"),
    [
        (("Q4_K", "Q4_K", "Q5_K"), 128, False),
        (("Q8_0", "Q4_0", "Q6_K"), 128, True),
        *((("Q4_K",) * 3, 6, neox) for neox in (False, True)),
    ],
)
def test_q_k_and_v_fuse_with_rope(kinds, head_dim, neox):
    config = replace(openchat.CONFIG, heads=3, kv_heads=1, head_dim=head_dim)
    kernels = MetalKernels()
    kernels.attention_dtype = mx.float32
    heads = zip("qkv", kinds, (3, 1, 1), strict=True)
    tensors = [random_tensor(name, kind, (count * head_dim, 4096)) for name, kind, count in heads]
    x, norm, bias, start = normal(2, 4096), normal(4096), normal(5 * head_dim), 77
    weights = Attention(
        llamas_spec(config, neox), Norm(mx.array(norm), 1e-5), kernels.load(*tensors), mx.array(bias), o_proj=None
    )
    q, kv, _ = kernels.qkv(mx.array(x), weights, batch_at(start, 2))

    plain = np.concatenate([exact(x, tensor, norm) for tensor in tensors], axis=1) + bias
    plain = mx.array(plain.reshape(1, 2, 5, head_dim).transpose(0, 2, 1, 3))
    turned = mx.fast.rope(plain, head_dim, traditional=not neox, base=10000.0, scale=1.0, offset=start, stream=mx.cpu)
    assert relative_error(q, turned[:, :3]) < TOLERANCE
    assert relative_error(kv, mx.concatenate([turned[:, 3:4], plain[:, 4:]])) < TOLERANCE


@each_type
def test_embedding_rows_come_from_raw_blocks(kind):
    kernels, table, tokens = MetalKernels(), random_tensor("w", kind, (13, 4096)), [12, 0, 5]
    got = kernels.load(table).embed(mx.array(tokens, mx.uint32))
    assert relative_error(got, table.dequantize()[tokens]) < TOLERANCE


def test_an_id_outside_the_table_is_never_read():
    table = random_tensor("w", "Q8_0", (3, 64))
    assert (
        relative_error(MetalKernels().load(table).embed(mx.array([3], mx.uint32)), table.dequantize()[2:]) < TOLERANCE
    )


@pytest.mark.slow
@pytest.mark.parametrize("prompt", [[1, 270, 290], list(range(261, 281))], ids=["matvec", "tiled"])
def test_a_mixed_model_decodes_references_ids(mixed, prompt):
    """On Linux the step is exported once for each capacity, and that graph is replayed at each position."""
    expected = greedy_ids(load_model(mixed, "reference"), prompt, 17)
    assert len(set(expected)) > 8
    ranked = np.sort(logits_of(load_model(mixed, "reference"), prompt + expected[:-1])[-17:])
    assert (ranked[:, -1] - ranked[:, -2]).min() > 0.01, "float16 could flip so near a tie"
    assert greedy_ids(load_model(mixed, "metal"), prompt, 17, growth=12) == expected


@pytest.mark.slow
def test_the_mlx_step_survives_the_real_compiler(mixed, monkeypatch):
    """The emulated Mac replays exported graphs. Here MLX's own `compile` traces and fuses the step."""
    tokens, expected = list(range(260, 266)), load_model(mixed, "reference")
    compiled = load_model(mixed, "mlx")
    monkeypatch.setattr(mx, "compile", REAL_COMPILE)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", REAL_ATTENTION)
    assert relative_error(logits_of(compiled, tokens, steps=4), logits_of(expected, tokens)) < 2e-2


REAL_COMPILE, REAL_ATTENTION = mx.compile, mx.fast.scaled_dot_product_attention


@pytest.mark.usefixtures("emulated_gpu")
def test_a_step_of_openchats_layers_and_types_takes_at_most_235_dispatches_at_depth():
    model = Model.load(random_checkpoint(replace(BLOCKY, layers=32), openchat.matrix_type), MetalKernels())
    dispatches = pass_graph(model, depth=2048).dispatches()
    assert dispatches["qkv"] == dispatches["attention"] == dispatches["attention_merge"] == 32
    assert dispatches.total() <= 235
