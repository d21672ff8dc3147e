"""The kernel sets. A new one is a subclass of `base.Kernels`, and an entry here."""

# Each is imported on use, so that help can list the names at once.
SETS = {
    "metal": "metal_decode.kernels.metal:MetalKernels",
    "cpu": "metal_decode.kernels.cpu:CpuKernels",
    "mlx": "metal_decode.kernels.mlx:MlxKernels",
    "reference": "metal_decode.kernels.reference:ReferenceKernels",
}
NAMES = ("auto", *SETS)
