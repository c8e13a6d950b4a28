"""Sorts, and the largest elements."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import BOOL, INT32, INT64, NUMBERS, Array
from xgraph.ir.node import Ints, Node, Op, Typed
from xgraph.ops.method import DimLike, axis_of, check_axis, common_dtype, method

if TYPE_CHECKING:
    from xgraph.value import Value


def _sort_rule(x: Node, *, descending: bool) -> Typed:
    check_axis(0, x.ndim)
    return x.dims, common_dtype(NUMBERS, x)


def _argsort_rule(x: Node, *, count: Shape, descending: bool) -> Typed:
    """The first `count` positions in the order of the last axis."""
    check_axis(0, x.ndim)
    common_dtype(NUMBERS - {INT64}, x)  # A key of 64 bits holds the element and its position.
    if len(count) != 1:
        raise Error(f"the count must be one size, not {count}")
    if dims.less(count[0], 0) or dims.less(x.dims[-1], count[0]):
        raise Error(f"k is {count[0]}, but there are {x.dims[-1]} elements")
    if dims.less((1 << 31) - 1, x.dims[-1]):
        raise Error(f"the axis must have under 2^31 elements, not {x.dims[-1]}")
    return (*x.dims[:-1], *count), INT64


def _argsort(x: Array, *, count: Ints, descending: bool) -> Array:
    if descending:
        order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(x, kind="stable")
    return order[..., : count[0]]


def _sort(x: Array, *, descending: bool) -> Array:
    return np.take_along_axis(x, _argsort(x, count=x.shape[-1:], descending=descending), -1)


SORT = Op("sort", _sort_rule, _sort, "keeps")
ARGSORT = Op("argsort", _argsort_rule, _argsort)


def _order(rows: Value, count: Dim, descending: bool) -> Value:
    if rows.dtype == INT64:
        # The sort is stable, so it can take the low words first and then the high ones.
        low, high = ((rows & 0xFFFFFFFF) - (1 << 31)).astype(INT32), (rows >> 32).astype(INT32)
        first = _order(low, rows.dims[-1], descending)
        return first.take_along_axis(_order(high.take_along_axis(first), count, descending))
    rows = rows.astype(INT32) if rows.dtype == BOOL else rows
    return rows.apply(ARGSORT, rows, count=(count,), descending=bool(descending))


def first_in_order(x: Value, k: Dim, axis: int, descending: bool) -> Value:
    """Where the first k elements of a sorted axis come from."""
    return _order(x.swapaxes(axis, -1), k, descending).swapaxes(axis, -1)


class SortingOps:
    __slots__ = ()

    @method
    def sort(x: Value, axis: int | None = -1, *, descending: bool = False) -> Value:
        """Sorts along an axis, or the flattened value. NaN counts as the largest number."""
        if axis is None:
            x, axis = x.flatten(), 0
        if x.dtype == BOOL:
            return x.astype(INT32).sort(axis, descending=descending).astype(BOOL)
        rows = x.swapaxes(axis, -1)
        return rows.apply(SORT, rows, descending=bool(descending)).swapaxes(axis, -1)

    @method
    def argsort(x: Value, axis: int | None = -1, *, descending: bool = False) -> Value:
        """The int64 indices that `sort` takes. Equal elements stay in their order."""
        if axis is None:
            x, axis = x.flatten(), 0
        return first_in_order(x, x.dims[axis_of(axis, x.ndim)], axis, descending)

    @method
    def top_k(x: Value, k: DimLike, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
        """The k largest or smallest elements, in that order, and their int64 indices.

        Of equal elements the earlier comes first, and NaN counts as the largest number.
        """
        indices = first_in_order(x, dims.as_dim(k), axis, largest)
        return x.take_along_axis(indices, axis), indices
