"""Reductions, running sums, and the positions of extremes."""

from __future__ import annotations

import math
from collections.abc import Callable

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOATS
from xgraph.ir.node import Ints
from xgraph.onnx.operands import Wide, wide
from xgraph.onnx.rules.indexing import check_pairs
from xgraph.onnx.rules.shape import positions
from xgraph.onnx.table import rule
from xgraph.ops.method import axes_of, axis_of
from xgraph.value import Value

Reduce = Callable[[Value, Ints, bool], Value]


def _extreme(largest: bool) -> Reduce:
    def reduce(x: Value, axes: Ints, keepdims: bool) -> Value:
        if x.dtype == dtypes.BOOL:
            return (x.any if largest else x.all)(axes, keepdims=keepdims)
        if any(x.shape[axis] == 0 for axis in axes):
            limits = (-math.inf, math.inf) if x.dtype in FLOATS else dtypes.integer_range(x.dtype)
            return _sum(x, axes, keepdims) + limits[not largest]
        return (x.max if largest else x.min)(axes, keepdims=keepdims)

    return reduce


def _sum(x: Value, axes: Ints, keepdims: bool) -> Value:
    return x.sum(axes, keepdims=keepdims).astype(x.dtype)


def _mean(x: Value, axes: Ints, keepdims: bool) -> Value:
    if x.dtype in FLOATS:
        return x.mean(axes, keepdims=keepdims)
    total = x.astype(dtypes.INT64).sum(axes, keepdims=keepdims)
    count = dims.product(x.shape[axis] for axis in axes)
    return ((total - total.fmod(count)) // count).astype(x.dtype)


def _log_sum_exp(x: Value, axes: Ints, keepdims: bool) -> Value:
    top = _extreme(largest=True)(x, axes, True)
    top = top.isinf().where(0, top)
    result = (x - top).exp().sum(axes, keepdims=True).log() + top
    return result if keepdims else result.squeeze(axes)


def _in_floats(reduce: Reduce) -> Reduce:
    return lambda x, *how: reduce(x.astype(dtypes.FLOAT32), *how).astype(x.dtype)


def _sum_of(term: Callable[[Value], Value]) -> Reduce:
    return lambda x, *how: _sum(term(wide(x)), *how).astype(x.dtype)


_REDUCTIONS: dict[str, Reduce] = {
    "ReduceL1": _sum_of(Value.abs),
    "ReduceL2": _in_floats(lambda x, *how: _sum(x.square(), *how).sqrt()),
    "ReduceLogSum": _in_floats(lambda x, *how: _sum(x, *how).log()),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
    "ReduceMax": _extreme(largest=True),
    "ReduceMean": _mean,
    "ReduceMin": _extreme(largest=False),
    "ReduceProd": lambda x, axes, keepdims: x.prod(axes, keepdims=keepdims),
    "ReduceSum": _sum,
    "ReduceSumSquare": _sum_of(Value.square),
}


def _reduction(name: str, reduce: Reduce) -> None:
    @rule(name)
    def apply(
        x: Value, axes: Ints = (), *, keepdims: bool, noop_with_empty_axes: bool = False
    ) -> Value:
        chosen = axes_of(axes if axes or noop_with_empty_axes else None, x.ndim)
        # Over no axes, what comes before and after the sum still applies.
        return reduce(x, chosen, keepdims) if chosen else reduce(x.expand_dims(0), (0,), False)


for _name, _reduce in _REDUCTIONS.items():
    _reduction(_name, _reduce)


def _position(name: str, find: Callable[..., Value]) -> None:
    @rule(name)
    def apply(x: Value, *, axis: int, keepdims: bool, select_last_index: bool = False) -> Value:
        if select_last_index:
            return -find(x.flip(axis), axis, keepdims=keepdims) + (x.shape[axis] - 1)
        return find(x, axis, keepdims=keepdims)


_position("ArgMax", Value.argmax)
_position("ArgMin", Value.argmin)


def _running(
    x: Value, axis: int, exclusive: bool, reverse: bool, start: int, scan: Callable[[Value], Value]
) -> Value:
    x = x.flip(axis) if reverse else x
    result = scan(_delayed(x, axis, 1, start) if exclusive else x)
    return result.flip(axis) if reverse else result


def _delayed(x: Value, axis: int, steps: int, fill: int) -> Value:
    widths = [(steps * (i == axis_of(axis, x.ndim)), 0) for i in range(x.ndim)]
    return x.pad(widths, fill).slice([0] * x.ndim, x.shape)


@rule("CumSum")
def cumulative_sum(x: Wide, axis: int, *, exclusive: bool, reverse: bool) -> Value:
    return _running(x, axis, exclusive, reverse, 0, lambda x: x.cumsum(axis))


@rule("CumProd")
def cumulative_product(x: Wide, axis: int, *, exclusive: bool, reverse: bool) -> Value:
    length = x.shape[axis]
    if not isinstance(length, int):
        raise Error("the axis must have a fixed size")

    def scan(x: Value) -> Value:
        for level in range(max(length - 1, 0).bit_length()):
            x = x * _delayed(x, axis, 1 << level, 1)
        return x

    return _running(x, axis, exclusive, reverse, 1, scan)


@rule("TopK")
def top_k(
    x: Value, k: Dim, *, axis: int, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    """The results are always sorted, which `sorted=0` allows."""
    if dims.never_negative(k - x.shape[axis] - 1):
        raise Error(f"k is {k}, but there are only {x.shape[axis]} elements")
    rows = x.swapaxes(axis, -1)
    if x.dtype in FLOATS:
        rows = rows.isnan().where(math.inf, rows)
    if k == 1:
        indices = (rows.argmax if largest else rows.argmin)(-1, keepdims=True)
    else:
        # An element's rank is how many others go before it; among equals, the earlier do.
        count, mine, others = rows.shape[-1], rows.expand_dims(-1), rows.expand_dims(-2)
        check_pairs((*rows.shape, count))
        earlier = (others == mine) & (positions(count) < positions(count, 1))
        ranks = (
            ((others > mine if largest else others < mine) | earlier).astype(dtypes.INT32).sum(-1)
        )
        wanted = positions(k, 1).astype(dtypes.INT32)
        indices = (ranks.expand_dims(-2) == wanted).astype(dtypes.INT32).argmax(-1)
    indices = indices.swapaxes(axis, -1)
    return x.take_along_axis(indices, axis), indices
