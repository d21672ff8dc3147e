"""Qwen 3: RoPE turns halves, after a norm of each query and key. There are no biases."""

from dataclasses import replace

from metal_decode.formats.architectures import dense
from metal_decode.formats.architectures.dense import read_config
from metal_decode.formats.config import Config
from metal_decode.formats.plan import LayerPlan, Plan

__all__ = ["plan", "read_config"]


def plan(config: Config, tied: bool) -> Plan:
    spec = dense.attention_spec(config, rope_halves=True)

    def layer(block: str) -> LayerPlan:
        plain = dense.layer(config, spec, block)
        q_norm, k_norm = (dense.norm(config, f"{block}.attn_{name}_norm", spec.head_size) for name in "qk")
        return replace(plain, mixer=replace(plain.mixer, bias=None, head_norms=(q_norm, k_norm)))

    return dense.network(config, tied, layer)
