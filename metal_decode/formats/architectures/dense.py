"""What the dense families share: their keys, and Llama's layer."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from metal_decode.errors import ModelError
from metal_decode.formats.checkpoint import Tensor, require_readable
from metal_decode.formats.config import Config
from metal_decode.formats.layers import Attention, AttentionSpec, Ffn, Layer, Network, Norm, Rope
from metal_decode.formats.metadata import Metadata
from metal_decode.formats.plan import Group, LayerPlan, Plan

MAX_HEAD_SIZE = 1024
EMBEDDING, OUTPUT, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


def read_config(metadata: Metadata, tensors: Mapping[str, Tensor]) -> Config:
    name = metadata.text("general.architecture")
    width = metadata.integer(f"{name}.embedding_length")
    heads = metadata.integer(f"{name}.attention.head_count")
    kv_heads = metadata.integer(f"{name}.attention.head_count_kv", heads)
    if heads % kv_heads:
        raise metadata.invalid(f"{name}.attention.head_count_kv", f"a divisor of the {heads} heads")
    head_size = metadata.integer(f"{name}.attention.key_length", width // heads, low=2, high=MAX_HEAD_SIZE)
    if head_size % 2:
        raise metadata.invalid(f"{name}.attention.key_length", f"even for RoPE, not {head_size}")
    for key in (f"{name}.attention.value_length", f"{name}.rope.dimension_count"):
        if metadata.integer(key, head_size) != head_size:
            raise metadata.invalid(key, f"the head size, {head_size}")
    config = Config(
        architecture=name,
        width=width,
        ffn_width=metadata.integer(f"{name}.feed_forward_length"),
        layers=metadata.integer(f"{name}.block_count"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocab_size=tensors[EMBEDDING].shape[0],
        context_length=metadata.integer(f"{name}.context_length", high=2**31 - 1),
        norm_epsilon=metadata.number(f"{name}.attention.layer_norm_rms_epsilon"),
        rope_base=metadata.number(f"{name}.rope.freq_base", 10000.0),
    )
    return replace(config, rope_divisors=_rope_divisors(metadata, config, tensors))


def _rope_divisors(metadata: Metadata, config: Config, tensors: Mapping[str, Tensor]) -> tuple[float, ...]:
    prefix = f"{config.architecture}.rope"
    scaling = metadata.text(f"{prefix}.scaling.type", "linear")
    if metadata.number(f"{prefix}.scaling.attn_factor", 1.0) != 1.0:
        scaling = "attn_factor"
    if scaling not in ("none", "linear"):
        raise ModelError(
            f"{metadata.path} uses the RoPE scaling {scaling[:40]}, which is not supported; "
            "use a build of the model with none, linear or Llama 3 scaling"
        )
    old_factor = metadata.number(f"{prefix}.scale_linear", 0.0, low=0)
    factor = metadata.number(f"{prefix}.scaling.factor", old_factor, low=0)  # Zero means unset.
    divisors = np.full(config.head_size // 2, factor if factor and scaling == "linear" else 1.0)
    if (factors := tensors.get(ROPE_FACTORS)) and factors.shape == divisors.shape:  # The plan refuses any other.
        require_readable(factors)
        values = factors.dequantize()
        if not (np.isfinite(values).all() and (values > 0).all()):
            raise ModelError(f"{metadata.path}: rope_freqs.weight is not all positive; download it again")
        divisors *= values
    return () if (divisors == 1).all() else tuple(divisors.tolist())


def attention_spec(config: Config, rope_halves: bool) -> AttentionSpec:
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    with np.errstate(all="ignore"):  # An absurd base shows up later, as non-finite logits.
        frequencies = (config.rope_base**-exponents / (config.rope_divisors or 1.0)).astype(np.float32)
    scale = float(1 / np.sqrt(np.float32(config.head_size)))
    rope = Rope(tuple(frequencies.tolist()), rope_halves)
    return AttentionSpec(config.heads, config.kv_heads, config.head_size, scale, rope)


def norm(config: Config, name: str, size: int) -> Norm[Group]:
    return Norm(Group.of((f"{name}.weight", (size,))), config.norm_epsilon)


def layer(config: Config, spec: AttentionSpec, block: str) -> LayerPlan:
    width, ffn_width, q_width = config.width, config.ffn_width, spec.heads * spec.head_size
    qkv = {"attn_q": q_width, **dict.fromkeys(("attn_k", "attn_v"), spec.kv_heads * spec.head_size)}

    def matrices(columns: int, **rows: int) -> Group:
        return Group.of(*((f"{block}.{name}.weight", (count, columns)) for name, count in rows.items()))

    biases = Group.of(*((f"{block}.{name}.bias", (count,)) for name, count in qkv.items()), optional=True)
    return Layer(
        mixer=Attention(spec, norm(config, f"{block}.attn_norm", width), matrices(width, **qkv), biases),
        mixer_out=matrices(q_width, attn_output=width),
        ffn=Ffn(
            norm=norm(config, f"{block}.ffn_norm", width),
            gate_up=matrices(width, ffn_gate=ffn_width, ffn_up=ffn_width),
            down=matrices(ffn_width, ffn_down=width),
        ),
    )


def network(config: Config, tied: bool, layer_of: Callable[[str], LayerPlan]) -> Plan:
    embed, output = (Group.of((name, (config.vocab_size, config.width))) for name in (EMBEDDING, OUTPUT))
    layers = tuple(layer_of(f"blk.{index}") for index in range(config.layers))
    return Network(embed, layers, norm(config, "output_norm", config.width), embed if tied else output)
