"""Pooling, over any number of spatial axes."""

from __future__ import annotations

import math
from typing import Any

from xgraph.errors import Error
from xgraph.formats.binding import Labelled
from xgraph.formats.composites import max_positions, positions
from xgraph.formats.onnx.rules.window import given_axes, window_axes
from xgraph.formats.onnx.table import rule
from xgraph.formats.windows import Axis, pool
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import FLOATS
from xgraph.ir.node import Ints
from xgraph.value import Value


def pool_axes(
    x: Value,
    ceil_mode: bool,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> list[Axis]:
    axes = window_axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode and auto_pad == "VALID" and _overhangs(x, axes):
        raise Error("runtimes disagree on ceil_mode with auto_pad; give pads instead")
    return axes


def _overhangs(x: Value, axes: list[Axis]) -> bool:
    """Whether ceil mode may add a window that runs past the padding."""
    return any(
        (size + axis.before + axis.after - axis.reach) % axis.stride != 0
        for size, axis in zip(x.dims[2:], axes, strict=True)
    )


@rule("AveragePool", also=[pool_axes])
def average_pool(
    x: Value, *, ceil_mode: bool = False, count_include_pad: bool = False, **window: Any
) -> Value:
    axes = pool_axes(x, ceil_mode, **window)
    if (
        ceil_mode
        and count_include_pad
        and max(a.dilation for a in axes) > 1
        and _overhangs(x, axes)
    ):
        raise Error("runtimes disagree on ceil_mode with both count_include_pad and dilations")
    return pool(Value.avg_pool2d, x, axes, ceil_mode=ceil_mode, count_include_pad=count_include_pad)


@rule("LpPool", also=[pool_axes])
def lp_pool(x: Value, *, ceil_mode: bool = False, p: int, **window: Any) -> Value:
    axes = pool_axes(x, ceil_mode, **window)
    counts = pool(Value.avg_pool2d, x, axes, ceil_mode=ceil_mode).dims[2:]
    # Just the padding that the windows reach into.
    widths = [
        (axis.before, dims.maximum((count - 1) * axis.stride + axis.reach - size - axis.before, 0))
        for axis, size, count in zip(axes, x.dims[2:], counts, strict=True)
    ]
    powers = (abs(x) ** p).pad([(0, 0), (0, 0), *widths])
    means = pool(Value.avg_pool2d, powers, [axis._replace(before=0, after=0) for axis in axes])
    return (means * math.prod(axis.kernel for axis in axes)) ** (1 / p)


@rule("MaxPool", also=[pool_axes])
def max_pool(
    x: Labelled,
    *,
    ceil_mode: bool = False,
    storage_order: bool = False,
    outputs: int,
    **window: Any,
) -> tuple[Value, ...]:
    axes = pool_axes(x, ceil_mode, **window)
    real = x if x.real_dtype in FLOATS else x.astype(dtypes.FLOAT32)
    maxima = pool(Value.max_pool2d, real, axes, ceil_mode=ceil_mode)
    result = maxima if real is x else maxima.astype(x.dtype)
    if outputs < 2:
        return (result,)
    return result, _winners(real.dequantize(), maxima.dequantize(), axes, storage_order)


def _winners(x: Value, maxima: Value, axes: list[Axis], column_major: bool) -> Value:
    """The position in the flattened x of each window's first maximum."""
    window = zip(*[(a.kernel, a.stride, a.dilation, a.before) for a in axes], strict=True)
    places, sizes = max_positions(x, maxima, *window), x.dims[2:]
    if column_major:
        places = positions(dims.product(sizes)).reshape(sizes[::-1]).transpose().take(places)
    planes = positions(dims.product(x.dims[:2])).reshape(*x.dims[:2], *[1] * len(axes))
    return planes * dims.product(sizes) + places


@rule("MaxUnpool")
def max_unpool(
    x: Value,
    places: Value,
    output_shape: Shape = (),
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    axes = given_axes(x, kernel_shape, strides, (), pads)
    sizes = [
        (size - 1) * axis.stride + axis.kernel - axis.before - axis.after
        for size, axis in zip(x.dims[2:], axes, strict=True)
    ]
    shape = output_shape or (*x.dims[:2], *sizes)
    zeros = x.operand(0).broadcast_to([dims.product(shape)])
    return zeros.at[places.flatten()].set(x.flatten()).reshape(shape)


@rule("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return x.mean(range(2, x.ndim), keepdims=True)


@rule("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return x.max(range(2, x.ndim), keepdims=True)


@rule("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int) -> Value:
    return (abs(x) ** p).sum(range(2, x.ndim), keepdims=True) ** (1 / p)
