"""Count the Metal dispatches in a decode step of each model family, at depth 2,048 on a Max chip, from its graph.
Also count the bytes of weights that a prompt of 512 tokens writes out as floats on `metal`.

Run it on Linux, from the repository's root:  python -m benchmarks.dispatches

The count depends on layers and tensor types, not on sizes, so each model has its published layers at hidden size 256.
"""

import argparse
import json
from dataclasses import replace

import mlx.core as mx
import pytest

from benchmarks.shapes import SHAPES, Shape
from metal_decode.engine.selftest import SMALL
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.synthetic import random_checkpoint
from metal_decode.formats.tensor_map import TensorGroup, map_leaves
from metal_decode.hub import openchat
from metal_decode.kernels.metal import MetalKernels
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.model import Model
from tests.msl import graph, mac

DEPTH, PROMPT = 2048, 512

_EXPERTS: dict[str, object] = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 256}
_DELTA = SHAPES["qwen35"].keys | {"ssm.group_count": 1, "ssm.time_step_rank": 2, "ssm.inner_size": 256}
_DELTA |= {"rope.dimension_count": 16}
_E2B = {key: value for key, value in SHAPES["gemma4"].keys.items() if "_swa" not in key and "feed" not in key}
_WINDOW: dict[str, object] = {"attention.sliding_window": 128}
_A4B = _EXPERTS | _WINDOW | {"attention.sliding_window_pattern": 6}


def _shape(architecture: str, layers: int, keys: dict[str, object], *names: str) -> Shape:
    """Return a small shape in which every layer has the optional tensors `names`."""
    config = replace(SMALL, architecture=architecture, layers=layers)
    return Shape(config, keys, names=[f"blk.{layer}.{name}.weight" for layer in range(layers) for name in names])


class _Openchat(Shape):
    def type_of(self, name: str) -> str:
        return openchat.matrix_type(name)


MODELS = {
    "openchat": _Openchat(replace(SMALL, layers=32), {}),
    "Mixtral 8x7B": _shape("llama", 32, _EXPERTS),
    "Qwen3-8B": _shape("qwen3", 36, {}),
    "Qwen3-30B-A3B": _shape("qwen3moe", 48, _EXPERTS),
    "Qwen3.5-4B": _shape("qwen35", 32, _DELTA),
    "Qwen3.5-35B-A3B": _shape("qwen35moe", 40, _DELTA | _EXPERTS),
    "Gemma 3 4B": _shape("gemma3", 34, _WINDOW),
    "Gemma 4 E2B": _shape("gemma4", 35, _E2B, "attn_v"),
    "Gemma 4 26B-A4B": _shape("gemma4", 30, _A4B, "attn_v", "ffn_gate_inp"),
    "gpt-oss-20b": _shape("gpt-oss", 24, _EXPERTS | _WINDOW),
    "Ministral 3 8B": _shape("mistral3", 34, {"attention.temperature_scale": 0.1}),
    "Phi-3 mini": _shape("phi3", 32, {}, "attn_qkv"),
}


def _checkpoint(shape: Shape) -> Checkpoint:
    with_optional = shape.config.architecture in ("gpt-oss", "gemma4")  # These need their optional biases and scales.
    tensor_map = map_leaves(shape.tensor_map, TensorGroup, _required) if with_optional else shape.tensor_map
    return random_checkpoint(shape.config, shape.type_of, tensor_map=tensor_map)


def count(shape: Shape, tuning: Tuning | None = None) -> dict[str, int]:
    checkpoint = _checkpoint(shape)
    metal, mlx = (Model.load(checkpoint, kernels) for kernels in (MetalKernels(tuning), MlxKernels()))
    return {
        "metal": graph.pass_graph(metal, depth=DEPTH).dispatches().total(),
        "mlx": graph.pass_graph(mlx, depth=DEPTH).dispatches().total(),
        # The embedding lookup also runs `dequantize`, but in float32.
        "prefill_dequantized_bytes": graph.prefill_graph(metal, PROMPT).output_bytes("dequantize", mx.float16),
    }


def _required(group: TensorGroup) -> TensorGroup:
    return replace(group, refs=tuple(replace(ref, optional=False) for ref in group.refs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="Print a JSON list.")
    as_json = parser.parse_args().json
    with pytest.MonkeyPatch.context() as patch:
        mac.pretend(patch)
        rows = [{"model": name, **count(shape)} for name, shape in MODELS.items()]
    line = "{model}: metal {metal}, mlx {mlx}; a prefill dequantizes {prefill_dequantized_bytes} bytes"
    print(json.dumps(rows) if as_json else "\n".join(line.format(**row) for row in rows))
