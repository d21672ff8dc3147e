"""A model's sizes and constants, as its header gives them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    """What all families state, and where layers differ, for the first. No kernel ever sees it."""

    architecture: str
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    context_length: int
    norm_epsilon: float
    rope_base: float
