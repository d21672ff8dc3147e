"""How each kernel is launched. The best way depends on the chip, so a Mac's trial races them."""

from dataclasses import dataclass, field, replace

from metal_decode.formats.checkpoint import Tensor

# For each simdgroup: rows of each matrix, or in `qkv` pairs of rows. More share the loads of x, and take registers.
ROWS = {"project": (4, 2, 1, 8), "swiglu": (2, 1, 4), "qkv": (2, 1, 4)}
WIDE_ROWS = {"project": (2, 1, 4), "swiglu": (1, 2), "qkv": (1, 2)}
# The kernels that only some layers use, and those that only wider passes do. Each has another way to the same result.
FOR_LAYERS = ("experts", "gated_delta", "qk_norm_rope")
OPTIONAL = (*FOR_LAYERS, *(f"wide {kernel}" for kernel in ROWS), "tile")


@dataclass(frozen=True)
class Launch:
    """Of one kernel, on matrices of one kind."""

    rows: int
    wide_rows: int  # In a pass of 2 to 8 tokens. With 0, each token takes the single step's kernel.
    fused_norm: bool = True  # Or MLX's, as a dispatch of its own. It changes the rounding, so all widths share it.
    tiled: bool = True  # From 9 to 64 tokens. Or the matrix is written out, for MLX's matmul.


def key(kernel: str, *kinds: str) -> str:
    return " ".join([kernel, *kinds])


def kind_of(tensor: Tensor) -> str:
    return f"{tensor.type}:{'x'.join(map(str, tensor.shape))}"


@dataclass(frozen=True)
class Tuning:
    launches: dict[str, Launch] = field(default_factory=dict)  # By `key`.
    disabled: frozenset[str] = frozenset()  # Of OPTIONAL.

    def of(self, kernel: str, *kinds: str) -> Launch:
        found = self.launches.get(key(kernel, *kinds)) or Launch(ROWS[kernel][0], WIDE_ROWS[kernel][0])
        wide_rows = 0 if f"wide {kernel}" in self.disabled else found.wide_rows
        return replace(found, wide_rows=wide_rows, tiled=found.tiled and "tile" not in self.disabled)

    def with_launch(self, name: str, launch: Launch) -> "Tuning":
        return replace(self, launches=self.launches | {name: launch})

    def is_usable(self) -> bool:
        """A note on disk may have been edited."""
        return all(
            launch.rows in ROWS.get(kernel, ()) and launch.wide_rows in (0, *WIDE_ROWS[kernel])
            for name, launch in self.launches.items()
            for kernel in name.split()[:1] or [""]
        )

    @property
    def summary(self) -> str:
        ways: dict[str, dict[str, None]] = {}
        for name, launch in self.launches.items():
            ways.setdefault(name.split()[0], {})[f"{launch.rows}{'' if launch.fused_norm else ' (separate norm)'}"] = (
                None
            )
        rows = ", ".join(f"{kernel} {'/'.join(each)}" for kernel, each in ways.items())
        return (f"rows: {rows}" if rows else "untuned") + "".join(
            f"; no {name} kernel" for name in sorted(self.disabled)
        )
