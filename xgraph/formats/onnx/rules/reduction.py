"""Reductions, running sums, and the positions of extremes."""

from __future__ import annotations

from collections.abc import Callable

from xgraph.formats.composites import mean, running
from xgraph.formats.empty_extremes import worst
from xgraph.formats.onnx.table import rule
from xgraph.ir import dtypes
from xgraph.ir.node import Ints
from xgraph.ops.method import axes_of
from xgraph.value import Value

Reduce = Callable[[Value, Ints, bool], Value]


def _extreme(largest: bool) -> Reduce:
    def reduce(x: Value, axes: Ints, keepdims: bool) -> Value:
        if x.dtype == dtypes.BOOL:
            return (x.any if largest else x.all)(axes, keepdims=keepdims)
        if any(x.dims[axis] == 0 for axis in axes):
            return _sum(x, axes, keepdims) + worst(x.dtype, largest)
        return (x.max if largest else x.min)(axes, keepdims=keepdims)

    return reduce


def _sum(x: Value, axes: Ints, keepdims: bool) -> Value:
    return x.sum(axes, keepdims=keepdims).astype(x.dtype)


def _log_sum_exp(x: Value, axes: Ints, keepdims: bool) -> Value:
    top = _extreme(largest=True)(x, axes, True)
    top = top.isinf().where(0, top)
    result = (x - top).exp().sum(axes, keepdims=True).log() + top
    return result if keepdims else result.squeeze(axes)


def _in_floats(reduce: Reduce) -> Reduce:
    return lambda x, *how: reduce(x.astype(dtypes.FLOAT32), *how).astype(x.dtype)


def _sum_of(term: Callable[[Value], Value]) -> Reduce:
    return lambda x, *how: _sum(term(x), *how)


_REDUCTIONS: dict[str, Reduce] = {
    "ReduceL1": _sum_of(Value.abs),
    "ReduceL2": _in_floats(lambda x, *how: _sum(x.square(), *how).sqrt()),
    "ReduceLogSum": _in_floats(lambda x, *how: _sum(x, *how).log()),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
    "ReduceMax": _extreme(largest=True),
    "ReduceMean": mean,
    "ReduceMin": _extreme(largest=False),
    "ReduceProd": lambda x, axes, keepdims: x.prod(axes, keepdims=keepdims).astype(x.dtype),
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
            return -find(x.flip(axis), axis, keepdims=keepdims) + (x.dims[axis] - 1)
        return find(x, axis, keepdims=keepdims)


_position("ArgMax", Value.argmax)
_position("ArgMin", Value.argmin)


@rule("CumSum")
def cumulative_sum(x: Value, axis: int, *, exclusive: bool, reverse: bool) -> Value:
    return running(Value.cumsum, x, axis, exclusive, reverse)


@rule("CumProd")
def cumulative_product(x: Value, axis: int, *, exclusive: bool, reverse: bool) -> Value:
    return running(Value.cumprod, x, axis, exclusive, reverse, neutral=1)
