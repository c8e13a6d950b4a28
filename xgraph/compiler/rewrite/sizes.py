"""Evaluates tensors that sizes alone decide, such as a shape, as arrays of `dims.Number`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from xgraph.compiler.rewrite import size_arithmetic as arithmetic
from xgraph.compiler.rewrite.size_arithmetic import Inexpressible
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Number, Real
from xgraph.ir.dtypes import Array, DType
from xgraph.value import Value

#: The elements of the values that are evaluated already, or None where sizes do not decide them.
Known: TypeAlias = dict[Value, Array | None]

MAX_ELEMENTS = 64
_SIZE_DTYPES = (dtypes.INT64, dtypes.INT32, dtypes.BOOL, dtypes.FLOAT32)
_REARRANGING = {"reshape", "transpose", "broadcast_to", "slice", "concatenate", "pad"}
_REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}
_FRACTION_UNIT = 2.0**62


def each(function: Callable[..., Any], *arrays: Any) -> Array:
    operands = [np.asarray(array, dtype=object) for array in arrays]
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*operands), dtype=object)


def _stored(dtype: DType, number: Number, float64: bool = False) -> Number:
    """A number as this dtype holds it."""
    if dtype == dtypes.FLOAT32:
        return number if float64 else arithmetic.to_float32(number)
    if dtype == dtypes.BOOL:
        return 1 - arithmetic.equal(number, 0)
    whole, (low, high) = arithmetic.truncate(number), dtypes.integer_range(dtype)
    if isinstance(whole, int) and not low <= whole <= high:
        raise Inexpressible  # It wraps around, which only running it reproduces.
    return whole


def evaluate(value: Value, operands: list[Array], float64: bool = False) -> Any:
    """One op on arrays of numbers."""
    name, attributes = value.op.name, value.attrs
    store = functools.partial(_stored, value.dtype, float64=float64)
    if value.data is not None:
        return each(arithmetic.from_constant, value.data.astype(object))
    if name == "arange":
        start, count, step = attributes["span"]
        return [start + step * i for i in range(count)]
    if name == "cast":
        return each(store, *operands)
    if name in arithmetic.ELEMENTWISE:
        return each(store, each(arithmetic.ELEMENTWISE[name], *operands))
    if name in arithmetic.LOGICAL and value.dtype == dtypes.BOOL:
        return each(arithmetic.LOGICAL[name], *operands)
    if name == "clamp":
        result = operands[0]
        for limit, bound in ("maximum", attributes["min"]), ("minimum", attributes["max"]):
            if math.isfinite(bound):
                result = each(
                    arithmetic.ELEMENTWISE[limit], result, arithmetic.from_constant(bound)
                )
        return result
    if name in _REDUCTIONS and operands[0].size:
        combine, result = arithmetic.ELEMENTWISE[_REDUCTIONS[name]], operands[0]
        step = np.frompyfunc(lambda a, b: store(combine(a, b)), 2, 1)
        for axis in attributes["axes"]:
            result = step.reduce(result, axis, keepdims=True)
        if name == "mean":
            result = each(store, each(arithmetic.divide, result, operands[0].size // result.size))
        return result.reshape(value.dims)
    if name == "take" and value.inputs[1].data is not None:
        return value.op.reference(operands[0], value.inputs[1].data, **attributes)
    spans = [item for item in attributes.values() if type(item) is tuple]
    if name == "scatter" and attributes["combine"] == "set":
        indices = operands[2:]
        if all(map(dims.is_static, (*spans, *indices))):
            vectors = (vector.astype(np.int64) for vector in indices)
            return value.op.reference(*operands[:2], *vectors, **attributes)
    if name in _REARRANGING and all(map(dims.is_static, spans)):
        return value.op.reference(*operands, **attributes)
    raise Inexpressible


def is_small(value: Value) -> bool:
    """Whether it could hold sizes."""
    return (
        not value.quant
        and value.dtype in _SIZE_DTYPES
        and dims.is_static(value.dims)
        and math.prod(map(int, value.dims)) <= MAX_ELEMENTS
    )


def numbers_in(value: Value, known: Known | None = None, *, float64: bool = False) -> Array | None:
    """The value's elements, if sizes alone decide them. `known` is kept up to date.

    With `float64`, the float32 ops that are not known already are not rounded.
    """
    known = {} if known is None else known
    stack = [value]
    while stack:
        top = stack.pop()
        if top in known:
            continue
        usable = top.owner is None and is_small(top)
        if usable and (waiting := [x for x in top.inputs if x not in known]):
            stack += [top, *waiting]
            continue
        known[top] = None
        operands = [array for x in top.inputs if (array := known.get(x)) is not None]
        if usable and len(operands) == len(top.inputs):
            with contextlib.suppress(Inexpressible):
                known[top] = np.asarray(evaluate(top, operands, float64), dtype=object)
    return known[value]


def are_whole(numbers: Array) -> bool:
    return not any(isinstance(number, float | Real) for number in numbers.flat)


def sizes_in(value: Value, known: Known | None = None) -> Array | None:
    """The value's elements as an array of dimensions, if sizes alone decide them."""
    numbers = numbers_in(value, known)
    return numbers if numbers is not None and are_whole(numbers) else None


def from_sizes(sizes: Any, dtype: DType = dtypes.INT64) -> Value:
    """The value that holds an array of dimensions."""
    array = np.asarray(sizes, dtype=object)
    if dims.is_static(array.flat):
        return Value.new_constant(array.astype(dtype))
    pieces: list[Value] = []
    for fixed, run in itertools.groupby(array.flat, lambda dim: isinstance(dim, int)):
        if fixed:
            pieces.append(Value.new_constant(np.array(list(run), dtypes.INT64)))
        else:
            pieces += [Value.new_range(dim, 1, 1) for dim in run]
    joined = pieces[0].concatenate(*pieces[1:]) if len(pieces) > 1 else pieces[0]
    return joined.reshape(array.shape).astype(dtype)


def from_numbers(numbers: Any) -> Value:
    """The value that holds an array of numbers, each rounded to float32."""
    rounded = each(arithmetic.to_float32, numbers)
    if not any(isinstance(number, dims.Expression) for number in rounded.flat):
        return Value.new_constant(rounded.astype(dtypes.FLOAT32))
    if are_whole(rounded):
        return from_sizes(rounded, dtypes.FLOAT32)
    # A graph takes only integers from sizes. Both parts and their sum are exact in float32.
    whole = each(arithmetic.truncate, rounded)
    fraction = each(lambda x, part: dims.floor((x - part) * _FRACTION_UNIT), rounded, whole)
    return from_sizes(whole, dtypes.FLOAT32) + from_sizes(fraction, dtypes.FLOAT32) / _FRACTION_UNIT


def fold_sizes(node: Value, known: Known | None = None) -> Value | None:
    """The node in its simplest form, if sizes alone decide it."""
    sizes = sizes_in(node, known)
    if sizes is None or any(map(_may_not_be_finite, dims.in_order(sizes.flat))):
        return None
    return from_sizes(sizes, node.dtype)


def _may_not_be_finite(part: dims.Expression) -> bool:
    """The ops have a result for 1 / n where n is 0, but as a size it would be an error."""
    if isinstance(part, dims.Factor) and part.function == "floordiv":
        return not isinstance(part.args[1], int)
    return isinstance(part, Real)
