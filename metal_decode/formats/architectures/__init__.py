"""The families that the one forward pass runs. Each is a module with `read_config` and `plan`."""

from metal_decode.formats.architectures import llama, qwen2, qwen3
from metal_decode.formats.config import Config
from metal_decode.formats.plan import Plan

ARCHITECTURES = {"llama": llama, "qwen2": qwen2, "qwen3": qwen3}


def plan_of(config: Config, tied: bool = False) -> Plan:
    """A `tied` model has no output matrix, and uses its embedding table."""
    plan: Plan = ARCHITECTURES[config.architecture].plan(config, tied)
    return plan
