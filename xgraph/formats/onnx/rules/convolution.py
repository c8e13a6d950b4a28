"""Convolutions."""

from __future__ import annotations

from typing import Any

from xgraph.errors import Error
from xgraph.formats.binding import Weights
from xgraph.formats.onnx.rules.window import given_axes, is_same, window_axes
from xgraph.formats.onnx.table import rule
from xgraph.formats.windows import Axis, convolve, convolve_transposed
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.node import Ints
from xgraph.value import Value


def _kernel(filter: Value, kernel_shape: Ints) -> Shape:
    if filter.ndim > 5:
        raise Error("at most three spatial axes are supported")
    if kernel_shape and kernel_shape != filter.dims[2:]:
        raise Error(
            f"kernel_shape {list(kernel_shape)} does not match the filter {filter.signature}"
        )
    return filter.dims[2:]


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
    return convolve_transposed(x, weights, bias, axes, extra, group)
