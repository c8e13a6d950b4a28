"""Convolutions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xgraph.errors import Error
from xgraph.formats.binding import Weights
from xgraph.formats.composites import pad_or_crop
from xgraph.formats.onnx.rules.window import (
    Axis,
    as_image,
    given_axes,
    is_same,
    keywords,
    on_image,
    window_axes,
)
from xgraph.formats.onnx.table import rule
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.node import Ints
from xgraph.ops.convolution import convolve_planes
from xgraph.value import Value


def _kernel(filter: Value, kernel_shape: Ints) -> Shape:
    if filter.ndim > 5:
        raise Error("at most three spatial axes are supported")
    if kernel_shape and kernel_shape != filter.dims[2:]:
        raise Error(
            f"kernel_shape {list(kernel_shape)} does not match the filter {filter.signature}"
        )
    return filter.dims[2:]


def convolve(
    x: Value,
    filter: Value,
    bias: Value | None,
    axes: list[Axis],
    groups: int,
    prepare: Callable[[Value], Value] | None = None,
) -> Value:
    """`prepare` is applied to the channels-last image."""

    def convolution(image: Value) -> Value:
        image = prepare(image) if prepare else image
        op = image.conv3d if len(axes) > 2 else image.conv2d
        return op(as_image(filter), bias, groups=groups, **keywords(axes))

    return on_image(convolution, x)


def conv_axes(
    x: Value,
    filter: Value,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> list[Axis]:
    return window_axes(x, _kernel(filter, kernel_shape), strides, dilations, pads, auto_pad)


@rule("Conv", also=[conv_axes])
def conv(
    x: Value, filter: Weights, bias: Value | None = None, *, group: int, **window: Any
) -> Value:
    return convolve(x, filter, bias, conv_axes(x, filter, **window), group)


@rule("ConvTranspose")
def conv_transpose(
    x: Value,
    filter: Weights,
    bias: Value | None = None,
    *,
    auto_pad: str,
    dilations: Ints = (),
    group: int,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    axes = given_axes(x, _kernel(filter, kernel_shape), strides, dilations, pads)
    extra = list(dims.as_shape(output_padding or (0,) * len(axes)))
    same = is_same(auto_pad, pads)
    for i, (axis, size) in enumerate(zip(axes, x.dims[2:], strict=True)):
        if output_shape or same:
            target = output_shape[i - len(axes)] if output_shape else size * axis.stride
            surplus = axis.stride * (size - 1) + extra[i] + axis.reach - target
            axes[i] = axis.padded(dims.maximum(surplus, 0), auto_pad)
            extra[i] += dims.maximum(-surplus, 0)
    # ONNX's filter is [in, out / groups, ...].
    if group == 1:
        weights = filter.swapaxes(0, 1)
    else:
        weights = filter.split_dim(0, (group, -1)).swapaxes(1, 2).fuse_dims(0, 2)
    return _transposed(x, weights, bias, axes, extra, group)


def _transposed(
    x: Value, filter: Value, bias: Value | None, axes: list[Axis], extra: list[Dim], groups: int
) -> Value:
    def convolution(image: Value, weights: Value) -> Value:
        more: Any = [0, *extra][-2:]
        return image.conv_transpose2d(
            weights, bias, output_padding=more, groups=groups, **keywords(axes[-2:])
        )

    if len(axes) <= 2:
        return on_image(lambda image: convolution(image, as_image(filter)), x)
    # Along the first axis it is a convolution, by the flipped filter, of x with zeros between.
    depth = axes[0]
    gaps = [(0, (depth.stride - 1) * (i == 2)) for i in range(x.ndim + 1)]
    spread = as_image(x).expand_dims(2).pad(gaps).fuse_dims(1, 2)
    before = depth.reach - 1 - depth.before
    after = depth.reach - depth.stride - depth.after + extra[0]
    padded = pad_or_crop(spread, [(before, after) if i == 1 else (0, 0) for i in range(x.ndim)])
    flipped = as_image(filter.flip(2))
    return convolve_planes(convolution, padded, flipped, groups, 1, depth.dilation).moveaxis(-1, 1)
