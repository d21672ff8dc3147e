"""A model's sizes and constants, as its header gives them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    """An architecture turns this into a plan. No kernel ever sees it."""

    architecture: str
    width: int
    ffn_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context_length: int
    norm_epsilon: float
    rope_base: float
    rope_divisors: tuple[float, ...] = ()  # One for each pair: Llama 3's factors times linear scaling.
