"""Ops that compute each element from the same element of their inputs."""

from collections.abc import Iterator
from operator import methodcaller

import numpy as np

import xgraph as xg
from benchmarks.case import Case, integers, normal
from benchmarks.peer_files import Node

SIZES = {"small": (1, 7, 9, 19), "large": (1, 101, 103, 67)}

_ONE, _SIX, _SLOPE = np.float32([1, 6, 0.01])
_SCALE, _ZERO = np.float32(1 / 32), np.int8(0)

# By the name of xgraph's method: the op in ONNX, TFLite and ncnn. A string takes every input.
_UNARY = {
    "abs": ("Abs", "ABS", "UnaryOp 0=0"),
    "negative": ("Neg", "NEG", "UnaryOp 0=1"),
    "floor": ("Floor", "FLOOR", "UnaryOp 0=2"),
    "ceil": ("Ceil", "CEIL", "UnaryOp 0=3"),
    "round": ("Round", "ROUND", "UnaryOp 0=18"),
    "sign": ("Sign", "SIGN", None),
    "square": (Node("Mul", 0, 0), "SQUARE", "UnaryOp 0=4"),
    "exp": ("Exp", "EXP", "UnaryOp 0=7"),
    "sin": ("Sin", "SIN", "UnaryOp 0=9"),
    "cos": ("Cos", "COS", "UnaryOp 0=10"),
    "tanh": ("Tanh", "TANH", "TanH"),
    "erf": ("Erf", None, "Erf"),
    "sigmoid": ("Sigmoid", "LOGISTIC", "Sigmoid"),
    "silu": (
        [Node("Sigmoid", 0), Node("Mul", 0, -1)],
        [Node("LOGISTIC", 0), Node("MUL:Mul", 0, -1)],
        "Swish",
    ),
    "gelu": ("Gelu", "GELU:Gelu", "GELU"),
    "approx_gelu": (
        Node("Gelu", 0, approximate="tanh"),
        Node("GELU:Gelu", 0, approximate=True),
        "GELU 0=1",
    ),
    "relu": ("Relu", "RELU", "ReLU"),
    "relu6": (Node("Clip", 0, np.float32(0), _SIX), "RELU6", "Clip 0=0.0 1=6.0"),
    "leaky_relu": ("LeakyRelu", Node("LEAKY_RELU:LeakyRelu", 0, alpha=_SLOPE), "ReLU 0=0.01"),
    "elu": ("Elu", "ELU", "ELU 0=1.0"),
    "hardswish": ("HardSwish", "HARD_SWISH", f"HardSwish 0={1 / 6:.8f} 1=0.5"),
    "hardsigmoid": (Node("HardSigmoid", 0, alpha=1 / 6), None, f"HardSigmoid 0={1 / 6:.8f} 1=0.5"),
    "softplus": ("Softplus", None, "Softplus"),
    "isnan": ("IsNaN", None, None),
    "isinf": ("IsInf", None, None),
}
_UNARY_POSITIVE = {
    "sqrt": ("Sqrt", "SQRT", "UnaryOp 0=5"),
    "rsqrt": ([Node("Sqrt", 0), Node("Reciprocal", -1)], "RSQRT", "UnaryOp 0=6"),
    "cbrt": (Node("Pow", 0, _ONE / 3), Node("POW", 0, _ONE / 3), None),
    "log": ("Log", "LOG", "UnaryOp 0=8"),
    "reciprocal": ("Reciprocal", Node("DIV:Div", _ONE, 0), "UnaryOp 0=15"),
}
_BINARY = {
    "add": ("Add", "ADD:Add", "BinaryOp 0=0"),
    "subtract": ("Sub", "SUB:Sub", "BinaryOp 0=1"),
    "multiply": ("Mul", "MUL:Mul", "BinaryOp 0=2"),
    "maximum": ("Max", "MAXIMUM", "BinaryOp 0=4"),
    "minimum": ("Min", "MINIMUM", "BinaryOp 0=5"),
    "squared_difference": ([Node("Sub", 0, 1), Node("Mul", -1, -1)], "SQUARED_DIFFERENCE", None),
    "arctan2": (None, "ATAN2", "BinaryOp 0=10"),
    "copysign": (None, None, None),
    "equal": ("Equal", "EQUAL", None),
    "not_equal": ([Node("Equal", 0, 1), Node("Not", -1)], "NOT_EQUAL", None),
    "less": ("Less", "LESS", None),
    "less_equal": ("LessOrEqual", "LESS_EQUAL", None),
    "greater": ("Greater", "GREATER", None),
    "greater_equal": ("GreaterOrEqual", "GREATER_EQUAL", None),
}
_BINARY_POSITIVE = {
    "divide": ("Div", "DIV:Div", "BinaryOp 0=3"),
    "power": ("Pow", "POW", "BinaryOp 0=6"),
    "fmod": (Node("Mod", 0, 1, fmod=1), None, None),
    "remainder": (None, "FLOOR_MOD", None),
    "floor_divide": ([Node("Div", 0, 1), Node("Floor", -1)], "FLOOR_DIV", None),
}
_UNARY_BOOL = {"logical_not": ("Not", "LOGICAL_NOT", None)}
_BINARY_BOOL = {
    "logical_and": ("And", "LOGICAL_AND", None),
    "logical_or": ("Or", "LOGICAL_OR", None),
    "logical_xor": ("Xor", "NOT_EQUAL", None),
}
_UNARY_INTEGER = {
    "bitwise_not": ("BitwiseNot", None, None),
    "popcount": (None, None, None),
    "count_leading_zeros": (None, None, None),
}
_BINARY_INTEGER = {
    "bitwise_and": ("BitwiseAnd", None, None),
    "bitwise_or": ("BitwiseOr", None, None),
    "bitwise_xor": ("BitwiseXor", "BITWISE_XOR", None),
    "left_shift": (None, None, None),
    "right_shift": (None, "RIGHT_SHIFT", None),
    "shift_right_logical": (None, None, None),
}


def cases(*shape: int) -> Iterator[Case]:
    floats = [normal(*shape), normal(*shape)]
    positive = [np.abs(array) + np.float32(0.5) for array in floats]
    bools = [array > 0 for array in floats]
    whole = [integers(1 << 20, *shape), integers(10, *shape)]
    for table, inputs in (
        (_UNARY, floats[:1]),
        (_UNARY_POSITIVE, positive[:1]),
        (_BINARY, floats),
        (_BINARY_POSITIVE, positive),
        (_UNARY_BOOL, bools[:1]),
        (_BINARY_BOOL, bools),
        (_UNARY_INTEGER, whole[:1]),
        (_BINARY_INTEGER, whole),
    ):
        for name, (onnx, tflite, ncnn) in table.items():
            nodes = (
                Node(n, *range(len(inputs))) if isinstance(n, str) else n for n in (onnx, tflite)
            )
            build = getattr(xg.Value, name)
            yield Case(name, inputs, build, *nodes, ncnn and Node(ncnn), images=True)

    x, channels = floats[0], shape[-1]
    slopes = normal(channels)
    yield Case(
        "prelu",
        [x],
        methodcaller("prelu", slopes),
        Node("PRelu", 0, slopes[:, None, None]),
        Node("PRELU", 0, slopes),
        Node(f"PReLU 0={channels}", slopes),
        images=True,
    )
    yield Case(
        "multiply by channel",
        [x, normal(1, 1, 1, channels)],
        xg.Value.multiply,
        Node("Mul", 0, 1),
        Node("MUL:Mul", 0, 1),
        Node("BinaryOp 0=2"),
        images=True,
    )
    yield Case(
        "where",
        [bools[1], *floats],
        xg.Value.where,
        Node("Where", 0, 1, 2),
        Node("SELECT_V2", 0, 1, 2),
    )
    yield Case(
        "astype",
        [x * 100],
        methodcaller("astype", np.int32),
        Node("Cast", 0, to=6),  # ONNX's number for int32.
        Node("CAST", 0),
    )
    yield Case(
        "quantize",
        [x],
        methodcaller("quantize", xg.Quant(_SCALE)),
        Node("QuantizeLinear", 0, _SCALE, _ZERO),
    )
