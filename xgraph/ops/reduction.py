"""Reductions and running reductions along axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dtypes
from xgraph.ir.dtypes import FLOATS, NUMBERS, Array, DType
from xgraph.ir.node import Ints, Node, Op, Quantized, Typed
from xgraph.ir.quant import Quant
from xgraph.ops.method import (
    Axes,
    axes_of,
    axis_of,
    check_axis,
    common_dtype,
    method,
    partial_method,
)

if TYPE_CHECKING:
    from xgraph.value import Value


def _reduced(x: Node, axes: Ints, keepdims: bool, needs_elements: bool) -> tuple[Any, ...]:
    if axes != axes_of(axes, x.ndim):
        raise Error(f"axes {axes} must be sorted and not negative")
    if needs_elements and any(x.dims[axis] == 0 for axis in axes):
        raise Error("an empty axis has no extreme")
    return tuple(
        1 if i in axes else dim for i, dim in enumerate(x.dims) if keepdims or i not in axes
    )


def _reduction(
    name: str, reference: Callable[..., Any], allowed: frozenset[DType], quantized: Quantized
) -> Op:
    def rule(x: Node, *, axes: Ints, keepdims: bool) -> Typed:
        needs_elements = name.endswith(("max", "min"))
        return _reduced(x, axes, keepdims, needs_elements), common_dtype(allowed, x)

    return Op(
        name, rule, lambda x, *, axes, keepdims: reference(x, axes, keepdims=keepdims), quantized
    )


def _mean(x: Array, axes: Ints, keepdims: bool) -> Array:
    return x.sum(axes, keepdims=keepdims) / np.prod([x.shape[axis] for axis in axes])


def _position_rule(x: Node, *, axis: int, keepdims: bool) -> Typed:
    common_dtype(NUMBERS, x)
    return _reduced(x, (axis,), keepdims, needs_elements=True), dtypes.INT64


def _running_rule(x: Node, *, axis: int) -> Typed:
    check_axis(axis, x.ndim)
    return x.dims, common_dtype(NUMBERS, x)


SUM = _reduction("sum", np.sum, NUMBERS, "real")
PROD = _reduction("prod", np.prod, NUMBERS, "real")
MEAN = _reduction("mean", _mean, FLOATS, "keeps")
MAX = _reduction("max", np.max, NUMBERS, "keeps")
MIN = _reduction("min", np.min, NUMBERS, "keeps")
NANMAX = _reduction("nanmax", np.fmax.reduce, FLOATS, "real")
NANMIN = _reduction("nanmin", np.fmin.reduce, FLOATS, "real")
ARGMAX = Op("argmax", _position_rule, np.argmax)
ARGMIN = Op("argmin", _position_rule, np.argmin)
CUMSUM = Op("cumsum", _running_rule, np.cumsum)
CUMPROD = Op("cumprod", _running_rule, np.cumprod)
CUMMAX = Op("cummax", _running_rule, np.maximum.accumulate, "keeps")
CUMMIN = Op("cummin", _running_rule, np.minimum.accumulate, "keeps")
#: For each running reduction, the reduction that gives its last element.
RUNNING = {"cumsum": "sum", "cumprod": "prod", "cummax": "max", "cummin": "min"}
#: The names of all these ops.
REDUCTIONS = (*RUNNING, *RUNNING.values(), "mean", "nanmax", "nanmin", "argmax", "argmin")


def _reduce(
    op: Op, x: Value, axis: Axes = None, *, keepdims: bool = False, quant: Quant | None = None
) -> Value:
    return x.apply(op, x, axes=axes_of(axis, x.ndim), keepdims=bool(keepdims), quant=quant)


def _term(x: Value) -> Value:
    """Bools and plain bytes as int64, in which NumPy too sums them without wrapping around."""
    return x.astype(dtypes.INT64) if x.dtype.itemsize == 1 and not x.quant else x


def _total(
    op: Op, x: Value, axis: Axes = None, *, keepdims: bool = False, quant: Quant | None = None
) -> Value:
    return _reduce(op, _term(x), axis, keepdims=keepdims, quant=quant)


def _reduce_squares(
    op: Op, x: Value, axis: Axes = None, *, keepdims: bool = False, quant: Quant | None = None
) -> Value:
    x = _term(x)
    total = _reduce(op, x.widened().square(), axis, keepdims=keepdims)
    return total.astype(x.real_dtype).quantized_like(x, quant)


def _position(op: Op, x: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    if axis is None:
        return _position(op, x.flatten(), 0).reshape((1,) * x.ndim if keepdims else ())
    return x.apply(op, x, axis=axis_of(axis, x.ndim), keepdims=bool(keepdims))


def _skipping_nan(op: Op, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    plain = MAX if op is NANMAX else MIN
    return _reduce(op if x.dtype in FLOATS else plain, x, axis, keepdims=keepdims)


def _running(op: Op, x: Value, axis: int | None = None, *, quant: Quant | None = None) -> Value:
    if axis is None:
        x, axis = x.flatten(), 0
    return x.apply(op, x, axis=axis_of(axis, x.ndim), quant=quant)


def _running_total(
    op: Op, x: Value, axis: int | None = None, *, quant: Quant | None = None
) -> Value:
    return _running(op, _term(x), axis, quant=quant)


def _running_extreme(op: Op, x: Value, axis: int | None = None) -> Value:
    if x.dtype == dtypes.BOOL:
        return _running(op, x.astype(dtypes.INT32), axis).astype(dtypes.BOOL)
    return _running(op, x, axis)


class ReductionOps:
    __slots__ = ()

    sum = partial_method(_total, SUM, "sum", "The sum over axes; int64 for bools and bytes.")
    prod = partial_method(_total, PROD, "prod", "The product over axes; int64 for bools and bytes.")
    mean = partial_method(_reduce, MEAN, "mean", "The mean over axes.")
    max = partial_method(_reduce, MAX, "max", "The maximum over axes, or NaN if there is one.")
    min = partial_method(_reduce, MIN, "min", "The minimum over axes, or NaN if there is one.")
    nanmax = partial_method(
        _skipping_nan, NANMAX, "nanmax", "The maximum over axes, or NaN if all are NaN."
    )
    nanmin = partial_method(
        _skipping_nan, NANMIN, "nanmin", "The minimum over axes, or NaN if all are NaN."
    )
    sum_squared = partial_method(
        _reduce_squares, SUM, "sum_squared", "The sum of squares over axes."
    )
    mean_squared = partial_method(
        _reduce_squares, MEAN, "mean_squared", "The mean square over axes."
    )
    argmax = partial_method(
        _position, ARGMAX, "argmax", "The int64 index of the first maximum or NaN."
    )
    argmin = partial_method(
        _position, ARGMIN, "argmin", "The int64 index of the first minimum or NaN."
    )
    cumsum = partial_method(
        _running_total,
        CUMSUM,
        "cumsum",
        "The running sum along an axis, or of the flattened value; int64 for bools and bytes.",
    )
    cumprod = partial_method(
        _running_total, CUMPROD, "cumprod", "The running product, as `cumsum` is the running sum."
    )
    cummax = partial_method(
        _running_extreme, CUMMAX, "cummax", "The running maximum, which is NaN from the first NaN."
    )
    cummin = partial_method(
        _running_extreme, CUMMIN, "cummin", "The running minimum, which is NaN from the first NaN."
    )

    @method
    def any(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Whether any element along the axes is nonzero."""
        return x.dequantize().astype(bool).astype(dtypes.FLOAT32).sum(axis, keepdims=keepdims) != 0

    @method
    def all(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Whether every element along the axes is nonzero."""
        return ~x.logical_not().any(axis, keepdims=keepdims)
