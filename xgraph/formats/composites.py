"""Operators that several of ONNX, TFLite and PyTorch define alike, built from xgraph's ops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from xgraph.formats.foreign import require
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import FLOATS, INT32, INT64
from xgraph.ir.node import Ints
from xgraph.ops.indexing import flat_indices
from xgraph.ops.method import Axes, axes_of, axis_of, check_rank, check_size
from xgraph.ops.method import slice_axis as slice_axis
from xgraph.ops.shape import PadMode
from xgraph.value import Value


def positions(size: Dim, trailing: int = 0) -> Value:
    """0, 1, ... size - 1, along an axis that `trailing` axes of size 1 follow."""
    return Value.new_range(0, size, 1).reshape(size, *[1] * trailing)


def along(x: Value, axis: int, key: slice | Dim) -> Value:
    """x[key], with the key applied to `axis`."""
    return x[(slice(None),) * axis_of(axis, x.ndim) + (key,)]


def split_sizes(x: Value, sizes: Sequence[Dim], axis: int) -> list[Value]:
    """Parts of these sizes, which must cover the axis."""
    starts = list(itertools.accumulate(sizes, initial=dims.as_dim(0)))
    check_size(starts[-1], x.dims[axis_of(axis, x.ndim)], "the sum of the sizes")
    return [slice_axis(x, axis, *part) for part in zip(starts, sizes, strict=False)]


def squeeze(x: Value, axes: Axes) -> Value:
    require(
        axes is not None or dims.is_static(x.dims),
        "without axes, the rank of the result would depend on the sizes of the inputs",
    )
    return x.squeeze(axes)


def pad_or_crop(
    x: Value, sides: Sequence[tuple[Dim, Dim]], fill: Value | float = 0, mode: PadMode = "constant"
) -> Value:
    """`sides` holds (before, after) for each axis. Negative ones remove elements."""
    added = [[dims.maximum(side, 0) for side in two] for two in sides]
    padded = x.pad(added, fill, mode=mode) if any(map(any, added)) else x
    return padded.slice(
        [dims.maximum(before, 0) - before for before, _ in sides],
        [size + before + after for size, (before, after) in zip(x.dims, sides, strict=True)],
    )


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """`take_along_axis`, where the indices may be shorter than x on the other axes."""
    check_rank(indices, x.ndim, "the indices")
    axis, size = axis_of(axis, x.ndim), list(indices.dims)
    size[axis] = x.dims[axis]
    return x.slice([0] * x.ndim, size).take_along_axis(indices, axis)


def element_key(x: Value, indices: Value, axis: int) -> tuple[Value, ...]:
    """The index of the elements that `gather_elements` picks."""
    check_rank(indices, x.ndim, "the indices")
    key = [positions(size, x.ndim - 1 - i) for i, size in enumerate(indices.dims)]
    key[axis_of(axis, x.ndim)] = indices
    return tuple(key)


def coordinates_in(indices: Value, limit: int) -> list[Value]:
    """The up to `limit` coordinates that lie along the last axis."""
    count = indices.dims[-1] if indices.ndim else None
    require(
        isinstance(count, int) and count <= limit,
        f"the last size of the indices must be fixed and at most {limit}, not {count}",
    )
    return list(indices.moveaxis(-1, 0))


def gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    coordinates = coordinates_in(indices, x.ndim - batch_dims)
    batch, end = x.dims[:batch_dims], batch_dims + len(coordinates)
    first = positions(dims.product(batch)).reshape(*batch, *[1] * (indices.ndim - 1 - batch_dims))
    return x.fuse_dims(0, end).gather(flat_indices(coordinates, x.dims[batch_dims:end], first))


def max_positions(
    x: Value, maxima: Value, kernel: Shape, stride: Ints, dilation: Ints, before: Shape
) -> Value:
    """Where each window's first maximum is, among the flattened axes that were pooled, the last."""
    first, places = x.ndim - len(kernel), Value.lift(0).reshape(1, 1)
    axes = x.dims[first:], maxima.dims[first:], kernel, stride, dilation, before
    # The table has a row for each window and a column for each tap. Padding is negative.
    for size, count, taps, step, spacing, padding in zip(*axes, strict=True):
        at = Value.new_range(-padding, count, step).reshape(count, 1, 1)
        at += Value.new_range(0, taps, spacing)
        places = ((at >= 0) & (at < size)).where(places[:, None, :, None] * size + at, -1)
        places = places.fuse_dims(2, 2).fuse_dims(0, 2)
    seen = x.fuse_dims(first, len(kernel)).gather(places.maximum(0), -1)
    best = maxima.fuse_dims(first, len(kernel)).expand_dims(-1)
    tap = (((seen == best) | seen.isnan()) & (places >= 0)).astype(INT32).argmax(-1)
    chosen = places.flatten().gather(positions(places.dims[0]) * places.dims[1] + tap)
    return chosen.reshape(maxima.dims)


def quotient(x: Value, y: Value | Dim) -> Value:
    """x / y, where integers round toward zero."""
    return x / y if x.dtype in FLOATS else (x - x.fmod(y)) // y


def mean(x: Value, axes: Axes, keepdims: bool) -> Value:
    """That of integers rounds toward zero."""
    if x.dtype in FLOATS:
        return x.mean(axes, keepdims=keepdims)
    count = dims.product(x.dims[axis] for axis in axes_of(axes, x.ndim))
    return quotient(x.astype(INT64).sum(axes, keepdims=keepdims), count).astype(x.dtype)


def delayed(x: Value, axis: int, steps: int, fill: int) -> Value:
    """x moved `steps` places along an axis, with `fill` coming in."""
    chosen = axis_of(axis, x.ndim)
    return pad_or_crop(x, [(steps, -steps) if i == chosen else (0, 0) for i in range(x.ndim)], fill)


def running(
    scan: Callable[[Value, int], Value],
    x: Value,
    axis: int,
    exclusive: bool,
    reverse: bool,
    neutral: int = 0,
) -> Value:
    """A running sum or product that may leave out each element itself, or start from the end."""
    x = x.flip(axis) if reverse else x
    result = scan(delayed(x, axis, 1, neutral) if exclusive else x, axis)
    return result.flip(axis) if reverse else result


def statistics(x: Value, first_axis: int, eps: float) -> tuple[Value, Value]:
    """The mean and the reciprocal of the deviation, over the axes from `first_axis` on."""
    axes = range(axis_of(first_axis, x.ndim), x.ndim)
    center = x.mean(axes, keepdims=True)
    return center, ((x - center).mean_squared(axes, keepdims=True) + eps).rsqrt()


def per_channel(vector: Value, like: Value) -> Value:
    """A vector, shaped to broadcast along the second axis."""
    return vector.reshape(-1, *[1] * (like.ndim - 2))


def batch_norm(
    x: Value, weight: Value | None, bias: Value | None, center: Value, variance: Value, eps: float
) -> Value:
    """The channels are the second axis."""
    factor = (1 if weight is None else weight) / (variance + eps).sqrt()
    offset = -center * factor if bias is None else bias - center * factor
    return x.astype(factor.dtype) * per_channel(factor, x) + per_channel(offset, x)


def group_norm(
    x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    """The channels are the second axis."""
    return x.moveaxis(1, -1).group_norm(groups, weight, bias, eps=eps).moveaxis(-1, 1)


def local_response_norm(x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    """x / (bias + alpha * m) ** beta, where m is the mean square of `size` neighbours in a row."""
    rows = x.square().reshape(1, dims.product(x.dims[:-1]), x.dims[-1], 1)
    padding = (0, 0), ((size - 1) // 2, size // 2)
    means = rows.avg_pool2d((1, size), stride=1, padding=padding, count_include_pad=True)
    return x * (means.reshape(x.dims) * alpha + bias).power(-beta)
