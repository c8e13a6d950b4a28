"""Elementwise operators and reductions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from xgraph.formats.aten.table import Declared, Unused, Values, rule, scalar_as_vector
from xgraph.formats.binding import Labelled
from xgraph.formats.composites import quotient
from xgraph.formats.foreign import relabelled, require
from xgraph.ir import dtypes
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import DType
from xgraph.ir.node import Ints
from xgraph.ir.quant import Quant
from xgraph.ops import transcendental
from xgraph.ops.method import check_choice
from xgraph.value import Value


def typed(x: Value | float | Dim, dtype: DType) -> Value:
    """A number becomes an integer as in C: it loses its fraction, and wraps around."""
    if isinstance(x, int | float) and dtype in dtypes.INTEGERS and math.isfinite(x):
        return Value.lift(int(x)).astype(dtype)
    if isinstance(x, int | float) and dtype == dtypes.BOOL:
        return Value.lift(bool(x))
    return Value.lift(x, dtype).astype(dtype)


def _common(*operands: Value | float | Dim) -> DType:
    """PyTorch's promotion: the highest kind wins, and within it tensors with axes come first."""

    def rank(operand: Value | float | Dim) -> tuple[int, int, int]:
        x = Value.lift(operand)
        kind = 2 if x.dtype in dtypes.FLOATS else int(x.dtype != dtypes.BOOL)
        return kind, isinstance(operand, Value) + bool(x.ndim), x.dtype.itemsize

    top = max(map(rank, operands))
    first, *others = {Value.lift(x).dtype for x in operands if rank(x) == top}
    return dtypes.WIDE[first] if others else first  # As for int8 with uint8.


def _numeric(dtype: DType) -> DType:
    """Arithmetic on bools is that on 0 and 1."""
    return dtypes.INT32 if dtype == dtypes.BOOL else dtype


def _unary(name: str, op: str) -> None:
    @rule(name)
    def unary(x: Value, *, dtype: DType) -> Value:
        return getattr(x.astype(dtype), op)()


def _rounding(name: str, op: str) -> None:
    @rule(name)
    def rounding(x: Value) -> Value:
        return getattr(x, op)() if x.dtype in dtypes.FLOATS else x


def _binary(name: str, op: str) -> None:
    @rule(name)
    def binary(x: Value | float | Dim, y: Value | float | Dim, *, dtype: DType) -> Value:
        x, y = (typed(operand, dtype).astype(_numeric(dtype)) for operand in (x, y))
        return getattr(x, op)(y)


def _comparison(name: str, op: str) -> None:
    @rule(name)
    def comparison(x: Declared, y: Declared | float | Dim) -> Value:
        """Narrow floats round first, or they could differ from a number that they equal."""
        dtype = _common(x, y)
        return getattr(typed(x, dtype), op)(typed(y, dtype))


def _reduction(name: str, op: str) -> None:
    @rule(name)
    def whole(x: Value, _dtype: Unused = None, *, dtype: DType) -> Value:
        return getattr(x.astype(dtype), op)()

    @rule(name)
    @scalar_as_vector
    def along_axes(
        x: Value, axes: Ints | int | None, keepdims: bool, _dtype: Unused = None, *, dtype: DType
    ) -> Value:
        x = x.astype(dtype).astype(_numeric(dtype))
        return getattr(x, op)(None if axes == () else axes, keepdims=keepdims)


def _primitive_reduction(name: str, op: str) -> None:
    @rule(f"prims.{name}")
    def reduction(x: Value, axes: Ints, _dtype: Unused, *, dtype: DType) -> Value:
        return getattr(x.astype(dtype).astype(_numeric(dtype)), op)(axes)


def _truth(name: str, op: str) -> None:
    @rule(name)
    @scalar_as_vector
    def truth(x: Value, axes: Ints | int | None = None, keepdims: bool = False) -> Value:
        """Unlike for the other reductions, an empty list means no axis."""
        return getattr(x, op)(axes, keepdims=keepdims)


def _position(name: str, op: str) -> None:
    @rule(name)
    @scalar_as_vector
    def position(x: Value, axis: int | None, keepdims: bool) -> Value:
        return getattr(x, op)(axis, keepdims=keepdims)


def _extreme(name: str, op: str) -> None:
    @rule(name)
    @scalar_as_vector
    def extreme(x: Value, axis: int | None = None, keepdims: bool = False) -> Values:
        x = x.astype(_numeric(x.dtype))
        return tuple(getattr(x, each)(axis, keepdims=keepdims) for each in (op, f"arg{op}"))


def _size_arithmetic(name: str, op: str) -> None:
    @rule(f"executorch_prim.{name}", f"operator.{name}")
    def size_arithmetic(a: Dim, b: Dim) -> Dim:
        require(b != 0 or op not in ("floordiv", "mod"), "a size is divided by zero")
        result = getattr(operator, op)(a, b)
        require(not isinstance(result, int) or abs(result) < 1 << 63, "a size overflows 64 bits")
        return result


# Each word is PyTorch's name and, if it differs, ours.
_FAMILIES: dict[Callable[[str, str], Any], str] = {
    _unary: "abs neg:negative sign sqrt rsqrt exp log sin cos tanh erf sigmoid"
    " silu relu hardsigmoid hardswish reciprocal bitwise_not logical_not",
    _rounding: "floor ceil round",
    _binary: "mul:multiply pow minimum maximum remainder fmod floor_divide atan2 bitwise_and"
    " copysign bitwise_or bitwise_xor logical_and logical_or logical_xor"
    " max:maximum min:minimum bitwise_left_shift:left_shift bitwise_right_shift:right_shift",
    _comparison: "eq:equal ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal",
    _reduction: "sum prod mean amax:max amin:min",
    _primitive_reduction: "sum prod",
    _truth: "any all",
    _extreme: "max min",
    _position: "argmax argmin",
    _size_arithmetic: "add sub mul floordiv mod",
}
for _define, _words in _FAMILIES.items():
    for _word in _words.split():
        _define(_word.split(":")[0], _word.split(":")[-1])


def scaled(x: Value, factor: Value | float) -> Value:
    return x if not isinstance(factor, Value) and factor == 1 else x * typed(factor, x.dtype)


@rule("add")
def _add(
    x: Value | float | Dim, y: Value | float | Dim, alpha: Value | float = 1, *, dtype: DType
) -> Value:
    return typed(x, _numeric(dtype)) + scaled(typed(y, _numeric(dtype)), alpha)


@rule("sub")
def _sub(
    x: Value | float | Dim, y: Value | float | Dim, alpha: Value | float = 1, *, dtype: DType
) -> Value:
    return typed(x, dtype) - scaled(typed(y, dtype), alpha)


@rule("rsub")
def _rsub(x: Value, y: Value | float | Dim, alpha: Value | float = 1, *, dtype: DType) -> Value:
    return _sub(typed(y, dtype), x, alpha, dtype=dtype)


@rule("div")
def _div(
    x: Value | float | Dim, y: Value | float | Dim, rounding: str | None = None, *, dtype: DType
) -> Value:
    x, y = typed(x, dtype), typed(y, dtype)
    if rounding is None:
        return x / y
    check_choice(rounding, ("floor", "trunc"), "the rounding mode")
    if rounding == "floor":
        return x // y
    ratio = quotient(x, y)
    return _trunc(ratio)


@rule("prims.div")
def _quotient(x: Value | float | Dim, y: Value | float | Dim, *, dtype: DType) -> Value:
    return quotient(typed(x, dtype), typed(y, dtype))


@rule("prims.var")
def _variance_over(x: Value, axes: Ints, correction: float | None, _dtype: Unused) -> Value:
    return _variance(x, axes, correction, False)


@rule("var")
def _whole_variance(x: Value, unbiased: bool) -> Value:
    return _variance(x, None, unbiased, False)


@rule("var")
@scalar_as_vector
def _variance(x: Value, axes: Ints | None, correction: float | None, keepdims: bool) -> Value:
    """One overload has the bool `unbiased` in place of the correction, and means the same."""
    return x.var(axes or None, ddof=1 if correction is None else correction, keepdims=keepdims)


def _transcendental(name: str, function: Callable[[Value], Value]) -> None:
    @rule(name)
    def unary(x: Value, *, dtype: DType) -> Value:
        return function(x.astype(dtype))


for _function in (
    *transcendental.FUNCTIONS,
    transcendental.log2,
    transcendental.log10,
    transcendental.exp2,
):
    _transcendental(_function.__name__, _function)
_transcendental("erfc", lambda x: 1 - x.erf())


@rule("round")
def _round_to(x: Value, decimals: int) -> Value:
    return x.round(decimals)


@rule("hypot")
def _hypot(x: Value, y: Value, *, dtype: DType) -> Value:
    return x.astype(dtype).hypot(y.astype(dtype))


@rule("signbit")
def _signbit(x: Value) -> Value:
    return Value.lift(1.0).copysign(x.astype(dtypes.FLOAT32)) < 0


def _ignoring_nan(name: str, op: str) -> None:
    @rule(name)
    def extreme(x: Value, y: Value, *, dtype: DType) -> Value:
        x, y = (operand.astype(dtype).astype(_numeric(dtype)) for operand in (x, y))
        return getattr(x.isnan().where(y, x), op)(y.isnan().where(x, y))


_ignoring_nan("fmax", "maximum")
_ignoring_nan("fmin", "minimum")


@rule("trunc")
def _trunc(x: Value) -> Value:
    return x.abs().floor().copysign(x) if x.dtype in dtypes.FLOATS else x


@rule("softplus")
def _softplus(x: Value, beta: float, threshold: float) -> Value:
    """From 17 on, float32 cannot tell the function from x."""
    smooth = scaled(scaled(x, beta).softplus(), 1 / beta if beta else math.inf)
    return smooth if threshold >= 17 else (scaled(x, beta) > threshold).where(x, smooth)


@rule("isnan")
def _isnan(x: Value) -> Value:
    return x.isnan()


@rule("isinf")
def _isinf(x: Value) -> Value:
    return x.isinf()


@rule("clamp", "hardtanh")
def clamp(
    x: Value, low: Value | float | Dim | None, high: Value | float | Dim | None, *, dtype: DType
) -> Value:
    """Where the bounds cross, the upper one wins."""
    x = x.astype(dtype).astype(_numeric(dtype))
    if (
        dtype in dtypes.FLOATS
        and isinstance(low, float | int | None)
        and isinstance(high, float | int | None)
    ):
        first, last = -math.inf if low is None else low, math.inf if high is None else high
        if first <= last:
            return x.clip(first, last)
    for bound, limit in (low, Value.maximum), (high, Value.minimum):
        x = x if bound is None else limit(x, typed(bound, x.dtype))
    return x


@rule("leaky_relu")
def _leaky_relu(x: Value, slope: float) -> Value:
    return x.leaky_relu(slope)


@rule("elu")
def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale == 1:
        return scaled(x.elu(alpha), scale)
    require(input_scale > 0, "the input scale must be positive")
    return scaled((x > 0).where(x, (x * input_scale).elu(alpha)), scale)


@rule("gelu")
def _gelu(x: Value, approximate: str) -> Value:
    check_choice(approximate, ("none", "tanh"), "approximate")
    return x.gelu() if approximate == "none" else x.approx_gelu()


@rule("where")
def where(
    condition: Value, x: Value | float | Dim, y: Value | float | Dim, *, dtype: DType
) -> Value:
    return condition.astype(dtypes.BOOL).where(typed(x, dtype), typed(y, dtype))


@rule("masked_fill")
def _masked_fill(x: Value, mask: Value, fill: Value | float | Dim) -> Value:
    return where(mask, fill, x, dtype=x.dtype)


@rule("cumsum")
@scalar_as_vector
def _cumsum(x: Value, axis: int, _dtype: Unused, *, dtype: DType) -> Value:
    return x.astype(dtype).cumsum(axis)


@rule("cumprod")
@scalar_as_vector
def _cumprod(x: Value, axis: int, _dtype: Unused, *, dtype: DType) -> Value:
    return x.astype(dtype).cumprod(axis)


@rule("quantized_decomposed.quantize_per_tensor")
def _quantize(
    x: Value, scale: float, zero_point: int, low: int, high: int, _dtype: Unused, *, dtype: DType
) -> Value:
    quant = Quant(scale, zero_point)
    result = x.quantize(quant, dtype)
    if (low, high) == dtypes.integer_range(dtype):
        return result
    return result.clip((low - zero_point) * scale, (high - zero_point) * scale)


@rule("quantized_decomposed.dequantize_per_tensor")
def _dequantize(
    x: Labelled,
    scale: float,
    zero_point: int,
    _low: Unused,
    _high: Unused,
    _dtype: Unused,
    _out_dtype: Unused = None,
) -> Value:
    return relabelled(x, Quant(scale, zero_point)).dequantize()
