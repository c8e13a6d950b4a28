"""Convolution, pooling and resizing. PyTorch's images are NCHW, so each rule transposes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from xgraph.formats import windows
from xgraph.formats.aten.arithmetic import clamp
from xgraph.formats.aten.table import Values, rule
from xgraph.formats.binding import Weights
from xgraph.formats.composites import max_positions, positions, slice_axis
from xgraph.formats.foreign import TO_NCHW, TO_NHWC, require
from xgraph.formats.windows import Axis
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.node import Floats, Ints
from xgraph.ops.method import check_rank, integer
from xgraph.value import Value


def _each(numbers: Shape, count: int) -> Any:
    """One for each spatial axis; a single number serves for all."""
    require(len(numbers) in (1, count), f"{list(numbers)} must hold one number, or {count}")
    return numbers if len(numbers) == count else numbers * count


def _two(numbers: Ints) -> Ints:
    return _each(numbers, 2)


def _axes(kernel: Shape, stride: Ints, padding: Shape, dilation: Ints) -> list[Axis]:
    sizes = [integer(size, "the kernel's size") for size in kernel]
    steps, spacings, sides = (_each(each, len(sizes)) for each in (stride, dilation, padding))
    require(min(*sizes, *steps, *spacings) > 0, "a kernel, stride or dilation must be positive")
    return list(map(Axis, sizes, steps, spacings, sides, sides))


def _batched(function: Callable[[Value], Value], x: Value, spatial_axes: int) -> Value:
    """The input may lack its batch axis."""
    return function(x.expand_dims(0)).squeeze(0) if x.ndim == spatial_axes + 1 else function(x)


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
    padding: Shape,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    low: float | None = None,
    high: float | None = None,
) -> Value:
    require(3 <= weight.ndim <= 5, "a convolution has one to three spatial axes")
    require(groups > 0, f"groups must be positive, not {groups}")
    axes = _axes(weight.dims[2:], stride, padding, dilation)

    def convolution(x: Value) -> Value:
        check_rank(x, weight.ndim, "the input")
        if not transposed:
            return windows.convolve(x, weight, bias, axes, groups)
        filter = weight.split_dim(0, (groups, -1)).swapaxes(1, 2).fuse_dims(0, 2)
        extra = list(_each(output_padding, len(axes)))
        return windows.convolve_transposed(x, filter, bias, axes, extra, groups)

    result = _batched(convolution, x, len(axes))
    return result if low is None and high is None else clamp(result, low, high, dtype=result.dtype)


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


@rule("max_pool3d_with_indices")
def _max_pool3d(
    x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Values:
    require(x.ndim in (4, 5), "the input must have 4 or 5 axes")
    axes = _axes(_each(kernel, 3), stride or kernel, padding, dilation)
    maxima = _batched(lambda x: windows.pool(Value.max_pool2d, x, axes, ceil_mode=ceil_mode), x, 3)
    window = (_each(each, 3) for each in (kernel, stride or kernel, dilation, padding))
    return maxima, max_positions(x, maxima, *window)


@rule("avg_pool3d")
def _avg_pool3d(
    x: Value,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    _divisor: None,
) -> Value:
    require(x.ndim in (4, 5), "the input must have 4 or 5 axes")
    axes = _axes(_each(kernel, 3), stride or kernel, padding, (1,))
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _batched(lambda x: windows.pool(Value.avg_pool2d, x, axes, **options), x, 3)


@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_avg_pool(x: Value, size: Shape) -> Value:
    require(len(size) < x.ndim, f"the size {size} does not fit the input")
    pairs = list(zip(x.dims[x.ndim - len(size) :], size, strict=True))
    kernel = [int(n // m) for n, m in pairs if dims.is_static((n, m)) and n and m and n % m == 0]
    if len(kernel) == len(size) == 2:
        return _like(x, _nhwc(x).avg_pool2d(kernel))
    return _adaptive_pool(
        x, size, lambda taps, inside: inside.where(taps, 0).sum(-1) / inside.astype(x.dtype).sum(-1)
    )


@rule("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(x: Value, size: Shape) -> Value:
    """It gives no indices."""
    return _adaptive_pool(x, size, lambda taps, inside: taps.max(-1))


def _adaptive_pool(x: Value, size: Shape, reduce: Callable[[Value, Value], Value]) -> Value:
    """Pools one axis after another. A short window repeats its last tap, which is not `inside`."""
    require(len(size) < x.ndim, f"the size {size} does not fit the input")
    for axis, count in enumerate(size, x.ndim - len(size)):
        length, parts = x.dims[axis], dims.maximum(count, 1)
        edges = positions(count, 1) * length
        first, end = edges // parts, (edges + (length + parts - 1)) // parts
        places = first + positions(dims.ceil_divide(length, parts) + 1)
        taps = x.swapaxes(axis, -1).take(places.minimum(end - 1), -1)
        x = reduce(taps, places < end).swapaxes(axis, -1)
    return x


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


def _keeping_equal_sizes(
    resize: Callable[..., Value], image: Value, size: Sequence[Dim], scales: Floats
) -> Value:
    """An axis whose size stays the same is copied, whatever its scale."""
    for axis, (new, scale) in enumerate(zip(size, scales, strict=True), 1):
        old, sizes, factors = image.dims[axis], list(image.dims[1:3]), [1.0, 1.0]
        sizes[axis - 1], factors[axis - 1] = new, scale
        resized = resize(image, sizes, scale=factors)
        same = image.pad([(0, dims.maximum(new - old, 0) * (i == axis)) for i in range(4)])
        image = (Value.lift(new) == old).where(slice_axis(same, axis, 0, new), resized)
    return image


def _interpolation(name: str, method: Callable[..., Value], antialias: bool) -> None:
    @rule(name)
    def upsample(x: Value, size: Shape | None, align_corners: bool, scales: Floats | None) -> Value:
        require(not (antialias and align_corners), "antialias with align_corners is not supported")
        coordinates = "align_corners" if align_corners else "half_pixel"
        resize = functools.partial(method, coordinates=coordinates, antialias=antialias)
        new = _new_size(x, size, scales)
        # From 1.5 on, only a single pixel keeps its size.
        pairs = zip(scales or (), x.dims[2:], new, strict=False)
        may_stay = any(1 < scale < 1.5 and not dims.differ(a, b) for scale, a, b in pairs)
        if scales and may_stay and name != "upsample_bicubic2d":
            return _like(x, _keeping_equal_sizes(resize, _nhwc(x), new, scales))
        return _like(x, resize(_nhwc(x), new, scale=scales))


_interpolation("upsample_bilinear2d", Value.resize_bilinear, False)
_interpolation("upsample_bicubic2d", Value.resize_cubic, False)
_interpolation("_upsample_bilinear2d_aa", Value.resize_bilinear, True)
_interpolation("_upsample_bicubic2d_aa", Value.resize_cubic, True)
