"""What elementwise ops give for numbers that depend on sizes, as float64 computes it.

A result that float32 would not round, such as h * 2.0 or floor(h / 7.0), stays a polynomial, so
that sizes which are equal still compare equal. A comparison gives 1 or 0.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from xgraph.ir import dims
from xgraph.ir.dims import Dim, Number, Real, Symbolic

#: Apart from a power of two, the largest multiple of a size, and the largest offset, that count
#: as exact. With these, float32 rounds nothing for sizes up to 2^18.
_MAX_WEIGHT, _MAX_OFFSET = 63, 1 << 18
_MAX_UNIT, _MAX_DENOMINATOR = 1 << 24, 256
_MAX_EXPONENT = 4


class Inexpressible(ArithmeticError):
    """The result is not a function of sizes that dimensions can express."""


def from_constant(number: float) -> Number:
    if not math.isfinite(number):
        raise Inexpressible
    return int(number) if number % 1 == 0 and -(1 << 63) <= number < 1 << 63 else number


def _whole(x: Number) -> Dim | None:
    if isinstance(x, Real):
        return x.args[0] if x.function == "float" else None
    return x if not isinstance(x, float) else int(x) if x.is_integer() else None


def _quotient(x: Number) -> tuple[Dim, Dim] | None:
    """The two whole numbers, if x is their quotient, perhaps rounded."""
    if isinstance(x, Real) and x.function == "float32":
        x = x.args[0]
    if isinstance(x, Real) and x.function == "fdiv":
        top, bottom = map(_whole, x.args)
        return None if top is None or bottom is None else (top, bottom)
    return None


def _fraction(x: Number) -> tuple[Dim, int] | None:
    """The numerator and the denominator, a small power of two, if x is exactly such a fraction."""
    ratio: tuple[Dim, Dim] | None
    if isinstance(x, Real):
        ratio = _quotient(x) if x.function == "fdiv" else None
    elif isinstance(x, float):
        ratio = x.as_integer_ratio() if abs(x) < _MAX_UNIT else None
    else:
        ratio = x, 1
    if ratio is None or not isinstance(bottom := ratio[1], int):
        return None
    return (
        (ratio[0], bottom) if 0 < bottom <= _MAX_DENOMINATOR and bottom.bit_count() == 1 else None
    )


def _common_factor(dim: Dim) -> int:
    return math.gcd(*dim.terms.values()) if isinstance(dim, Symbolic) else abs(dim)


def _ratio(top: Dim, bottom: Dim) -> Number:
    if (whole := dims.exact_quotient(top, bottom)) is not None:
        return whole
    common = math.gcd(_common_factor(top), _common_factor(bottom))
    return (top // common) / (bottom // common)


def _fits_float32(x: Number) -> bool:
    fraction = _fraction(x)
    if fraction is None or not isinstance(top := fraction[0], Symbolic):
        return False
    unit = math.gcd(_common_factor(top), _MAX_UNIT)
    limits = ((_MAX_WEIGHT if term else _MAX_OFFSET, weight) for term, weight in top.terms.items())
    return all(abs(weight) <= limit * unit for limit, weight in limits)


def to_float32(x: Number) -> Number:
    if _fits_float32(x):
        return x
    rounded = dims.float32(x)
    return rounded if isinstance(rounded, Real) else from_constant(rounded)


def add(a: Any, b: Any) -> Number:
    if (p := _fraction(a)) and (q := _fraction(b)):
        return _ratio(p[0] * q[1] + q[0] * p[1], p[1] * q[1])
    return a + b


def multiply(a: Any, b: Any) -> Number:
    if (p := _fraction(a)) and (q := _fraction(b)):
        return _ratio(p[0] * q[0], p[1] * q[1])
    return a * b


def divide(a: Any, b: Any) -> Number:
    if b == 0:
        raise Inexpressible
    if (p := _fraction(a)) and (q := _fraction(b)):
        return _ratio(p[0] * q[1], p[1] * q[0])
    return a / b


def negative(x: Any) -> Number:
    return multiply(x, -1)


def subtract(a: Number, b: Number) -> Number:
    return add(a, negative(b))


def floor(x: Number) -> Dim:
    """Rounding never carries a quotient of sizes past a whole number."""
    if isinstance(x, float) and not abs(x) < 1 << 63:
        raise Inexpressible
    return ratio[0] // ratio[1] if (ratio := _quotient(x)) else dims.floor(x)


def ceil(x: Number) -> Dim:
    return -(-ratio[0] // ratio[1]) if (ratio := _quotient(x)) else -floor(-x)


def _truncated_quotient(top: Dim, bottom: Dim) -> Dim:
    if bottom == 0:
        raise Inexpressible
    if (whole := dims.exact_quotient(top, bottom)) is not None:
        return whole
    size: Any = absolute(bottom)
    turn = 1 if size == bottom else sign(bottom)
    return (dims.maximum(top, 0) // size - dims.maximum(-top, 0) // size) * turn


def truncate(x: Number) -> Dim:
    if not isinstance(x, float | Real):
        return x
    if ratio := _quotient(x):
        return _truncated_quotient(*ratio)
    if isinstance(x, Real) and x.is_never_negative:
        return floor(x)
    return dims.maximum(floor(x), 0) + dims.minimum(ceil(x), 0)


def less(a: Number, b: Number) -> Dim:
    if not isinstance(a, dims.Expression) and not isinstance(b, dims.Expression):
        return int(a < b)
    return dims.is_positive(ceil(subtract(b, a)))


def equal(a: Number, b: Number) -> Dim:
    return 1 if a == b else 1 - less(a, b) - less(b, a)


def sign(x: Number) -> Dim:
    return less(0, x) - less(x, 0)


def where(condition: Dim, a: Number, b: Number) -> Number:
    if isinstance(condition, int) or a == b:
        return a if condition else b
    return add(multiply(a, condition), multiply(b, 1 - condition))


def minimum(a: Number, b: Number) -> Number:
    if isinstance(a, float | Real) or isinstance(b, float | Real):
        return where(less(a, b), a, b)
    return dims.minimum(a, b)


def maximum(a: Number, b: Number) -> Number:
    if isinstance(a, float | Real) or isinstance(b, float | Real):
        return where(less(a, b), b, a)
    return dims.maximum(a, b)


def absolute(x: Number) -> Number:
    return maximum(x, negative(x))


def _rint(x: Number) -> Dim:
    raised = add(x, 0.5)
    return floor(raised) - equal(raised, floor(raised)) * (floor(raised) % 2)


def _power(x: Number, exponent: Number) -> Number:
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return dims.sqrt(x) if exponent > 0 else divide(1, dims.sqrt(x))
    if not isinstance(exponent, int) or abs(exponent) > _MAX_EXPONENT:
        raise Inexpressible
    product = functools.reduce(multiply, [x] * abs(exponent)) if exponent else 1
    return product if exponent >= 0 else divide(1, product)


def _on_integers(function: Callable[[Dim, Dim], Dim]) -> Callable[[Number, Number], Dim]:
    def divided(a: Number, b: Number) -> Dim:
        if isinstance(a, float | Real) or isinstance(b, float | Real) or b == 0:
            raise Inexpressible
        return function(a, b)

    return divided


#: By the name of the op.
ELEMENTWISE: dict[str, Callable[..., Number]] = {
    **{f.__name__: f for f in (add, subtract, multiply, divide, minimum, maximum, less, equal)},
    **{f.__name__: f for f in (negative, floor, ceil, sign)},
    "abs": absolute,
    "rint": _rint,
    "sqrt": dims.sqrt,
    "square": lambda x: multiply(x, x),
    "power": _power,
    "where": where,
    "floor_divide": _on_integers(lambda a, b: a // b),
    "remainder": _on_integers(lambda a, b: a % b),
    "fmod": _on_integers(lambda a, b: a - _truncated_quotient(a, b) * b),
    "not_equal": lambda a, b: 1 - equal(a, b),
    "greater": lambda a, b: less(b, a),
    "less_equal": lambda a, b: 1 - less(b, a),
    "greater_equal": lambda a, b: 1 - less(a, b),
}
#: The ops on bits, for bools.
LOGICAL: dict[str, Callable[..., Dim]] = {
    "bitwise_not": lambda a: 1 - a,
    "bitwise_and": dims.minimum,
    "bitwise_or": dims.maximum,
    "bitwise_xor": lambda a, b: dims.maximum(a, b) - dims.minimum(a, b),
}
