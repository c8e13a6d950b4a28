"""Functions that ONNX and PyTorch have and xgraph lacks, to nearly full precision."""

from __future__ import annotations

import math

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


FUNCTIONS = (expm1, log1p, tan, atan, asin, acos, sinh, cosh, asinh, acosh, atanh)
