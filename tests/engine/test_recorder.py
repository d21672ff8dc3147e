"""The self-test, the profiler and the autotuner all follow one recorded forward pass."""

import sys
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from metal_decode import CheckError, engine, hub
from metal_decode.engine.recorder import _COMPOSITE_OPS, record_forward
from metal_decode.engine.selftest.ops import check_operations
from metal_decode.formats import tensor_map
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.cpu import CpuKernels
from metal_decode.model import caches_by_layer
from metal_decode.model.forward import embed, lm_head, run_layers
from metal_decode.profiler.ops import step_ops
from tests import families
from tests.sets import load_model


def test_a_llama_layer_is_recorded_in_data_flow_order(tiny):
    layer = ["attention_block", "attention", "qkv", "attn_output", "mlp_block", "swiglu", "ffn_down"]
    assert [call.name for call in record_forward(hub.open_checkpoint(tiny))] == ["embed", *layer, *layer, "output"]


@pytest.mark.parametrize("name", families.MAIN)
def test_the_recording_reads_every_matrix_of_the_model_once(name, tmp_path):
    checkpoint = hub.open_checkpoint(families.write(name, tmp_path / "m.gguf"))
    leaves = [call for call in record_forward(checkpoint) if call.op not in (*_COMPOSITE_OPS, "gated_delta_update")]
    expected = Counter(tensor_map.matrices(checkpoint.tensor_map))
    expected[checkpoint.tensor_map.embed] += checkpoint.tensor_map.embed is checkpoint.tensor_map.output
    assert Counter(call.matrices[0].group for call in leaves if call.matrices) == expected


def test_an_operation_that_is_added_to_forward_is_checked_and_profiled(native, mixed, monkeypatch):
    def operations():
        loaded = engine.load(hub.open_checkpoint(mixed), "cpu", 1)
        checks = check_operations(loaded.checkpoint, loaded.kernels, loaded.model.weights)
        profiled = list(step_ops(loaded, loaded.model.sequence()))
        return len(checks), len(profiled)

    before, module = operations(), sys.modules["metal_decode.model.forward"]
    monkeypatch.setattr(
        module, "lm_head", lambda ops, w, x: lm_head(ops, w, x + ops.linear(x, w.layers[0].attention.qkv).sum())
    )
    assert operations() == (before[0] + 1, before[1] + 1)


FAULTS = {
    "drops the residual": lambda x, out: out - x,
    "adds 10% too much": lambda x, out: x + (out - x) * 1.1,
    "skips the last of several tokens": lambda x, out: mx.concatenate([out[:-1], x[-1:]]) if len(x) > 1 else out,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("block", ["attention_block", "mlp_block"])
@pytest.mark.parametrize("name", ["llama with every bias", "gemma4", "qwen35moe"])
def test_a_fault_in_a_fused_block_of_cpu_fails_the_self_test(native, name, block, fault, tmp_path, monkeypatch):
    """The fault shows only at this model's hidden size, so the check on a tiny model cannot find it."""
    healthy = getattr(CpuKernels, block)

    def faulty(self, x, *rest):
        out = healthy(self, x, *rest)
        return FAULTS[fault](x, out) if x.shape[1] == families.W else out

    loaded = engine.load(hub.open_checkpoint(families.write(name, tmp_path / "m.gguf", "Q8_0")), "cpu", 1)
    monkeypatch.setattr(CpuKernels, block, faulty)
    with pytest.raises(CheckError, match=f"{block} [A-Z]"):
        loaded.self_test()


@pytest.mark.parametrize("name", ["gemma4", "qwen35moe", "gpt-oss"])
def test_embed_the_layers_and_lm_head_can_be_called_apart(native, name, tmp_path):
    model, tokens = load_model(families.write(name, tmp_path / "m.gguf", "Q8_0"), "cpu"), [5, 270, 9]
    ops, weights, sequence, batch = (
        model.kernels,
        model.weights,
        model.sequence(),
        Batch(mx.array(tokens, mx.uint32), (3,), (0,)),
    )
    sequence.begin(len(tokens))
    x = embed(ops, weights, batch)
    for layer, cache in zip(weights.layers, caches_by_layer(weights, [sequence.states]), strict=True):
        x = run_layers(ops, [layer], x, batch, [cache])
    assert np.array_equal(lm_head(ops, weights, x), model((model.sequence(), tokens), all_logits=True))
