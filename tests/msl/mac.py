"""Makes this process look like a Mac to the product, by replacing only the platform's edge."""

from functools import wraps

import mlx.core as mx

from metal_decode.kernels import apple, gpu_timestamps
from tests.msl import graph, sdpa

CHIP = "Apple M1 Max"
WORKING_SET_BYTES = 21 << 30


def _summing_in_float32(function):
    """As Metal's kernels do. MLX's CPU back end sums float16 in float16."""

    def widen(value):
        return value.astype(mx.float32) if isinstance(value, mx.array) and value.dtype == mx.float16 else value

    @wraps(function)
    def call(*args, **kwargs):
        dtype = mx.result_type(*(a for a in args if isinstance(a, mx.array) and mx.issubdtype(a.dtype, mx.floating)))
        return function(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()}).astype(dtype)

    return call


def pretend(monkeypatch):
    real_compile = mx.compile

    def compile_(function, **options):
        ours = getattr(function, "func", function).__module__.startswith("metal_decode")
        return graph.compile_by_export(function) if ours else real_compile(function, **options)

    info = {"device_name": CHIP, "max_recommended_working_set_size": WORKING_SET_BYTES}
    monkeypatch.setattr(apple, "has_gpu", lambda: True)
    monkeypatch.setattr(apple, "footprint_bytes", lambda: 0)
    monkeypatch.setattr(gpu_timestamps, "unavailable", lambda: "the emulator has no command buffers")
    monkeypatch.setattr(mx, "device_info", lambda: info)
    monkeypatch.setattr(mx, "compile", compile_)
    monkeypatch.setattr(mx.fast, "metal_kernel", graph.metal_kernel)
    attention = sdpa.as_on_a_max_chip(_summing_in_float32(mx.fast.scaled_dot_product_attention))
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", graph.as_one_node(attention))
    for name in ("quantized_matmul", "gather_qmm", "gather_mm"):
        monkeypatch.setattr(mx, name, graph.as_one_node(_summing_in_float32(getattr(mx, name))))
    for module, name in (
        (mx, "dequantize"),
        (mx, "contiguous"),
        (mx.fast, "rms_norm"),
        (mx.fast, "rope"),
        (mx.fast, "gated_delta_update"),
    ):
        monkeypatch.setattr(module, name, graph.as_one_node(getattr(module, name)))
