"""NumPy's statistics that skip NaN or relate variables, and its calculus on samples."""

from __future__ import annotations

from typing import Any

import numpy as np

from xgraph.builder import Builder
from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.numpy_api.functions import FUNCTIONS, Function, implements, mean_where
from xgraph.numpy_api.promotion import as_value, floats, promoted
from xgraph.ops.method import axis_of, check_rank
from xgraph.value import Value

_b = Builder()


def _is_nan(x: Value) -> Value:
    return floats(x).isnan()


def _skipping(reduction: Function, neutral: int) -> Function:
    def reduce(a: Value, axis: Any = None, *, keepdims: bool = False) -> Any:
        return reduction(_is_nan(a).where(a.operand(neutral), a), axis, keepdims=keepdims)

    return reduce


def _extreme(plain: Function, of_floats: Function) -> Function:
    def reduce(a: Value, axis: Any = None, *, keepdims: bool = False) -> Any:
        return (of_floats if floats(a) is a else plain)(a, axis, keepdims=keepdims)

    return reduce


@implements(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    x = floats(a)
    return mean_where(~x.isnan(), x.widened(), axis, keepdims).astype(x.dtype)


@implements(np.nanvar)
def _nanvar(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    x = floats(a)
    squares = (x.widened() - _nanmean(x.widened(), axis, keepdims=True)).square()
    return mean_where(~x.isnan(), squares, axis, keepdims, ddof).astype(x.dtype)


FUNCTIONS |= {
    np.nansum: _skipping(np.sum, 0),
    np.nanprod: _skipping(np.prod, 1),
    np.nanmax: _extreme(np.max, Value.nanmax),
    np.nanmin: _extreme(np.min, Value.nanmin),
    np.nanstd: lambda a, axis=None, *, ddof=0, keepdims=False: _nanvar(
        a, axis, ddof=ddof, keepdims=keepdims
    ).sqrt(),
}


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Value:
    parts = [as_value(part, float) for part in ((m,) if y is None else (m, y))]
    rows = [x.reshape(1, -1) if x.ndim < 2 else x if rowvar else x.T for x in parts]
    x = _b.concatenate(rows)
    check_rank(x, 2, "the samples")
    centered = x - x.mean(1, keepdims=True)
    freedom = floats(x.dims[1]) - (int(not bias) if ddof is None else ddof)
    result = centered @ centered.T / freedom.maximum(0)
    return result.reshape(()) if x.dims[0] == 1 else result


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Value:
    covariance = _cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return (covariance / spread[:, None] / spread).clip(-1, 1)


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None) -> Any:
    x = floats(f)
    axes = [axis_of(i, x.ndim) for i in (range(x.ndim) if axis is None else np.ravel(axis))]
    spacings = varargs if len(varargs) > 1 else (varargs or (1,)) * len(axes)
    if len(spacings) != len(axes) or any(map(np.ndim, spacings)):
        raise Error("give one number as the spacing, or one for each axis")

    def along(axis: int, spacing: Any) -> Value:
        if dims.less(x.dims[axis], 2):
            raise Error(f"axis {axis} needs at least two elements")
        front = (slice(None),) * axis
        first, last = x[*front, 1] - x[*front, 0], x[*front, -1] - x[*front, -2]
        middle = (x[*front, 2:] - x[*front, :-2]) / 2
        slopes = _b.concatenate([first.expand_dims(axis), middle, last.expand_dims(axis)], axis)
        return slopes.reshape(x.dims) / as_value(spacing, x.dtype)

    results = tuple(map(along, axes, spacings))
    return results if len(results) > 1 else results[0]


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Value:
    heights, places = (floats(part) for part in promoted(y, dx if x is None else x))
    heights = heights.moveaxis(axis, -1)
    if x is not None:
        places = places.moveaxis(axis if places.ndim > 1 else 0, -1)
        places = places[..., 1:] - places[..., :-1]
    return (places * (heights[..., 1:] + heights[..., :-1]) / 2).sum(-1)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Value:
    coefficients, at = promoted(p, x)
    result = _b.zeros(at.dims, at.dtype)
    for coefficient in coefficients:
        result = result * at + coefficient
    return result
