"""A model's hyperparameters, from its header."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    """The hyperparameters that all families have. Where layers differ, these are layer 0's. No kernel uses them."""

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
