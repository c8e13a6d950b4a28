"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from xgraph.compiler.rewrite.fold import scalar
from xgraph.compiler.rewrite.sizes import numbers_in
from xgraph.formats.composites import quotient
from xgraph.formats.onnx.float64 import FLOAT64, Float64, is_float64
from xgraph.formats.onnx.operands import Operand, constant, labelled, lift, plain
from xgraph.formats.onnx.table import choose, rule
from xgraph.formats.onnx.tensors import graph_dtype, stored_dtype
from xgraph.ir import dtypes
from xgraph.ir.dtypes import FLOATS, DType
from xgraph.ops import transcendental
from xgraph.value import Value

_UNARY = {
    "Abs": "abs",
    "BitwiseNot": "bitwise_not",
    "Ceil": "ceil",
    "Cos": "cos",
    "Erf": "erf",
    "Exp": "exp",
    "Floor": "floor",
    "HardSwish": "hardswish",
    "IsNaN": "isnan",
    "Log": "log",
    "Neg": "negative",
    "Not": "logical_not",
    "Reciprocal": "reciprocal",
    "Relu": "relu",
    "Round": "rint",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
    "com.microsoft.Gelu": "gelu",
}
_BINARY = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Or": "logical_or",
    "PRelu": "prelu",
    "Sub": "subtract",
    "Xor": "logical_xor",
}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}


def _unary(name: str, function: Callable[[Value], Value]) -> None:
    @rule(name)
    def apply(x: Value) -> Value:
        return function(x)


def _binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @rule(name)
    def apply(x: Value, y: Value) -> Value:
        return function(x, y)


def _variadic(name: str, function: Callable[[Value, Value], Value]) -> None:
    @rule(name)
    def apply(first: Value, *others: Value) -> Value:
        return functools.reduce(function, others, first)


for _define, _methods in (_unary, _UNARY), (_binary, _BINARY), (_variadic, _VARIADIC):
    for _name, _method in _methods.items():
        _define(_name, getattr(Value, _method))
_binary("Div", quotient)


@rule("Mean")
def mean(first: Value, *others: Value) -> Value:
    return sum(others, first) / (1 + len(others))


@rule("Mod")
def modulo(x: Value, y: Value, *, fmod: bool) -> Value:
    return x.fmod(y) if fmod else x % y


@rule("Pow")
def power(x: Value, exponent: Operand) -> Value:
    y = plain(_cast(exponent, dtypes.FLOAT32, False) if is_float64(exponent) else exponent)
    held = y.dtype == x.dtype or (
        y.data is not None and dtypes.exactly(y.data, x.dtype) is not None
    )
    if not held and (x.dtype in FLOATS or y.dtype in FLOATS):
        return x.astype(dtypes.FLOAT32).power(y.astype(dtypes.FLOAT32)).astype(x.dtype)
    return x.power(y.astype(x.dtype))


@rule("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    return choose({"LEFT": x.left_shift, "RIGHT": x.right_shift}, direction, "direction")(y)


@rule("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return condition.where(x, y)


@rule("IsInf")
def is_inf(x: Value, *, detect_negative: bool, detect_positive: bool) -> Value:
    return (x == -math.inf) & detect_negative | (x == math.inf) & detect_positive


def _cast(x: Operand, dtype: DType, rounds: bool) -> Operand:
    """Constants may pass through dtypes that graphs lack, as float64 scalars often do."""
    if isinstance(x, Value | Float64) and dtype == x.dtype:
        return x
    # A size that a converter has sent through float16 is still needed as that size.
    is_size = isinstance(x, Value) and x.data is None and numbers_in(x) is not None
    dtype = dtypes.FLOAT32 if dtype in FLOATS and (is_size or not rounds) else dtype
    if isinstance(x, Float64):
        return x.astype(graph_dtype(dtype))
    foreign = isinstance(x, np.ndarray) or (
        dtype not in dtypes.ANY and labelled(x).data is not None
    )
    numeric = dtype in dtypes.ANY or (dtype.kind in "iuf" and dtype.isbuiltin == 1)
    if foreign and numeric and (array := constant(x)).dtype.kind not in "Oc":
        with np.errstate(all="ignore"):
            return lift(array.astype(dtype))
    return Float64.of(plain(x)) if dtype == FLOAT64 else plain(x).astype(graph_dtype(dtype))


@rule("Cast")
def cast(
    x: Operand, *, to: int, saturate: bool = True, round_mode: str = "up", rounds: bool
) -> Operand:
    """`saturate` and `round_mode` concern only 8-bit floats, which are refused."""
    return _cast(x, stored_dtype(to), rounds)


@rule("CastLike")
def cast_like(
    x: Operand, like: Operand, *, saturate: bool = True, round_mode: str = "up", rounds: bool
) -> Operand:
    typed = like if isinstance(like, np.ndarray | Float64) else labelled(like)
    return _cast(x, typed.dtype, rounds)


@rule("Clip")
def clip(
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float = -math.inf,
    max: float = math.inf,
) -> Value:
    """The bounds were attributes before opset 11."""
    first = min if low is None else scalar(low)
    last = max if high is None else scalar(high)
    if x.dtype in FLOATS and first is not None and last is not None and first <= last:
        return x.clip(first, last)
    if first != -math.inf:
        x = x.maximum(min if low is None else low)
    return x if last == math.inf else x.minimum(max if high is None else high)


@rule("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return x.leaky_relu(alpha)


@rule("Elu")
def elu(x: Value, *, alpha: float) -> Value:
    return x.elu(alpha)


@rule("Selu")
def selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return x.elu(alpha) * gamma


@rule("Celu")
def celu(x: Value, *, alpha: float) -> Value:
    return (x < 0).where(transcendental.expm1(x / alpha) * alpha, x)


@rule("Gelu")
def gelu(x: Value, *, approximate: str) -> Value:
    return choose({"none": x.gelu, "tanh": x.approx_gelu}, approximate, "approximate")()


@rule("com.microsoft.BiasGelu")
def bias_gelu(x: Value, bias: Value) -> Value:
    return (x + bias).gelu()


@rule("com.microsoft.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return (x if bias is None else x + bias).approx_gelu()


@rule("Swish")
def swish(x: Value, *, alpha: float) -> Value:
    return x.silu() if alpha == 1 else x * (x * alpha).sigmoid()


@rule("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)


@rule("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    usual = math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5
    return x.hardsigmoid() if usual else (x * alpha + beta).clip(0, 1)


@rule("Softsign")
def softsign(x: Value) -> Value:
    return x / (abs(x) + 1)


for _function in transcendental.FUNCTIONS:
    rule(_function.__name__.capitalize())(_function)
