"""Ministral 3 and Devstral 2: Llama with its own YaRN settings, and queries that are scaled up with the position."""

from metal_decode.formats.models import llama, rope
from metal_decode.formats.models.hparams import ModelHeader
from metal_decode.formats.tensor_map import TensorMap


def build(header: ModelHeader) -> TensorMap:
    keys, defaults = header.keys, rope.Yarn()
    yarn = rope.Yarn(
        beta_fast=keys.number("rope.scaling.yarn_beta_fast", defaults.beta_fast),
        beta_slow=keys.number("rope.scaling.yarn_beta_slow", defaults.beta_slow),
        log_multiplier=keys.number("rope.scaling.yarn_log_multiplier", 0.0, low=0),
    )
    growth = keys.number("attention.temperature_scale", 0.0, low=0)
    return llama.build(header, yarn, q_scale=(growth, rope.original_context(header)) if growth else None)
