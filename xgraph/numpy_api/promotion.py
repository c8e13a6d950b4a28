"""NumPy's rules for dtypes, within those that graphs hold."""

from __future__ import annotations

from typing import Any

import numpy as np

from xgraph.ir import dtypes
from xgraph.ir.dims import Symbolic
from xgraph.ir.dtypes import DType
from xgraph.ir.dynamic_size import SizeCondition
from xgraph.value import Value

_NEAREST = {"f": dtypes.FLOAT32, "i": dtypes.INT64, "u": dtypes.INT64}


def held(dtype: Any) -> DType:
    """The dtype itself, or the nearest that graphs have: float32 for float64."""
    given = np.dtype(dtype)
    return dtypes.as_dtype(dtypes.CANONICAL.get(given) or _NEAREST.get(given.kind, given))


def kind_of(operand: Any) -> Any:
    """Its dtype, or for a Python number its type, which gives way to the others'."""
    if isinstance(operand, Value):
        return operand.real_dtype
    if isinstance(operand, str | Symbolic):
        return int
    return type(operand) if type(operand) in (int, float) else as_value(operand, exact=False).dtype


def as_value(operand: Any, dtype: Any = None, exact: bool = True) -> Any:
    """Without `exact`, an array stays one if no value is inside it."""
    if isinstance(operand, list | tuple) and _holds_value(operand):
        first, *rest = promoted(*operand)
        operand = first.stack(*rest)
    if isinstance(operand, str | Symbolic | SizeCondition):
        operand = Value.lift(operand)
    if isinstance(operand, Value):
        return operand.dequantize().astype(held(dtype or operand.real_dtype))
    array = np.asarray(operand)
    if not exact:
        return array
    target = held(dtype or array.dtype)
    return Value.lift(operand if type(operand) in (int, float) else array.astype(target), target)


def _holds_value(items: Any) -> bool:
    is_nested = isinstance(items, list | tuple)
    return any(map(_holds_value, items)) if is_nested else isinstance(items, Value | str)


def promoted(*operands: Any) -> list[Value]:
    """As values of the dtype that NumPy would combine them in."""
    kinds = (kind() if isinstance(kind, type) else kind for kind in map(kind_of, operands))
    dtype = np.result_type(*kinds)
    return [as_value(operand, dtype) for operand in operands]


def floats(operand: Any, dtype: Any = None) -> Value:
    value = as_value(operand, dtype)
    return value if value.dtype in dtypes.FLOATS else value.astype(dtypes.FLOAT32)
