"""Operators on the patches of an image: DeformConv, Col2Im and MaxRoiPool."""

from __future__ import annotations

import math

from xgraph.control_flow import Step, scan
from xgraph.formats.binding import Weights
from xgraph.formats.composites import pad_or_crop, positions
from xgraph.formats.foreign import require
from xgraph.formats.onnx.rules.sampling import sampled, taps_at
from xgraph.formats.onnx.rules.window import given_axes
from xgraph.formats.onnx.table import rule
from xgraph.formats.windows import Axis
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Shape
from xgraph.ir.node import Ints
from xgraph.ops.method import check_rank, check_size
from xgraph.value import Value


def _patch_places(axes: list[Axis], sizes: Shape) -> tuple[list[Value], Shape]:
    """Along each axis, [patches, taps] of places in the padded image; and the patches' counts."""
    kernel = tuple(axis.kernel for axis in axes)
    counts = tuple(
        (size + axis.before + axis.after - axis.reach) // axis.stride + 1
        for axis, size in zip(axes, sizes, strict=True)
    )
    places = []
    for i, axis in enumerate(axes):
        later = len(axes) - 1 - i
        corner = (positions(counts[i], later) * axis.stride).broadcast_to(counts)
        tap = (positions(axis.kernel, later) * axis.dilation).broadcast_to(kernel)
        places.append(corner.reshape(dims.product(counts), 1) + tap.flatten())
    return places, counts


@rule("Col2Im")
def col2im(
    x: Value,
    image_shape: Shape,
    block_shape: Ints,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    check_rank(x, 3, "the input")
    zero, taps = x.operand(0), math.prod(block_shape)
    front = x.dims[0], x.dims[1] // max(taps, 1)
    axes = given_axes(zero.broadcast_to(front + image_shape), block_shape, strides, dilations, pads)
    padded = [n + axis.before + axis.after for n, axis in zip(image_shape, axes, strict=True)]
    places, counts = _patch_places(axes, image_shape)
    index = Value.lift(0)
    for size, place in zip(padded, places, strict=True):
        index = index * size + place
    check_size(x.dims[2], dims.product(counts), "the count of blocks")
    blocks = x.reshape(*front, taps, dims.product(counts))
    image = zero.broadcast_to((*front, dims.product(padded))).at[:, :, index.T].add(blocks)
    margins = [(0, 0), (0, 0), *((-axis.before, -axis.after) for axis in axes)]
    return pad_or_crop(image.reshape(*front, *padded), margins)


@rule("DeformConv")
def deform_conv(
    x: Value,
    filter: Weights,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int,
    kernel_shape: Ints = (),
    offset_group: int,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Samples each patch where the offsets say, and then multiplies as a convolution does."""
    require(kernel_shape in ((), filter.dims[2:]), "kernel_shape does not match the filter")
    axes = given_axes(x, filter.dims[2:], strides, dilations, pads)
    require(len(axes) <= 3, "more than three spatial axes are not supported")
    places, counts = _patch_places(axes, x.dims[2:])
    (batch, channels), (patches, taps) = x.dims[:2], places[0].dims
    # Each of these is [batch, patches, taps, groups of offsets], for each axis.
    shifts = offsets.reshape(batch, offset_group, taps, len(axes), patches).transpose(3, 0, 4, 2, 1)
    spots = [
        (place - axis.before).astype(dtypes.FLOAT32).expand_dims(2) + shift
        for place, axis, shift in zip(places, axes, shifts, strict=True)
    ]
    images = x.reshape(batch * offset_group, channels // offset_group, *x.dims[2:])
    which = positions(batch, 3) * offset_group + positions(offset_group)
    reads = [
        taps_at(*pair, "linear", "zeros", False) for pair in zip(spots, x.dims[2:], strict=True)
    ]
    samples = sampled(images, which, reads)
    if mask is not None:
        samples *= mask.reshape(batch, offset_group, taps, patches, 1).transpose(0, 3, 2, 1, 4)
    weights = filter.reshape(*filter.dims[:2], 1, taps).moveaxis(1, -1)
    result = samples.reshape(batch, patches, taps, channels).conv2d(weights, bias, groups=group)
    return result.reshape(batch, *counts, filter.dims[0]).moveaxis(-1, 1)


def _bins(first: Value, last: Value, count: int, size: dims.Dim) -> Value:
    """[regions, count, size]: which pixels along an axis each bin of each region holds."""
    length = (last - first + 1).maximum(1) / count
    bins = positions(count, 1).astype(dtypes.FLOAT32)
    pixels = positions(size).astype(dtypes.FLOAT32) - first
    return (pixels >= (bins * length).floor()) & (pixels < ((bins + 1) * length).ceil())


@rule("MaxRoiPool")
def max_roi_pool(x: Value, regions: Value, *, pooled_shape: Ints, spatial_scale: float) -> Value:
    """It pools one region at a time, so that memory does not grow with their count."""
    check_rank(x, 4, "the input")
    check_rank(regions, 2, "the regions")
    check_size(regions.dims[1], 5, "the length of a region")
    require(len(pooled_shape) == 2 and min(pooled_shape) > 0, "pooled_shape must be two sizes")
    corners = regions[:, 1:] * spatial_scale
    left, top, right, bottom = (abs(corners) + 0.5).floor().copysign(corners).T[..., None, None]
    rows = _bins(top, bottom, pooled_shape[0], x.dims[2])
    columns = _bins(left, right, pooled_shape[1], x.dims[3])
    images = x.moveaxis(1, -1)

    def pool(carried: list[Value], region: list[Value]) -> Step:
        index, row, column = region
        strips = row[..., None, None].where(images.gather(index), -math.inf).max(1)
        return Step([], [column[..., None].where(strips[:, None], -math.inf).max(2)])

    _, (maxima,) = scan(pool, [], [regions[:, 0].astype(dtypes.INT64), rows, columns])
    is_filled = rows.any(2)[:, :, None, None] & columns.any(2)[:, None, :, None]
    return is_filled.where(maxima, 0).moveaxis(-1, 1)
