"""Writes a graph as an XNNPACK payload, with its constants in the data section."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from xgraph.compiler.rewrite.engine import use_counts
from xgraph.formats import flatbuffer as fb
from xgraph.formats.arrays import stored_chunks
from xgraph.formats.executorch import decompositions, header, xnnpack_lowering
from xgraph.formats.executorch.decompositions import padded_image, scalar_operand
from xgraph.formats.executorch.xnnpack_reader import (
    ALIGN_CORNERS,
    BINARY,
    CLAMPING,
    KEEP_DIMS,
    LEGACY_RESIZE,
    UNARY,
)
from xgraph.formats.executorch.xnnpack_values import DATATYPES, IS_INPUT, IS_OUTPUT, NONE, flip_int4
from xgraph.formats.exporter import Exporter
from xgraph.formats.foreign import permuted, present, require
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.quant import DYNAMIC
from xgraph.value import Value

_MAX_RANK, _MAX_EXTERNALS, _MAX_JOINED = 6, 4096, 5
_SIDES = "padding_top", "padding_bottom", "padding_left", "padding_right"
#: The ops whose node may take over a clamp that follows.
_FUSING = {"add", "subtract", "multiply", "divide", "conv2d", "conv_transpose2d", "fully_connected"}

_Table: TypeAlias = dict[str, Any]


class _Writer(Exporter[int]):
    FORMAT = "executorch-xnnpack"

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, RULES)
        self.uses = use_counts(graph)
        self.tensors: list[_Table] = []
        self.xvalues: list[_Table] = []
        #: By the id of each one's result.
        self.xnodes: dict[int, _Table] = {}
        self.buffers: dict[bytes, int] = {}
        self.output_ids: list[int] = []
        # The runtime wants inputs before outputs; ids in any other order become positions.
        ids = [port.external_id for port in graph.inputs + graph.outputs]
        usable = ids == sorted(ids) and ids[-1] < _MAX_EXTERNALS
        self.external_ids = ids if usable else list(range(len(ids)))

    def lowered(self, node: Value) -> Value | None:
        return xnnpack_lowering.lowered(node)

    def buffer(self, array: Array) -> int:
        return self.buffers.setdefault(b"".join(stored_chunks(array)), len(self.buffers) + 1)

    def parameters(self, value: Value) -> tuple[str | None, _Table]:
        quant = value.quant
        if quant is None:
            return None, {}
        if quant is DYNAMIC:
            return "PerTokenDynamicQuant", {"num_nonbatch_dims": value.attrs["axes"]}
        if quant.per_tensor:
            return "PerTensorQuant", {"scale": quant.scale, "zero_point": int(quant.zero_point)}
        require(value.data is not None, "only constants can have more than one scale")
        require(not quant.zero_point.any(), "scales for each channel allow no zero points")
        if quant.block is None:
            stored = {"scale_buffer_idx": self.buffer(quant.scale), "num_scales": quant.scale.size}
            return "PerChannelQuant", {"scale": [], "channel_dim": quant.axis, **stored}
        require(np.all(quant.scale > 0), "scales must be positive")
        fields: _Table = {"scale": [], "group_size": quant.block, "num_scales": quant.scale.size}
        narrow = dtypes.exactly(quant.scale, dtypes.BFLOAT16)
        if narrow is None:
            return "PerChannelGroupQuant", fields | {"scale": quant.scale.ravel().tolist()}
        return "PerChannelGroupQuant", fields | {"scale_buffer_idx": self.buffer(narrow)}

    def tensor(self, value: Value) -> int:
        require(value.ndim <= _MAX_RANK, f"tensors have at most {_MAX_RANK} axes")
        require(all(0 < int(dim) < NONE for dim in value.dims), "each size must be 1 to 2^32 - 2")
        kind, parameters = self.parameters(value)
        names = [name for name, typed in DATATYPES.items() if typed == (value.dtype, kind)]
        require(names, f"the format has no datatype for {'quantized ' * bool(kind)}{value.dtype}")
        id, shape = len(self.tensors), value.dims or (1,)
        tensor = {"datatype": names[0], "num_dims": len(shape), "dims": shape, "id_out": id}
        tensor |= {"external_id": NONE, "flags": 0, "constant_buffer_idx": 0}
        self.tensors.append(tensor)
        member: tuple[str, _Table] = "XNNTensorValue", tensor
        if kind:
            quantized = {"tensor_value": tensor, "quant_params": (kind, parameters)}
            member = "XNNQuantizedTensorValue", quantized
        self.xvalues.append({"xvalue_union": member})
        return id

    def leaf(self, value: Value) -> int:
        id = self.tensor(value)
        if value.data is None:  # Inputs are written first, in order.
            self.tensors[id] |= {"flags": IS_INPUT, "external_id": self.external_ids[id]}
        else:
            array = flip_int4(value.data) if value.dtype == dtypes.INT4 else value.data
            self.tensors[id]["constant_buffer_idx"] = self.buffer(array)
        return id

    def node(self, kind: str, result: Value, **fields: Any) -> int:
        """Fields that are values become their ids, and None becomes "no value"."""
        for key, field in fields.items():
            if field is None or isinstance(field, Value):
                fields[key] = NONE if field is None else self.written(field)
        id = self.tensor(result)
        self.xnodes[id] = {"xnode_union": (kind, {**fields, "output_id": id})}
        return id

    def output(self, position: int, value: Value) -> None:
        id = self.written(value)
        if self.tensors[id]["flags"] or self.tensors[id]["constant_buffer_idx"]:
            id = self.node("XNNCopy", value, input_id=value)
        external_id = self.external_ids[len(self.graph.inputs) + position]
        require(external_id < _MAX_EXTERNALS, f"at most {_MAX_EXTERNALS} inputs and outputs fit")
        self.tensors[id] |= {"flags": IS_OUTPUT, "external_id": external_id}
        self.output_ids.append(id)


Rule: TypeAlias = Callable[[_Writer, Value], int | Value]


def _unary(kind: str) -> Rule:
    return lambda w, node: w.node(kind, node, input_id=node.inputs[0])


def _binary(kind: str) -> Rule:
    return lambda w, node: w.node(kind, node, input1_id=node.inputs[0], input2_id=node.inputs[1])


def _decomposed(function: Callable[[Value], Value]) -> Rule:
    return lambda w, node: function(node)


def _two(prefix: str, numbers: Any) -> _Table:
    return {f"{prefix}_height": numbers[0], f"{prefix}_width": numbers[1]}


def _sides(node: Value) -> _Table:
    return dict(zip(_SIDES, node.attrs["padding"], strict=True))


def _clamp(w: _Writer, node: Value) -> int:
    """Joins the node that computes the operand, if nothing else reads that."""
    x = node.inputs[0]
    id = w.written(x)
    producer = w.xnodes.get(id)
    if not (
        producer
        and producer["xnode_union"][0] in CLAMPING
        and "output_min_max" not in producer
        and x.op.name in _FUSING
        and w.uses[x] == 1
        and node.attrs["min"] < node.attrs["max"]
    ):
        id = w.node("XNNClamp", node, input_id=x)
    bounds = {"output_min": node.attrs["min"], "output_max": node.attrs["max"]}
    w.xnodes[id]["output_min_max"] = bounds
    return id


def _prelu(w: _Writer, node: Value) -> int | Value:
    if (slope := scalar_operand(node)) is None or not math.isfinite(slope):
        return _binary("XNNPReLU")(w, node)
    return w.node("XNNLeakyReLU", node, input_id=node.inputs[0], negative_slope=slope)


def _elu(w: _Writer, node: Value) -> int:
    alpha = scalar_operand(node)
    require(alpha and 0 < alpha < math.inf, "alpha must be one positive constant")
    return w.node("XNNELU", node, input_id=node.inputs[0], alpha=alpha)


def _power(w: _Writer, node: Value) -> Value:
    x, exponent = node.inputs[0], scalar_operand(node)
    require(exponent in (2, 3), "the exponent must be the constant 2 or 3")
    return x.square() if exponent == 2 else x.square() * x


def _convolution(w: _Writer, node: Value) -> int:
    x, filter, bias = (*node.inputs, None)[:3]
    assert x is not None and filter is not None
    outputs, *kernel, inputs = filter.dims
    groups, kind = node.attrs["groups"], "XNNConv2d"
    if node.op.name == "conv_transpose2d":
        kind = "XNNConvTranspose2d"
    elif inputs == 1 and groups > 1 and x.quant is not DYNAMIC:
        kind, filter = "XNNDepthwiseConv2d", permuted(filter, (3, 1, 2, 0))
    return w.node(
        kind,
        node,
        **_sides(node),
        **_two("kernel", kernel),
        **_two("subsampling", node.attrs["stride"]),
        **_two("dilation", node.attrs["dilation"]),
        **_two("adjustment", node.attrs.get("output_padding", (0, 0))),
        group_input_channels=inputs,
        group_output_channels=outputs // groups,
        groups=groups,
        input1_id=x,
        filter_id=filter,
        bias_id=bias,
    )


def _fully_connected(w: _Writer, node: Value) -> int:
    x, weights, bias = (*node.inputs, None)[:3]
    return w.node("XNNFullyConnected", node, input1_id=x, filter_id=weights, bias_id=bias)


def _pool(w: _Writer, node: Value) -> int | Value:
    x, average = node.inputs[0], node.op.name == "avg_pool2d"
    if any(counted := node.attrs.get("counted", ())):
        rest = tuple(a - b for a, b in zip(node.attrs["padding"], counted, strict=True))
        return node.with_inputs(padded_image(x, counted), padding=rest, counted=(0,) * 4)
    require(not average or node.attrs["dilation"] == (1, 1), "an average cannot be dilated")
    return w.node(
        "XNNAvgPooling2d" if average else "XNNMaxPooling2d",
        node,
        **_sides(node),
        **_two("pooling", node.attrs["kernel"]),
        **_two("stride", node.attrs["stride"]),
        **_two("dilation", (0, 0) if average else node.attrs["dilation"]),
        input_id=x,
    )


def _mean(w: _Writer, node: Value) -> int | Value:
    """XNNPACK averages over the height and width of an image, so the axes become those."""
    x, axes = node.inputs[0], node.attrs["axes"]
    if x.ndim == 4 and axes == (1, 2):
        if node.attrs["keepdims"]:
            return w.node("XNNGlobalAvgPooling2d", node, input_id=x, flags=KEEP_DIMS)
        return node.with_inputs(x, keepdims=True).reshape(node.dims)
    first = axes[0] if axes else 0
    later = [axis for axis in range(first, x.ndim) if axis not in axes]
    x, end = x.transpose([*range(first), *axes, *later]), first + len(axes)
    sizes = map(dims.product, (x.dims[:first], x.dims[first:end], (), x.dims[end:]))
    return x.reshape(*sizes).mean((1, 2), keepdims=True, quant=node.quant).reshape(node.dims)


def _sum(w: _Writer, node: Value) -> Value:
    x, axes = node.inputs[0], node.attrs["axes"]
    mean = x.astype(np.float32).mean(axes, keepdims=node.attrs["keepdims"])
    return (mean * dims.product(x.dims[axis] for axis in axes)).astype(node.dtype)


def _resize(w: _Writer, node: Value) -> int:
    x, size = node.inputs[0], node.attrs["size"]
    flags = {"half_pixel": 0, "asymmetric": LEGACY_RESIZE, "align_corners": ALIGN_CORNERS}
    flags |= {} if 1 in size else {"pytorch_half_pixel": 0}
    require(
        node.attrs["mode"] == "bilinear"
        and node.attrs["coordinates"] in flags
        and decompositions.scales_follow_sizes(node),
        "only bilinear resizing by the ratio of the sizes has an equivalent",
    )
    kind, flag = "XNNStaticResizeBilinear2D", flags[node.attrs["coordinates"]]
    return w.node(kind, node, **_two("new", size), input_id=x, flags=flag)


def _pad(w: _Writer, node: Value) -> int:
    x, fill = node.inputs
    number = present(w.folded(fill.dequantize()).data, "a constant padding value")
    before, after = node.attrs["before"] or (0,), node.attrs["after"] or (0,)
    fields = {"pre_paddings": before, "post_paddings": after, "padding_value": float(number)}
    return w.node("XNNStaticConstantPad", node, input_id=x, **fields)


def _reshape(w: _Writer, node: Value) -> int:
    x, shape = node.inputs[0], node.dims or (1,)
    if x.dims == node.dims:
        return w.node("XNNCopy", node, input_id=x)
    return w.node("XNNStaticReshape", node, num_dims=len(shape), new_shape=shape, input_id=x)


def _slice(w: _Writer, node: Value) -> int:
    steps = zip(node.attrs["step"], node.dims, strict=True)
    require(all(step == 1 or size == 1 for step, size in steps), "every step must be 1")
    fields = {"num_dims": node.ndim, "offsets": node.attrs["start"], "sizes": node.dims}
    return w.node("XNNStaticSlice", node, input_id=node.inputs[0], **fields)


def _concatenate(w: _Writer, node: Value) -> int | Value:
    axis = node.attrs["axis"]
    parts = [x for x in node.inputs if x.dims[axis] != 0] or list(node.inputs)
    if len(parts) == 1:
        return parts[0].copy()
    if len(parts) > _MAX_JOINED:
        groups = (parts[i : i + _MAX_JOINED] for i in range(0, len(parts), _MAX_JOINED))
        return node.with_inputs(*(node.with_inputs(*group) for group in groups))
    ids = {f"input{i + 1}_id": parts[i] if i < len(parts) else None for i in range(_MAX_JOINED)}
    return w.node(f"XNNConcatenate{len(parts)}", node, axis=axis, **ids)


def _broadcast(w: _Writer, node: Value) -> Value:
    """Multiplies by ones, one axis at a time to keep them few."""
    x = node.inputs[0].expand_dims(range(node.ndim - node.inputs[0].ndim)).copy()
    for axis, size in enumerate(node.dims):
        if x.dims[axis] != size:
            x *= np.ones((int(size), *[1] * (node.ndim - 1 - axis)), node.dtype)
    return x


RULES: dict[str, Rule] = {
    **{op: _unary(kind) for kind, op in UNARY.items()},
    **{op: _binary(kind) for kind, op in BINARY.items()},
    **dict.fromkeys(("cast", "quantize", "dequantize", "quantize_dynamic"), _unary("XNNConvert")),
    # ExecuTorch has ApproxGelu only from version 1.6 on, and has dropped its attention node.
    **{
        op: _decomposed(getattr(decompositions, op))
        for op in ("approx_gelu", "attention", "hardsigmoid", "layer_norm", "rms_norm", "silu")
    },
    "clamp": _clamp,
    "prelu": _prelu,
    "scaled_elu": _elu,
    "power": _power,
    "conv2d": _convolution,
    "conv_transpose2d": _convolution,
    "fully_connected": _fully_connected,
    "matmul": _binary("XNNBatchMatrixMultiply"),
    "avg_pool2d": _pool,
    "max_pool2d": _pool,
    "mean": _mean,
    "sum": _sum,
    "resize": _resize,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
    "concatenate": _concatenate,
    "broadcast_to": _broadcast,
    "transpose": lambda w, node: w.node(
        "XNNStaticTranspose",
        node,
        num_dims=node.ndim,
        perm=node.attrs["axes"],
        input_id=node.inputs[0],
    ),
}


def write_xnnpack(graph: Graph) -> bytes:
    writer = _Writer(graph)
    writer.write_graph(placeholder=NONE)
    constants = list(writer.buffers)
    root = {
        "version": "0",
        "xnodes": list(writer.xnodes.values()),
        "xvalues": writer.xvalues,
        "num_externs": writer.external_ids[-1] + 1,
        "input_ids": range(len(graph.inputs)),
        "output_ids": writer.output_ids,
        "constant_data": [
            {"offset": offset, "size": size} for offset, size in [(0, 0), *header.places(constants)]
        ],
    }
    flatbuffer = fb.write(fb.load_schema("executorch_xnnpack"), root)
    return header.join(header.XNNPACK, flatbuffer, constants)
