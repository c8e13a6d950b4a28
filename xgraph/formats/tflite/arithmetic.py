"""Elementwise operators and reductions."""

from __future__ import annotations

import functools
import operator

import numpy as np

from xgraph.formats import composites
from xgraph.formats.empty_extremes import never_empty
from xgraph.formats.foreign import conformed, relabelled, require
from xgraph.formats.narrow_floats import converted
from xgraph.formats.tflite.table import ACTIVATIONS, RULES, Call, Rule, Translation, rule
from xgraph.ir import dtypes
from xgraph.ops.method import axis_of
from xgraph.value import Value


def _unary(op: str) -> Translation:
    return lambda c: getattr(c[0], op)(quant=c.quant(c[0]))


def _binary(op: str) -> Translation:
    return lambda c: getattr(c[0], op)(c[1], quant=c.quant(c[0]))


def _comparison(op: str) -> Translation:
    """Narrow floats are rounded first, or a result would differ from a constant that it equals."""
    return lambda c: getattr(c.declared(0), op)(c.declared(1))


def _clamp(low: float, high: float) -> Translation:
    return lambda c: c[0].clip(low, high, quant=c.quant(c[0]))


def _axes(c: Call) -> list[int]:
    """Those of a scalar are ignored."""
    return list({axis_of(axis, c[0].ndim) for axis in c.ints(1) if c[0].ndim})


def _reduction(op: str) -> Translation:
    return lambda c: getattr(c[0], op)(_axes(c), keepdims=c.options.keep_dims, quant=c.quant(c[0]))


def _extreme(op: str) -> Translation:
    def translate(c: Call) -> Value:
        """That of no elements is the opposite end of the type's range."""
        x, axes = c[0], _axes(c)
        limits = np.iinfo(x.dtype) if x.real_dtype in dtypes.INTEGERS else np.finfo(np.float32)
        x = never_empty(x, axes, limits.min if op == "max" else limits.max)
        return getattr(x, op)(axes, keepdims=c.options.keep_dims, quant=c.quant(x))

    return translate


def _truth(op: str) -> Translation:
    return lambda c: getattr(c[0], op)(_axes(c), keepdims=c.options.keep_dims)


# Operators whose name, in lower case, is ours too.
_UNARY = "ABS CEIL COS ELU EXP FLOOR LOG LOG_SOFTMAX ROUND RSQRT SIGN SIN SQRT SQUARE TANH"
_BINARY = "ATAN2 BITWISE_XOR MAXIMUM MINIMUM POW PRELU SQUARED_DIFFERENCE"
_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"

RULES |= {
    **{name: Rule(_unary(name.lower())) for name in _UNARY.split()},
    **{name: Rule(_binary(name.lower())) for name in _BINARY.split()},
    **{name: Rule(_comparison(name.lower())) for name in _COMPARISONS.split()},
    "RIGHT_SHIFT": Rule(lambda c: c[0] >> c[1].clip(0, 8 * c[0].dtype.itemsize - 1)),
    "NEG": Rule(_unary("negative")),
    "LOGISTIC": Rule(_unary("sigmoid")),
    "HARD_SWISH": Rule(_unary("hardswish")),
    "LOGICAL_NOT": Rule(_unary("bitwise_not")),
    "ADD": Rule(_binary("add"), "Add"),
    "SUB": Rule(_binary("subtract"), "Sub"),
    "MUL": Rule(_binary("multiply"), "Mul"),
    "FLOOR_DIV": Rule(_binary("floor_divide")),
    "FLOOR_MOD": Rule(_binary("remainder")),
    "LOGICAL_AND": Rule(_binary("bitwise_and")),
    "LOGICAL_OR": Rule(_binary("bitwise_or")),
    **{name: Rule(_clamp(*ACTIVATIONS[name])) for name in ("RELU", "RELU6", "RELU_N1_TO_1")},
    "RELU_0_TO_1": Rule(_clamp(0, 1)),
    "SUM": Rule(_reduction("sum"), "Reducer"),
    "REDUCE_PROD": Rule(_reduction("prod"), "Reducer"),
    "REDUCE_MAX": Rule(_extreme("max"), "Reducer"),
    "REDUCE_MIN": Rule(_extreme("min"), "Reducer"),
    "REDUCE_ANY": Rule(_truth("any"), "Reducer"),
    "REDUCE_ALL": Rule(_truth("all"), "Reducer"),
    "ARG_MAX": Rule(lambda c: c[0].argmax(c.number(1)), "ArgMax"),
    "ARG_MIN": Rule(lambda c: c[0].argmin(c.number(1)), "ArgMin"),
    "CAST": Rule(lambda c: converted(relabelled(c.declared(0), None), c.dtype)),
    "ADD_N": Rule(lambda c: functools.reduce(operator.add, c.operands())),
}


@rule("QUANTIZE")
@rule("DEQUANTIZE")
def _convert(c: Call) -> Value:
    require(c[0].real_dtype in dtypes.FLOATS, f"{c[0].signature} has no quantization parameters")
    quant = c.tensors.quant(c.outputs[0])
    return conformed(c[0], c.dtype, quant) if quant else c[0].dequantize()


@rule("DIV", "Div")
def _divide(c: Call) -> Value:
    x, y = c[0], c[1]
    return x.divide(y, quant=c.quant(x)) if x.quant else composites.quotient(x, y)


@rule("MEAN", "Reducer")
def _mean(c: Call) -> Value:
    if c[0].quant:
        return c[0].mean(_axes(c), keepdims=c.options.keep_dims, quant=c.quant(c[0]))
    return composites.mean(c[0], _axes(c), c.options.keep_dims)


@rule("GELU", "Gelu")
def _gelu(c: Call) -> Value:
    return (c[0].approx_gelu if c.options.approximate else c[0].gelu)(quant=c.quant(c[0]))


@rule("LEAKY_RELU", "LeakyRelu")
def _leaky_relu(c: Call) -> Value:
    return c[0].leaky_relu(c.options.alpha, quant=c.quant(c[0]))


@rule("SELECT_V2")
def _where(c: Call) -> Value:
    return c[0].where(c[1], c[2], quant=c.quant(c[1]))


@rule("SELECT")
def _select(c: Call) -> Value:
    """A vector of conditions chooses along the first axis."""
    condition = c[0].expand_dims(range(1, c[1].ndim)) if c[0].ndim == 1 else c[0]
    return condition.where(c[1], c[2], quant=c.quant(c[1]))


@rule("CUMSUM", "Cumsum")
def _cumsum(c: Call) -> Value:
    return composites.running(
        Value.cumsum, c[0], c.number(1), c.options.exclusive, c.options.reverse
    )
