"""Keeps the intermediate values of a float16 or bfloat16 model in float32.

An importer casts each result to the dtype that the file declares, and reads each operand through
`widened`, which skips that cast. So only the casts of the graph's outputs remain.
"""

from __future__ import annotations

from collections.abc import Callable

from xgraph.ir.dtypes import FLOAT32, FLOATS, DType
from xgraph.ops.elementwise import CAST
from xgraph.value import Value

NARROW = FLOATS - {FLOAT32}


def unrounded(x: Value) -> Value:
    """x before the cast to its declared dtype. Inputs and constants stay narrow."""
    skips = x.op is CAST and x.dtype in NARROW and x.inputs[0].dtype == FLOAT32
    return x.inputs[0] if skips else x


def widened(x: Value) -> Value:
    return unrounded(x).astype(FLOAT32) if x.dtype in NARROW else x


def moved(x: Value, move: Callable[[Value], Value]) -> Value:
    """`move(x)` in x's dtype, with the cast to that still last."""
    source = unrounded(x)
    return move(x) if source is x else move(source).astype(x.dtype)


def as_stored(weights: Value) -> Value:
    """Undoes the widening of constants, for a product or a gather, which takes them narrow."""
    skips = weights.op is CAST and weights.dtype == FLOAT32 and weights.inputs[0].dtype in NARROW
    return weights.inputs[0] if skips and weights.owner is None else weights


def converted(x: Value, dtype: DType) -> Value:
    """A cast that the model itself asks for. It rounds, unless x is a constant number.

    Exporters cast a number such as an epsilon only to match the other operand.
    """
    if x.dtype == dtype:
        return x
    if dtype not in NARROW:
        return widened(x).astype(dtype)
    if x.owner is None and not x.ndim:
        return widened(x).astype(FLOAT32)
    return widened(x).astype(dtype).copy()  # The copy hides the cast from `unrounded`.
