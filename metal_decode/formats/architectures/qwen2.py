"""Qwen 2: RoPE turns halves."""

from functools import partial

from metal_decode.formats.architectures import dense
from metal_decode.formats.architectures.dense import read_config
from metal_decode.formats.config import Config
from metal_decode.formats.plan import Plan

__all__ = ["plan", "read_config"]


def plan(config: Config, tied: bool) -> Plan:
    return dense.network(config, tied, partial(dense.layer, config, dense.attention_spec(config, rope_halves=True)))
