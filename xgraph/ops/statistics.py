"""Variances and norms."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOATS
from xgraph.ops.method import Axes, axes_of, common_dtype, method, real

if TYPE_CHECKING:
    from xgraph.value import Value


def _variance(x: Value, axis: Axes, ddof: float, keepdims: bool) -> Value:
    """In float32. Subtracting the mean first keeps it accurate beside a large mean."""
    common_dtype(FLOATS, x)
    axes, wide = axes_of(axis, x.ndim), x.widened()
    count = wide.operand(dims.product(x.dims[i] for i in axes)) - real(ddof, "ddof")
    squares = (wide - wide.mean(axes, keepdims=True)).sum_squared(axes, keepdims=keepdims)
    return squares / count.maximum(0)


def _vector_norm(x: Value, order: float, axes: Axes) -> Value:
    if order == 2:
        return x.sum_squared(axes, keepdims=True).sqrt()
    if math.isinf(order):
        return (abs(x).max if order > 0 else abs(x).min)(axes, keepdims=True)
    terms = (x != 0).astype(x.dtype) if order == 0 else abs(x) ** order
    return terms.sum(axes, keepdims=True) ** (1 / (order or 1))


class StatisticsOps:
    __slots__ = ()

    @method
    def var(x: Value, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
        """The variance over axes. The sum of squares is divided by the count less `ddof`."""
        return _variance(x, axis, ddof, keepdims).astype(x.real_dtype)

    @method
    def std(x: Value, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
        """The square root of `var`."""
        return _variance(x, axis, ddof, keepdims).sqrt().astype(x.real_dtype)

    @method
    def norm(
        x: Value, ord: float | str | None = None, axis: Axes = None, *, keepdims: bool = False
    ) -> Value:
        """As `np.linalg.norm`, but for the norms of a matrix that need its singular values."""
        dtype, axes, wide = common_dtype(FLOATS, x), axes_of(axis, x.ndim), x.widened()
        if ord is None or (ord == "fro" and len(axes) == 2):
            result = _vector_norm(wide, 2, axes)
        elif len(axes) == 1:
            result = _vector_norm(wide, real(ord, "a vector's ord"), axes)
        elif len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
            rows, columns = axes if axis is None else axis  # type: ignore[misc]
            summed, other = (rows, columns) if ord in (1, -1) else (columns, rows)
            sums = abs(wide).sum(summed, keepdims=True)
            result = (sums.max if float(ord) > 0 else sums.min)(other, keepdims=True)
        else:
            raise Error(f"there is no norm of order {ord!r:.40} over {len(axes)} axes")
        return (result if keepdims else result.squeeze(axes)).astype(dtype)
