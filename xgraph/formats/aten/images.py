"""Convolution, pooling and resizing. PyTorch's images are NCHW, so each rule transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xgraph.formats.aten.arithmetic import clamp
from xgraph.formats.aten.table import Values, rule
from xgraph.formats.binding import Weights
from xgraph.formats.composites import max_positions
from xgraph.formats.foreign import TO_NCHW, TO_NHWC, require
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.node import Floats, Ints
from xgraph.ops.method import check_rank, integer
from xgraph.value import Value


def _two(numbers: Ints) -> Ints:
    """(height, width); one number serves for both."""
    require(len(numbers) in (1, 2), f"{list(numbers)} must hold one or two numbers")
    return numbers[0], numbers[-1]


def _nhwc(x: Value) -> Value:
    """An image may lack its batch axis."""
    return (x.expand_dims(0) if x.ndim == 3 else x).transpose(TO_NHWC)


def _like(x: Value, result: Value) -> Value:
    return result.transpose(TO_NCHW).squeeze(0 if x.ndim == 3 else ())


@rule("convolution", "et_vk.conv_with_clamp")
def _convolution(
    x: Value,
    weight: Weights,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    low: float | None = None,
    high: float | None = None,
) -> Value:
    if weight.ndim == 5 and not transposed and low is high is None:
        given = {"stride": stride, "padding": padding, "dilation": dilation}
        settings: dict[str, Any] = {k: v[0] if len(v) == 1 else v for k, v in given.items()}
        volume = x.moveaxis(1, -1).conv3d(weight.moveaxis(1, -1), bias, groups=groups, **settings)
        return volume.moveaxis(-1, 1)
    flat = weight.ndim == 3
    if flat:
        x, weight = x.expand_dims(2), weight.expand_dims(2)
    check_rank(weight, 4, "the weight of a 1-D or 2-D convolution")

    def two(numbers: Ints, neutral: int) -> Ints:
        return (neutral, _two(numbers)[0]) if flat else _two(numbers)

    geometry: dict[str, Any] = {
        "stride": two(stride, 1),
        "padding": two(padding, 0),
        "dilation": two(dilation, 1),
        "groups": groups,
    }
    if transposed:
        require(groups > 0, f"groups must be positive, not {groups}")
        filter = weight.split_dim(0, (groups, -1)).transpose(0, 2, 3, 4, 1).fuse_dims(0, 2)
        extra = two(output_padding, 0)
        result = _nhwc(x).conv_transpose2d(filter, bias, output_padding=extra, **geometry)
    else:
        result = _nhwc(x).conv2d(weight.transpose(TO_NHWC), bias, **geometry)
    if low is not None or high is not None:
        result = clamp(result, low, high, dtype=result.dtype)
    return _like(x, result).squeeze(2 if flat else ())


@rule("max_pool2d")
def _max_pool(
    x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Value:
    result = _nhwc(x).max_pool2d(
        _two(kernel),
        stride=_two(stride or kernel),
        padding=_two(padding),
        dilation=_two(dilation),
        ceil_mode=ceil_mode,
    )
    return _like(x, result)


@rule("max_pool2d_with_indices")
def _max_pool_with_indices(
    x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Values:
    """An index counts the pixels of one channel. It costs nothing unless something reads it."""
    maxima = _max_pool(x, kernel, stride, padding, dilation, ceil_mode)
    window = map(_two, (kernel, stride or kernel, dilation, padding))
    return maxima, max_positions(x, maxima, *window)


@rule("avg_pool2d")
def _avg_pool(
    x: Value,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Value:
    result = _nhwc(x).avg_pool2d(
        _two(kernel),
        stride=_two(stride or kernel),
        padding=_two(padding),
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
    )
    if divisor is not None:
        require(divisor, "the divisor cannot be 0")
        whole_windows = result.with_inputs(*result.inputs, counted=result.attrs["padding"])
        result = whole_windows * (math.prod(_two(kernel)) / divisor)
    return _like(x, result)


@rule("_adaptive_avg_pool2d")
def _adaptive_avg_pool(x: Value, size: Ints) -> Value:
    image = _nhwc(x)
    pairs = [(integer(a, "the size"), b) for a, b in zip(image.dims[1:3], _two(size), strict=True)]
    require(
        all(b > 0 and a % b == 0 for a, b in pairs), "the result's size must divide the input's"
    )
    return _like(x, image.avg_pool2d([a // b for a, b in pairs]))


def _new_size(x: Value, size: Shape | None, scales: Floats | None) -> Sequence[dims.Dim]:
    check_rank(x, 4, "the input")
    if size is not None:
        return size
    require(
        scales and len(scales) == 2 and all(0 < scale < 1 << 31 for scale in scales),
        "either a size or two positive scales are needed",
    )
    return [
        dim * int(scale) if scale % 1 == 0 else dims.floor(dim * scale)
        for dim, scale in zip(x.dims[2:], scales or (), strict=True)
    ]


@rule("upsample_nearest2d")
def _upsample_nearest(x: Value, size: Shape | None, scales: Floats | None) -> Value:
    return _like(x, _nhwc(x).resize_nearest(_new_size(x, size, scales), scale=scales))


@rule("upsample_bilinear2d")
def _upsample_bilinear(
    x: Value, size: Shape | None, align_corners: bool, scales: Floats | None
) -> Value:
    result = _nhwc(x).resize_bilinear(
        _new_size(x, size, scales),
        coordinates="align_corners" if align_corners else "half_pixel",
        scale=scales,
    )
    return _like(x, result)
