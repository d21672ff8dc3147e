"""The operations of one step, in order, and two ways to time them."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx
import numpy as np

from metal_decode import engine
from metal_decode.bench.ours import cache_type
from metal_decode.engine import chains
from metal_decode.formats.plan import Group, cache_bytes
from metal_decode.kernels import apple
from metal_decode.kernels.batch import Batch, positions_of
from metal_decode.kernels.state import State
from metal_decode.model.sequence import TokenSequence

Kind = tuple[str, str]  # An operation's name, and its tensors' types.
ORCHESTRATION: Kind = ("orchestration", "")


@dataclass(frozen=True)
class Part:
    kind: Kind
    bytes: int  # The file's, or for attention the cache's.
    start: mx.array
    link: chains.Link


@dataclass(frozen=True)
class Span:
    kind: Kind
    start_ns: int
    ns: int


def parts(loaded: engine.Engine, sequence: TokenSequence) -> Iterator[Part]:
    """Of the step after this sequence, on the loaded weights."""
    checkpoint, kernels, weights = loaded.checkpoint, loaded.kernels, loaded.model.weights
    plan, random, token = checkpoint.plan, np.random.default_rng(0), mx.zeros(1, mx.uint32)
    starts = (sequence.length,)
    at = Batch(token, (1,), positions_of(starts, (1,)) if kernels.compiles else starts)

    def values(*shape: int) -> mx.array:
        return mx.array(random.standard_normal(shape, np.float32))

    def part(name: str, group: Group, make: Callable[[mx.array], chains.Link], rows: int | None = None) -> Part:
        tensors = checkpoint.tensors_of(group)
        size, x = sum(tensor.data.size for tensor in tensors), values(1, tensors[0].shape[1])
        types = "+".join(dict.fromkeys(tensor.type for tensor in tensors))
        return Part((name, types), size * rows // tensors[0].shape[0] if rows else size, x, make(x))

    yield part("embed", plan.embed, lambda x: lambda last: weights.embed.rows(token), rows=1)
    for planned, layer, state in zip(plan.layers, weights.layers, sequence.states, strict=True):
        spec, dtype, width = layer.mixer.spec, kernels.cache_dtype, checkpoint.config.width
        yield part("qkv", planned.mixer.qkv, partial(chains.qkv, kernels, mixer=layer.mixer, at=at))
        q, kv = values(1, spec.heads, 1, spec.head_size), values(2, spec.kv_heads, 1, spec.head_size)
        size = cache_bytes(replace(plan, layers=(planned,)), sequence.length + 1, dtype.size)
        yield Part(
            ("attention", cache_type(dtype)), size, q.astype(dtype), partial(_attend, state, kv.astype(dtype), at)
        )
        adding = partial(chains.project_add, kernels, height=width)
        yield part("attn_output", planned.mixer_out, partial(adding, matrix=layer.mixer_out))
        yield part("swiglu", planned.ffn.gate_up, partial(chains.glu, kernels, ffn=layer.ffn))
        yield part("ffn_down", planned.ffn.down, partial(adding, matrix=layer.ffn.down))
    yield part("output", plan.output, partial(chains.project, kernels, matrix=weights.output, norm=weights.output_norm))


def _attend(state: State, kv: mx.array, at: Batch, q: mx.array) -> mx.array:
    return state.attend(q, kv, at)


def by_clocks(loaded: engine.Engine, each: Sequence[Part], step: Callable[[], object]) -> list[Span] | None:
    """One real step, cut up by the kernels' own clocks. Orchestration is every moment when none of them runs."""
    ends_ns = []

    def run() -> None:
        ends_ns.append(time.perf_counter_ns())
        step()
        ends_ns.append(time.perf_counter_ns())

    if (events := loaded.kernels.clocked(run)) is None:
        return None
    spans, idle_ns = [], ends_ns[0]
    for part, (start_ns, end_ns) in zip(each, events, strict=True):
        spans += [Span(ORCHESTRATION, idle_ns, start_ns - idle_ns), Span(part.kind, start_ns, end_ns - start_ns)]
        idle_ns = end_ns
    return [*spans, Span(ORCHESTRATION, idle_ns, ends_ns[1] - idle_ns)]


class Chains:
    """Each kind of operation over all layers, in one command buffer. The kinds take turns, so none stays in a cache."""

    def __init__(self, loaded: engine.Engine, each: Sequence[Part]) -> None:
        self._kernels, self._chains = loaded.kernels, {}
        for kind in dict.fromkeys(part.kind for part in each):
            own = [part for part in each if part.kind == kind]
            links = [part.link for part in own]

            def chain(x: mx.array, links: list[chains.Link] = links) -> mx.array:
                return chains.through(links, x)

            with mx.stream(self._kernels.stream):
                start = own[0].start * 1  # A trace may not take in an array that it also holds as a constant.
                mx.eval(start, chain(start))  # What the links share is then no part of it.
            # A cache cannot be written from inside a trace, and neither of these has anything to fuse.
            fuses = self._kernels.compiles and kind[0] not in ("embed", "attention")
            self._chains[kind] = partial(mx.compile(chain) if fuses else chain, start)
        self._small = mx.array([1.0])

    def spans(self, build_ns: int) -> list[Span]:
        """A step pays the latency of an evaluation once, so that is moved from each chain to orchestration."""
        with mx.stream(self._kernels.stream):
            timed = {kind: self._time(chain) for kind, chain in self._chains.items()}
            start_ns, latency_ns = self._time(lambda: self._small + self._small)
        spans = [Span(kind, start, max(ns - latency_ns, 0)) for kind, (start, ns) in timed.items()]
        return [*spans, Span(ORCHESTRATION, start_ns, build_ns + latency_ns)]

    def _time(self, chain: Callable[[], mx.array]) -> tuple[int, int]:
        mx.synchronize()  # Until the last buffer lets go of a cache, an update would copy it.
        end = chain()
        with apple.one_command_buffer():
            if self._kernels.device == "gpu":
                mx.async_eval(end)  # It is committed only once all of it is encoded.
            start_ns = time.perf_counter_ns()
            mx.eval(end)
            return start_ns, time.perf_counter_ns() - start_ns
