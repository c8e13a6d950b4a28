"""Slices, gathers, ranges and NumPy's square brackets."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import Array
from xgraph.ir.node import Ints, Node, Op, Typed
from xgraph.ops.control import as_offset
from xgraph.ops.method import (
    Axes,
    DimLike,
    Operand,
    axes_of,
    axis_of,
    check_axis,
    check_rank,
    check_size,
    integer,
    method,
)
from xgraph.ops.shape import inverse

if TYPE_CHECKING:
    from xgraph.value import Value


def _slice_rule(x: Node, *, start: Shape, size: Shape, step: Ints) -> Typed:
    if not len(start) == len(size) == len(step) == x.ndim or 0 in step:
        raise Error(f"give a start, a size and a nonzero step for each of the {x.ndim} axes")
    for axis, (first, count, stride, limit) in enumerate(
        zip(start, size, step, x.dims, strict=True)
    ):
        if dims.less(0, count):
            for index in first, first + (count - 1) * stride:
                if dims.less(index, 0) or dims.less(limit - 1, index):
                    raise Error(f"index {index} is out of range for axis {axis} of size {limit}")
    return size, x.real_dtype


def _slice(x: Array, *, start: Ints, size: Ints, step: Ints) -> Array:
    if not x.ndim:
        return x
    return x[tuple(map(slice, start, [None] * x.ndim, step))][tuple(map(slice, size))]


def check_indices(x: Node, indices: Node, axis: int) -> None:
    check_axis(axis, x.ndim)
    if indices.dtype not in (dtypes.INT32, dtypes.INT64) or indices.quant:
        raise Error(f"indices must be int32 or int64, not {indices.dtype}; cast with astype()")
    limit = x.dims[axis]
    if limit == 0 and dims.less(0, indices.element_count):
        raise Error(f"axis {axis} is empty, so every index is out of range")
    if indices.data is not None and isinstance(limit, int):
        check_range(indices.data, limit)


def check_range(indices: Array, limit: int) -> None:
    for index in map(int, (indices.max(), indices.min()) if indices.size else ()):
        if not -limit <= index < limit:
            raise Error(f"index {index} is out of range for an axis of size {limit}")


def _take_rule(x: Node, indices: Node, *, axis: int) -> Typed:
    check_indices(x, indices, axis)
    return (*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]), x.real_dtype


def _take(x: Array, indices: Array, *, axis: int) -> Array:
    check_range(indices, x.shape[axis])
    return x.take(indices, axis)


def _take_along_rule(x: Node, indices: Node, *, axis: int) -> Typed:
    check_indices(x, indices, axis)
    check_rank(indices, x.ndim, "the indices")
    for i in set(range(x.ndim)) - {axis}:
        check_size(indices.dims[i], x.dims[i], f"the indices' size on axis {i}")
    return indices.dims, x.real_dtype


def _take_along(x: Array, indices: Array, *, axis: int) -> Array:
    check_range(indices, x.shape[axis])
    return np.take_along_axis(x, indices, axis)


def _arange_rule(*, span: Shape) -> Typed:
    """`span` is (start, count, step)."""
    if len(span) != 3 or any(
        isinstance(number, int) and not -(1 << 63) <= number < 1 << 63 for number in span
    ):
        raise Error(f"a range is three 64-bit integers (start, count, step), not {span}")
    return (span[1],), dtypes.INT64


SLICE = Op("slice", _slice_rule, _slice, "moves")
TAKE = Op("take", _take_rule, _take, "moves")
TAKE_ALONG_AXIS = Op("take_along_axis", _take_along_rule, _take_along, "moves")
ARANGE = Op("arange", _arange_rule, lambda *, span: span[0] + np.arange(span[1]) * span[2])


def _from_end(index: Dim, size: Dim) -> Dim:
    """Negative indices count from the end, and so does a dynamic one that cannot be positive."""
    if dims.never_negative(index) or dims.never_negative(index + 1 - size):
        return index
    if dims.never_negative(-index):
        return index + size
    return index + size * dims.minimum(dims.maximum(-index, 0), 1)


def slice_bound(index: Dim, size: Dim, low: int, high: Dim) -> Dim:
    """A slice's start or stop on an axis of this size, kept between `low` and `high`."""
    # Exporters write "to the end" as a huge number.
    if isinstance(index, int) and isinstance(size, dims.Symbolic) and abs(index) >= (1 << 31) - 1:
        return high if index > 0 else low
    if dims.never_negative(index):
        return dims.minimum(index, high)
    return dims.minimum(dims.maximum(_from_end(index, size), low), high)


def _span(key: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The start, count and step of a Python slice."""
    step = 1 if key.step is None else integer(key.step, "a slice's step")
    if step == 0:
        raise Error("a slice's step cannot be 0")
    if key.start is None and key.stop is None and abs(step) == 1:
        return 0 if step > 0 else size - 1, size, step
    if isinstance(key.start, int) and -(1 << 31) < key.start < 0 and key.stop is None and step == 1:
        count = dims.minimum(size, -key.start)
        return size - count, count, 1
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Dim) -> Dim:
        return default if given is None else slice_bound(as_offset(given), size, low, high)

    start, stop = (
        (bound(key.start, low), bound(key.stop, high))
        if step > 0
        else (bound(key.start, high), bound(key.stop, low))
    )
    return (
        start,
        dims.ceil_divide(dims.maximum(stop - start if step > 0 else start - stop, 0), abs(step)),
        step,
    )


class Selection(NamedTuple):
    """What square brackets choose: a slice, and then arrays of indices along some of its axes."""

    start: Shape
    size: Shape
    step: Ints
    #: By axis of x. They have been broadcast to one shape.
    indices: dict[int, Value]
    index_shape: Shape
    #: The result's shape.
    shape: Shape
    #: The transpose of the result that moves the indices' axes to `place`, where the first array
    #: of indices stands among the other axes.
    order: Ints
    place: int


def _is_mask(key: Any) -> bool:
    if isinstance(key, list | tuple):
        return bool(key) and _is_mask(key[0])
    return type(key) is bool or getattr(key, "dtype", None) == dtypes.BOOL


def without_masks(x: Value, key: Any) -> tuple[Value, Any]:
    """The same choice by indices: the axes that a mask covers become one, which those index."""
    keys = list(key) if isinstance(key, tuple) else [key]
    masks = {i: x.lift(k) for i, k in enumerate(keys) if _is_mask(k)}
    widths = [masks[i].ndim if i in masks else k is not None for i, k in enumerate(keys)]
    for i in (i for i, k in enumerate(keys) if k is ...):
        widths[i] = x.ndim - sum(widths) + 1
    if masks and (sum(widths) > x.ndim or min(widths) < 0):
        raise Error(f"too many indices for rank {x.ndim}")
    for i, mask in reversed(masks.items()):
        first, end = sum(widths[:i]), sum(widths[: i + 1])
        for axis, size in enumerate(mask.dims, first):
            check_size(size, x.dims[axis], f"the mask's size on axis {axis}")
        x = x.reshape(*x.dims[:first], dims.product(x.dims[first:end]), *x.dims[end:])
        keys[i] = mask.flatnonzero()
    return x, tuple(keys)


def select(x: Value, key: Any) -> Selection:
    """Reads integers, slices, None, an ellipsis and arrays of indices as NumPy does."""
    keys = list(key) if isinstance(key, tuple) else [key]
    given = sum(k is not None and k is not ... for k in keys)
    ellipses = [i for i, k in enumerate(keys) if k is ...] or [len(keys)]
    if given > x.ndim or len(ellipses) > 1:
        raise Error(f"too many indices for rank {x.ndim}")
    picks = [
        i for i, k in enumerate(keys) if k is not None and k is not ... and not isinstance(k, slice)
    ]
    keys[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (x.ndim - given)

    spans: list[tuple[Dim, Dim, int]] = []
    others: list[Dim] = []
    arrays: dict[int, Value] = {}
    before = 0
    for k in keys:
        axis = len(spans)
        if k is None:
            others.append(1)
        elif isinstance(k, int | str | dims.Symbolic | np.integer) and not isinstance(k, bool):
            index, size = dims.as_dim(k), x.dims[axis]
            if isinstance(index, int) and isinstance(size, int) and index < -size:
                raise Error(f"index {index} is out of range for axis {axis} of size {size}")
            spans.append((_from_end(index, size), 1, 1))
        elif isinstance(k, slice):
            spans.append(_span(k, x.dims[axis]))
            others.append(spans[-1][1])
        else:
            before = before if arrays else len(others)
            arrays[axis] = x.lift(k)
            check_indices(x, arrays[axis], axis)
            spans.append((0, x.dims[axis], 1))
    index_shape = dims.broadcast_shapes((), *(indices.dims for indices in arrays.values()))
    arrays = {axis: indices.broadcast_to(index_shape) for axis, indices in arrays.items()}
    # NumPy puts separated picks first.
    first = 0 if picks and picks[-1] - picks[0] >= len(picks) else before
    shape = *others[:first], *index_shape, *others[first:]
    moved = range(first, first + len(index_shape))
    order = [i for i in range(len(shape)) if i not in moved]
    order[before:before] = moved
    start, sizes = (tuple(span[i] for span in spans) for i in range(2))
    step = tuple(span[2] for span in spans)
    return Selection(start, sizes, step, arrays, index_shape, shape, tuple(order), before)


def subscript(x: Value, key: Any) -> Value:
    """x[key]."""
    x, key = without_masks(x, key)
    chosen = select(x, key)
    result, axes = x.slice(chosen.start, chosen.size, chosen.step), list(chosen.indices)
    if not axes:
        return result.reshape(chosen.shape)
    first, indices = axes[0], chosen.indices[axes[0]]
    if len(axes) > 1:
        sizes = tuple(x.dims[axis] for axis in axes)
        indices = flat_indices(list(chosen.indices.values()), sizes, x.lift(0))
        later = (axis for axis in range(first, x.ndim) if axis not in axes)
        result = result.transpose([*range(first), *axes, *later]).fuse_dims(first, len(axes))
    shape = [chosen.shape[axis] for axis in chosen.order]
    shape[chosen.place : chosen.place + indices.ndim] = [result.dims[first]]
    return result.reshape(shape).take(indices, chosen.place).transpose(inverse(chosen.order))


def flat_indices(coordinates: Sequence[Value], sizes: Shape, start: Value) -> Value:
    """Positions in flattened axes of these sizes, within block `start` of the axes before them.

    Negative coordinates count from the end, and one out of range is an error.
    """
    for coordinate, size in zip(coordinates, sizes, strict=True):
        start = start * size + start.new_range(0, size, 1).gather(coordinate)
    return start


class IndexingOps:
    __slots__ = ()

    @method
    def slice(
        x: Value,
        start: Sequence[DimLike],
        size: Sequence[DimLike],
        step: Sequence[int] | None = None,
    ) -> Value:
        """`size` elements from `start` on each axis. Unlike `x[a:b]`, it never clips."""
        given = (1,) * x.ndim if step is None else dims.as_shape(step)
        steps = tuple(integer(stride, "a step") for stride in given)
        starts, sizes = dims.as_shape(start), dims.as_shape(size)
        if (starts, sizes, steps) == ((0,) * x.ndim, x.dims, (1,) * x.ndim):
            return x
        return x.apply(SLICE, x, start=starts, size=sizes, step=steps)

    @method
    def flip(x: Value, axis: Axes = None) -> Value:
        """Reverses the order along the given axes, or all of them."""
        axes = axes_of(axis, x.ndim)
        return x[tuple(builtins.slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]

    @method
    def take(x: Value, indices: Operand, axis: int | None = None) -> Value:
        """Picks along an axis, or from the flattened value. Negative indices count from the end."""
        return x.flatten().gather(indices) if axis is None else x.gather(indices, axis)

    @method
    def gather(x: Value, indices: Operand, axis: int = 0) -> Value:
        """`take` with a default axis of 0, as for looking up embeddings.

        From weights in 4 bits or with several scales, it gives real numbers.
        """
        if x.quant and x.data is not None and (x.dtype == dtypes.INT4 or not x.quant.per_tensor):
            x = x.dequantize()
        return x.apply(TAKE, x, x.lift(indices), axis=axis_of(axis, x.ndim))

    @method
    def take_along_axis(x: Value, indices: Operand, axis: int = -1) -> Value:
        """Picks one element along an axis for each index. The other axes broadcast."""
        chosen, axis = x.lift(indices), axis_of(axis, x.ndim)
        check_rank(chosen, x.ndim, "the indices")
        others = [
            dims.broadcast(*two)
            for i, two in enumerate(zip(x.dims, chosen.dims, strict=True))
            if i != axis
        ]
        operands = (
            v.broadcast_to([*others[:axis], v.dims[axis], *others[axis:]]) for v in (x, chosen)
        )
        return x.apply(TAKE_ALONG_AXIS, *operands, axis=axis)
