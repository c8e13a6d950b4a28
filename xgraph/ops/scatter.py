"""`x.at[index].set(v)` and its kin."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import attrs
import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import ANY, NUMBERS, Array
from xgraph.ir.node import Ints, Node, Op, Typed, op_error
from xgraph.ops.indexing import SLICE, check_indices, check_range, select, without_masks
from xgraph.ops.method import Operand, check_choice, check_rank, check_size, common_dtype

if TYPE_CHECKING:
    from xgraph.value import Value

#: "set", or the name of the binary op that joins an element with its update.
Combine: TypeAlias = Literal["set", "add", "multiply", "maximum", "minimum"]
_UFUNCS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def _scatter_rule(
    x: Node, updates: Node, *indices: Node, start: Shape, step: Ints, axes: Ints, combine: str
) -> Typed:
    """The updates have x's rank, and go to the slice of their size at `start`.

    But each of `axes` has a vector of indices instead. The first of these axes of the updates runs
    along the vectors, and the others have size 1.
    """
    check_choice(combine, ("set", *_UFUNCS), "combine")
    check_rank(updates, x.ndim, "the updates")
    is_arithmetic = combine in ("add", "multiply")
    dtype = common_dtype(NUMBERS if is_arithmetic else ANY, x, updates)
    if x.quant and is_arithmetic:
        raise Error(f"cannot {combine} in a quantized value; dequantize() it first")
    if (x.dtype, x.quant) != (updates.dtype, updates.quant):
        raise Error("the updates must be quantized as x is")
    if len(axes) != len(indices) or list(axes) != sorted(set(axes)):
        raise Error(f"axes {axes} must name one axis for each vector of indices, in order")
    size = list(updates.dims)
    for axis, vector in zip(axes, indices, strict=True):
        check_indices(x, vector, axis)
        check_rank(vector, 1, "the indices")
        check_size(vector.dims[0], updates.dims[axes[0]], "the count of indices")
        if axis != axes[0]:
            check_size(size[axis], 1, f"the updates' size on axis {axis}")
        if (start[axis : axis + 1], step[axis : axis + 1]) != ((0,), (1,)):
            raise Error(f"axis {axis} has indices, so its start must be 0 and its step 1")
        size[axis] = 0
    SLICE.rule(x, start=start, size=tuple(size), step=step)
    return x.dims, dtype


def _scatter(
    x: Array, updates: Array, *indices: Array, start: Ints, step: Ints, axes: Ints, combine: str
) -> Array:
    result = np.array(x)
    if not updates.size:
        return result
    size = [x.shape[i] if i in axes else count for i, count in enumerate(updates.shape)]
    window = SLICE.reference(result, start=start, size=size, step=step)
    for axis, vector in zip(axes, indices, strict=True):
        check_range(vector, x.shape[axis])
    window, updates = (np.moveaxis(a, axes, range(len(axes))) for a in (window, updates))
    if not axes:
        window[...] = updates if combine == "set" else _UFUNCS[combine](window, updates)
        return result
    updates = updates.squeeze(tuple(range(1, len(axes))))
    if combine == "set":
        # NumPy does not promise which of several assignments to an element lasts.
        places = np.ravel_multi_index(indices, window.shape[: len(axes)], mode="wrap")
        last = len(places) - 1 - np.unique(places[::-1], return_index=True)[1]
        window[tuple(vector[last] for vector in indices)] = updates[last]
    else:
        _UFUNCS[combine].at(window, indices, updates)
    return result


SCATTER = Op("scatter", _scatter_rule, _scatter, "stores")


def scatter(x: Value, key: Any, operand: Operand, combine: Combine) -> Value:
    """x, with the elements of x[key] set to the operand's or combined with them."""
    shape, (x, key) = x.dims, without_masks(x, key)
    chosen, updates = select(x, key), x.operand(operand)
    if updates.quant != x.quant or (x.quant and updates.dtype != x.dtype):
        updates = updates.dequantize().quantized_like(x, x.quant)
    start, step, axes = chosen.start, chosen.step, tuple(chosen.indices)
    updates, size = updates.broadcast_to(chosen.shape), list(chosen.size)
    for axis in axes:
        size[axis] = 1 if axis != axes[0] else dims.product(chosen.index_shape)
    if axes:
        updates = updates.transpose(chosen.order)
    vectors = [indices.flatten() for indices in chosen.indices.values()]
    operands = x, updates.reshape(size), *vectors
    result = x.apply(SCATTER, *operands, start=start, step=step, axes=axes, combine=combine)
    return result if result.dims == shape else result.reshape(shape)


@attrs.frozen(eq=False)
class At:
    """`x.at`, and then `x.at[index]`. Each method returns a new value, and x stays as it is.

    The updates broadcast to the shape of `x[index]`. Those for one element apply in order.
    """

    _x: Value
    _key: Any = ...

    def __getitem__(self, key: Any) -> At:
        if self._key is not ...:
            raise Error("x.at takes one index; write x.at[i, j], not x.at[i][j]")
        return At(self._x, key)

    def set(self, updates: Operand) -> Value:
        """Replaces the elements. Where an index repeats, the last update wins."""
        return self._scatter(updates, "set")

    def add(self, updates: Operand) -> Value:
        """Adds to the elements."""
        return self._scatter(updates, "add")

    def multiply(self, updates: Operand) -> Value:
        """Multiplies the elements."""
        return self._scatter(updates, "multiply")

    def max(self, updates: Operand) -> Value:
        """Keeps the greatest of each element and its updates, or NaN if any is."""
        return self._scatter(updates, "maximum")

    def min(self, updates: Operand) -> Value:
        """Keeps the least of each element and its updates, or NaN if any is."""
        return self._scatter(updates, "minimum")

    def _scatter(self, updates: Operand, combine: Combine) -> Value:
        try:
            return scatter(self._x, self._key, updates, combine)
        except Error as error:
            raise op_error("at", error, (self._x, updates)) from None
