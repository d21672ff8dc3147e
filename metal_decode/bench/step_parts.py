"""The operations of one step, in order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import mlx.core as mx
import numpy as np

from metal_decode import engine
from metal_decode.bench.ours import cache_type
from metal_decode.engine import chains
from metal_decode.formats import layers
from metal_decode.formats.plan import Group, LayerPlan, state_bytes
from metal_decode.kernels.base import Attention, DeltaNet, End, Ffn, Layer, Route
from metal_decode.kernels.batch import Batch, positions_of
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.state import KvCache, State
from metal_decode.model.sequence import TokenSequence

Kind = tuple[str, str]  # An operation's name, and its tensors' types.


@dataclass(frozen=True)
class Part:
    kind: Kind
    bytes: int  # The file's, or for attention the cache's.
    start: mx.array
    link: chains.Link
    matrix: Matrix | None = None


class _Lister:
    def __init__(self, loaded: engine.Engine, sequence: TokenSequence) -> None:
        self._checkpoint, self._weights, self._ops = loaded.checkpoint, loaded.model.weights, loaded.kernels
        self._sequence, self._random, starts = sequence, np.random.default_rng(0), (sequence.length,)
        self._at = Batch(mx.zeros(1, mx.uint32), (1,), positions_of(starts, (1,)) if self._ops.compiles else starts)

    def step(self) -> Iterator[Part]:
        plan, weights, ops = self._checkpoint.plan, self._weights, self._ops
        yield self._lookup("embed", plan.embed, weights.embed)
        if (planned := plan.layer_embeddings) and (own := weights.layer_embeddings):
            yield self._lookup("layer embed", planned.table, own.table)
            yield self._multiply("layer projection", planned.projection, own.projection)
        for index, (each, layer) in enumerate(zip(plan.layers, weights.layers, strict=True)):
            yield from self._layer(
                each, layer, self._sequence.states[index if layer.borrows is None else layer.borrows]
            )
        yield self._part(
            "output",
            plan.output,
            weights.output,
            partial(chains.project, ops, matrix=weights.output, norm=weights.output_norm),
        )
        if limit := weights.cap:
            yield Part(("cap", ""), 0, self._values(1, self._checkpoint.config.vocab_size), lambda x: ops.cap(x, limit))

    def _layer(self, plan: LayerPlan, layer: Layer, state: State) -> Iterator[Part]:
        mixer = layer.mixer
        if isinstance(mixer, layers.DeltaNet):
            yield from self._delta_net(plan.mixer.qkv, mixer, state)
        else:
            yield from self._attention(plan.mixer.qkv, mixer, cast(KvCache, state))
        yield self._join("attn_output", plan.mixer_out.matrix, layer.mixer_out)
        for groups, ffn in zip(plan.ffns, layer.ffns, strict=True):
            yield from self._ffn(groups, ffn)
        if plan.inlet and layer.inlet:
            yield self._multiply("inlet gate", plan.inlet.gate, layer.inlet.gate)
            yield self._join("inlet", plan.inlet.out.matrix, layer.inlet.out)

    def _attention(self, group: Group, mixer: Attention, cache: KvCache) -> Iterator[Part]:
        spec, dtype, at = mixer.spec, self._ops.cache_dtype, self._at
        yield self._part("qkv", group, mixer.qkv, partial(chains.qkv, self._ops, mixer=mixer, at=at))
        q = self._values(1, spec.heads, 1, spec.head_size).astype(dtype)
        kv = None if spec.projects == "q" else self._values(2, spec.kv_heads, 1, spec.head_size).astype(dtype)
        size = state_bytes(spec, self._sequence.length + 1, dtype.size)
        yield Part(("attention", cache_type(dtype)), size, q, chains.attend(cache, q, kv, at, mixer.sinks))

    def _delta_net(self, group: Group, net: DeltaNet, state: State) -> Iterator[Part]:
        yield self._part(
            "delta projections", group, net.qkv, partial(chains.project, self._ops, matrix=net.qkv, norm=net.norm)
        )
        rows = self._values(1, sum(net.spec.heights))
        yield Part(
            ("delta net", "f32"),
            state_bytes(net.spec, 0, 0),
            rows,
            chains.recur(self._ops, rows, net, state.arrays[:2]),
        )

    def _ffn(self, groups: layers.Ffn[Group, Group], ffn: Ffn) -> Iterator[Part]:
        ops, route, prefix = self._ops, None, "experts' " * bool(ffn.router)
        if groups.router and (router := ffn.router):
            yield self._part("router", groups.router.matrix, router.matrix, partial(chains.route, ops, router=router))
            experts = self._random.permutation(groups.gate_up.experts)[None, : router.used].astype(np.uint32)
            route = Route(mx.array(experts), self._values(1, router.used))
        link = partial(chains.glu, ops, ffn=ffn, route=route)
        yield self._part(f"{prefix}swiglu", groups.gate_up, ffn.gate_up, link, route)
        if groups.share and ffn.share is not None:
            yield self._part(
                "shared expert's gate",
                groups.share,
                ffn.share,
                partial(chains.project, ops, matrix=ffn.share, norm=ffn.norm),
            )
        yield self._join(f"{prefix}ffn_down", groups.down.matrix, ffn.down, route)

    def _join(self, name: str, group: Group, end: End, route: Route | None = None) -> Part:
        def link(x: mx.array) -> chains.Link:
            x = self._values(*route.experts.shape, x.size) if route else x
            return chains.join(self._ops, x, end, self._checkpoint.config.width, route)

        return self._part(name, group, end.matrix, link, route)

    def _multiply(self, name: str, group: Group, matrix: Matrix) -> Part:
        return self._part(name, group, matrix, partial(chains.multiply, self._ops, matrix=matrix))

    def _lookup(self, name: str, group: Group, table: Matrix) -> Part:
        whole = self._part(name, group, table, lambda x: lambda last: table.rows(self._at.tokens))
        return replace(whole, bytes=whole.bytes // group.slots[0].height)

    def _part(
        self,
        name: str,
        group: Group,
        matrix: Matrix,
        link: Callable[[mx.array], chains.Link],
        route: Route | None = None,
    ) -> Part:
        tensors = self._checkpoint.tensors_of(group)
        size = sum(tensor.data.size // tensor.experts for tensor in tensors) * (route.experts.size if route else 1)
        x = self._values(1, tensors[0].shape[-1])
        return Part((name, "+".join(dict.fromkeys(tensor.type for tensor in tensors))), size, x, link(x), matrix)

    def _values(self, *shape: int) -> mx.array:
        return mx.array(self._random.standard_normal(shape, np.float32))


def parts(loaded: engine.Engine, sequence: TokenSequence) -> Iterator[Part]:
    """Of the step after this sequence, on the loaded weights."""
    return _Lister(loaded, sequence).step()
