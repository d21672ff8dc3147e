"""The `mlx` kernel set: the default operations, on quantized weights repacked for `mx.quantized_matmul`."""

import mlx.core as mx

from metal_decode.formats.checkpoint import Tensor
from metal_decode.kernels import apple, repack
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.matrix import Matrix


class MlxKernels(Kernels):
    name = "mlx"
    detail = "float32"  # On a CPU, MLX's float16 is several times slower, and compiling runs g++ for no gain.
    uses_mlx_attention = True
    tolerance = 2e-2  # Requantizing to 8 bits adds a relative error of about 5e-3 to a product, and float16 about 1e-3.

    def __init__(self) -> None:
        if apple.has_gpu():
            self.device, self.attention_dtype, self.compiles = "gpu", mx.float16, True
            self.detail = "float16, compiled step"
            apple.wire_memory()
        self.dtype = self.attention_dtype

    def load(self, *tensors: Tensor) -> Matrix:
        return repack.load(tensors, self.dtype)

    def loaded_bytes(self, *tensors: Tensor) -> int:
        return sum(repack.repacked_bytes(tensor, self.dtype) for tensor in tensors)

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor for tensor in tensors if repack.is_requantized(tensor)]
