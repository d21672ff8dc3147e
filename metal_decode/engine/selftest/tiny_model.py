"""The self-test's tiny model: one of each kind of layer in a real model, with its tensor types and random weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from metal_decode.formats import synthetic
from metal_decode.formats import tensor_map as tensor_maps
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.layers import Attention, DeltaNet, Gemma4Extras, Mlp, Norm, OutProj, Router
from metal_decode.formats.tensor_map import TensorGroup, TensorMap, TensorRef

_HIDDEN = 256  # The columns of every matrix: a whole number of blocks in any tensor type.
_HEADS, _KV_HEADS, _HEAD_DIM, _VOCABULARY, _WINDOW = 4, 2, 64, 131, 5
_EXPERTS = 3  # All are chosen, in some order. Otherwise rounding could flip a near-tie, and fail the check.


class _Shrinker:
    """Shrinks a tensor map. Tensor names lose their layer number, so that layers of one kind compare equal."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = checkpoint.tensors
        self.types: dict[str, str] = {}

    def group(self, group: TensorGroup, *shapes: tuple[int, ...]) -> TensorGroup:
        """Give the group's tensors new shapes: one for all of them, or one for each."""
        refs = []
        for index, ref in enumerate(group.refs):
            name = f"{index}.{ref.name.split('.', 2)[2] if ref.name.startswith('blk.') else ref.name}"
            kind = self._tensors[ref.name].type if ref.name in self._tensors else "F32"
            self.types.setdefault(name, kind if kind in synthetic.TYPES else "Q8_0")
            refs.append(TensorRef(name, shapes[index % len(shapes)]))
        return TensorGroup(tuple(refs), group.is_matrix)

    def vector(self, group: TensorGroup | None, *shape: int) -> TensorGroup | None:
        present = [ref for ref in group.refs if ref.name in self._tensors] if group else []
        return self.group(TensorGroup((present[0],), is_matrix=False), shape) if present else None

    def norm(self, norm: Norm[TensorGroup], size: int = _HIDDEN) -> Norm[TensorGroup]:
        return replace(norm, weight=self.group(norm.weight, (size,)))

    def out_proj(self, proj: tensor_maps.OutProjMap, *stack: int) -> tensor_maps.OutProjMap:
        matrix = self.group(proj.matrix, (*stack, _HIDDEN, _HIDDEN))
        return OutProj(matrix, self.vector(proj.bias, *stack, _HIDDEN), proj.norm and self.norm(proj.norm))

    def attention(self, attn: tensor_maps.AttentionMap) -> tensor_maps.AttentionMap:
        real, rope = attn.spec, attn.spec.rope
        pairs = max(1, len(rope.frequencies) * _HEAD_DIM // real.head_dim)
        frequencies = tuple(rope.frequencies[i * len(rope.frequencies) // pairs] for i in range(pairs))
        spec = replace(
            real,
            heads=_HEADS,
            kv_heads=_KV_HEADS,
            head_dim=_HEAD_DIM,
            scale=_HEAD_DIM**-0.5 / rope.attn_factor**2,
            rope=replace(rope, frequencies=frequencies),
            window=real.window and _WINDOW,
            query_scale_by_position=real.query_scale_by_position and (0.1, _WINDOW),
        )
        return Attention(
            spec=spec,
            norm=self.norm(attn.norm),
            qkv=self.group(attn.qkv, *((n_rows, _HIDDEN) for n_rows in spec.proj_dims)),
            bias=self.vector(attn.bias, sum(spec.proj_dims)),
            q_norm=attn.q_norm and self.norm(attn.q_norm, _HEAD_DIM),
            k_norm=attn.k_norm and self.norm(attn.k_norm, _HEAD_DIM),
            sinks=self.vector(attn.sinks, _HEADS),
            o_proj=self.out_proj(attn.o_proj),
        )

    def delta_net(self, net: tensor_maps.DeltaNetMap) -> tensor_maps.DeltaNetMap:
        spec = replace(net.spec, key_heads=_KV_HEADS, value_heads=_HEADS, head_dim=_HEAD_DIM)
        return DeltaNet(
            spec=spec,
            norm=self.norm(net.norm),
            qkv=self.group(net.qkv, *((n_rows, _HIDDEN) for n_rows in spec.proj_dims)),
            convolution=self.group(net.convolution, (spec.channels, spec.conv_kernel)),
            ssm_a=self.group(net.ssm_a, (_HEADS,)),
            dt_bias=self.group(net.dt_bias, (_HEADS,)),
            # With a real epsilon, the norm would magnify the rounding of a head whose output is near zero.
            out_norm=Norm(self.group(net.out_norm.weight, (_HEAD_DIM,)), 1e-3),
            o_proj=self.out_proj(net.o_proj),
        )

    def router(self, router: tensor_maps.RouterMap) -> tensor_maps.RouterMap:
        bias, scales = (self.vector(group, _EXPERTS) for group in (router.bias, router.scales))
        matrix = self.group(router.matrix, (_EXPERTS, _HIDDEN))
        return Router(self.norm(router.norm), matrix, _EXPERTS, bias, max(router.logit_scale, 0.5), scales)

    def mlp(self, mlp: tensor_maps.MlpMap) -> tensor_maps.MlpMap:
        stack = (_EXPERTS,) if mlp.router else ()
        return Mlp(
            norm=self.norm(mlp.norm),
            gate_up=self.group(mlp.gate_up, (*stack, _HIDDEN, _HIDDEN)),
            down=self.out_proj(mlp.down, *stack),
            activation=mlp.activation,
            bias=self.vector(mlp.bias, *stack, 2 * _HIDDEN),
            router=mlp.router and self.router(mlp.router),
            shared_expert_gate=mlp.shared_expert_gate and self.group(mlp.shared_expert_gate, (1, _HIDDEN)),
        )

    def gemma4(self, extras: Gemma4Extras[TensorGroup, TensorGroup]) -> Gemma4Extras[TensorGroup, TensorGroup]:
        if weights := extras.per_layer_input:
            gate = self.group(weights.gate, (_HIDDEN, _HIDDEN))
            weights = replace(weights, gate=gate, out=self.out_proj(weights.out))
        return replace(extras, per_layer_input=weights, output_scale=self.vector(extras.output_scale, 1))

    def layer(self, layer: tensor_maps.LayerMap) -> tensor_maps.LayerMap:
        rules: dict[type, Callable[[Any], object]] = {Attention: self.attention, DeltaNet: self.delta_net}
        rules |= {Mlp: self.mlp, Norm: self.norm, Gemma4Extras: self.gemma4}
        return tensor_maps.map_leaves(layer, tuple(rules), lambda node: rules[type(node)](node))


def _numbered(number: int, group: TensorGroup) -> TensorGroup:
    return replace(group, refs=tuple(replace(ref, name=f"blk.{number}/{ref.name}") for ref in group.refs))


def of(checkpoint: Checkpoint) -> Checkpoint:
    full, shrinker = checkpoint.tensor_map, _Shrinker(checkpoint)
    shrunk = [shrinker.layer(layer) for layer in full.layers]
    unique = list(dict.fromkeys(shrunk))
    layers = []
    for number, layer in enumerate(unique if len(unique) > 1 else unique * 2):
        source = None if layer.kv_source_layer is None else unique.index(shrunk[layer.kv_source_layer])
        numbered = tensor_maps.map_leaves(layer, TensorGroup, partial(_numbered, number))
        layers.append(replace(numbered, kv_source_layer=source))
    if per_layer := full.per_layer_embeddings:
        table = shrinker.group(per_layer.table, (_VOCABULARY, len(layers) * _HIDDEN))
        projection = shrinker.group(per_layer.projection, (len(layers) * _HIDDEN, _HIDDEN))
        per_layer = replace(per_layer, table=table, projection=projection, norm=shrinker.norm(per_layer.norm))
    # The LM head is never tied to the embeddings: a token's own logit would then dwarf all errors.
    output = TensorGroup((TensorRef("output.weight", (_VOCABULARY, _HIDDEN)),))
    shrinker.types["output.weight"] = shrinker.types[shrinker.group(full.output, ()).refs[0].name]
    tensor_map = TensorMap(
        embed=shrinker.group(full.embed, (_VOCABULARY, _HIDDEN)),
        layers=tuple(layers),
        output_norm=shrinker.norm(full.output_norm),
        output=output,
        embed_scale=min(full.embed_scale, 3.0),
        per_layer_embeddings=per_layer,
        logit_scale=1.0 if full.logit_scale == 1 else 0.8,
        logit_softcap=full.logit_softcap and 8.0,
    )
    config = replace(checkpoint.config, hidden_size=_HIDDEN, layers=len(layers), vocab_size=_VOCABULARY)
    types = shrinker.types
    return synthetic.random_checkpoint(config, lambda name: types[name.rpartition("/")[2]], tensor_map=tensor_map)
