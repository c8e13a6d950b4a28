"""Ops that compute each element on its own, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Generic

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import ANY, BOOL, FLOATS, INTEGERS, NUMBERS, Array, DType
from xgraph.ir.node import Node, Op, Quantized, Typed
from xgraph.ir.quant import Quant
from xgraph.ops.method import Operand, P, common_dtype, method, partial_method

if TYPE_CHECKING:
    import numpy.typing as npt

    from xgraph.value import Value

BITS = INTEGERS | {BOOL}
WORDS = frozenset({dtypes.INT32, dtypes.INT64})


def _broadcast(x: Node, y: Node) -> dims.Shape:
    if x.dims == y.dims or not y.dims:
        return x.dims
    try:
        return dims.broadcast_shapes(x.dims, y.dims)
    except Error as error:
        raise Error(f"{error}; reshape so that sizes, from the last axis, match or are 1") from None


class _Family(Generic[P]):
    """Defines, in one line each, core ops that share a signature."""

    def __init__(self, call: Callable[Concatenate[Op, Value, P], Value]) -> None:
        self.call = call

    def __call__(
        self,
        name: str,
        reference: Callable[..., Any],
        allowed: frozenset[DType],
        doc: str,
        result: DType | None = None,
    ) -> method[P, Value]:
        def unary_rule(x: Node) -> Typed:
            dtype = common_dtype(allowed, x)
            return x.dims, dtype if result is None else result

        def binary_rule(x: Node, y: Node) -> Typed:
            dtype = common_dtype(allowed, x, y)
            return _broadcast(x, y), dtype if result is None else result

        op = Op(name, unary_rule if self is unary else binary_rule, reference, elementwise=True)
        return partial_method(self.call, op, name, doc)


@_Family
def unary(op: Op, x: Value, *, quant: Quant | None = None) -> Value:
    return x.apply(op, x, quant=quant)


@_Family
def binary(op: Op, x: Value, y: Operand, *, quant: Quant | None = None) -> Value:
    return x.apply(op, x, x.operand(y), quant=quant)


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _gelu(x: Array) -> Array:
    return 0.5 * x * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2))


def _approx_gelu(x: Array) -> Array:
    return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _hard_sigmoid(x: Array) -> Array:
    return np.clip(x / 6 + 0.5, 0, 1)


def _unsigned(x: Array) -> Array:
    return x.astype(f"u{x.itemsize}")


def _count_leading_zeros(x: Array) -> Array:
    bits = _unsigned(x)
    return np.sum([bits >> shift == 0 for shift in range(8 * x.itemsize)], axis=0)


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return np.power(x, y)
    # NumPy refuses negative integer exponents; the quotient truncates, as in C.
    whole = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (x != 1) & (x != -1), 0, whole)


def cast_array(x: Array, *, dtype: str) -> Array:
    target = dtypes.BY_NAME[dtype]
    if x.dtype.kind != "f" or target not in INTEGERS:
        return x.astype(target)
    low, high = dtypes.integer_range(target)
    inside = np.where((x > low) & (x < high), x, 0).astype(target)
    return np.where(x >= high, target.type(high), np.where(x <= low, target.type(low), inside))


def _cast_rule(x: Node, *, dtype: str) -> Typed:
    if x.quant:
        raise Error("the operand is quantized; call dequantize() first")
    if dtypes.BY_NAME.get(dtype) not in ANY:
        raise Error(f"cannot cast to {dtype!r:.40}")
    return x.dims, dtypes.BY_NAME[dtype]


def _clamp_rule(x: Node, *, min: float, max: float) -> Typed:
    if not min <= max:
        raise Error(f"min {min} must not exceed max {max}")
    return x.dims, common_dtype(FLOATS, x)


def _where_rule(condition: Node, x: Node, y: Node) -> Typed:
    if condition.dtype != BOOL:
        raise Error(f"the condition must be bool, not {condition.dtype}; compare it, as in c != 0")
    return dims.broadcast_shapes(condition.dims, _broadcast(x, y)), common_dtype(ANY, x, y)


def _is_number(operand: Any) -> bool:
    return isinstance(operand, int | float) or (
        isinstance(operand, np.ndarray | np.generic) and not operand.ndim
    )


def _op(name: str, rule: Any, reference: Any, quantized: Quantized = "real") -> Op:
    return Op(name, rule, reference, quantized, elementwise=True)


CAST = _op("cast", _cast_rule, cast_array)
CLAMP = _op("clamp", _clamp_rule, lambda x, *, min, max: np.clip(x, min, max), "keeps")
WHERE = _op("where", _where_rule, np.where)


class ElementwiseOps:
    __slots__ = ()

    abs = unary("abs", np.abs, NUMBERS, "Absolute value.")
    negative = negate = unary("negative", np.negative, NUMBERS, "-x.")
    sign = unary("sign", np.sign, NUMBERS, "-1, 0 or 1.")
    square = unary("square", np.square, NUMBERS, "x * x.")
    sqrt = unary("sqrt", np.sqrt, FLOATS, "Square root.")
    rsqrt = reciprocal_square_root = unary("rsqrt", lambda x: 1 / np.sqrt(x), FLOATS, "1/sqrt(x).")
    cbrt = unary("cbrt", np.cbrt, FLOATS, "Cube root.")
    exp = unary("exp", np.exp, FLOATS, "e to the power x.")
    log = unary("log", np.log, FLOATS, "Natural logarithm.")
    sin = unary("sin", np.sin, FLOATS, "Sine.")
    cos = unary("cos", np.cos, FLOATS, "Cosine.")
    tanh = unary("tanh", np.tanh, FLOATS, "Hyperbolic tangent.")
    erf = unary("erf", _erf, FLOATS, "The error function.")
    floor = unary("floor", np.floor, FLOATS, "Rounds down.")
    ceil = unary("ceil", np.ceil, FLOATS, "Rounds up.")
    rint = unary("rint", np.rint, FLOATS, "Rounds to the nearest integer, ties to even.")
    sigmoid = unary("sigmoid", _sigmoid, FLOATS, "1 / (1 + exp(-x)).")
    silu = unary("silu", lambda x: x * _sigmoid(x), FLOATS, "x * sigmoid(x).")
    softplus = unary("softplus", lambda x: np.logaddexp(x, 0), FLOATS, "log(1 + exp(x)).")
    gelu = unary("gelu", _gelu, FLOATS, "GELU, in its exact form.")
    approx_gelu = approxgelu = unary("approx_gelu", _approx_gelu, FLOATS, "GELU, in its tanh form.")
    hardsigmoid = hard_sigmoid = unary(
        "hardsigmoid", _hard_sigmoid, FLOATS, "clip(x/6 + 1/2, 0, 1)."
    )
    hardswish = unary("hardswish", lambda x: x * _hard_sigmoid(x), FLOATS, "x * hardsigmoid(x).")
    bitwise_not = invert = unary("bitwise_not", np.invert, BITS, "Flips every bit, or a bool.")
    count_leading_zeros = unary(
        "count_leading_zeros", _count_leading_zeros, WORDS, "Leading zero bits."
    )
    popcount = unary(
        "popcount", lambda x: np.bitwise_count(_unsigned(x)), WORDS, "Counts set bits."
    )

    add = binary("add", np.add, NUMBERS, "x + y.")
    subtract = binary("subtract", np.subtract, NUMBERS, "x - y.")
    multiply = binary("multiply", np.multiply, NUMBERS, "x * y.")
    divide = binary("divide", np.divide, FLOATS, "x / y. For integers, use floor_divide.")
    floor_divide = binary("floor_divide", np.floor_divide, NUMBERS, "x // y.")
    remainder = mod = binary("remainder", np.remainder, NUMBERS, "x % y, with the sign of y.")
    fmod = modulus = binary("fmod", np.fmod, NUMBERS, "The remainder with the sign of x.")
    power = pow = binary("power", _power, NUMBERS, "x to the power y.")
    maximum = binary("maximum", np.maximum, NUMBERS, "The greater of the two, or NaN if either is.")
    minimum = binary("minimum", np.minimum, NUMBERS, "The lesser of the two, or NaN if either is.")
    copysign = binary("copysign", np.copysign, FLOATS, "x with the sign of y.")
    arctan2 = atan2 = binary("arctan2", np.arctan2, FLOATS, "The angle of the point (y, x).")
    prelu = binary(
        "prelu", lambda x, y: np.where(x < 0, x * y, x), FLOATS, "x * y where x < 0, else x."
    )
    scaled_elu = binary(
        "scaled_elu", lambda x, y: np.where(x < 0, np.expm1(x) * y, x), FLOATS, "ELU with alpha y."
    )
    bitwise_and = binary("bitwise_and", np.bitwise_and, BITS, "x & y.")
    bitwise_or = binary("bitwise_or", np.bitwise_or, BITS, "x | y.")
    bitwise_xor = binary("bitwise_xor", np.bitwise_xor, BITS, "x ^ y.")
    left_shift = shift_left = binary("left_shift", np.left_shift, INTEGERS, "x << y.")
    right_shift = shift_right_arithmetic = binary(
        "right_shift", np.right_shift, INTEGERS, "x >> y."
    )
    shift_right_logical = binary(
        "shift_right_logical", lambda x, y: _unsigned(x) >> _unsigned(y), WORDS, "Shifts zeros in."
    )
    equal = binary("equal", np.equal, ANY, "x == y.", BOOL)
    not_equal = binary("not_equal", np.not_equal, ANY, "x != y.", BOOL)
    less = binary("less", np.less, ANY, "x < y.", BOOL)
    less_equal = binary("less_equal", np.less_equal, ANY, "x <= y.", BOOL)
    greater = binary("greater", np.greater, ANY, "x > y.", BOOL)
    greater_equal = binary("greater_equal", np.greater_equal, ANY, "x >= y.", BOOL)

    @method
    def astype(x: Value, dtype: npt.DTypeLike) -> Value:
        """Converts. Floats become integers by truncating and saturating, and NaN becomes 0."""
        target = dtypes.as_dtype(dtype)
        return x if target == x.dtype and not x.quant else x.apply(CAST, x, dtype=target.name)

    cast = convert = astype

    @method
    def clip(
        x: Value,
        min: Operand | None = None,
        max: Operand | None = None,
        *,
        quant: Quant | None = None,
    ) -> Value:
        """Limits x to [min, max]; None leaves a side open. NaN stays NaN."""
        bounds = [-math.inf if min is None else min, math.inf if max is None else max]
        if x.real_dtype in FLOATS and all(map(_is_number, bounds)):
            low, high = dtypes.from_python(bounds, dtypes.FLOAT32).tolist()
            return x.apply(CLAMP, x, min=low, max=high, quant=quant)
        result = x.dequantize()
        for limit, bound, open_end in zip(
            (ElementwiseOps.maximum, ElementwiseOps.minimum),
            bounds,
            (-math.inf, math.inf),
            strict=True,
        ):
            if not (_is_number(bound) and bound == open_end):
                result = limit(result, result.operand(bound).dequantize())
        return result.quantized_like(x, quant or x.quant)

    clamp = clip

    @method
    def relu(x: Value, *, quant: Quant | None = None) -> Value:
        """max(x, 0)."""
        return x.clip(0, None, quant=quant)

    @method
    def relu6(x: Value, *, quant: Quant | None = None) -> Value:
        """clip(x, 0, 6)."""
        return x.clip(0, 6, quant=quant)

    @method
    def leaky_relu(x: Value, negative_slope: float = 0.01, *, quant: Quant | None = None) -> Value:
        """x * negative_slope where x < 0, else x."""
        return x.prelu(negative_slope, quant=quant)

    @method
    def elu(x: Value, alpha: float = 1.0, *, quant: Quant | None = None) -> Value:
        """alpha * (exp(x) - 1) where x < 0, else x."""
        return x.scaled_elu(alpha, quant=quant)

    @method
    def squared_difference(x: Value, y: Operand, *, quant: Quant | None = None) -> Value:
        """(x - y) squared."""
        other = x.operand(y)
        squared = (x.widened() - other.widened()).square()
        return squared.astype(common_dtype(NUMBERS, x, other)).quantized_like(x, quant)

    @method
    def reciprocal(x: Value, *, quant: Quant | None = None) -> Value:
        """1 / x."""
        return x.operand(1).divide(x, quant=quant)

    @method
    def isnan(x: Value) -> Value:
        """Whether each element is NaN."""
        return x.not_equal(x)

    @method
    def isinf(x: Value) -> Value:
        """Whether each element is infinite."""
        return x.dequantize().astype(np.float32).abs().equal(math.inf)

    @method
    def logical_not(x: Value) -> Value:
        """Whether each element is zero."""
        return ~x.dequantize().astype(BOOL)

    @method
    def logical_and(x: Value, y: Operand) -> Value:
        """Whether both are nonzero."""
        return x.astype(BOOL) & x.lift(y).astype(BOOL)

    @method
    def logical_or(x: Value, y: Operand) -> Value:
        """Whether either is nonzero."""
        return x.astype(BOOL) | x.lift(y).astype(BOOL)

    @method
    def logical_xor(x: Value, y: Operand) -> Value:
        """Whether just one is nonzero."""
        return x.astype(BOOL) ^ x.lift(y).astype(BOOL)

    @method
    def where(condition: Value, x: Operand, y: Operand, *, quant: Quant | None = None) -> Value:
        """x where the condition holds, else y."""
        return condition.apply(WHERE, condition, *condition.lift_together(x, y), quant=quant)
