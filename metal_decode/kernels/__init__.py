"""The kernel sets (backends). To add one, subclass `base.Kernels` and list it here."""

# A set is imported only when it is used, so that `--help` lists the names without delay.
SETS = {
    "metal": "metal_decode.kernels.metal:MetalKernels",
    "cpu": "metal_decode.kernels.cpu:CpuKernels",
    "mlx": "metal_decode.kernels.mlx:MlxKernels",
    "reference": "metal_decode.kernels.reference:ReferenceKernels",
}
NAMES = ("auto", *SETS)
CACHE_TYPES = ("f16", "q8_0")  # The values of --cache-type. cache_type.py has the formats.
