"""A small model with one of each kind of layer that a real one has, in its types, on random weights."""

from dataclasses import replace
from functools import partial
from typing import cast

from metal_decode.formats import plan as plans
from metal_decode.formats import synthetic
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.layers import Attention, DeltaNet, End, Ffn, Inlet, LayerEmbeddings, Norm, Router
from metal_decode.formats.plan import Group, LayerPlan, Plan, Slot

_WIDTH = 256  # Of every matrix: one block of any type.
_HEADS, _KV_HEADS, _HEAD_SIZE, _VOCABULARY, _REACH = 4, 2, 64, 131, 5
_EXPERTS = 3  # All are chosen, in some order. Otherwise rounding could flip a near-tie, and fail the check.


class _Shrinker:
    """Its slots are named by their place in the layer, so layers of one kind come out equal."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = checkpoint.tensors
        self.types: dict[str, str] = {}

    def group(self, group: Group, *shapes: tuple[int, ...]) -> Group:
        """With one shape for all its slots, or one for each."""
        slots = []
        for index, slot in enumerate(group.slots):
            name = f"{index}.{slot.name.split('.', 2)[2] if slot.name.startswith('blk.') else slot.name}"
            kind = self._tensors[slot.name].type if slot.name in self._tensors else "F32"
            self.types.setdefault(name, kind if kind in synthetic.TYPES else "Q8_0")
            slots.append(Slot(name, shapes[index % len(shapes)]))
        return Group(tuple(slots), group.is_matrix)

    def vector(self, group: Group | None, *shape: int) -> Group | None:
        present = [slot for slot in group.slots if slot.name in self._tensors] if group else []
        return self.group(Group((present[0],), is_matrix=False), shape) if present else None

    def norm(self, norm: Norm[Group], size: int = _WIDTH) -> Norm[Group]:
        return replace(norm, weight=self.group(norm.weight, (size,)))

    def end(self, end: End[Group, Group], *stack: int) -> End[Group, Group]:
        matrix = self.group(end.matrix, (*stack, _WIDTH, _WIDTH))
        return End(matrix, self.vector(end.bias, *stack, _WIDTH), end.norm and self.norm(end.norm))

    def attention(self, mixer: Attention[Group, Group]) -> Attention[Group, Group]:
        own, frequencies = mixer.spec, mixer.spec.rope.frequencies
        pairs = max(1, len(frequencies) * _HEAD_SIZE // own.head_size)
        spec = replace(
            own,
            heads=_HEADS,
            kv_heads=_KV_HEADS,
            head_size=_HEAD_SIZE,
            scale=_HEAD_SIZE**-0.5 / own.rope.gain**2,
            rope=replace(own.rope, frequencies=tuple(frequencies[i * len(frequencies) // pairs] for i in range(pairs))),
            window=own.window and _REACH,
            temperature=own.temperature and (0.1, _REACH),
        )
        return Attention(
            spec=spec,
            norm=self.norm(mixer.norm),
            qkv=self.group(mixer.qkv, *((height, _WIDTH) for height in spec.heights)),
            bias=self.vector(mixer.bias, sum(spec.heights)),
            q_norm=mixer.q_norm and self.norm(mixer.q_norm, _HEAD_SIZE),
            k_norm=mixer.k_norm and self.norm(mixer.k_norm, _HEAD_SIZE),
            sinks=self.vector(mixer.sinks, _HEADS),
        )

    def delta_net(self, net: DeltaNet[Group, Group]) -> DeltaNet[Group, Group]:
        spec = replace(net.spec, key_heads=_KV_HEADS, value_heads=_HEADS, head_size=_HEAD_SIZE)
        return DeltaNet(
            spec=spec,
            norm=self.norm(net.norm),
            qkv=self.group(net.qkv, *((height, _WIDTH) for height in spec.heights)),
            convolution=self.group(net.convolution, (spec.channels, spec.taps)),
            rates=self.group(net.rates, (_HEADS,)),
            rate_bias=self.group(net.rate_bias, (_HEADS,)),
            # With a real epsilon, the norm would magnify the rounding of a head that found next to nothing.
            out_norm=Norm(self.group(net.out_norm.weight, (_HEAD_SIZE,)), 1e-3),
        )

    def router(self, router: Router[Group, Group]) -> Router[Group, Group]:
        bias, scales = (self.vector(group, _EXPERTS) for group in (router.bias, router.scales))
        matrix = self.group(router.matrix, (_EXPERTS, _WIDTH))
        return Router(self.norm(router.norm), matrix, _EXPERTS, bias, max(router.gain, 0.5), scales)

    def ffn(self, ffn: Ffn[Group, Group]) -> Ffn[Group, Group]:
        stack = (_EXPERTS,) if ffn.router else ()
        return Ffn(
            norm=self.norm(ffn.norm),
            gate_up=self.group(ffn.gate_up, (*stack, _WIDTH, _WIDTH)),
            down=self.end(ffn.down, *stack),
            activation=ffn.activation,
            bias=self.vector(ffn.bias, *stack, 2 * _WIDTH),
            router=ffn.router and self.router(ffn.router),
            share=ffn.share and self.group(ffn.share, (1, _WIDTH)),
        )

    def layer(self, layer: LayerPlan) -> LayerPlan:
        mixer, inlet = layer.mixer, layer.inlet
        return replace(
            layer,
            mixer=self.attention(mixer) if isinstance(mixer, Attention) else self.delta_net(mixer),
            mixer_out=self.end(layer.mixer_out),
            ffns=tuple(map(self.ffn, layer.ffns)),
            ffns_norm=layer.ffns_norm and self.norm(layer.ffns_norm),
            inlet=inlet and Inlet(self.group(inlet.gate, (_WIDTH, _WIDTH)), self.end(inlet.out)),
            scale=self.vector(layer.scale, 1),
        )


def _numbered(number: int, group: Group) -> Group:
    return replace(group, slots=tuple(replace(slot, name=f"blk.{number}/{slot.name}") for slot in group.slots))


def of(checkpoint: Checkpoint) -> Checkpoint:
    whole, small = checkpoint.plan, _Shrinker(checkpoint)
    each = [small.layer(layer) for layer in whole.layers]
    kinds = list(dict.fromkeys(each))
    kinds = [k if k.borrows is None else replace(k, borrows=kinds.index(each[k.borrows])) for k in kinds]
    layers = [
        plans.mapped(kind, partial(_numbered, index)) for index, kind in enumerate(kinds * (1 if kinds[1:] else 2))
    ]
    if own := whole.layer_embeddings:
        table, projection = (_VOCABULARY, len(layers) * _WIDTH), (len(layers) * _WIDTH, _WIDTH)
        own = LayerEmbeddings(
            small.group(own.table, table), small.group(own.projection, projection), small.norm(own.norm)
        )
    output = Group((Slot("output.weight", (_VOCABULARY, _WIDTH)),))  # Tied, a token's own logit would dwarf all errors.
    small.types["output.weight"] = small.types[small.group(whole.output, ()).slots[0].name]
    plan = Plan(
        embed=small.group(whole.embed, (_VOCABULARY, _WIDTH)),
        layers=cast(tuple[LayerPlan, ...], tuple(layers)),
        output_norm=small.norm(whole.output_norm),
        output=output,
        embed_scale=min(whole.embed_scale, 3.0),
        layer_embeddings=own,
        cap=whole.cap and 8.0,
    )
    config = replace(checkpoint.config, width=_WIDTH, layers=len(layers), vocab_size=_VOCABULARY)
    return synthetic.random_checkpoint(config, lambda name: small.types[name.rpartition("/")[2]], plan=plan)
