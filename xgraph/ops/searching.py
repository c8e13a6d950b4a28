"""Ops that find elements, so that the data decides the size of their result."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Shape, Symbolic
from xgraph.ir.dtypes import BOOL, FLOAT32, FLOATS, INT64, Array
from xgraph.ir.node import Ints, Node, Op, Typed
from xgraph.ops.control import found_size
from xgraph.ops.method import DimLike, Operand, axis_of, check_rank, common_dtype, method

if TYPE_CHECKING:
    from xgraph.value import Value


def _flatnonzero_rule(mask: Node, *, size: Shape) -> Typed:
    """The first `size` positions that hold, then zeros."""
    check_rank(mask, 1, "the mask")
    common_dtype(frozenset([BOOL]), mask)
    if len(size) != 1:
        raise Error(f"the size must be one number, not {size}")
    return size, INT64


def _flatnonzero(mask: Array, *, size: Ints) -> Array:
    found = np.flatnonzero(mask)[: size[0]]
    return np.pad(found, (0, size[0] - len(found)))


FLATNONZERO = Op("flatnonzero", _flatnonzero_rule, _flatnonzero)


#: So that all the uses of one mask have one size.
_counts: weakref.WeakValueDictionary[Node, Symbolic] = weakref.WeakValueDictionary()


def _count(mask: Value) -> Value:
    """Sums of floats are the fastest, and exact up to 2^24."""
    is_small = dims.never_negative((1 << 24) - mask.dims[0])
    return mask.astype(FLOAT32 if is_small else INT64).sum().astype(INT64)


def unravel(places: Value, shape: Shape) -> tuple[Value, ...]:
    """The coordinates of positions in a flattened value of this shape."""
    coordinates = []
    for size in shape[:0:-1]:
        outer = places // size
        coordinates.append(places - outer * size)
        places = outer
    return places, *coordinates[::-1]


#: Enough to halve any slice of dynamic size that is under 2^32 elements.
_MOST_ROUNDS = 32


class Unique(NamedTuple):
    values: Value
    #: Where each of the values first occurs.
    indices: Value
    #: Which of the values each element is.
    inverse_indices: Value
    counts: Value


def _runs(rows: Value) -> tuple[Value, Value, Value]:
    """For each row: its order, where runs of equal elements start in it, and each one's run."""
    order = rows.argsort()
    ordered, steps = rows.take_along_axis(order), rows.new_range(0, rows.dims[-1], 1)
    before = ordered.gather((steps - 1).maximum(0), -1)
    differs = ordered != before
    if rows.dtype in FLOATS:
        differs &= ~before.isnan()
    row = rows.new_range(0, rows.dims[0], 1)[:, None]
    return order, differs | (steps == 0), order.at[row, order].set(differs.cumsum(-1))


def _one_key_each(slices: Value) -> Value:
    """[1, n] numbers that compare as the columns of [length, n] do, first element first."""
    length, count = slices.dims
    slices = slices.pad(((0, dims.maximum(1 - length, 0)), (0, 0)))
    # Each round joins pairs of rows. The last ones may find only one row left.
    for _ in range(max(length - 1, 0).bit_length() if isinstance(length, int) else _MOST_ROUNDS):
        ranks = _runs(slices)[2].pad(((0, slices.dims[0] % 2), (0, 0)))
        slices = ranks[::2] * count + ranks[1::2]
    return slices.reshape(1, count)


class SearchingOps:
    __slots__ = ()

    @method
    def flatnonzero(x: Value, *, size: DimLike | None = None) -> Value:
        """The int64 indices of the nonzero elements of the flattened value.

        Their count is found at run time. With `size`, they are cut to it or padded with zeros.
        """
        mask = x.dequantize().astype(BOOL).flatten()
        if size is None and x.data is not None and not x.quant:
            return x.lift(np.flatnonzero(x.data))
        if size is None:
            size = _counts.get(x) or found_size(_count(mask))
            if isinstance(size, Symbolic):
                _counts[x] = size
        return mask.apply(FLATNONZERO, mask, size=(dims.as_dim(size),))

    @method
    def nonzero(x: Value, *, size: DimLike | None = None) -> tuple[Value, ...]:
        """`flatnonzero` as one vector of indices for each axis."""
        if not x.ndim:
            raise Error("a scalar has no axes; reshape it to (1,)")
        return unravel(x.flatnonzero(size=size), x.dims)

    @method
    def compress(x: Value, condition: Operand, axis: int | None = None) -> Value:
        """The slices along an axis, or the flattened elements, for which a vector is nonzero."""
        mask = x.lift(condition)
        check_rank(mask, 1, "the condition")
        return x.take(mask.flatnonzero(), axis)

    @method
    def unique(x: Value, axis: int | None = None, *, sorted: bool = True) -> Value:
        """The distinct elements, or slices along an axis. All NaNs count as one.

        Their count is found at run time. Unless `sorted`, they are in order of first occurrence.
        """
        return x.unique_all(axis, sorted=sorted).values

    @method
    def unique_all(x: Value, axis: int | None = None, *, sorted: bool = True) -> Unique:
        """A named tuple of `unique`'s `values`, the `indices` where each first occurs, the
        `inverse_indices` that take x from them, and their `counts`.
        """
        shape = x.dims if axis is None else (x.dims[axis_of(axis, x.ndim)],)
        if axis is None:
            x, axis = x.flatten(), 0
        slices = x.dequantize().moveaxis(axis, -1)
        count = slices.dims[-1]
        keys = _one_key_each(slices.reshape(dims.product(slices.dims[:-1]), count))
        order, is_start, inverse = (row[0] for row in _runs(keys))
        starts = is_start.flatnonzero()
        indices = order.gather(starts)
        counts = starts.concatenate(x.new_range(count, 1, 1))[1:] - starts
        if not sorted:
            earliest, ranks = indices.argsort(), x.new_range(0, indices.dims[0], 1)
            indices, counts = indices.gather(earliest), counts.gather(earliest)
            inverse = earliest.at[earliest].set(ranks).gather(inverse)
        return Unique(x.gather(indices, axis), indices, inverse.reshape(shape), counts)
