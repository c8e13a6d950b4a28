"""NumPy's functions that rest on the order of elements."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import numpy as np

from xgraph.builder import Builder
from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dtypes import INT32, INT64
from xgraph.ir.node import MAX_ELEMENTS
from xgraph.numpy_api.functions import FUNCTIONS, implements
from xgraph.numpy_api.promotion import as_value, floats, promoted
from xgraph.ops.method import axes_of, check_choice, check_rank, integer, slice_axis
from xgraph.value import Value

_b = Builder()
#: A quantile's place between two elements is counted in this many parts, which float32 holds.
_PARTS = 1 << 24
#: Comparing with each of this many entries fuses into one pass, which beats a search's gathers.
_SHORT_TABLE = 32
#: Clearing this many bytes takes far less time than searching for one element.
_MARKS_PER_ELEMENT = 8

FUNCTIONS |= {
    # A sorted array is partitioned at every place.
    np.partition: lambda a, kth, axis=-1: as_value(a).sort(axis),
    np.argpartition: lambda a, kth, axis=-1: as_value(a).argsort(axis),
    np.argwhere: lambda a: _b.stack(list(a.nonzero()), 1),
    np.median: lambda a, axis=None, *, keepdims=False: _quantile(a, 0.5, axis, keepdims=keepdims),
    np.percentile: lambda a, q, axis=None, *, keepdims=False: _quantile(
        a, np.asarray(q) / 100, axis, keepdims=keepdims
    ),
}


@implements(np.quantile)
def _quantile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    x, shares = floats(a), np.asarray(q, float)
    if not ((shares >= 0) & (shares <= 1)).all():
        raise Error("a quantile must be from 0 to 1, and a percentile from 0 to 100")
    axes = axes_of(axis, x.ndim)
    order = [*(i for i in range(x.ndim) if i not in axes), *axes]
    rows = x.transpose(order).fuse_dims(-len(axes), len(axes)).sort()
    last = rows.dims[-1] - 1

    def at(share: float) -> Value:
        first = dims.floor(last * share)
        low, high, largest = (
            slice_axis(rows, -1, i, 1).widened() for i in (first, dims.ceil(last * share), last)
        )
        weight = floats(dims.floor((last * share - first) * _PARTS)) / _PARTS
        between = (low == high).where(low, low * (1 - weight) + high * weight)
        result = largest.isnan().where(largest, between).squeeze(-1).astype(x.dtype)
        return result.expand_dims(axes) if keepdims else result

    return _b.stack(list(map(at, shares.ravel().tolist()))).split_dim(0, shares.shape)


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Value:
    check_choice(side, ("left", "right"), "side")
    table, keys = promoted(a, v)
    check_rank(table, 1, "the sorted array")
    (count,) = table.dims

    def is_passed(entry: Value) -> Value:
        return _precedes(entry, keys) if side == "left" else ~_precedes(keys, entry)

    place = _b.zeros(keys.dims, np.int32)
    if isinstance(count, int) and count <= _SHORT_TABLE:
        return sum((is_passed(entry).astype(np.int32) for entry in table), place).astype(np.int64)
    # A binary search among count + 1 places. It carries only where to look next, so that each step
    # is one gather and one formula.
    most = count if isinstance(count, int) else MAX_ELEMENTS
    widths = [dims.ceil_divide(count + 1, 1 << level) for level in range(most.bit_length() + 1)]
    halves = [Value.lift(n // 2, INT32 if most < 1 << 31 else INT64) for n in widths]
    probe, before = halves[0].broadcast_to(keys.dims), table.pad([(1, 0)])
    for half, following in itertools.pairwise(halves):
        probe += is_passed(before.take(probe)).where(following, following - half)
    return probe.astype(np.int64)


def _precedes(x: Value, y: Value) -> Value:
    """NaN sorts last."""
    return (x < y) | (np.isnan(y) & ~np.isnan(x))


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Value:
    edges = as_value(bins)
    falls = edges[0] > edges[-1]
    place = searchsorted(falls.where(edges.flip(), edges), x, "left" if right else "right")
    return falls.where(edges.dims[0] - place, place)


@implements(np.isin)
def _isin(element: Any, test_elements: Any, *, invert: bool = False) -> Value:
    x, members = promoted(element, test_elements)
    members = members.flatten()
    (count,) = members.dims
    if isinstance(count, int) and count <= _SHORT_TABLE:
        found = functools.reduce(operator.or_, (x == y for y in members), _b.zeros(x.dims, bool))
    elif x.dtype.kind in "iub":
        found = _among_integers(x.astype(np.int64), members.astype(np.int64))
    else:
        found = _among_sorted(x, members.sort())
    return ~found if invert else found


def _among_sorted(x: Value, table: Value) -> Value:
    place = searchsorted(table, x)
    return (place < table.dims[0]) & (table.pad([(0, 1)]).take(place) == x)


def _among_integers(x: Value, members: Value) -> Value:
    """Members that lie close together are marked in a table, which takes one gather to read."""
    room = _MARKS_PER_ELEMENT * (x.element_count + members.dims[0])
    limits = np.iinfo(np.int64)
    low = members.pad([(0, 1)], constant_values=limits.max).min()
    high = members.pad([(0, 1)], constant_values=limits.min).max()

    def marked() -> Value:
        # Constant members are checked even if this branch is never taken.
        marks = _b.zeros(room + 1, bool).at[(members - low).maximum(0).minimum(room)].set(True)
        return marks.take(((x >= low) & (x <= high)).where(x - low, room))

    # Halves cannot overflow.
    is_close = (high >> 1) - (low >> 1) < room // 2 - 1
    return _b.cond(is_close, marked, lambda: _among_sorted(x, members.sort()))


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Value:
    at, knots = as_value(x, float), as_value(xp, float)
    heights = as_value(fp, float).reshape(knots.dims)
    following = searchsorted(knots, at, "right")
    i, j = (following - 1).maximum(0), following.minimum(knots.dims[0] - 1)
    slope = (heights[j] - heights[i]) / (knots[j] - knots[i])
    inside = (at == knots[i]).where(heights[i], heights[i] + slope * (at - knots[i]))
    below, above = (
        heights[end] if given is None else as_value(given, float)
        for end, given in ((0, left), (-1, right))
    )
    return (at < knots[0]).where(below, (at > knots[-1]).where(above, inside))


@implements(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None
) -> tuple[Value, Value]:
    x = as_value(a).flatten()
    if np.ndim(bins):
        edges = as_value(bins)
    else:
        if integer(bins, "bins") < 1:
            raise Error(f"bins must be positive, not {bins}")
        ends = (x.min(), x.max()) if range is None else range
        low, high = (as_value(end, float) for end in ends)
        margin = (low == high).astype(low.dtype) / 2
        low, high = low - margin, high + margin
        starts = floats(np.arange(bins)) * ((high - low) / bins) + low
        edges = _b.concatenate([starts, high.reshape(1)])
    x, limits = promoted(x, edges)
    count = edges.dims[0] - 1
    # The first and the last of these places are for what lies outside.
    places = (x == limits[-1]).where(count, searchsorted(limits, x, "right"))
    terms = Value.lift(1) if weights is None else as_value(weights).flatten()
    return _b.zeros(count + 2, terms.dtype).at[places].add(terms)[1:-1], edges


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> tuple[Value, ...]:
    flat, sizes = as_value(indices, np.int64), dims.as_shape(shape)
    places = [flat // dims.product(sizes[i + 1 :]) % size for i, size in enumerate(sizes)]
    # Taking from a range makes an index that is out of bounds an error, as in NumPy.
    first = (flat < 0).where(sizes[0], flat // dims.product(sizes[1:]))
    return _b.arange(sizes[0]).take(first), *places[1:]
