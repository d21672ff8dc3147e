"""A function's graph as MLX exports it: replayed with emulated kernels, or counted in Metal dispatches."""

import re
from collections import Counter, defaultdict
from math import prod

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from metal_decode.kernels.kv_cache import padded_kv_len
from metal_decode.kernels.metal.source import KERNELS
from metal_decode.model import pure_forward
from tests.msl.dispatch import dispatch

_METAL_KERNEL = mx.fast.metal_kernel
_VIEWS = {"Split", "Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unflatten"}
TWO_PASS_KEYS = 1024  # From this many keys on, MLX's attention takes two dispatches on a Max chip.
_SUM, _MAX = 2, 5  # Of MLX's kinds of reduction.
_KERNEL_NAME = re.compile(f"_md_({'|'.join(sorted(KERNELS, reverse=True))})")
_ELEMENTWISE = {
    "Abs": mx.abs,
    "Add": mx.add,
    "Cos": mx.cos,
    "Divide": mx.divide,
    "Exp": mx.exp,
    "FloorDivide": mx.floor_divide,
    "LessEqual": mx.less_equal,
    "Log1p": mx.log1p,
    "LogAddExp": mx.logaddexp,
    "Maximum": mx.maximum,
    "Minimum": mx.minimum,
    "Multiply": mx.multiply,
    "Negative": mx.negative,
    "Remainder": mx.remainder,
    "Round": mx.round,
    "Sigmoid": mx.sigmoid,
    "Sin": mx.sin,
    "Subtract": mx.subtract,
    "Tanh": mx.tanh,
    "AsType": lambda x: x,
}

_tracing = []  # The graph that is being exported, if any.


def is_tracing():
    return bool(_tracing)


def _listed(result):
    return result if isinstance(result, list) else [result]


def as_one_node(function):
    """Keep a call whole in exported graphs. It is one kernel on Metal, but dozens of primitives on Linux."""

    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        if not is_tracing():
            return result
        slots = dict(enumerate(args)) | kwargs
        arrays = {key: value for key, value in slots.items() if isinstance(value, mx.array)}
        others = {key: None if key in arrays else value for key, value in slots.items()}
        calls = _tracing[-1].calls
        calls.append((function, others, list(arrays)))
        names = [f"input{index}" for index in range(len(arrays))]
        results = _listed(result)
        marker = _METAL_KERNEL(f"call_{len(calls) - 1}", names, [f"out{i}" for i in range(len(results))], "")
        shapes = {"output_shapes": [each.shape for each in results], "output_dtypes": [each.dtype for each in results]}
        marked = marker(inputs=list(arrays.values()), grid=(1, 1, 1), threadgroup=(1, 1, 1), **shapes)
        return marked if isinstance(result, list) else marked[0]

    return call


class Graph:
    def __init__(self, function, *args):
        self.calls = []
        keys, arrays = zip(*tree_flatten(list(args)), strict=True)

        def flat(*tracers):
            results = tree_flatten([function(*tree_unflatten(list(zip(keys, tracers, strict=True))))])
            self._result_keys = [key for key, _ in results]
            return [array for _, array in results]

        events = []
        _tracing.append(self)
        try:
            mx.export_function(events.append, flat, *arrays)
        finally:
            _tracing.pop()
        self._nodes = [event for event in events if event["type"] == "primitive"]
        parts = {event["type"]: event[event["type"]] for event in events if event["type"] in event}
        self._inputs, self._outputs, self._constants = parts["inputs"], parts["outputs"], dict(parts["constants"])

    def __call__(self, *args):
        values = dict(self._constants)
        for (name, shape, dtype), (_, array) in zip(self._inputs, tree_flatten(list(args)), strict=True):
            assert (array.shape, array.dtype) == (shape, dtype), "the graph was traced for other inputs"
            values[name] = array
        for node in self._nodes:
            inputs = [values[name] for name, _, _ in node["inputs"]]
            for (name, shape, dtype), array in zip(node["outputs"], self._evaluate(node, inputs), strict=True):
                assert array.shape == shape, node["name"]
                values[name] = array.astype(dtype)
        results = [values[name] for name, _, _ in self._outputs]
        return tree_unflatten(list(zip(self._result_keys, results, strict=True)))[0]

    def kernels(self):
        """The name, source, grid and threadgroup size that MLX would give to Metal, for each of our kernels."""
        calls = [node["arguments"] for node in self._nodes if node["name"] == "CustomKernel"]
        return [(_KERNEL_NAME.search(call[0])[1], call[1], call[3:6], call[6:9]) for call in calls if "_md_" in call[0]]

    def output_bytes(self, kernel, dtype):
        """The size of all the outputs of this type that one of our kernels writes."""
        nodes = [
            node for node in self._nodes if node["name"] == "CustomKernel" and f"_md_{kernel}" in node["arguments"][0]
        ]
        return sum(prod(shape) * dtype.size for node in nodes for _, shape, own in node["outputs"] if own == dtype)

    def _call_of(self, node):
        words = node["arguments"][0].split("_")
        return self.calls[int(words[3])] if words[2] == "call" else None

    def _evaluate(self, node, inputs):
        name, arguments, (_, shape, _) = node["name"], node["arguments"], node["outputs"][0]
        if name == "CustomKernel" and (call := self._call_of(node)):
            function, others, keys = call
            slots = others | dict(zip(keys, inputs, strict=True))
            named = {key: value for key, value in slots.items() if isinstance(key, str)}
            return _listed(function(*(value for key, value in slots.items() if key not in named), **named))
        if name == "CustomKernel":
            outputs = [output[1:] for output in node["outputs"]]
            return dispatch(*arguments[:2], arguments[3:6], arguments[6:9], inputs, outputs)
        if name == "View":
            return [inputs[0].view(node["outputs"][0][2])]
        if name == "Split":
            return mx.split(inputs[0], *arguments)
        return [_primitive(name, arguments, inputs, shape)]

    def dispatches(self):
        """Metal dispatches by kind. Views cost none, and mx.compile fuses each chain of element-wise primitives."""
        readers = defaultdict(list)
        for node in self._nodes:
            for name, _, _ in node["inputs"]:
                readers[name].append(node)

        def feeds_only_elementwise(node):
            after = readers[node["outputs"][0][0]]
            return len(after) == 1 and after[0]["name"] in _ELEMENTWISE

        counts = Counter()
        for node in self._nodes:
            name = node["name"]
            if name == "CustomKernel":
                call = self._call_of(node)
                kernel = call[0].__name__ if call else _KERNEL_NAME.search(node["arguments"][0])[1]
                is_two_pass = kernel == "scaled_dot_product_attention" and node["inputs"][1][1][2] >= TWO_PASS_KEYS
                counts[kernel] += 2 if is_two_pass else 1
            elif name not in _VIEWS and not (name in _ELEMENTWISE and feeds_only_elementwise(node)):
                counts[name] += len(node["inputs"]) if name == "Concatenate" else 1  # It copies each input.
        return counts


def _primitive(name, arguments, inputs, shape):
    match name:
        case "Broadcast":
            return mx.broadcast_to(inputs[0], shape)
        case "Slice":
            return inputs[0][tuple(map(slice, *arguments))]
        case "Transpose":
            return inputs[0].transpose(arguments[0])
        case "ArgSort":
            return mx.argsort(inputs[0], *arguments)
        case "Softmax":
            return mx.softmax(inputs[0], axis=-1)
        case "GatherAxis":
            return mx.take_along_axis(*inputs, *arguments)
        case "ScatterAxis":
            return mx.put_along_axis(*inputs, arguments[1])
        case "Reduce" if arguments[0] == _SUM:
            return inputs[0].sum(arguments[1], keepdims=True)
        case "Reduce" if arguments[0] == _MAX:
            return inputs[0].max(arguments[1], keepdims=True)
        case "Hadamard":
            return mx.hadamard_transform(inputs[0], *arguments)
        case "Depends" | "Full":
            return inputs[0]
        case "Arange":
            return mx.arange(*arguments)
        case "Concatenate":
            return mx.concatenate(inputs, *arguments)
        case "Gather" if arguments[0] == [0]:
            return inputs[0][inputs[1]].reshape(shape)
        case "Matmul":
            return inputs[0].astype(mx.float32) @ inputs[1].astype(mx.float32)
    return inputs[0].reshape(shape) if name in _VIEWS else _ELEMENTWISE[name](*inputs)


def metal_kernel(*args, **kwargs):
    """`mx.fast.metal_kernel` for Linux: a call is exported, and what MLX would give to Metal is emulated."""
    kernel = _METAL_KERNEL(*args, **kwargs)

    def call(inputs, **options):
        if is_tracing():
            return kernel(inputs=inputs, **options)
        return Graph(lambda *tracers: kernel(inputs=list(tracers), **options), *inputs)(*inputs)

    return call


def compile_by_export(function):
    """`mx.compile` for Linux: the function is traced once, and every later call replays that same graph."""
    graphs = []

    def call(*args):
        if not graphs:
            graphs.append(Graph(function, *args))
        return graphs[0](*args)

    return call


def pass_arguments(model, width=1, depth=0):
    sequence = model.sequence()
    sequence.reserve(depth + width)
    positions = mx.array(list(range(depth, depth + width)))
    return mx.array([1] * width, mx.uint32), positions, [state.arrays for state in sequence.states]


def pass_graph(model, width=1, depth=0):
    """A compiled pass of one sequence."""
    step = pure_forward(model.kernels, model.weights, (width,), kv_lens=(padded_kv_len(depth + width),))
    return Graph(step, *pass_arguments(model, width, depth))


def prefill_graph(model, n_tokens):
    """A pass over a new sequence. It cannot be traced if it waits for the GPU."""
    return Graph(lambda tokens: model((model.sequence(), tokens)), mx.zeros(n_tokens, mx.uint32))
