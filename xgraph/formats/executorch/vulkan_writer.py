"""Writes a graph as a Vulkan payload, with one rule for each op."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from xgraph.formats.executorch import decompositions
from xgraph.formats.executorch.decompositions import padded_image, scalar_operand
from xgraph.formats.executorch.vulkan_emitter import Emitter, Forms, Rule
from xgraph.formats.foreign import TO_NCHW, TO_NHWC, present, require
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ir.dims import Shape
from xgraph.ops.resize import reads_same_pixels
from xgraph.value import Value


def _each(w: Emitter, name: str, node: Value, *arguments: Any) -> Forms:
    """An elementwise operator, which stays in NCHW between convolutions."""
    nchw = node.ndim == 4 and any(w.is_nchw(x) for x in node.inputs)
    return w.call(name, node, *arguments, nchw=nchw)


def _elementwise(name: str, *settings: Any) -> Rule:
    return lambda w, node: _each(w, name, node, *node.inputs, *settings)


def _clamp(w: Emitter, node: Value) -> Forms:
    low, high = node.attrs["min"], node.attrs["max"]
    if (low, high) == (0, math.inf):
        return _each(w, "relu", node, *node.inputs)
    return _each(w, "clamp", node, *node.inputs, low, high)


def _prelu(w: Emitter, node: Value) -> Forms | Value:
    x, slopes = node.inputs
    if (slope := scalar_operand(node)) is None:
        return (x < 0).where(x * slopes, x)
    return _each(w, "leaky_relu", node, x, slope)


def _maximum(w: Emitter, node: Value) -> Value:
    x, y = node.inputs
    return -(-x).minimum(-y) if node.dtype in dtypes.FLOATS else (x > y).where(x, y)


def _symmetric(node: Value) -> Shape | None:
    top, bottom, left, right = node.attrs["padding"]
    return (top, left) if (top, left) == (bottom, right) else None


def _convolution(w: Emitter, node: Value) -> Forms | Value:
    x, filter, *bias = node.inputs
    a, padding, extra = node.attrs, _symmetric(node), node.attrs.get("output_padding")
    if extra is None:
        if padding is None:
            return node.with_inputs(padded_image(x, a["padding"]), filter, *bias, padding=(0,) * 4)
        weight = filter.transpose(TO_NCHW)
    else:
        if padding is None:
            whole = node.with_inputs(*node.inputs, padding=(0,) * 4)
            return whole.slice((0, *a["padding"][::2], 0), node.dims)
        weight = filter.split_dim(0, (a["groups"], -1)).transpose(0, 4, 1, 2, 3).fuse_dims(0, 2)
    parameters = w.stored(weight), w.stored(bias[0] if bias else None)
    geometry = a["stride"], padding, a["dilation"], extra is not None, extra or (0, 0), a["groups"]
    return w.call("convolution", node, x, *parameters, *geometry, nchw=True)


def _linear(w: Emitter, node: Value) -> Forms:
    x, weights, *bias = node.inputs
    return w.call("linear", node, x, w.stored(weights), w.stored(bias[0] if bias else None))


def _matmul(w: Emitter, node: Value) -> Forms | Value:
    x, y = node.inputs
    if node.ndim <= 3 and x.dims[:-2] == y.dims[:-2]:
        return w.call("mm" if node.ndim == 2 else "bmm", node, x, y)
    batch = node.dims[:-2]
    x, y = (v.broadcast_to(batch + v.dims[-2:]).fuse_dims(0, len(batch)) for v in (x, y))
    return (x @ y).reshape(node.dims)


def _pool_padding(node: Value) -> Shape | None:
    """PyTorch pads both sides alike, by at most half the kernel."""
    padding = _symmetric(node)
    pairs = zip(padding or (), node.attrs["kernel"], strict=False)
    return padding if all(2 * side <= size for side, size in pairs) else None


def _max_pool(w: Emitter, node: Value) -> Forms | Value:
    x, a = node.inputs[0], node.attrs
    if (padding := _pool_padding(node)) is None:
        return node.with_inputs(padded_image(x, a["padding"], -math.inf), padding=(0,) * 4)
    geometry = a["kernel"], a["stride"], padding, a["dilation"], False
    return w.call("max_pool2d", node, x, *geometry, nchw=True)


def _avg_pool(w: Emitter, node: Value) -> Forms | Value:
    x, a = node.inputs[0], node.attrs
    require(a["dilation"] == (1, 1), "an average cannot be dilated")
    padding, counted = _pool_padding(node), any(a["counted"])
    if padding is not None and (not counted or a["counted"] == a["padding"]):
        geometry = a["kernel"], a["stride"], padding, False, counted, None
        return w.call("avg_pool2d", node, x, *geometry, nchw=True)

    def over_whole_windows(image: Value, sides: tuple[int, ...]) -> Value:
        return padded_image(image, sides).avg_pool2d(a["kernel"], stride=a["stride"])

    ones = Value.new_constant(np.ones((1, int(x.dims[1]), int(x.dims[2]), 1), node.dtype))
    rest = tuple(whole - part for whole, part in zip(a["padding"], a["counted"], strict=True))
    share = over_whole_windows(padded_image(ones, a["counted"], 1), rest)
    return over_whole_windows(x, a["padding"]) / share


def _resize(w: Emitter, node: Value) -> Forms:
    x, size = node.inputs[0], node.attrs["size"]
    mode, coordinates = node.attrs["mode"], node.attrs["coordinates"]
    scales = None
    if not decompositions.scales_follow_sizes(node):
        factors = zip(node.attrs["scale"], x.dims[1:3], size, strict=True)
        require(
            all(int(f * old) == new for f, old, new in factors), "the scales must give the size"
        )
        size, scales = None, w.add("DoubleList", items=node.attrs["scale"])
    if (mode, coordinates) == ("floor", "asymmetric"):
        require(reads_same_pixels(node, "pytorch"), "PyTorch picks other pixels at these sizes")
        return w.call("upsample_nearest2d.vec", node, x, size, scales, nchw=True)
    known = ["half_pixel", "align_corners", *["pytorch_half_pixel"] * (1 not in node.dims[1:3])]
    require(mode == "bilinear" and coordinates in known, "PyTorch does not resize in this way")
    corners = coordinates == "align_corners"
    return w.call("upsample_bilinear2d.vec", node, x, size, corners, scales, nchw=True)


def _reduction(name: str, *settings: Any) -> Rule:
    def rule(w: Emitter, node: Value) -> Forms | Value:
        x, axes = node.inputs[0], node.attrs["axes"]
        if not axes:  # To PyTorch, no axes mean all of them.
            return x.copy()
        if not w.is_nchw(x):
            return w.call(name, node, x, axes, node.attrs["keepdims"], *settings)
        if not node.attrs["keepdims"]:
            return node.with_inputs(x, keepdims=True).reshape(node.dims)
        return w.call(name, node, x, [TO_NHWC[axis] for axis in axes], True, *settings, nchw=True)

    return rule


def _layer_norm(w: Emitter, node: Value) -> Forms:
    x, *affine = node.inputs
    # The runtime needs both parameters.
    neutral = (Value.new_constant(np.full(int(x.dims[-1]), n, x.dtype)) for n in (1, 0))
    parameters = [w.stored(value) for value in [*affine, *list(neutral)[len(affine) :]]]
    statistics = [w.new_tensor(node, shape=(*node.dims[:-1], 1)) for _ in range(2)]
    eps = node.attrs["eps"]
    return w.call("native_layer_norm", node, x, x.dims[-1:], *parameters, eps, more=statistics)


def _rms_norm(w: Emitter, node: Value) -> Forms | Value:
    x, *affine = node.inputs
    if len(affine) == 2:
        return node.with_inputs(x, affine[0]) + affine[1]
    weight = affine[0] if affine else Value.new_constant(np.ones(int(x.dims[-1]), x.dtype))
    return w.call("et_vk.rms_norm.default", node, x, w.stored(weight), node.attrs["eps"])


def _attention(w: Emitter, node: Value) -> Forms | Value:
    query, key, value, *mask = decompositions.attention_operands(node)
    causal = node.attrs["causal"] != "none"
    if key is not node.inputs[1] or value is not node.inputs[2]:
        return node.with_inputs(query, key, value, *mask)
    if causal and len(mask) == 1:
        joined = mask[0] + decompositions.causal_mask(node)
        return node.with_inputs(query, key, value, joined, causal="none", window=0)
    if causal or len(mask) > 1:
        return decompositions.attention(node)
    arguments = query, key, value, mask[0] if mask else None, node.attrs["scale"]
    return w.call("et_vk.sdpa.default", node, *arguments)


def _concatenate(w: Emitter, node: Value) -> Forms:
    nchw, axis = any(map(w.is_nchw, node.inputs)), node.attrs["axis"]
    return w.call("cat", node, node.inputs, TO_NHWC[axis] if nchw else axis, nchw=nchw)


def _pad(w: Emitter, node: Value) -> Forms | Value:
    x, fill = node.inputs
    if not x.ndim:
        return x.copy()
    nchw, number = w.is_nchw(x), present(fill.data, "a constant padding value").item()
    axes = TO_NCHW if nchw else range(x.ndim)
    pads = [node.attrs[side][axis] for axis in reversed(axes) for side in ("before", "after")]
    return w.call("constant_pad_nd", node, x, pads, number, nchw=nchw)


def _slice(w: Emitter, node: Value) -> Forms | Value:
    """PyTorch slices one axis at a time, and only forward."""
    x, a = node.inputs[0], node.attrs
    spans = list(zip(a["start"], a["size"], a["step"], strict=True))
    cut = [axis for axis, span in enumerate(spans) if span != (0, x.dims[axis], 1)]
    if len(cut) != 1:
        for axis in cut:
            whole = [spans[i] if i == axis else (0, size, 1) for i, size in enumerate(x.dims)]
            x = x.slice(*zip(*whole, strict=True))
        return x
    start, size, step = spans[cut[0]]
    if step < 0:
        return x.take(start + step * np.arange(size, dtype=np.int32), cut[0])
    return w.call("slice_copy.Tensor", node, x, cut[0], start, start + size * step, step)


def _take(w: Emitter, node: Value) -> Forms | Value:
    (x, indices), axis = node.inputs, node.attrs["axis"]
    if indices.ndim != 1:
        return x.take(indices.flatten(), axis).reshape(node.dims)
    from_start = (indices < 0).where(indices + x.dims[axis], indices)
    return w.call("index_select", node, x, axis, from_start)


def _transpose(w: Emitter, node: Value) -> Forms:
    x, axes = node.inputs[0], node.attrs["axes"]
    if axes == TO_NHWC:
        return {True: w.tensor(x)}
    if axes == TO_NCHW:
        return {False: w.tensor(x, nchw=True)}
    return w.call("permute_copy", node, x, axes)


_SAME_NAME = "abs cos exp hardsigmoid hardswish minimum rsqrt sigmoid sin sqrt tanh"
_COMPARISONS = {
    "equal": "eq",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}

RULES: dict[str, Rule] = {
    **{op: _elementwise(op) for op in _SAME_NAME.split()},
    **{op: _elementwise(f"{name}.Tensor") for op, name in _COMPARISONS.items()},
    "negative": _elementwise("neg"),
    "add": _elementwise("add.Tensor", 1),
    "subtract": _elementwise("sub.Tensor", 1),
    "multiply": _elementwise("mul.Tensor"),
    "divide": _elementwise("div.Tensor"),
    "power": _elementwise("pow.Tensor_Tensor"),
    "where": _elementwise("where.self"),
    "gelu": _elementwise("gelu", "none"),
    "approx_gelu": _elementwise("gelu", "tanh"),
    "square": lambda w, node: node.inputs[0] * node.inputs[0],
    "silu": lambda w, node: decompositions.silu(node),
    "maximum": _maximum,
    "clamp": _clamp,
    "prelu": _prelu,
    "conv2d": _convolution,
    "conv_transpose2d": _convolution,
    "fully_connected": _linear,
    "matmul": _matmul,
    "attention": _attention,
    "max_pool2d": _max_pool,
    "avg_pool2d": _avg_pool,
    "resize": _resize,
    "mean": _reduction("mean.dim", None),
    "sum": _reduction("sum.dim_IntList", None),
    "max": _reduction("amax"),
    "min": _reduction("amin"),
    "softmax": lambda w, node: w.call("_softmax", node, *node.inputs, -1, False),
    "log_softmax": lambda w, node: w.call("_log_softmax", node, *node.inputs, -1, False),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "reshape": lambda w, node: w.call("view_copy", node, *node.inputs, node.dims),
    "broadcast_to": lambda w, node: w.call("expand_copy", node, *node.inputs, node.dims, False),
    "transpose": _transpose,
    "concatenate": _concatenate,
    "pad": _pad,
    "slice": _slice,
    "take": _take,
}


def write_vulkan(graph: Graph) -> bytes:
    return Emitter(graph, RULES).payload()
