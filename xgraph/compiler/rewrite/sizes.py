"""Evaluates arithmetic on tensors that hold sizes, such as a shape, in dynamic dimensions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import attrs
import numpy as np

from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import Array, DType
from xgraph.value import Value

_MAX_ELEMENTS = 64
_MAX_DEPTH = 12
_SIZE_DTYPES = (dtypes.INT64, dtypes.INT32, dtypes.BOOL, dtypes.FLOAT32)


class _Unknown(Exception):
    """The value is not a function of sizes that dimensions can express."""


@attrs.frozen
class _Ratio:
    """Exporters scale sizes in floating point, so a size may be fractional on the way."""

    top: Dim
    bottom: int = 1

    def exact(self) -> _Ratio:
        """Itself, if float32 holds it without rounding, for sizes that images have."""
        if self.bottom > 256 or self.bottom & (self.bottom - 1):
            raise _Unknown
        return self

    def whole(self) -> Dim:
        if self.bottom != 1:
            raise _Unknown
        return self.top

    def __add__(self, other: _Ratio) -> _Ratio:
        a, b = self.exact(), other.exact()
        return _Ratio(a.top * b.bottom + b.top * a.bottom, a.bottom * b.bottom)

    def __mul__(self, other: _Ratio) -> _Ratio:
        a, b = self.exact(), other.exact()
        return _Ratio(a.top * b.top, a.bottom * b.bottom)

    def __neg__(self) -> _Ratio:
        return _Ratio(-self.top, self.bottom)


def _divide(a: _Ratio, b: _Ratio) -> _Ratio:
    if not isinstance(b.top, int) or b.top <= 0:
        raise _Unknown
    return _Ratio(a.exact().top * b.exact().bottom, a.bottom * b.top)


def _truncate(top: Dim, bottom: Dim) -> Dim:
    if bottom == 0 or not dims.never_negative(bottom):
        raise _Unknown
    return dims.maximum(top, 0) // bottom - dims.maximum(-top, 0) // bottom


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise _Unknown
    return a // b


def _less(a: Dim, b: Dim) -> bool:
    if dims.never_negative(b - a - 1):
        return True
    if dims.never_negative(a - b):
        return False
    raise _Unknown


def _equal(a: Dim, b: Dim) -> bool:
    if a == b or dims.never_negative(b - a - 1) or dims.never_negative(a - b - 1):
        return a == b
    raise _Unknown


def _on_integers(function: Callable[..., Dim]) -> Callable[..., _Ratio]:
    return lambda *ratios: _Ratio(function(*(ratio.whole() for ratio in ratios)) + 0)


_ELEMENTWISE: dict[str, Callable[..., _Ratio]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a + -b,
    "multiply": lambda a, b: a * b,
    "negative": lambda a: -a,
    "divide": _divide,
    "floor": lambda a: _Ratio(a.top // a.bottom),
    "ceil": lambda a: _Ratio(dims.ceil_divide(a.top, a.bottom)),
    "where": lambda condition, a, b: a if condition.top else b,
    "abs": _on_integers(lambda a: a if dims.never_negative(a) else dims.maximum(a, -a)),
    "floor_divide": _on_integers(_floor_divide),
    "remainder": _on_integers(lambda a, b: a - _floor_divide(a, b) * b),
    "fmod": _on_integers(lambda a, b: a - _truncate(a, b) * b),
    "minimum": _on_integers(dims.minimum),
    "maximum": _on_integers(dims.maximum),
    "equal": _on_integers(_equal),
    "not_equal": _on_integers(lambda a, b: not _equal(a, b)),
    "less": _on_integers(_less),
    "greater": _on_integers(lambda a, b: _less(b, a)),
    "less_equal": _on_integers(lambda a, b: not _less(b, a)),
    "greater_equal": _on_integers(lambda a, b: not _less(a, b)),
}
_CASTS: dict[DType, Callable[..., _Ratio]] = {
    dtypes.FLOAT32: lambda a: a,
    dtypes.BOOL: _on_integers(lambda a: not _equal(a, 0)),
    **dict.fromkeys(
        (dtypes.INT32, dtypes.INT64),
        lambda a: a if a.bottom == 1 else _Ratio(_truncate(a.top, a.bottom)),
    ),
}
_REARRANGING = {"reshape", "transpose", "broadcast_to", "slice", "concatenate", "sum", "prod"}


def _each(function: Callable[..., Any], *arrays: Any) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=object)


def _from_number(number: float) -> _Ratio:
    if not math.isfinite(number):
        raise _Unknown
    return _Ratio(*Fraction(number).as_integer_ratio())


def _evaluate(value: Value, known: dict[Value, Array], depth: int) -> Array:
    if value in known:
        return known[value]
    if (
        depth > _MAX_DEPTH
        or value.quant
        or value.dtype not in _SIZE_DTYPES
        or not dims.is_static(value.dims)
        or math.prod(map(int, value.dims)) > _MAX_ELEMENTS
    ):
        raise _Unknown
    name = value.op.name
    operands = [_evaluate(operand, known, depth + 1) for operand in value.inputs]
    if value.data is not None:
        result = _each(_from_number, value.data.astype(object))
    elif name == "arange":
        start, count, step = value.attrs["span"]
        result = np.array([_Ratio(start + step * i) for i in range(count)], dtype=object)
    elif name in _ELEMENTWISE or name == "cast":
        result = _each(_ELEMENTWISE.get(name) or _CASTS[value.dtype], *operands)
    elif name == "clamp":
        result = operands[0]
        for limit, bound in ("maximum", value.attrs["min"]), ("minimum", value.attrs["max"]):
            if math.isfinite(bound):
                result = _each(_ELEMENTWISE[limit], result, _from_number(bound))
    elif name == "take" and value.inputs[1].data is not None:
        result = value.op.reference(operands[0], value.inputs[1].data, **value.attrs)
    elif name in _REARRANGING and (operands[0].size or name not in ("sum", "prod")):
        if not dims.is_static(value.attrs.get("start", ())):
            raise _Unknown
        result = value.op.reference(*operands, **value.attrs)
    else:
        raise _Unknown
    known[value] = np.asarray(result, dtype=object)
    return known[value]


def sizes_in(value: Value) -> Array | None:
    """The value's elements as an array of dimensions, if sizes alone decide them."""
    if value.owner is not None:
        return None
    try:
        return _each(_Ratio.whole, _evaluate(value, {}, 0))
    except _Unknown:
        return None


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


def fold_sizes(node: Value) -> Value | None:
    """The node in its simplest form, if sizes alone decide it."""
    sizes = sizes_in(node)
    try:
        return None if sizes is None else from_sizes(sizes, node.dtype)
    except OverflowError:  # The arithmetic wraps around, which only running it reproduces.
        return None
