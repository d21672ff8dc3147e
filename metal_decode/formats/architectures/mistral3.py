"""Ministral 3 and Devstral 2: Llama, with YaRN's settings, and queries that grow with the position."""

from dataclasses import replace

from metal_decode.formats.architectures import llama, rope
from metal_decode.formats.architectures.given import Given
from metal_decode.formats.plan import Plan


def plan(given: Given) -> Plan:
    keys, usual = given.keys, rope.Yarn()
    yarn = rope.Yarn(
        fast=keys.number("rope.scaling.yarn_beta_fast", usual.fast),
        slow=keys.number("rope.scaling.yarn_beta_slow", usual.slow),
        log_multiplier=keys.number("rope.scaling.yarn_log_multiplier", 0.0, low=0),
    )
    growth = keys.number("attention.temperature_scale", 0.0, low=0)
    temperature = (growth, rope.original_context(given)) if growth else None
    return llama.plan(given, replace(llama.attention_spec(given, yarn), temperature=temperature))
