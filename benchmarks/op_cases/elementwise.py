"""Ops that compute each element from the same element of their inputs."""

from collections.abc import Iterator
from operator import methodcaller

import numpy as np

import xgraph as xg
from benchmarks.case import Case, integers, normal
from benchmarks.peer_files import Node

SIZES = {"small": (1, 7, 9, 19), "large": (1, 101, 103, 67)}

_ONE, _SLOPE = np.float32([1, 0.01])

# By the name of xgraph's method: the op in TFLite and ncnn. A string takes every input.
_UNARY = {
    "abs": ("ABS", "UnaryOp 0=0"),
    "negative": ("NEG", "UnaryOp 0=1"),
    "floor": ("FLOOR", "UnaryOp 0=2"),
    "ceil": ("CEIL", "UnaryOp 0=3"),
    "round": ("ROUND", "UnaryOp 0=18"),
    "sign": ("SIGN", None),
    "square": ("SQUARE", "UnaryOp 0=4"),
    "exp": ("EXP", "UnaryOp 0=7"),
    "sin": ("SIN", "UnaryOp 0=9"),
    "cos": ("COS", "UnaryOp 0=10"),
    "tanh": ("TANH", "TanH"),
    "erf": (None, "Erf"),
    "sigmoid": ("LOGISTIC", "Sigmoid"),
    "silu": ([Node("LOGISTIC", 0), Node("MUL:Mul", 0, -1)], "Swish"),
    "gelu": ("GELU:Gelu", "GELU"),
    "approx_gelu": (Node("GELU:Gelu", 0, approximate=True), "GELU 0=1"),
    "relu": ("RELU", "ReLU"),
    "relu6": ("RELU6", "Clip 0=0.0 1=6.0"),
    "leaky_relu": (Node("LEAKY_RELU:LeakyRelu", 0, alpha=_SLOPE), "ReLU 0=0.01"),
    "elu": ("ELU", "ELU 0=1.0"),
    "hardswish": ("HARD_SWISH", f"HardSwish 0={1 / 6:.8f} 1=0.5"),
    "hardsigmoid": (None, f"HardSigmoid 0={1 / 6:.8f} 1=0.5"),
    "softplus": (None, "Softplus"),
    "isnan": (None, None),
    "isinf": (None, None),
}
_UNARY_POSITIVE = {
    "sqrt": ("SQRT", "UnaryOp 0=5"),
    "rsqrt": ("RSQRT", "UnaryOp 0=6"),
    "cbrt": (Node("POW", 0, _ONE / 3), None),
    "log": ("LOG", "UnaryOp 0=8"),
    "reciprocal": (Node("DIV:Div", _ONE, 0), "UnaryOp 0=15"),
}
_BINARY = {
    "add": ("ADD:Add", "BinaryOp 0=0"),
    "subtract": ("SUB:Sub", "BinaryOp 0=1"),
    "multiply": ("MUL:Mul", "BinaryOp 0=2"),
    "maximum": ("MAXIMUM", "BinaryOp 0=4"),
    "minimum": ("MINIMUM", "BinaryOp 0=5"),
    "squared_difference": ("SQUARED_DIFFERENCE", None),
    "arctan2": ("ATAN2", "BinaryOp 0=10"),
    "copysign": (None, None),
    "equal": ("EQUAL", None),
    "not_equal": ("NOT_EQUAL", None),
    "less": ("LESS", None),
    "less_equal": ("LESS_EQUAL", None),
    "greater": ("GREATER", None),
    "greater_equal": ("GREATER_EQUAL", None),
}
_BINARY_POSITIVE = {
    "divide": ("DIV:Div", "BinaryOp 0=3"),
    "power": ("POW", "BinaryOp 0=6"),
    "fmod": (None, None),
    "remainder": ("FLOOR_MOD", None),
    "floor_divide": ("FLOOR_DIV", None),
}
_UNARY_BOOL = {
    "logical_not": ("LOGICAL_NOT", None),
}
_BINARY_BOOL = {
    "logical_and": ("LOGICAL_AND", None),
    "logical_or": ("LOGICAL_OR", None),
    "logical_xor": ("NOT_EQUAL", None),
}
_UNARY_INTEGER = {
    "bitwise_not": (None, None),
    "popcount": (None, None),
    "count_leading_zeros": (None, None),
}
_BINARY_INTEGER = {
    "bitwise_and": (None, None),
    "bitwise_or": (None, None),
    "bitwise_xor": ("BITWISE_XOR", None),
    "left_shift": (None, None),
    "right_shift": ("RIGHT_SHIFT", None),
    "shift_right_logical": (None, None),
}

_ONNX = {
    "isinf": Node("IsInf", 0),
    "cbrt": Node("Pow", 0, _ONE / 3),
    "floor_divide": [Node("Div", 0, 1), Node("Floor", -1)],
    **dict.fromkeys(["arctan2", "copysign", "remainder", "popcount", "count_leading_zeros"], False),
    **dict.fromkeys(["left_shift", "right_shift", "shift_right_logical"], False),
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
        for name, (tflite, ncnn) in table.items():
            node = Node(tflite, *range(len(inputs))) if isinstance(tflite, str) else tflite
            build, onnx = getattr(xg.Value, name), _ONNX.get(name, True)
            yield Case(name, inputs, build, node, ncnn and Node(ncnn), onnx=onnx, images=True)

    x, channels = floats[0], shape[-1]
    slopes = normal(channels)
    yield Case(
        "prelu",
        [x],
        methodcaller("prelu", slopes),
        Node("PRELU", 0, slopes),
        Node(f"PReLU 0={channels}", slopes),
        images=True,
    )
    yield Case(
        "multiply by channel",
        [x, normal(1, 1, 1, channels)],
        xg.Value.multiply,
        Node("MUL:Mul", 0, 1),
        Node("BinaryOp 0=2"),
        images=True,
    )
    yield Case("where", [bools[1], *floats], xg.Value.where, Node("SELECT_V2", 0, 1, 2))
    yield Case(
        "astype",
        [x * 100],
        methodcaller("astype", np.int32),
        Node("CAST", 0),
        onnx=Node("Cast", 0, to=6),
    )  # Its int32.
    yield Case("quantize", [x], methodcaller("quantize", xg.Quant(1 / 32)))
