"""What the families build their plans from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from metal_decode.formats.architectures.given import EMBEDDING, OUTPUT, Given
from metal_decode.formats.layers import Attention, AttentionSpec, End, Ffn, Layer, Network, Norm, Rope, Router
from metal_decode.formats.plan import Group, LayerPlan, Plan, Rows, Slot


def attention_spec(given: Given, rope: Rope, kv_heads: int | None = None, size: int | None = None) -> AttentionSpec:
    config, key = given.config, "attention.head_count_kv"
    kv_heads, size = kv_heads or given.keys.integer(key, config.kv_heads), size or config.head_size
    if config.heads % kv_heads:
        raise given.keys.invalid(key, f"a divisor of the {config.heads} heads")
    return AttentionSpec(config.heads, kv_heads, size, float(1 / np.sqrt(np.float32(size))), rope)


def windows(given: Given, period: int | None) -> list[int | None]:
    """For each layer. Unless the file lists them, all have the window but the last of each period."""
    keys, count, key = given.keys, given.config.layers, "attention.sliding_window_pattern"
    window = keys.integer("attention.sliding_window", high=2**30)
    if keys.is_list(key):
        return [window if local else None for local in keys.integers(key, count, low=0)]
    period = keys.integer(key, period, low=0)
    return [None if period and index % period == period - 1 else window for index in range(count)]


@dataclass(frozen=True)
class Block:
    """The tensors whose names start with one prefix."""

    given: Given
    prefix: str = ""

    def has(self, name: str) -> bool:
        return self.prefix + name in self.given.names

    def vector(self, name: str, *shape: int, optional: bool = False) -> Group:
        return Group((Slot(self.prefix + name, shape, optional),), is_matrix=False)

    def norm(self, name: str, size: int | None = None) -> Norm[Group]:
        return Norm(self.vector(f"{name}.weight", size or self.given.config.width), self.given.config.norm_epsilon)

    def matrices(self, width: int, heights: Mapping[str, int], *stack: int) -> Group:
        return Group(tuple(Slot(f"{self.prefix}{name}.weight", (*stack, h, width)) for name, h in heights.items()))

    def fused(self, name: str, width: int, heights: tuple[int, ...], *stack: int) -> Group:
        """Several matrices in one tensor."""
        whole, ends = Slot(f"{self.prefix}{name}.weight", (*stack, sum(heights), width)), accumulate(heights)
        rows = (Rows(end - height, end, sum(heights)) for height, end in zip(heights, ends, strict=True))
        return Group(tuple(replace(whole, rows=each) for each in rows))

    def biases(self, matrices: Group) -> Group:
        """Those that the file may have for them."""
        slots = (Slot(slot.name.replace(".weight", ".bias"), slot.shape[:-1], optional=True) for slot in matrices.slots)
        return Group(tuple(dict.fromkeys(slots)), is_matrix=False)

    def end(self, name: str, width: int, *stack: int, biased: bool = False) -> End[Group, Group]:
        matrix = self.matrices(width, {name: self.given.config.width}, *stack)
        return End(matrix, self.biases(matrix) if biased else None)

    def attention(self, spec: AttentionSpec, head_norms: bool = False) -> Attention[Group, Group]:
        """Heads that are normed have no biases."""
        width = self.given.config.width
        if self.has("attn_qkv.weight") and spec.projects == "qkv" and not spec.gated:
            qkv = self.fused("attn_qkv", width, spec.heights)
        else:
            qkv = self.matrices(
                width, {f"attn_{name}": h for name, h in zip(spec.projects, spec.heights, strict=False)}
            )
        if not head_norms:
            return Attention(spec, self.norm("attn_norm"), qkv, self.biases(qkv))
        q_norm, k_norm = (self.norm(f"attn_{n}_norm", spec.head_size) if n in spec.projects else None for n in "qk")
        return Attention(spec, self.norm("attn_norm"), qkv, None, q_norm, k_norm)

    def ffn(self, norm: str, hidden: int = 0, *stack: int, suffix: str = "", biased: bool = False) -> Ffn[Group, Group]:
        config = self.given.config
        hidden = hidden or self.given.keys.integer("feed_forward_length", config.ffn_width)
        if stack and self.has("ffn_gate_up_exps.weight"):
            gate_up = self.fused("ffn_gate_up_exps", config.width, (hidden, hidden), *stack)
        else:
            gate_up = self.matrices(config.width, {f"ffn_gate{suffix}": hidden, f"ffn_up{suffix}": hidden}, *stack)
        down = self.end(f"ffn_down{suffix}", hidden, *stack, biased=biased)
        return Ffn(self.norm(norm), gate_up, down, bias=self.biases(gate_up) if biased else None)

    def router(self, norm: Norm[Group]) -> Router[Group, Group]:
        count = self.given.keys.integer("expert_count", high=_MAX_EXPERTS)
        used = self.given.keys.integer("expert_used_count", high=count)
        return Router(norm, self.matrices(self.given.config.width, {"ffn_gate_inp": count}), used)

    def experts(
        self, norm: str, hidden: int = 0, router: Router[Group, Group] | None = None, biased: bool = False
    ) -> Ffn[Group, Group]:
        router, keys = router or self.router(self.norm(norm)), self.given.keys
        hidden = hidden or keys.integer("expert_feed_forward_length", self.given.config.ffn_width // router.used)
        stacks = self.ffn(norm, hidden, router.matrix.slots[0].height, suffix="_exps", biased=biased)
        return replace(stacks, router=router)

    def layer(self, mixer: Attention[Group, Group], *ffns: Ffn[Group, Group], biased: bool = False) -> LayerPlan:
        return Layer(mixer, self.end("attn_output", mixer.spec.out_width, biased=biased), ffns)


_MAX_EXPERTS = 4096


def network(given: Given, layer_of: Callable[[Block, int], LayerPlan]) -> Plan:
    config = given.config
    embed, output = (Group((Slot(name, (config.vocab_size, config.width)),)) for name in (EMBEDDING, OUTPUT))
    layers = tuple(layer_of(Block(given, f"blk.{index}."), index) for index in range(config.layers))
    further = tuple(f"blk.{config.layers + i}." for i in range(given.keys.integer("nextn_predict_layers", 0, low=0)))
    skipped = frozenset(name for name in given.names if name.startswith(further))
    return Network(
        embed, layers, Block(given).norm("output_norm"), output if OUTPUT in given.names else embed, skipped=skipped
    )
