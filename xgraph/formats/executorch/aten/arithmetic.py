"""Elementwise operators and reductions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from xgraph.formats.composites import quotient
from xgraph.formats.executorch.aten.table import Labelled, Unused, Values, rule
from xgraph.formats.foreign import relabelled, require
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import DType
from xgraph.ir.node import Ints
from xgraph.ir.quant import Quant
from xgraph.ops.method import axes_of, check_choice
from xgraph.value import Value


def typed(x: Value | float | Dim, dtype: DType) -> Value:
    return Value.lift(x, dtype).astype(dtype)


def _common(*operands: Value | float | Dim) -> DType:
    """PyTorch's promotion: the highest kind wins, and within it tensors with axes come first."""

    def rank(operand: Value | float | Dim) -> tuple[int, int, int]:
        x = Value.lift(operand)
        kind = 2 if x.dtype in dtypes.FLOATS else int(x.dtype != dtypes.BOOL)
        return kind, isinstance(operand, Value) + bool(x.ndim), x.dtype.itemsize

    return Value.lift(max(operands, key=rank)).dtype


def _unary(name: str, op: str) -> None:
    @rule(name)
    def unary(x: Value, *, dtype: DType) -> Value:
        return getattr(x.astype(dtype), op)()


def _binary(name: str, op: str) -> None:
    @rule(name)
    def binary(x: Value | float, y: Value | float | Dim, *, dtype: DType) -> Value:
        return getattr(typed(x, dtype), op)(typed(y, dtype))


def _comparison(name: str, op: str) -> None:
    @rule(name)
    def comparison(x: Value, y: Value | float | Dim) -> Value:
        dtype = _common(x, y)
        return getattr(typed(x, dtype), op)(typed(y, dtype))


def _reduction(name: str, op: str) -> None:
    @rule(name)
    def reduction(
        x: Value,
        axes: Ints | int | None = None,
        keepdims: bool = False,
        _dtype: Unused = None,
        *,
        dtype: DType,
    ) -> Value:
        result = getattr(x.astype(dtype), op)(None if axes == () else axes, keepdims=keepdims)
        return result.astype(dtype)


def _position(name: str, op: str) -> None:
    @rule(name)
    def position(x: Value, axis: int | None, keepdims: bool) -> Value:
        return getattr(x, op)(axis, keepdims=keepdims)


def _size_arithmetic(name: str, op: str) -> None:
    @rule(f"executorch_prim.{name}", f"operator.{name}")
    def size_arithmetic(a: Dim, b: Dim) -> Dim:
        require(b != 0 or op not in ("floordiv", "mod"), "a size is divided by zero")
        result = getattr(operator, op)(a, b)
        require(not isinstance(result, int) or abs(result) < 1 << 63, "a size overflows 64 bits")
        return result


# Each word is PyTorch's name and, if it differs, ours.
_FAMILIES: dict[Callable[[str, str], Any], str] = {
    _unary: "abs neg:negative sign sqrt rsqrt exp log sin cos tanh erf floor ceil round sigmoid"
    " silu relu hardsigmoid hardswish reciprocal bitwise_not logical_not",
    _binary: "mul:multiply pow minimum maximum remainder fmod floor_divide atan2 bitwise_and"
    " copysign bitwise_or bitwise_xor logical_and logical_or logical_xor",
    _comparison: "eq:equal ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal",
    _reduction: "sum prod mean amax:max amin:min any all",
    _position: "argmax argmin",
    _size_arithmetic: "add sub mul floordiv mod",
}
for _define, _words in _FAMILIES.items():
    for _word in _words.split():
        _define(_word.split(":")[0], _word.split(":")[-1])


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


@rule("add")
def _add(x: Value, y: Value | float | Dim, alpha: float = 1, *, dtype: DType) -> Value:
    return typed(x, dtype) + scaled(typed(y, dtype), alpha)


@rule("sub")
def _sub(x: Value, y: Value | float | Dim, alpha: float = 1, *, dtype: DType) -> Value:
    return typed(x, dtype) - scaled(typed(y, dtype), alpha)


@rule("rsub")
def _rsub(x: Value, y: Value | float | Dim, alpha: float = 1, *, dtype: DType) -> Value:
    return _sub(typed(y, dtype), x, alpha, dtype=dtype)


@rule("div")
def _div(x: Value, y: Value | float | Dim, rounding: str | None = None, *, dtype: DType) -> Value:
    x, y = typed(x, dtype), typed(y, dtype)
    if rounding is None:
        return x / y
    check_choice(rounding, ("floor", "trunc"), "the rounding mode")
    if rounding == "floor":
        return x // y
    ratio = quotient(x, y)
    return ratio if dtype in dtypes.INTEGERS else ratio.abs().floor().copysign(ratio)


def _extreme(name: str) -> None:
    @rule(name)
    def extreme(x: Value, axis: int | None = None, keepdims: bool = False) -> Values:
        return tuple(getattr(x, op)(axis, keepdims=keepdims) for op in (name, f"arg{name}"))


_extreme("max")
_extreme("min")


@rule("var")
def _variance(x: Value, axes: Ints | None, correction: float | None, keepdims: bool) -> Value:
    reduced = axes_of(axes or None, x.ndim)
    count = typed(dims.product(x.dims[axis] for axis in reduced), x.dtype)
    squares = (x - x.mean(reduced, keepdims=True)).sum_squared(reduced, keepdims=keepdims)
    return squares / (count - (1 if correction is None else correction)).maximum(0)


@rule("isnan")
def _isnan(x: Value) -> Value:
    return x.isnan()


@rule("isinf")
def _isinf(x: Value) -> Value:
    return x.isinf()


@rule("clamp", "hardtanh")
def clamp(x: Value, low: float | None, high: float | None, *, dtype: DType) -> Value:
    """Where the bounds cross, the upper one wins."""
    crossed = low is not None and high is not None and low > high
    return x.astype(dtype).clip(high if crossed else low, high)


@rule("leaky_relu")
def _leaky_relu(x: Value, slope: float) -> Value:
    return x.leaky_relu(slope)


@rule("elu")
def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    require(input_scale == 1, "an input scale other than 1 is not supported")
    return scaled(x.elu(alpha), scale)


@rule("gelu")
def _gelu(x: Value, approximate: str) -> Value:
    check_choice(approximate, ("none", "tanh"), "approximate")
    return x.gelu() if approximate == "none" else x.approx_gelu()


@rule("where")
def _where(condition: Value, x: Value | float, y: Value | float, *, dtype: DType) -> Value:
    return condition.astype(dtypes.BOOL).where(typed(x, dtype), typed(y, dtype))


@rule("masked_fill")
def _masked_fill(x: Value, mask: Value, fill: float) -> Value:
    return _where(mask, fill, x, dtype=x.dtype)


@rule("cumsum")
def _cumsum(x: Value, axis: int, _dtype: Unused, *, dtype: DType) -> Value:
    return x.astype(dtype).cumsum(axis).astype(dtype)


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
