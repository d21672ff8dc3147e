import mlx.core as mx
import numpy as np
import pytest
from scipy.special import expit

from metal_decode.engine import selftest
from metal_decode.errors import CheckError
from metal_decode.formats.checkpoint import FLOAT_TYPES, Tensor
from metal_decode.formats.layers import Attention, Mlp, MlpBlock, Norm, OutProj
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.synthetic import TYPES, random_tensor
from metal_decode.kernels.cpu import CpuKernels
from metal_decode.runtime import decode_loop
from tests.models import TINY
from tests.sets import batch_at, load_model, logits_of
from tests.support import relative_error

pytestmark = pytest.mark.usefixtures("native")


def test_results_do_not_depend_on_the_thread_count(mixed):
    tokens = list(range(300))  # Past one span of attention.
    one, *others = (logits_of(load_model(mixed, "cpu", threads=n), tokens, steps=5) for n in (1, 2, 5))
    assert all(np.array_equal(one, other) for other in others)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_activations_are_not_rounded_for_float_weights(kind):
    tensor, kernels = random_tensor("w", kind, (37, 172)), CpuKernels(2)
    x = np.random.default_rng(0).standard_normal((5, 172), np.float32)
    got = kernels.out_proj_add(mx.array(x), OutProj(kernels.load(tensor)), mx.zeros((5, 37)))
    assert relative_error(got, x @ tensor.dequantize().T) < 1e-5


@pytest.mark.parametrize("kind", sorted(TYPES - set(FLOAT_TYPES)))
@pytest.mark.parametrize("extreme", [False, True])
def test_products_are_exact_when_activations_need_no_rounding(instruction_set, kind, extreme):
    """So that an error cannot hide in the rounding's tolerance. The extreme case would overflow a 16-bit sum."""
    tensor, random = random_tensor("w", kind, (19, 768)), np.random.default_rng(0)
    integers = np.full((5, 24, 32), 127) if extreme else random.integers(-127, 128, (5, 24, 32))
    integers[..., 0] = 127
    if extreme and kind.endswith("_K"):
        blocks = tensor.data.reshape(19 * 3, -1)
        blocks[:, {"Q2_K": slice(80), "Q3_K": slice(96), "Q6_K": slice(192)}.get(kind, slice(16, None))] = 0xFF
    x = (integers * 2.0 ** random.integers(-3, 3, (5, 24, 1))).reshape(5, 768).astype(np.float32)
    kernels = CpuKernels(2, instruction_set)
    got = kernels.out_proj_add(mx.array(x), OutProj(kernels.load(tensor)), mx.zeros((5, 19)))
    assert relative_error(got, x.astype(np.float64) @ tensor.dequantize().T) < 1e-5


def test_a_strided_input_is_read_correctly():
    tensor, kernels = random_tensor("w", "F32", (8, 16)), CpuKernels(1)
    x = mx.arange(48.0).reshape(16, 3).T
    mx.eval(x)
    got = kernels.out_proj_add(x, OutProj(kernels.load(tensor)), mx.zeros((3, 8)))
    assert relative_error(got, np.array(x) @ tensor.dequantize().T) < 1e-5


def test_a_nan_survives_the_rounding_of_activations():
    kernels, x = CpuKernels(1), mx.ones((1, 64))
    x[0, 5] = mx.nan
    got = kernels.out_proj_add(x, OutProj(kernels.load(random_tensor("w", "Q8_0", (8, 64)))), mx.zeros((1, 8)))
    assert np.isnan(got).all()


def test_an_id_outside_the_table_is_never_read(tiny):
    model = load_model(tiny, "cpu")
    with pytest.raises(CheckError, match="not finite"):
        decode_loop.prefill(model, model.sequence(), [2**31])


def test_native_code_refuses_sizes_that_do_not_fit():
    kernels, tensor = CpuKernels(1), random_tensor("w", "Q8_0", (128, 64))
    with pytest.raises(ValueError, match="bytes do not fit"):
        kernels.load(tensor).fill(0, 0, 16, tensor.data)
    matrix, x = kernels.load(tensor), mx.ones((2, 64))
    with pytest.raises(ValueError, match="wrong shape"):
        kernels.norm_linear(x[:, :32], matrix, Norm(mx.ones(64), 0.0))
    attn = Attention(
        tensor_map_of(TINY).layers[0].attention.spec,
        Norm(mx.ones(64), 0.0),
        matrix,
        o_proj=OutProj(kernels.load(random_tensor("o", "Q8_0", (64, 64)))),
    )
    state = kernels.cache(attn.spec)
    state.reserve(32)
    for start in (-1, 31):
        with pytest.raises(ValueError, match="do not fit the cache"):
            kernels.attention(x, attn, [state], batch_at(start, 2))


def test_tiny_values_survive_rounding_and_the_cache(instruction_set):
    kernels, x = CpuKernels(1, instruction_set), mx.ones((1, 64))
    tensor = random_tensor("w", "Q8_0", (128, 64))
    matrix, product = kernels.load(tensor), tensor.dequantize().sum(axis=1)
    assert relative_error(matrix(x * 1e-20)[0], product * 1e-20) < 1e-5
    attn = Attention(
        tensor_map_of(TINY).layers[0].attention.spec,
        Norm(mx.ones(64) * 2e-5, 0.0),
        matrix,
        o_proj=OutProj(kernels.load(random_tensor("o", "Q8_0", (64, 64)))),
    )
    state = kernels.cache(attn.spec)
    state.reserve(1)
    values = np.array(kernels.attention(x, attn, [state], batch_at(0, 1)))[0, :16]  # Most are subnormal in float16.
    assert relative_error(values, product[96:112] * 2e-5) < 2e-3


def test_swiglu_is_as_exact_as_float32(instruction_set):
    kernels = CpuKernels(1, instruction_set)
    gates = np.linspace(-80, 80, 999, dtype=np.float32)
    matrix = kernels.load(Tensor.of("gate", gates[:, None]), Tensor.of("up", np.ones((999, 1))))
    got = kernels.glu(mx.ones((1, 1)), Mlp(Norm(mx.ones(1), 0.0), matrix, None))[0]
    assert np.array(got) == pytest.approx(gates * expit(gates.astype(np.float64)), rel=1e-5, abs=0)


def test_a_swiglu_gives_the_same_bits_inside_the_next_product_as_on_its_own():
    kernels, x = CpuKernels(2), mx.array(np.random.default_rng(0).standard_normal((3, 64), np.float32))
    gate_up = kernels.load(*(random_tensor(name, "Q8_0", (96, 64)) for name in ("gate", "up")))
    mlp = Mlp(Norm(mx.ones(64), 1e-5), gate_up, OutProj(kernels.load(random_tensor("down", "Q8_0", (64, 96)))))
    assert np.array_equal(
        kernels.out_proj_add(kernels.glu(x, mlp), mlp.down, x), kernels.mlp_block(x, MlpBlock((mlp,)))
    )


def test_the_self_test_reaches_the_prefill_kernels():
    class WrongInPrefill(CpuKernels):
        def norm_linear(self, x, matrix, norm):
            return super().norm_linear(x, matrix, norm) * (1.1 if len(x) >= 32 else 1)

    assert all(check.passed for check in selftest.check_type(CpuKernels(1), "Q8_0"))
    assert not all(check.passed for check in selftest.check_type(WrongInPrefill(1), "Q8_0"))
