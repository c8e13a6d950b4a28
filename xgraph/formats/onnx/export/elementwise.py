"""Rules for elementwise ops on float32, int32, int64 and bool."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xgraph.formats.onnx.export.calls import call, call_for, cast, choose, number
from xgraph.ir import dtypes
from xgraph.ir.dtypes import BOOL, FLOAT32, FLOATS, INTEGERS
from xgraph.value import Value

_SAME_NAME = "abs sign sqrt exp log sin cos tanh erf floor ceil sigmoid softplus gelu where"
_OPERATORS = {
    **{name: name.title() for name in f"{_SAME_NAME} equal less greater".split()},
    "negative": "Neg",
    "rint": "Round",
    "hardswish": "HardSwish",
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
}


def _direct(name: str, node: Value, **attributes: Any) -> Value:
    return call_for(node, name, *node.inputs, **attributes)


def _bitwise(name: str, node: Value) -> Value:
    return _direct(name if node.dtype == BOOL else f"Bitwise{name}", node)


def _convert(node: Value) -> Value:
    x, dtype = node.inputs[0], node.dtype
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return cast(x, dtype)
    # ONNX leaves NaN and numbers out of range undefined.
    x, (low, high) = x.astype(FLOAT32), dtypes.integer_range(dtype)
    highest = high if dtype.itemsize == 1 else float(np.nextafter(np.float32(high), np.float32(0)))
    whole = cast(x.isnan().where(0, x).clip(low, highest), dtype)
    return whole if highest == high else (x > highest).where(high, whole)


def _clamp(node: Value) -> Value:
    x, low, high = node.inputs[0], node.attrs["min"], node.attrs["max"]
    if (low, high) == (0, math.inf):
        return call("Relu", x)
    return call("Clip", x, np.array(low, FLOAT32), np.array(high, FLOAT32))


def _divide(node: Value) -> Value:
    x, y = node.inputs
    return call("Reciprocal", y) if not x.dims and number(x) == 1 else _direct("Div", node)


def _not_equal(x: Value, y: Value) -> Value:
    return call("IsNaN", x, dtype=BOOL) if x is y and x.dtype == FLOAT32 else ~(x == y)


def _prelu(node: Value) -> Value:
    x, slope = node.inputs[0].broadcast_to(node.dims), node.inputs[1]
    alpha = number(slope)
    return call("PRelu", x, slope) if alpha is None else call("LeakyRelu", x, alpha=alpha)


def _elu(node: Value) -> Value:
    x, alpha = node.inputs
    if number(alpha) is None:
        return (x < 0).where(call("Elu", x) * alpha, x)
    return call("Elu", x, alpha=number(alpha)).broadcast_to(node.dims)


def _sign_of(x: Value) -> Value:
    """-1 or 1. The reciprocal tells the zeros apart."""
    return ((x < 0) | (1 / x < 0)).where(-1.0, 1.0)


def _arctan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    angle = call("Atan", (rise == 0).where(run.minimum(0), (rise == run).where(1, rise / run)))
    return (_sign_of(x) < 0).where(math.pi - angle, angle) * _sign_of(y)


def _divisor(y: Value) -> Value:
    """Integer division by 0 stops a runtime, and so may that by -1."""
    return choose((y == 0) | (y == -1), 1, y)


def _quotient(node: Value, x: Value, y: Value) -> Value:
    """Of integers, truncated. ONNX Runtime would turn `1 / y * z` into `z / y`."""
    return -call_for(node, "Div", -x, y) if number(x) == 1 else call_for(node, "Div", x, y)


def _fmod(node: Value) -> Value:
    x, y = node.inputs
    if node.dtype == FLOAT32:
        return _direct("Mod", node, fmod=1)
    return x - _quotient(node, x, _divisor(y)) * _divisor(y)


def _has_other_sign(rest: Value, y: Value) -> Value:
    return (rest != 0) & ((rest < 0) ^ (y < 0))


def _remainder(node: Value) -> Value:
    x, y = node.inputs
    if node.dtype != FLOAT32:
        return call_for(node, "Mod", x, _divisor(y))
    rest = x.fmod(y)
    return _has_other_sign(rest, y).where(rest + y, rest)


def _floor_divide(node: Value) -> Value:
    x, y = node.inputs
    if node.dtype == FLOAT32:
        rest = x.fmod(y)
        quotient = ((x - rest) / y).rint() - _has_other_sign(rest, y).astype(FLOAT32)
        return choose(y == 0, x / y, quotient)
    quotient = _quotient(node, x, divisor := _divisor(y))
    quotient -= _has_other_sign(x - quotient * divisor, y).astype(node.dtype)
    return choose((y == 0) | (y == -1), x * y, quotient)


def _power(node: Value) -> Value:
    """Runtimes raise integers as floats, which loses their low bits."""
    if node.dtype == FLOAT32:
        return _direct("Pow", node)
    x, y = node.inputs
    known = number(y)
    result, square = x.operand(1), x
    for bit in range(_width(x) - 1 if known is None or known < 0 else known.bit_length()):
        result, square = choose(y & 1 << bit != 0, result * square, result), square * square
    return choose(y < 0, (abs(x) == 1).where(result, 0), result).broadcast_to(node.dims)


def _width(x: Value) -> int:
    return 8 * x.dtype.itemsize


def _by_count(count: Value, entry: Callable[[int], int]) -> Value:
    """An entry for each count of a shift. ONNX's own shift takes only unsigned numbers."""
    width = _width(count)
    entries = np.array([entry(n) % (1 << width) for n in range(width + 1)], f"u{width // 8}")
    return count.lift(entries.view(count.dtype)).gather(
        choose(count < 0, width, count.minimum(width))
    )


def _right_shift(x: Value, count: Value) -> Value:
    most = _width(x) - 2
    divisor = _by_count(count, lambda n: 1 << min(n, most))
    shifted = call("Div", x - x % divisor, divisor)
    return choose((count < 0) | (count > most), (shifted < 0).astype(x.dtype) * -1, shifted)


def _shift_right_logical(x: Value, count: Value) -> Value:
    return x >> count & _by_count(count, lambda n: (1 << _width(x) - n) - 1)


def _popcount(x: Value) -> Value:
    """Adds neighbouring fields, which double in width."""
    for field in (1 << n for n in range(_width(x).bit_length() - 1)):
        mask = ((1 << _width(x)) - 1) // ((1 << field) + 1)
        x = (x & mask) + (x >> field & mask)
    return x


def _count_leading_zeros(x: Value) -> Value:
    for n in range(_width(x).bit_length() - 1):
        x |= x >> (1 << n)
    return (~x).popcount()


_FORMULAS: dict[str, Callable[..., Value]] = {
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "cbrt": lambda x: abs(x) ** (1 / 3) * x.sign(),
    "silu": lambda x: x * x.sigmoid(),
    "approx_gelu": lambda x: call("Gelu", x, approximate="tanh"),
    "hardsigmoid": lambda x: call("HardSigmoid", x, alpha=1 / 6),
    "not_equal": _not_equal,
    "copysign": lambda x, y: abs(x) * _sign_of(y),
    "arctan2": _arctan2,
    "left_shift": lambda x, count: x * _by_count(count, lambda n: 1 << n),
    "right_shift": _right_shift,
    "shift_right_logical": _shift_right_logical,
    "popcount": _popcount,
    "count_leading_zeros": _count_leading_zeros,
}

RULES: dict[str, Callable[[Value], Value]] = {
    **{op: functools.partial(_direct, name) for op, name in _OPERATORS.items()},
    **{op: lambda node: _FORMULAS[node.op.name](*node.inputs) for op in _FORMULAS},
    **{
        f"bitwise_{name.lower()}": functools.partial(_bitwise, name)
        for name in ("Not", "And", "Or", "Xor")
    },
    "cast": _convert,
    "clamp": _clamp,
    "divide": _divide,
    "prelu": _prelu,
    "scaled_elu": _elu,
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "power": _power,
}
