"""Turns the nodes of an XNNPACK payload into values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any, TypeAlias

from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.formats.executorch.xnnpack_values import IS_INPUT, IS_OUTPUT, NONE, Payload, check_count
from xgraph.formats.foreign import (
    Refusals,
    finished,
    permuted,
    present,
    ranges_each_pixel,
    relabelled,
    require,
    stand_in,
)
from xgraph.formats.narrow_floats import as_stored, converted, moved, widened
from xgraph.ir import dtypes
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.ops.method import check_rank
from xgraph.ops.window import Padding
from xgraph.value import Value

# Flags. The same bit means different things on different nodes.
TRANSPOSED, SAME_PADDING, LEGACY_RESIZE, ALIGN_CORNERS, KEEP_DIMS = 1, 4, 4, 8, 0x40
#: The flags that each kind of node honours. Any other is refused.
_FLAGS = {
    **dict.fromkeys(("XNNFullyConnected", "XNNBatchMatrixMultiply"), TRANSPOSED),
    **dict.fromkeys(("XNNConv2d", "XNNDepthwiseConv2d", "XNNConvTranspose2d"), SAME_PADDING),
    **dict.fromkeys(("XNNAvgPooling2d", "XNNMaxPooling2d", "XNNArgMaxPooling2d"), SAME_PADDING),
    "XNNStaticResizeBilinear2D": LEGACY_RESIZE | ALIGN_CORNERS,
}
#: Flags that any node may have: that its weights are float32, which they declare too, and two about
#: threads and memory. The exporter also gives KEEP_DIMS to pools that keep their axes regardless.
_HINTS = 0x08 | 0x10 | 0x20 | KEEP_DIMS

#: The nodes that apply one op to one or two operands, and that op.
UNARY = {
    "XNNAbs": "abs",
    "XNNApproxGelu": "approx_gelu",
    "XNNCeiling": "ceil",
    "XNNCos": "cos",
    "XNNExp": "exp",
    "XNNFloor": "floor",
    "XNNGelu": "gelu",
    "XNNHardswish": "hardswish",
    "XNNLog": "log",
    "XNNNegate": "negative",
    "XNNReciprocalSquareRoot": "rsqrt",
    "XNNSigmoid": "sigmoid",
    "XNNSin": "sin",
    "XNNSoftmax": "softmax",
    "XNNSquare": "square",
    "XNNSquareRoot": "sqrt",
    "XNNTanh": "tanh",
}
BINARY = {
    "XNNAdd": "add",
    "XNNDiv": "divide",
    "XNNMaximum": "maximum",
    "XNNMinimum": "minimum",
    "XNNMultiply": "multiply",
    "XNNPReLU": "prelu",
    "XNNSubtract": "subtract",
}
#: The nodes that apply `output_min_max`; the others ignore it.
CLAMPING = frozenset(
    {"XNNAdd", "XNNSubtract", "XNNMultiply", "XNNDiv", "XNNClamp", "XNNFullyConnected"}
    | {"XNNConv2d", "XNNDepthwiseConv2d", "XNNConvTranspose2d"}
    | {"XNNAvgPooling2d", "XNNMaxPooling2d", "XNNGlobalAvgPooling2d"}
)


class _Values:
    """The values that exist so far, by id."""

    def __init__(self, payload: Payload, refusals: Refusals) -> None:
        self.payload, self.refusals = payload, refusals
        self.known: dict[int, Value] = {}

    def __getitem__(self, id: int) -> Value:
        """A value to compute on, with narrow floats as float32."""
        return widened(self.declared(id))

    def stored(self, id: int) -> Value:
        """A value that stays narrow if it is a constant."""
        return as_stored(self[id])

    def declared(self, id: int) -> Value:
        if id not in self.known:
            payload, tensor = self.payload, self.payload.tensor(id)
            if tensor.constant_buffer_idx:
                self.known[id] = payload.constant(id)
            else:
                require(self.refusals, f"value {id} is read before any node writes it")
                self.known[id] = stand_in(tensor.dims, payload.dtype(id), payload.quant(id))
        return self.known[id]

    def bias(self, id: int) -> Value | None:
        """An integer bias is in the accumulator's units, whatever scales it carries."""
        if id == NONE:
            return None
        if self.payload.dtype(id) == dtypes.INT32 and self.payload.tensor(id).constant_buffer_idx:
            return Value.new_constant(self.payload.array(id))
        return self[id]

    def quant(self, node: fb.Table) -> Quant | None:
        """The parameters of a node's result, if the node works on quantized numbers."""
        x = self[node.input_id if hasattr(node, "input_id") else node.input1_id]
        return self.payload.quant(node.output_id) if x.quant else None


Rule: TypeAlias = Callable[[_Values, fb.Table], Value | tuple[Value, Value]]


def _unary(op: str) -> Rule:
    return lambda v, n: getattr(v[n.input_id], op)(quant=v.quant(n))


def _binary(op: str) -> Rule:
    return lambda v, n: getattr(v[n.input1_id], op)(v[n.input2_id], quant=v.quant(n))


def _padding(n: fb.Table) -> Padding:
    sides = (n.padding_top, n.padding_bottom), (n.padding_left, n.padding_right)
    if not n.flags & SAME_PADDING:
        return sides
    require(sides == ((0, 0), (0, 0)), "a node cannot have both explicit and 'same' padding")
    return "same"


def _convolution(v: _Values, n: fb.Table, method: Any, filter: Value, **more: Any) -> Value:
    declared = (
        n.groups * n.group_output_channels,
        n.kernel_height,
        n.kernel_width,
        n.group_input_channels,
    )
    require(filter.dims == declared, f"the filter is {filter.dims}, but the node says {declared}")
    return method(
        v[n.input1_id],
        filter,
        v.bias(n.bias_id),
        stride=(n.subsampling_height, n.subsampling_width),
        dilation=(n.dilation_height, n.dilation_width),
        padding=_padding(n),
        groups=n.groups,
        quant=v.quant(n),
        **more,
    )


def _conv(v: _Values, n: fb.Table) -> Value:
    conv = _convolution(v, n, Value.conv2d, v.stored(n.filter_id))
    x, filter, *bias = conv.inputs
    stride, padding = conv.attrs["stride"], conv.attrs["padding"]
    if x.quant is DYNAMIC and ranges_each_pixel(filter, stride, padding, n.groups):
        return conv.with_inputs(x.inputs[0].quantize_dynamic(), filter, *bias)
    return conv


def _depthwise(v: _Values, n: fb.Table) -> Value:
    return _convolution(v, n, Value.conv2d, permuted(v.stored(n.filter_id), (3, 1, 2, 0)))


def _transposed_convolution(v: _Values, n: fb.Table) -> Value:
    extra = n.adjustment_height, n.adjustment_width
    return _convolution(v, n, Value.conv_transpose2d, v.stored(n.filter_id), output_padding=extra)


def _fully_connected(v: _Values, n: fb.Table) -> Value:
    weights = v.stored(n.filter_id)
    weights = permuted(weights, (1, 0)) if n.flags & TRANSPOSED else weights
    return v[n.input1_id].fully_connected(weights, v.bias(n.bias_id), quant=v.quant(n))


def _matmul(v: _Values, n: fb.Table) -> Value:
    y = v.stored(n.input2_id)
    if n.flags & TRANSPOSED:
        y = permuted(y, (*range(y.ndim - 2), y.ndim - 1, y.ndim - 2))
    return v[n.input1_id].matmul(y, quant=v.quant(n))


def _pool(v: _Values, n: fb.Table, method: Any, **more: Any) -> Value:
    return method(
        v[n.input_id],
        (n.pooling_height, n.pooling_width),
        stride=(n.stride_height, n.stride_width),
        padding=_padding(n),
        quant=v.quant(n),
        **more,
    )


def _resize(v: _Values, n: fb.Table) -> Value:
    modes: dict[int, Any] = {
        0: "half_pixel",
        LEGACY_RESIZE: "asymmetric",
        ALIGN_CORNERS: "align_corners",
    }
    require(n.flags in modes, f"the flags {n.flags:#x} are not supported")
    size = n.new_height, n.new_width
    return v[n.input_id].resize_bilinear(size, coordinates=modes[n.flags], quant=v.quant(n))


def _pairs(x: Value, first: Sequence[int], second: Sequence[int]) -> list[tuple[int, int]]:
    require(len(first) == len(second) == x.ndim, f"each of the {x.ndim} axes needs two numbers")
    return list(zip(first, second, strict=True))


def _pad(v: _Values, n: fb.Table) -> Value:
    x = v[n.input_id]
    return x.pad(_pairs(x, n.pre_paddings, n.post_paddings), n.padding_value)


def _slice(v: _Values, n: fb.Table) -> Value:
    """A slice that ends at 0 runs to the end of its axis."""
    x = v[n.input_id]
    check_count(n, n.sizes)
    pairs = _pairs(x, n.offsets, n.sizes)
    return x[tuple(slice(start, start + size or None) for start, size in pairs)]


def _reshape(v: _Values, n: fb.Table) -> Value:
    check_count(n, n.new_shape)
    return v.stored(n.input_id).reshape([size or -1 for size in n.new_shape])


def _transpose(v: _Values, n: fb.Table) -> Value:
    check_count(n, n.perm)
    return v.stored(n.input_id).transpose(n.perm)


def _convert(v: _Values, n: fb.Table) -> Value:
    x, dtype = v.declared(n.input_id), v.payload.dtype(n.output_id)
    return converted(x, dtype) if {x.dtype, dtype} <= dtypes.FLOATS else widened(x)


def _concatenate(count: int) -> Rule:
    def rule(v: _Values, n: fb.Table) -> Value:
        first, *rest = (v[getattr(n, f"input{i + 1}_id")] for i in range(count))
        return first.concatenate(*rest, axis=n.axis, quant=v.quant(n))

    return rule


def _attention(v: _Values, n: fb.Table) -> Value:
    """The scale multiplies each channel of the query."""
    query = v[n.query_id] * v[n.scale_id]
    check_rank(query, 4, "the query [batch, heads, tokens, channels]")
    key, value = (x.expand_dims(1) if x.ndim == 3 else x for x in (v[n.key_id], v[n.value_id]))
    return query.attention(key, value, None if n.mask_id == NONE else v[n.mask_id], scale=1.0)


RULES: dict[str, Rule] = {
    **{name: _unary(op) for name, op in UNARY.items()},
    **{name: _binary(op) for name, op in BINARY.items()},
    **{f"XNNConcatenate{count}": _concatenate(count) for count in range(2, 6)},
    # Every result is converted to its declared type and clamped, which is all that these do.
    **dict.fromkeys(("XNNClamp", "XNNCopy"), lambda v, n: v[n.input_id]),
    "XNNConvert": _convert,
    "XNNELU": lambda v, n: v[n.input_id].elu(n.alpha, quant=v.quant(n)),
    "XNNLeakyReLU": lambda v, n: v[n.input_id].leaky_relu(n.negative_slope, quant=v.quant(n)),
    "XNNConv2d": _conv,
    "XNNDepthwiseConv2d": _depthwise,
    "XNNConvTranspose2d": _transposed_convolution,
    "XNNFullyConnected": _fully_connected,
    "XNNBatchMatrixMultiply": _matmul,
    "XNNScaledDotProductAttention": _attention,
    "XNNAvgPooling2d": lambda v, n: _pool(v, n, Value.avg_pool2d),
    "XNNMaxPooling2d": lambda v, n: _pool(
        v, n, Value.max_pool2d, dilation=(n.dilation_height, n.dilation_width)
    ),
    "XNNArgMaxPooling2d": lambda v, n: v[n.input_id].argmax_pool2d(
        (n.pooling_height, n.pooling_width), padding=_padding(n)
    ),
    "XNNGlobalAvgPooling2d": lambda v, n: v[n.input_id].global_avg_pool2d(
        keepdims=bool(n.flags & KEEP_DIMS), quant=v.quant(n)
    ),
    "XNNStaticResizeBilinear2D": _resize,
    "XNNStaticConstantPad": _pad,
    "XNNStaticReshape": _reshape,
    "XNNStaticSlice": _slice,
    "XNNStaticTranspose": _transpose,
}


def _run_node(values: _Values, xnode: fb.Table) -> None:
    kind, node = present(xnode.xnode_union, "the node's description")
    if kind not in RULES:
        raise Error("this kind of node is unknown")
    unknown = node.flags & ~(_FLAGS.get(str(kind), 0) | _HINTS)
    require(not unknown, f"the flags {unknown:#x} are not supported")
    result, payload = RULES[kind](values, node), values.payload
    if isinstance(result, tuple):  # Positions are int32, whatever their value declares.
        id, (maxima, values.known[node.output_index_id]) = node.output_value_id, result
        values.known[id] = maxima if maxima.quant else maxima.astype(payload.dtype(id))
        return
    id, bounds = node.output_id, xnode.output_min_max
    if (quant := payload.quant(id)) is DYNAMIC:
        require(kind == "XNNConvert", "only Convert can quantize at run time")
        values.known[id] = result.quantize_dynamic(payload.dynamic_axes(id))
        return
    clamps = bounds and kind in CLAMPING
    low, high = (bounds.output_min, bounds.output_max) if clamps else (-math.inf, math.inf)
    if kind == "XNNClamp" and result.quant and quant and result.dtype == payload.dtype(id):
        values.known[id] = result.clip(low, high, quant=quant)
    else:
        values.known[id] = finished(result, payload.dtype(id), quant, low, high)


def run(payload: Payload, inputs: Mapping[int, Value], refusals: Refusals) -> dict[int, Value]:
    """The outputs for these inputs, both by external id."""
    values = _Values(payload, refusals)
    for tensor in payload.externals(IS_INPUT):
        x = present(inputs.get(tensor.external_id), f"the delegate's argument {tensor.external_id}")
        x = x if x.ndim else moved(x, methodcaller("reshape", tensor.dims))
        x = relabelled(x, payload.quant(tensor.id_out))
        dynamic = tensor.dq_datatype != "invalid"
        values.known[tensor.id_out] = x.quantize_dynamic() if dynamic else x
    for position, xnode in enumerate(payload.graph.xnodes):
        with refusals.of(xnode.xnode_union and xnode.xnode_union.kind, f"node {position}"):
            _run_node(values, xnode)
    outputs = payload.externals(IS_OUTPUT)
    return {tensor.external_id: values.declared(tensor.id_out) for tensor in outputs}
