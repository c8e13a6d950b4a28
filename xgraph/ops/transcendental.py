"""Functions that are made of the core ones, to nearly full precision. They compute in float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from xgraph.errors import Error
from xgraph.ir.dtypes import FLOATS, INT64
from xgraph.ir.quant import Quant
from xgraph.ops.method import Operand, common_dtype, integer, method, partial_method

if TYPE_CHECKING:
    from xgraph.value import Value


def expm1(x: Value) -> Value:
    below_zero = (-abs(x)).elu()  # expm1(-|x|)
    return (x > 0).where(-below_zero * x.exp(), below_zero).copysign(x)


def log1p(x: Value) -> Value:
    # Near 0, 1 + x would round x away, so the series of 2 * artanh(x / (2 + x)) stands in.
    t = x / (x + 2)
    square = t.square()
    series = (((square / 9 + 1 / 7) * square + 1 / 5) * square + 1 / 3) * square + 1
    return (abs(x) < 0.3).where((t * series * 2).copysign(x), (x + 1).log())


def tan(x: Value) -> Value:
    return x.sin() / x.cos()


def atan(x: Value) -> Value:
    return x.arctan2(1)


def asin(x: Value) -> Value:
    return x.arctan2(((1 - x) * (1 + x)).sqrt())


def acos(x: Value) -> Value:
    return ((1 - x) * (1 + x)).sqrt().arctan2(x)


def _half_exp(x: Value) -> Value:
    """exp(|x|) / 2, which is finite a little beyond where exp(|x|) is."""
    root = (abs(x) / 2).exp()
    return root * (root / 2)


def sinh(x: Value) -> Value:
    return (_half_exp(x) * (abs(x) * -2).elu()).copysign(x)


def cosh(x: Value) -> Value:
    half = _half_exp(x)
    return half + 0.25 / half


#: From here on, adding 1 to a float32's square changes nothing.
_LARGE = 4096


def asinh(x: Value) -> Value:
    size, square = abs(x), x.square()
    small = log1p(size + square / ((square + 1).sqrt() + 1))
    return (size > _LARGE).where(size.log() + math.log(2), small).copysign(x)


def acosh(x: Value) -> Value:
    small = log1p((x - 1) + (x - 1).sqrt() * (x + 1).sqrt())
    return (x > _LARGE).where(x.log() + math.log(2), small)


def atanh(x: Value) -> Value:
    return (log1p(x) - log1p(-x)) / 2


def log2(x: Value) -> Value:
    return x.log() / math.log(2)


def log10(x: Value) -> Value:
    return x.log() / math.log(10)


def exp2(x: Value) -> Value:
    return 2.0**x


#: With the names that ONNX and PyTorch give them.
FUNCTIONS = expm1, log1p, tan, atan, asin, acos, sinh, cosh, asinh, acosh, atanh
_MOST_DECIMALS = 38


def _in_float32(
    function: Callable[[Value], Value], x: Value, *, quant: Quant | None = None
) -> Value:
    return function(x.widened()).astype(common_dtype(FLOATS, x)).quantized_like(x, quant)


class TranscendentalOps:
    __slots__ = ()

    expm1 = partial_method(_in_float32, expm1, "expm1", "exp(x) - 1, accurate near 0.")
    log1p = partial_method(_in_float32, log1p, "log1p", "log(1 + x), accurate near 0.")
    exp2 = partial_method(_in_float32, exp2, "exp2", "2 to the power x.")
    log2 = partial_method(_in_float32, log2, "log2", "The logarithm to base 2.")
    log10 = partial_method(_in_float32, log10, "log10", "The logarithm to base 10.")
    tan = partial_method(_in_float32, tan, "tan", "Tangent.")
    arcsin = partial_method(_in_float32, asin, "arcsin", "Inverse sine.")
    arccos = partial_method(_in_float32, acos, "arccos", "Inverse cosine.")
    arctan = partial_method(_in_float32, atan, "arctan", "Inverse tangent.")
    sinh = partial_method(_in_float32, sinh, "sinh", "Hyperbolic sine.")
    cosh = partial_method(_in_float32, cosh, "cosh", "Hyperbolic cosine.")
    arcsinh = partial_method(_in_float32, asinh, "arcsinh", "Inverse hyperbolic sine.")
    arccosh = partial_method(_in_float32, acosh, "arccosh", "Inverse hyperbolic cosine.")
    arctanh = partial_method(_in_float32, atanh, "arctanh", "Inverse hyperbolic tangent.")

    @method
    def hypot(x: Value, y: Operand, *, quant: Quant | None = None) -> Value:
        """sqrt(x * x + y * y), without overflow on the way."""
        dtype, a, b = common_dtype(FLOATS, x, other := x.operand(y)), x.widened(), other.widened()
        longer, shorter = abs(a).maximum(abs(b)), abs(a).minimum(abs(b))
        length = (longer == 0).where(0, longer * ((shorter / longer).square() + 1).sqrt())
        return (
            (a.isinf() | b.isinf()).where(math.inf, length).astype(dtype).quantized_like(x, quant)
        )

    @method
    def round(x: Value, decimals: int = 0, *, quant: Quant | None = None) -> Value:
        """Rounds to that many decimals, ties to even, as NumPy does."""
        if abs(places := integer(decimals, "decimals")) > _MOST_DECIMALS:
            raise Error(f"decimals must be within {_MOST_DECIMALS} of 0, not {places}")
        if x.real_dtype not in FLOATS:
            if places >= 0:
                return x
            unit, wide = 10 ** min(-places, 18), x.astype(INT64)
            rest, below = wide % unit * 2, wide // unit
            return ((below + (rest + below % 2 > unit).astype(INT64)) * unit).astype(x.dtype)
        if not places:
            return x.rint(quant=quant)
        factor, wide = 10.0 ** abs(places), x.widened()
        rounded = (wide * factor).rint() / factor if places > 0 else (wide / factor).rint() * factor
        return rounded.astype(x.real_dtype).quantized_like(x, quant)
