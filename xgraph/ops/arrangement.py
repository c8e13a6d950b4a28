"""NumPy's ways to mask, shift and repeat elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ops.control import found_size
from xgraph.ops.method import DimLike, Operand, axis_of, integer, method, slice_axis

if TYPE_CHECKING:
    from xgraph.value import Value


def diagonals(x: Value, rows: dims.Dim, columns: dims.Dim) -> Value:
    """The number of each element's diagonal: 0 for the main one, and more above it."""
    return x.new_range(0, columns, 1) - x.new_range(0, rows, 1).expand_dims(1)


def _triangle(x: Value, k: Operand, is_upper: bool) -> Value:
    if not x.ndim:
        raise Error("a scalar has no triangle")
    offset = diagonals(x, x.dims[-2:][0], x.dims[-1])
    kept = (offset >= k if is_upper else offset <= k).where(x.dequantize(), x.operand(0))
    return kept.quantized_like(x, x.quant)


def repeated_positions(counts: Value, total: dims.Dim | None = None) -> Value:
    """Each position, as often as its count says."""
    ends = counts.astype(dtypes.INT64).cumsum()
    if total is None:  # A negative count makes this negative, which is an error.
        total = found_size((counts < 0).any().where(-1, counts.sum()))
    steps = counts.lift(0).broadcast_to((total + 1,)).at[ends].add(1)
    return steps.slice([0], [total]).cumsum()


class ArrangementOps:
    __slots__ = ()

    @method
    def tril(x: Value, k: Operand = 0) -> Value:
        """Zeros above diagonal k of the last two axes."""
        return _triangle(x, k, is_upper=False)

    @method
    def triu(x: Value, k: Operand = 0) -> Value:
        """Zeros below diagonal k of the last two axes."""
        return _triangle(x, k, is_upper=True)

    @method
    def diagonal(x: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
        """The elements [i, i + offset] of two axes, along a new last axis."""
        pair = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
        rows, columns = (x.dims[axis] for axis in pair)
        down, across = max(-integer(offset, "offset"), 0), max(offset, 0)
        count = dims.maximum(dims.minimum(rows - down, columns - across), 0)
        flat = x.transpose([*(i for i in range(x.ndim) if i not in pair), *pair]).fuse_dims(-2, 2)
        return flat.gather(x.new_range(down * columns + across, count, columns + 1), -1)

    @method
    def roll(
        x: Value, shift: DimLike | Sequence[DimLike], axis: int | Sequence[int] | None = None
    ) -> Value:
        """Moves elements along axes, or along the flattened value, and wraps them around."""
        if axis is None:
            return x.flatten().roll(shift, 0).reshape(x.dims)
        for steps, along in np.broadcast(np.array(dims.as_shape(shift), object), axis):
            size = x.dims[index := axis_of(along, x.ndim)]
            if (back := steps % dims.maximum(size, 1)) != 0:
                tail, head = (
                    slice_axis(x, index, size - back, back),
                    slice_axis(x, index, 0, size - back),
                )
                x = tail.concatenate(head, axis=index)
        return x

    @method
    def repeat(x: Value, repeats: Operand, axis: int | None = None) -> Value:
        """Repeats each element along an axis, or of the flattened value.

        With a vector of counts that is not constant, the result's size is found at run time.
        """
        x, index = (x.flatten(), 0) if axis is None else (x, axis_of(axis, x.ndim))
        if isinstance(repeats, str | dims.Symbolic | int | np.integer):
            shape = *x.dims[: index + 1], dims.as_dim(repeats), *x.dims[index + 1 :]
            return x.expand_dims(index + 1).broadcast_to(shape).fuse_dims(index, 2)
        counts = x.lift(repeats)
        if counts.dtype not in dtypes.INTEGERS or counts.ndim > 1:
            raise Error(
                f"the repeats must be an integer or a vector of them, not {counts.signature}"
            )
        total = None
        if counts.data is not None and counts.data.size > 1 and counts.data.min() >= 0:
            total = int(counts.data.sum())
        return x.gather(
            repeated_positions(counts.broadcast_to(x.dims[index : index + 1]), total), index
        )

    @method
    def outer(x: Value, y: Operand) -> Value:
        """The product of each element of x with each of y, as a matrix."""
        return x.flatten().expand_dims(1) * x.operand(y).flatten()
