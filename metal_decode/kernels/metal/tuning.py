"""Which of the optional Metal kernels a kernel set uses. The first-run check on a Mac decides, by checks and races."""

from dataclasses import dataclass

# Kernels that only some kinds of layer use.
LAYER_KERNELS = (
    *("experts", "expert matmul", "routing", "shared_expert_gate"),
    *("gated_delta", "qk_norm_rope", "project_concat"),
)
# Everything that has a fallback, in the order in which the first-run check tries it. "subnormal" is the cheaper form
# of dequantizing (see halves.metal). A "wide" matvec shares each weight among the tokens of a pass.
OPTIONAL = (
    *LAYER_KERNELS,
    *("attention", "subnormal", "rms_norm"),
    *("wide project", "wide swiglu", "wide qkv", "short matmul", "long matmul"),
)
MATMULS = ("short matmul", "long matmul", "expert matmul")


@dataclass(frozen=True)
class Tuning:
    disabled: frozenset[str] = frozenset()  # Names from OPTIONAL.

    def uses(self, name: str) -> bool:
        return name not in self.disabled

    def enabling(self, *names: str) -> "Tuning":
        return Tuning(self.disabled - set(names))

    def disabling(self, name: str) -> "Tuning":
        return Tuning(self.disabled | {name})

    @property
    def summary(self) -> str:
        form = f"matvec form: {'subnormal' if self.uses('subnormal') else 'normal'}"
        attention = "our attention" if self.uses("attention") else "MLX's attention"
        others = (f"no {name} kernel" for name in sorted(self.disabled - {"subnormal", "attention"}))
        return "; ".join([form, attention, *others])
