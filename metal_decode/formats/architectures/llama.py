"""Llama, Mistral and SmolLM: RoPE turns neighbours, by Llama 3's factors where the file has them."""

from dataclasses import replace
from functools import partial

from metal_decode.formats.architectures import dense
from metal_decode.formats.architectures.dense import read_config
from metal_decode.formats.config import Config
from metal_decode.formats.plan import Group, Plan

__all__ = ["plan", "read_config"]


def plan(config: Config, tied: bool) -> Plan:
    network = dense.network(config, tied, partial(dense.layer, config, dense.attention_spec(config, rope_halves=False)))
    return replace(network, rope_factors=Group.of((dense.ROPE_FACTORS, (config.head_size // 2,)), optional=True))
