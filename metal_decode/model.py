"""The forward pass and the KV cache. Every command, on every kernel set, runs this."""

from functools import partial
from typing import Any

import mlx.core as mx

from metal_decode.kernels.base import Kernels
from metal_decode.kernels.weights import Weights


class Cache:
    """Each layer's keys and values, (2, kv_heads, capacity, head_size), for `length` positions.

    Lowering `length` forgets the later positions.
    """

    GROWTH = 256  # Positions. Each growth copies the cache, and traces a compiled step again.

    def __init__(self, kernels: Kernels, growth: int = GROWTH) -> None:
        self._kernels = kernels
        self._growth = growth
        self.layers: list[mx.array] = []
        self.length = 0
        self.capacity = 0

    def reserve(self, positions: int) -> None:
        if positions <= self.capacity:
            return
        config, dtype = self._kernels.config, self._kernels.cache_dtype
        capacity = positions + -positions % self._growth
        with mx.stream(self._kernels.stream):
            for index in range(config.layers):
                room = mx.zeros((2, config.kv_heads, capacity - self.capacity, config.head_size), dtype)
                if self.capacity:
                    self.layers[index] = mx.concatenate([self.layers[index], room], axis=2)
                else:
                    self.layers.append(room)
                # A layer at a time, and without MLX keeping the old buffer: memory never holds two caches.
                mx.eval(self.layers[index])
                mx.clear_cache()
        self.capacity = capacity


class Model:
    def __init__(self, kernels: Kernels, weights: Weights) -> None:
        self.config = kernels.config
        self.kernels = kernels
        self.weights = weights
        self._stream = kernels.stream
        self._step: Any = None
        self._step_capacity = 0

    def __call__(self, tokens: mx.array, cache: Cache, every_position: bool = False) -> mx.array:
        """Add tokens to the cache, and return lazy logits: (1, vocabulary), or a row for every position."""
        cache.reserve(cache.length + tokens.size)
        with mx.stream(self._stream):
            if tokens.size > 1:
                logits, cache.layers = forward(
                    self.kernels, self.weights, tokens, cache.length, cache.layers, every_position
                )
            else:
                if self._step_capacity != cache.capacity:
                    self._step = self.kernels.compile(partial(forward, self.kernels, self.weights))
                    self._step_capacity = cache.capacity
                logits, cache.layers = self._step(tokens, cache.length, cache.layers)
        cache.length += tokens.size
        return logits


def forward(
    ops: Kernels,
    weights: Weights,
    tokens: mx.array,
    start: Any,
    caches: list[mx.array],
    every_position: bool = True,
) -> tuple[mx.array, list[mx.array]]:
    at = ops.positions(start, tokens.size, caches[0].shape[2])
    x = ops.embed(tokens, weights.token_embd)  # The residual stream: (tokens, width), float32.
    updated = []
    for layer, cache in zip(weights.layers, caches, strict=True):
        # Norm, Q, K and V, RoPE, and causal attention over the cache.
        heads, cache = ops.attention(x, layer.attention, cache, at)
        updated.append(cache)
        x = ops.project_add(heads, layer.attn_output, x)
        # Norm, then silu(gate) * up: (tokens, ffn_width).
        hidden = ops.swiglu(x, layer.ffn_norm, layer.ffn_gate_up)
        x = ops.project_add(hidden, layer.ffn_down, x)
    return ops.project(x if every_position else x[-1:], weights.output_norm, weights.output), updated
