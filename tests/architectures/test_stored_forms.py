"""A model gives the same logits however its file stores the weights, and Phi-3 keeps to its window."""

import numpy as np
import pytest
from scipy.linalg import hadamard

from tests import families
from tests.sets import TOLERANCES, load_model, logits_of
from tests.support import refusal, relative_error

TOKENS = list(range(5, 17))
SIGNS = np.random.default_rng(1).choice([-1, 1], 64)
ROTATION = {"version": 1, "block_size": 32, "transform": "normalized-sylvester-walsh-hadamard"}
ROTATION |= {
    "axis": "input-last-dimension",
    "sign_mode": "explicit",
    "sign_widths": [64],
    "sign_values": SIGNS.tolist(),
}


def values(name):
    return {key: tensor.dequantize() for key, tensor in families.weights(name).items()}


@pytest.fixture(params=["reference", "mlx", "cpu"])
def kernel_set(request):
    """These forms are undone before any kernel runs, so the slow Metal emulator is left out."""
    if request.param == "cpu":
        request.getfixturevalue("native")
    return request.param


@pytest.fixture
def assert_same(kernel_set, tmp_path):
    def check(name, **stored):
        expected = logits_of(load_model(families.write(name, tmp_path / "plain.gguf"), "reference"), TOKENS)
        got = logits_of(load_model(families.write(name, tmp_path / "stored.gguf", **stored), kernel_set), TOKENS)
        assert relative_error(got, expected) < TOLERANCES[kernel_set]

    return check


def rotation_keys(names, **changes):
    return {f"prism.hadamard.{key}": value for key, value in (ROTATION | {"weight_names": names} | changes).items()}


def test_a_scale_for_a_matrix_or_for_each_expert_is_applied(assert_same):
    plain, scales = values("qwen3moe"), 2.0 ** np.arange(-2, families.EXPERTS - 2)
    tensors = {"blk.0.attn_v.weight": plain["blk.0.attn_v.weight"] * 16, "blk.0.attn_v.scale": np.full(1, 1 / 16)}
    tensors |= {"blk.1.ffn_up_exps.weight": plain["blk.1.ffn_up_exps.weight"] / scales[:, None, None]}
    tensors |= {"blk.1.ffn_up_exps.scale": scales, "blk.0.attn_v.input_scale": np.full(1, 0.5)}
    assert_same("qwen3moe", tensors=tensors)


def test_rotated_weights_are_rotated_back(assert_same):
    plain, names = values("mistral3"), ["blk.0.attn_v.weight", "blk.1.ffn_up.weight", "output.weight"]
    rotation = np.kron(np.eye(2), hadamard(32)) / np.sqrt(32)
    assert_same("mistral3", tensors={n: (plain[n] * SIGNS) @ rotation for n in names}, words=rotation_keys(names))


@pytest.mark.parametrize("changes", [{"version": 2}, {"gdn_v_grouped": True}, {"block_size": 24}, {"novel": 1}])
def test_a_rotation_that_we_do_not_know_is_refused_by_its_key(tmp_path, changes):
    path = families.write("mistral3", tmp_path / "m.gguf", words=rotation_keys(["output.weight"], **changes))
    assert f"prism.hadamard.{next(iter(changes))}" in refusal("generate", path, "-T", "1")


def test_qwen35s_gated_queries_may_be_fused_with_its_keys_and_values(assert_same):
    plain = values("qwen35")
    block = next(name for name in plain if name.endswith("attn_q.weight")).removesuffix("attn_q.weight")
    parts = [f"{block}attn_{name}.weight" for name in "qkv"]
    fused = {f"{block}attn_qkv.weight": np.concatenate([plain[name] for name in parts])}
    assert_same("qwen35", tensors=dict.fromkeys(parts) | fused)


def test_phi3_attends_to_exactly_its_window(kernel_set, tmp_path):
    """As in transformers, a window of 4 is a token and the three before it. Two layers reach back twice as far."""
    model = load_model(
        families.write("phi3 short", tmp_path / "m.gguf", keys={"attention.sliding_window": 4}), kernel_set
    )

    def change_at(distance):
        changed = [*TOKENS[: -distance - 1], 200, *TOKENS[-distance:]]
        return relative_error(logits_of(model, changed)[-1], logits_of(model, TOKENS)[-1])

    assert change_at(7) < 1e-6 < 1e-3 < change_at(6)
