"""Rules for ops on images. ONNX has channels first, so each result ends in a transpose."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from xgraph.formats.foreign import TO_NCHW, TO_NHWC
from xgraph.formats.onnx.export.calls import call, cast, folded, table, vector
from xgraph.formats.onnx.export.products import real_bias
from xgraph.formats.onnx.export.quantization import real
from xgraph.formats.onnx.export.widening import stored_like
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import BOOL, FLOAT32, FLOATS, INT64
from xgraph.ops.bias import with_room_for_bias
from xgraph.ops.resize import reads_same_pixels, sample_point
from xgraph.value import Value

_NO_PADDING = (0, 0, 0, 0)
#: The functions of sizes, on values.
_IN_FLOAT32: dict[str, Any] = {
    "min": lambda *pair: Value.minimum(*Value.lift_together(*pair)),
    "max": lambda *pair: Value.maximum(*Value.lift_together(*pair)),
    "floor": lambda x: cast(x.floor(), INT64),
    "float": lambda x: x.astype(FLOAT32),
    "float32": lambda x: x,
    "fadd": operator.add,
    "fmul": operator.mul,
    "fdiv": operator.truediv,
}


def on_planes(node: Value, name: str, *operands: Any, **attributes: Any) -> Value:
    """The node as an operator whose operands and result have channels first."""
    result = call(name, *operands, dims=tuple(node.dims[i] for i in TO_NCHW), **attributes)
    return stored_like(node, result).transpose(TO_NHWC)


def _padded(planes: Value, padding: Shape, fill: float = 0) -> Value:
    return planes.pad(((0, 0), (0, 0), padding[:2], padding[2:]), fill) if any(padding) else planes


def _window(node: Value, padding: Shape) -> dict[str, Any]:
    top, bottom, left, right = padding
    window = {"strides": node.attrs["stride"], "pads": (top, left, bottom, right)}
    if node.attrs["dilation"] != (1, 1):
        window["dilations"] = node.attrs["dilation"]
    return window | {"kernel_shape": node.attrs.get("kernel") or node.inputs[1].dims[1:3]}


def _only_bias(node: Value) -> Value:
    bias = real_bias(node)
    return stored_like(node, (Value.lift(0.0) if bias is None else bias).broadcast_to(node.dims))


def _conv(node: Value) -> Value:
    if 0 in node.inputs[0].dims:
        return _only_bias(node)
    node = with_room_for_bias(node)
    x, padding = real(node.inputs[0], TO_NCHW), node.attrs["padding"]
    if not dims.is_static(padding):
        x, padding = _padded(x, padding), _NO_PADDING
    operands = x, real(node.inputs[1], TO_NCHW), real_bias(node)
    return on_planes(node, "Conv", *operands, group=node.attrs["groups"], **_window(node, padding))


def _conv_transpose(node: Value) -> Value:
    if 0 in node.inputs[0].dims:
        return _only_bias(node)
    x, filter, bias = real(node.inputs[0], TO_NCHW), node.inputs[1], real_bias(node)
    padding, extra, groups = (node.attrs[key] for key in ("padding", "output_padding", "groups"))
    if groups == 1:
        filter = real(filter, (3, 0, 1, 2))
    else:
        grouped = real(filter).split_dim(0, (groups, filter.dims[0] // groups))
        filter = folded(grouped.transpose(0, 4, 1, 2, 3).fuse_dims(0, 2))
    if dims.is_static(padding + extra) and all(map(dims.less, extra, node.attrs["stride"])):
        window = _window(node, padding) | {"output_padding": extra, "group": groups}
        return on_planes(node, "ConvTranspose", x, filter, bias, **window)

    batch, *size, channels = node.dims
    uncut = [size[i] + sum(padding[2 * i : 2 * i + 2]) - extra[i] for i in range(2)]
    window = _window(node, _NO_PADDING) | {"group": groups}
    whole = call("ConvTranspose", x, filter, dims=(batch, channels, *uncut), **window)
    whole = _padded(whole, (0, extra[0], 0, extra[1])).transpose(TO_NHWC)
    result = whole.slice((0, padding[0], padding[2], 0), node.dims)
    return stored_like(node, result if bias is None else result + bias)


def _takes_padding(pool: Value) -> bool:
    """Runtimes want a pool's padding to be smaller than its kernel."""
    padding, kernel = pool.attrs["padding"], pool.attrs["kernel"]
    return dims.is_static(padding) and all(n < kernel[i // 2] for i, n in enumerate(padding))


def _max_pool(node: Value) -> Value:
    x, padding = real(node.inputs[0], TO_NCHW), node.attrs["padding"]
    if not _takes_padding(node):
        x, padding = _padded(x, padding, -math.inf), _NO_PADDING
    return on_planes(node, "MaxPool", x, **_window(node, padding))


def _avg_pool(node: Value) -> Value:
    x, padding, counted = (
        real(node.inputs[0], TO_NCHW),
        node.attrs["padding"],
        node.attrs["counted"],
    )
    if _takes_padding(node) and counted in (padding, _NO_PADDING):
        window = _window(node, padding)
        return on_planes(node, "AveragePool", x, count_include_pad=any(counted), **window)

    def pooled(planes: Value) -> Value:
        shape = *planes.dims[:2], *node.dims[1:3]
        return call("AveragePool", planes, dims=shape, **_window(node, _NO_PADDING))

    ones = _padded(x.operand(1).broadcast_to((1, 1, *x.dims[2:])), counted, 1)
    share = pooled(_padded(ones, tuple(a - b for a, b in zip(padding, counted, strict=True))))
    return stored_like(node, pooled(_padded(x, padding)) / share).transpose(TO_NHWC)


def _resize(node: Value) -> Value:
    x, mode, scale = node.inputs[0], node.attrs["mode"], node.attrs["scale"]
    pairs = list(zip(x.dims[1:3], node.dims[1:3], strict=True))
    ratios = [dims.exact_quotient(target, source) for source, target in pairs]
    is_whole = all(type(n) is int and own in (0, n) for n, own in zip(ratios, scale, strict=True))
    if (any(scale) and not is_whole) or x.dtype in (BOOL, INT64):
        return _resize_by_tables(node)
    if mode != "bilinear" and not reads_same_pixels(node, "onnx"):
        return _resize_by_tables(node)
    planes = real(x, TO_NCHW) if x.real_dtype in FLOATS else x.transpose(TO_NCHW)
    scales = np.array([1, 1, *ratios], FLOAT32) if is_whole else None
    sizes = None if is_whole else vector(node.dims[i] for i in TO_NCHW)
    method = {"mode": "linear"} if mode == "bilinear" else {"nearest_mode": mode}
    method["coordinate_transformation_mode"] = node.attrs["coordinates"]
    return on_planes(node, "Resize", planes, None, scales, sizes, **method)


def _resize_by_tables(node: Value) -> Value:
    """For positions that Resize would round otherwise."""
    method = [node.attrs[key] for key in ("mode", "coordinates", "arithmetic")]
    x = real(node.inputs[0]) if node.real_dtype in FLOATS else node.inputs[0]
    for axis, scale in enumerate(node.attrs["scale"], 1):
        first, weight = _sample_points(x.dims[axis], node.dims[axis], scale, *method)
        near = x.gather(first, axis)
        if method[0] == "bilinear":
            far = x.gather(first + (weight > 0).astype(INT64), axis)
            weight = weight.expand_dims(range(1, 4 - axis))
            near = (weight == 0).where(near, near * (1 - weight) + far * weight)
        x = near
    return stored_like(node, x)


def _sample_points(
    source: Dim, target: Dim, scale: float, mode: str, coordinates: str, arithmetic: str
) -> tuple[Value, Value]:
    """`sample_point` for each result. It takes float64 only where that may decide a pixel."""
    method = scale, mode, coordinates, arithmetic
    if dims.is_static((source, target)) or (arithmetic == "float64" and mode != "bilinear"):
        index, weight = sample_point(source, target, *method)
        return table(index, target, INT64), table(weight, target, FLOAT32)
    sizes = {"source": Value.lift(source), "target": Value.lift(target)}
    value_of = dims.evaluator(sizes | {"": Value.new_range(0, target, 1)}, _IN_FLOAT32)
    first, share = map(value_of, sample_point(dims.named("source"), dims.named("target"), *method))
    return first, Value.lift(share)


def _interpolate(node: Value) -> Value:
    (x, starts, weights), axis = node.inputs, node.attrs["axis"]
    taps = starts.astype(INT64)[:, None] + x.new_range(0, weights.dims[1], 1)
    seen = x.gather(taps.maximum(0).minimum(x.dims[axis] - 1), axis).astype(FLOAT32)
    weights = weights.expand_dims(range(2, 1 + x.ndim - axis))
    return (weights == 0).where(0, seen * weights).sum(axis + 1)


RULES: dict[str, Callable[[Value], Value]] = {
    "conv2d": _conv,
    "conv_transpose2d": _conv_transpose,
    "max_pool2d": _max_pool,
    "avg_pool2d": _avg_pool,
    "resize": _resize,
    "interpolate": _interpolate,
}
