"""Convolutions, matrix products, pooling, resizing and normalization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xgraph.formats.composites import local_response_norm
from xgraph.formats.foreign import permuted, ranges_each_pixel, require
from xgraph.formats.narrow_floats import as_stored
from xgraph.formats.tflite.table import Call, rule
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.node import Ints
from xgraph.ops.method import check_pair, check_rank, integer
from xgraph.ops.window import Padding, same_total
from xgraph.value import Value


def _window(c: Call) -> dict[str, Any]:
    options = c.options
    require(options.padding in ("SAME", "VALID"), f"the padding {options.padding} is unknown")
    return {"stride": (options.stride_h, options.stride_w), "padding": options.padding.lower()}


def signed(weights: Value) -> Value:
    """For use with floats, early converters stored int8 weights in tensors of type uint8."""
    quant, data = weights.quant, weights.data
    if weights.dtype != dtypes.UINT8 or data is None or not quant or quant.zero_point.any():
        return weights
    return Value.new_constant(data.view(dtypes.INT8), quant)


def factors(x: Value, weights: Value, axes: int) -> tuple[Value, Value]:
    """Float inputs meet quantized weights as int8, with a range found at run time."""
    if x.quant or not weights.quant:
        return x, weights
    return x.quantize_dynamic(axes), signed(weights)


def _convolution(c: Call, filter: Value) -> Value:
    x = c[0]
    check_rank(x, 4, "the input")
    check_rank(filter, 4, "the filter")
    channels, each = (integer(v.dims[3], "the channel count") for v in (x, filter))
    groups = channels // max(each, 1)
    axes = 1 if ranges_each_pixel(filter, _window(c)["stride"], (), groups) else 3
    return Value.conv2d(
        *factors(x, filter, axes),
        c.optional(2),
        **_window(c),
        dilation=(c.options.dilation_h, c.options.dilation_w),
        groups=groups,
        quant=c.quant(x),
    )


@rule("CONV_2D", "Conv2D")
def _conv(c: Call) -> Value:
    return _convolution(c, c.stored(1))


@rule("DEPTHWISE_CONV_2D", "DepthwiseConv2D")
def _depthwise(c: Call) -> Value:
    return _convolution(c, permuted(c.stored(1), (3, 1, 2, 0)))


@rule("CONV_3D", "Conv3D")
def _conv3d(c: Call) -> Value:
    options, window = c.options, _window(c)
    check_rank(c[1], 5, "the filter")
    return c[0].conv3d(
        c[1].moveaxis(4, 0),
        c.optional(2),
        stride=(options.stride_d, *window["stride"]),
        padding=window["padding"],
        dilation=(options.dilation_d, options.dilation_h, options.dilation_w),
    )


def transposed_convolution(
    c: Call,
    x: Value,
    filter: Value,
    bias: Value | None,
    size: Sequence[Dim],
    stride: Ints,
    padding: Padding,
) -> Value:
    """The padding is that of the convolution which would take a result of `size` back to x."""
    require(len(size) == 2 and filter.ndim == x.ndim == 4, "the tensors must have rank 4")
    check_pair(stride, "stride")
    sides, extra = [], []
    for wanted, kernel, given, step in zip(
        size, filter.dims[1:3], x.dims[1:3], stride, strict=True
    ):
        before = same_total(wanted, kernel, step) // 2 if padding == "same" else 0
        surplus = (given - 1) * step + kernel - before - wanted
        sides.append((before, dims.maximum(surplus, 0)))
        extra.append(dims.maximum(-surplus, 0))
    geometry: dict[str, Any] = {"stride": stride, "padding": sides, "output_padding": extra}
    x, filter = factors(x, as_stored(filter), 3)
    return x.conv_transpose2d(filter, bias, **geometry, quant=c.quant(x))


@rule("TRANSPOSE_CONV", "TransposeConv")
def _transposed(c: Call) -> Value:
    return transposed_convolution(c, c[2], c[1], c.optional(3), c.sizes(0)[1:-1], **_window(c))


@rule("FULLY_CONNECTED", "FullyConnected")
def _fully_connected(c: Call) -> Value:
    require(not c.options.weights_format, "shuffled weights are not supported")
    require(not c.options.quant_spec, "the quantization that quant_spec describes is not supported")
    x, weights = c[0], c.stored(1)
    check_rank(weights, 2, "the weights")
    rows = x if c.options.keep_num_dims else x.reshape(-1, weights.dims[1])
    bias = c[2].flatten() if c.has(2) else None
    return Value.fully_connected(*factors(rows, weights, 1), bias, quant=c.quant(x))


@rule("BATCH_MATMUL", "BatchMatMul")
def _matmul(c: Call) -> Value:
    x, y = c[0], c.stored(1)
    require(min(x.ndim, y.ndim) >= 2, "both operands must have rank 2 or more")
    x = x.swapaxes(-1, -2) if c.options.adj_x else x
    y = permuted(y, (*range(y.ndim - 2), y.ndim - 1, y.ndim - 2)) if c.options.adj_y else y
    return Value.matmul(*factors(x, y, 1), quant=c.quant(x))


def _pool(c: Call, method: Any, x: Value) -> Value:
    return method(x, (c.options.filter_h, c.options.filter_w), **_window(c), quant=c.quant(x))


@rule("MAX_POOL_2D", "Pool2D")
def _max_pool(c: Call) -> Value:
    return _pool(c, Value.max_pool2d, c[0])


@rule("AVERAGE_POOL_2D", "Pool2D")
def _avg_pool(c: Call) -> Value:
    return _pool(c, Value.avg_pool2d, c[0])


@rule("L2_POOL_2D", "Pool2D")
def _l2_pool(c: Call) -> Value:
    return _pool(c, Value.avg_pool2d, c[0].dequantize().square()).sqrt()


def _resizing(c: Call) -> tuple[Shape, Any]:
    corners, centers = c.options.align_corners, c.options.half_pixel_centers
    require(not (corners and centers), "align_corners and half_pixel_centers exclude each other")
    return c.sizes(1), "align_corners" if corners else "half_pixel" if centers else "asymmetric"


@rule("RESIZE_BILINEAR", "ResizeBilinear")
def _resize_bilinear(c: Call) -> Value:
    size, coordinates = _resizing(c)
    return c[0].resize_bilinear(size, coordinates=coordinates, quant=c.quant(c[0]))


@rule("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")
def _resize_nearest(c: Call) -> Value:
    size, coordinates = _resizing(c)
    rounding: Any = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
    return c[0].resize_nearest(
        size, coordinates=coordinates, rounding=rounding, arithmetic="pytorch"
    )


@rule("SOFTMAX", "Softmax")
def _softmax(c: Call) -> Value:
    x = c[0] if c.options.beta == 1 else c[0].dequantize() * c.options.beta
    return x.softmax(quant=c.quant(x))


@rule("L2_NORMALIZATION", "L2Norm")
def _l2_normalize(c: Call) -> Value:
    x = c[0].dequantize()
    return x / x.sum_squared(-1, keepdims=True).sqrt().maximum(1e-6)


@rule("LOCAL_RESPONSE_NORMALIZATION", "LocalResponseNormalization")
def _local_response(c: Call) -> Value:
    x, options = c[0].astype(dtypes.FLOAT32), c.options
    check_rank(x, 4, "the input")
    radius = min(options.radius, integer(x.dims[3], "the channel count"))
    size = 2 * radius + 1
    return local_response_norm(x, size, size * options.alpha, options.beta, options.bias)
