"""A kernel set, which other engines call a backend: how it stores weights and caches, and what it can promise."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, Self

import mlx.core as mx

from metal_decode.formats import layers
from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.formats.layers import AttentionSpec
from metal_decode.formats.tensor_map import TensorMap
from metal_decode.kernels.cache_type import Q8_0, CacheType, of_floats
from metal_decode.kernels.kv_cache import KVCache
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.ops import Attention, DeltaNet, Layer, Ops
from metal_decode.kernels.recurrent_state import RecurrentState
from metal_decode.kernels.state import LayerState


class Kernels(Ops, ABC):
    name: str
    detail = ""  # Anything else that a benchmark record should say about how this set runs.
    fuses_multiply_add = True  # The portable `cpu` kernels do not, so they round unlike the other instruction sets.
    device: Literal["cpu", "gpu"] = "cpu"
    threads = 1  # The CPU threads that compute. On a GPU, this counts the one thread that submits the work.
    compiles = False  # Whether `mx.compile` lowers the host's cost of a decode step.
    keeps_weights_in_memory = True
    materializes_scores = True  # Whether attention may allocate all the scores of a forward pass at once.
    batch_invariant = False  # Whether a token's logits have the same bits in a batch of any size and content.
    batching_is_faster = False  # Whether a few tokens are known to cost much less in one pass than one at a time.
    uses_mlx_attention = False  # Whether a decode step calls `mx.fast.scaled_dot_product_attention`.
    max_decode_batch: int | None = None  # The most sequences in a decode step, if more would round differently.
    prefill_chunk = 512  # The most tokens in one forward pass, like llama.cpp's ubatch size.
    tolerance = 1e-4  # The error allowed in one operation, against `reference`, relative to the result's size.
    kl_limit = 1e-3  # The mean KL divergence allowed between a whole model's predictions and those of `reference`.
    _quantizes_cache = False

    @classmethod
    def create(cls, threads: int | None) -> Self:
        """Make the set for this machine, or raise a SetupError."""
        return cls()

    @property
    def stream(self) -> mx.Device:
        return mx.Device(mx.gpu if self.device == "gpu" and mx.metal.is_available() else mx.cpu)

    # Weights and caches.

    @abstractmethod
    def load(self, *tensors: Tensor) -> Matrix:
        """Concatenate the rows of tensors that have the same number of columns into one matrix."""

    def loader(self, checkpoint: Checkpoint) -> Callable[..., Matrix]:
        """Return `load` for this model's tensors. A set may choose its precision by the model as a whole."""
        return self.load

    def with_cache_type(self, name: str) -> Self:
        """Apply --cache-type to this set. With "f16", a set that computes attention in float32 keeps float32."""
        self._quantizes_cache = name == Q8_0.name
        return self

    @property
    def cache_type(self) -> CacheType:
        return Q8_0 if self._quantizes_cache else of_floats(self.attention_dtype)

    def state(self, attn: Attention | DeltaNet) -> LayerState:
        """Make an empty KV cache or recurrent state for one sequence."""
        if isinstance(attn, layers.DeltaNet):
            spec = attn.spec  # Its state is the heads' matrices, and the convolution's latest inputs.
            shapes = (spec.value_heads, spec.head_dim, spec.head_dim), (spec.conv_kernel - 1, spec.channels)
            return RecurrentState(shapes, lambda projected, before: self.gated_delta_update(projected, attn, before))
        return self.cache(attn.spec)

    def cache(self, spec: AttentionSpec) -> KVCache:
        return KVCache(spec, self.cache_type, self.swa_cache_size(spec))

    def swa_cache_size(self, spec: AttentionSpec) -> int | None:
        """The positions that a sliding-window layer's KV cache holds: the window, plus one prefill chunk."""
        return spec.window and spec.window + self.prefill_chunk

    # Memory accounting.

    def loaded_bytes(self, *tensors: Tensor) -> int:
        """The size of the matrix that `load` makes from these tensors."""
        return sum(tensor.data.size for tensor in tensors)

    def scratch_bytes(self, n_tokens: int, *tensors: Tensor) -> int:
        """The temporary memory needed to multiply `n_tokens` by these tensors, apart from the products."""
        return 0

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        """The tensors that `load` requantizes to 8 bits, because the set has no kernel for their type."""
        return []

    # Checks, reporting and profiling.

    def checked_passes(self, tensor_map: TensorMap) -> tuple[int, ...]:
        """Token counts that take each code path in this model: a long prompt, a short one, and a decode step."""
        return 13, 3, 1

    def unfused(self, layer: Layer) -> list[str]:
        """The operations that the set usually fuses, but cannot fuse in this layer."""
        return []

    def fuses_residual(self, matrix: Matrix) -> bool:
        """Whether `linear_add` on this matrix is one kernel in a decode step."""
        return False

    def busy_ns(self) -> int | None:
        """The time spent inside kernels so far, or None if the set does not time its kernels."""
        return None

    def time_kernels(
        self, run: Callable[[], object], matrices: Sequence[Matrix | None]
    ) -> list[tuple[int, int]] | None:
        """Call `run`, and return each kernel's start and end by `perf_counter_ns`. With no timers, return None at once.

        `matrices` identifies each kernel by the matrix that it reads. None stands for attention, DeltaNet or softcap.
        """
        return None
