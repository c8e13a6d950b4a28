"""Recognizes the causal part of a mask that a model builds from ranges."""

from __future__ import annotations

import math

from xgraph.compiler.rewrite.engine import Uses
from xgraph.compiler.rewrite.fold import scalar
from xgraph.compiler.rewrite.match import ADD, either_way
from xgraph.compiler.rewrite.sizes import sizes_in
from xgraph.ir import dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.node import OPS
from xgraph.ops.elementwise import WHERE
from xgraph.ops.indexing import ARANGE
from xgraph.ops.shape import BROADCAST, RESHAPE
from xgraph.value import Value


def _first_of_range(x: Value) -> Dim | None:
    """The first element, if each of the others in order is 1 more than the one before."""
    if x.op is RESHAPE:
        return _first_of_range(x.inputs[0])
    if x.op is ARANGE:
        return x.attrs["span"][0] if x.attrs["span"][2] == 1 else None
    for numbers, offset in either_way(x) if x.op is ADD and x.dtype == dtypes.INT64 else ():
        sizes = sizes_in(offset) if offset.element_count == 1 else None
        if sizes is not None and (first := _first_of_range(numbers)) is not None:
            return first + sizes.item()
    return None


def _start_along(x: Value, shape: Shape) -> Dim | None:
    """As `_first_of_range`, for a value of this shape after any axes of size 1."""
    return _first_of_range(x) if x.dims == (1,) * (x.ndim - len(shape)) + shape else None


def _diagonal(test: Value, queries: Dim, keys: Dim) -> Dim | None:
    """d, if the test is that key j <= query i + d."""
    if test.op not in (OPS["less_equal"], OPS["greater_equal"]):
        return None
    low, high = test.inputs if test.op is OPS["less_equal"] else test.inputs[::-1]
    key, query = _start_along(low, (keys,)), _start_along(high, (queries, 1))
    return None if key is None or query is None else query - key


def _conditions(test: Value, depth: int = 4) -> list[Value]:
    """The tests that must all hold, without their broadcasts."""
    if depth and (test.op is BROADCAST or test.op is OPS["bitwise_and"]):
        return [part for x in test.inputs for part in _conditions(x, depth - 1)]
    return [] if scalar(test) == 1 else [test]


def causal_mask(node: Value, uses: Uses) -> Value | None:
    """Only a softmax that hides masked keys is the same either way: to the others, NaN shows."""
    if len(node.inputs) != 4 or (node.attrs["softmax"], node.attrs["causal"]) != ("hiding", "none"):
        return None
    query, key, value, mask = node.inputs
    mask = mask.inputs[0] if mask.op is BROADCAST else mask
    if mask.op is not WHERE or scalar(mask.inputs[2]) != -math.inf:
        return None
    (test, bias, hidden), queries, keys = mask.inputs, query.dims[2], key.dims[2]
    conditions = _conditions(test)
    for condition in conditions:
        if (diagonal := _diagonal(condition, queries, keys)) in (0, keys - queries):
            for other in conditions:
                bias = bias if other is condition else other.where(bias, hidden)
            masks = [] if scalar(bias) == 0 else [bias]
            alignment = "start" if diagonal == 0 else "end"
            return node.with_inputs(query, key, value, *masks, causal=alignment)
    return None
