"""The launch configuration of each Metal kernel. The best one depends on the chip, so autotuning times them."""

from dataclasses import dataclass, field, replace

from metal_decode.formats.checkpoint import Tensor

# Candidates, default first, for the rows of each matrix that a simdgroup computes (in `qkv`, pairs of rows).
# More rows share the loads of x, but take more registers.
ROWS = {"project": (4, 2, 1, 8), "swiglu": (2, 1, 4), "qkv": (2, 1, 4)}
WIDE_ROWS = {"project": (2, 1, 4), "swiglu": (1, 2), "qkv": (1, 2)}
# Kernels that only some layers use, then those that only passes of several tokens use. Each has a fallback.
LAYER_KERNELS = ("experts", "gated_delta", "qk_norm_rope")
OPTIONAL = (*LAYER_KERNELS, *(f"wide {kernel}" for kernel in ROWS), "tile")


@dataclass(frozen=True)
class Launch:
    """How to launch one kernel on matrices of one type and shape."""

    rows: int
    wide_rows: int  # `rows` for a pass of 2 to 8 tokens. With 0, each token runs the single-token kernel.
    fused_norm: bool = True  # If not, MLX's RMSNorm runs first. This affects rounding, so all widths share it.
    tiled: bool = True  # Whether 9 to 64 tokens run tile.metal. If not, the matrix is dequantized for MLX's matmul.


def key(kernel: str, *kinds: str) -> str:
    return " ".join([kernel, *kinds])


def kind_of(tensor: Tensor) -> str:
    return f"{tensor.type}:{'x'.join(map(str, tensor.shape))}"


@dataclass(frozen=True)
class Tuning:
    launches: dict[str, Launch] = field(default_factory=dict)  # By `key`.
    disabled: frozenset[str] = frozenset()  # Names from OPTIONAL.

    def of(self, kernel: str, *kinds: str) -> Launch:
        launch = self.launches.get(key(kernel, *kinds)) or Launch(ROWS[kernel][0], WIDE_ROWS[kernel][0])
        wide_rows = 0 if f"wide {kernel}" in self.disabled else launch.wide_rows
        return replace(launch, wide_rows=wide_rows, tiled=launch.tiled and "tile" not in self.disabled)

    def with_launch(self, name: str, launch: Launch) -> "Tuning":
        return replace(self, launches=self.launches | {name: launch})

    def is_usable(self) -> bool:
        """Whether every launch is among the candidates. A cache file may have been edited."""
        return all(
            launch.rows in ROWS.get(kernel, ()) and launch.wide_rows in (0, *WIDE_ROWS[kernel])
            for name, launch in self.launches.items()
            for kernel in name.split()[:1] or [""]
        )

    @property
    def summary(self) -> str:
        by_kernel: dict[str, list[str]] = {}
        for name, launch in self.launches.items():
            label = f"{launch.rows}{'' if launch.fused_norm else ' (separate norm)'}"
            by_kernel.setdefault(name.split()[0], []).append(label)
        rows = ", ".join(f"{kernel} {'/'.join(dict.fromkeys(labels))}" for kernel, labels in by_kernel.items())
        disabled = "".join(f"; no {name} kernel" for name in sorted(self.disabled))
        return (f"rows: {rows}" if rows else "untuned") + disabled
