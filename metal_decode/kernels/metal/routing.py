"""Launches the Metal kernels that weight an MoE layer's experts: the router's top-k, and the shared expert's gate."""

import mlx.core as mx

from metal_decode.kernels.metal.launch import Launcher, QuantBlocks
from metal_decode.kernels.metal.source import LANES, TemplateArgs, scalar
from metal_decode.kernels.ops import Norm, Route, Router


def top_k(launch: Launcher, logits: mx.array, router: Router) -> Route:
    n_tokens, n_experts = logits.shape
    inputs = [logits, scalar(router.logit_scale), launch.optional(router.bias), launch.optional(router.scales)]
    template: TemplateArgs = {"EXPERTS": n_experts, "TOP_K": router.top_k}
    template |= {"HAS_BIAS": router.bias is not None, "HAS_SCALES": router.scales is not None}
    grid, shapes = (LANES, n_tokens, 1), [(n_tokens, router.top_k)] * 2
    return Route(*launch.library.run("top_k", inputs, template, grid, (LANES, 1, 1), shapes, [mx.uint32, mx.float32]))


def shared_expert_gate(launch: Launcher, x: mx.array, gate: QuantBlocks, norm: Norm, hidden: mx.array) -> mx.array:
    inputs = [x, norm.weight, scalar(norm.epsilon), gate.data, hidden, scalar(hidden.shape[1], integer=True)]
    template: TemplateArgs = {"TYPE": gate.type_id, "N_COLS": gate.n_cols}
    grid = LANES, x.shape[0], 1
    return launch.library.run("shared_expert_gate", inputs, template, grid, (LANES, 1, 1), [hidden.shape])[0]
