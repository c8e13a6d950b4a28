"""Elementwise ops, casts and quantization."""

import numpy as np
from sketch import DTYPES, FLOATS, INTEGERS, NUMBERS, QUANTIZED

import xgraph as xg
from op_cases.table import TAILS, cases
from xgraph.ir.dtypes import BY_NAME, integer_range

WORDS, BITS = ["int32", "int64"], [*INTEGERS, "bool"]


def _each(names, dtypes):
    return dict.fromkeys(names.split(), dtypes)


UNARY = {
    **_each("abs negative sign square relu relu6", NUMBERS),
    **_each("sqrt rsqrt cbrt exp log sin cos tanh erf floor ceil rint reciprocal", FLOATS),
    **_each("sigmoid silu softplus gelu approx_gelu hardsigmoid hardswish leaky_relu elu", FLOATS),
    **_each("isnan isinf", FLOATS),
    **_each("count_leading_zeros popcount", WORDS),
    **_each("bitwise_not logical_not", BITS),
}
COMPARISONS = _each("equal not_equal less less_equal greater greater_equal", DTYPES)
BINARY = {
    **_each("add subtract multiply floor_divide remainder fmod power maximum minimum", NUMBERS),
    **_each("divide copysign arctan2 prelu scaled_elu", FLOATS),
    **_each("squared_difference", NUMBERS),
    **_each("bitwise_and bitwise_or bitwise_xor", BITS),
    **_each("logical_and logical_or logical_xor", ["bool", "float32"]),
    **_each("left_shift right_shift", INTEGERS),
    **_each("shift_right_logical", WORDS),
    **COMPARISONS,
}
POSITIVE = ("sqrt", "rsqrt", "log", "power", "reciprocal")


def _rows(table):
    return [(op, dtype) for op, dtypes in table.items() for dtype in dtypes]


def _span(op, dtype):
    if op in COMPARISONS and dtype not in (*FLOATS, "bool"):
        return 0, 3
    return ((0.1, 4) if op in POSITIVE else (-7, 7)) if dtype in FLOATS else None


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        sizes = [0, 1e-20, 1e-3, 0.5, 1, 1.5, 2, 2.5, 3, 13.25, 87, 100, 1e4, 1e30, np.inf]
        with np.errstate(over="ignore"):
            return np.array([np.nan, *sizes, *(-np.array(sizes))]).astype(BY_NAME[dtype])
    low, high = integer_range(BY_NAME[dtype])
    sizes = [1, 2, 3, 7, 8, 31, 32, 33, 63, 64, 127, 2**24 + 1, 2**31, 2**32 + 5, 2**53 + 1]
    numbers = {low, low + 1, high - 1, high, 0, *sizes, *(-size for size in sizes)}
    return np.array(sorted(n for n in numbers if low <= n <= high), dtype)


@cases(*_rows(UNARY))
def unary(t, op, dtype):
    return getattr(t.input((3, 347), dtype, _span(op, dtype)), op)()


@cases(*_rows(UNARY), pointwise=True)
def unary_edges(t, op, dtype):
    x = edge_values(dtype)
    if op in ("sin", "cos"):
        x = x[~np.isfinite(x) | (abs(x) < 6e4)]
    if op in ("silu", "gelu", "approx_gelu", "hardswish"):
        x = x[x != -np.inf]  # The formula gives NaN and the limit is 0: either will do.
    return getattr(t.feed(x), op)()


@cases(*_rows(BINARY))
def binary(t, op, dtype):
    x = t.input((3, 347), dtype, _span(op, dtype))
    if "shift" in op or (op == "power" and dtype not in FLOATS):
        return getattr(x, op)(t.input((3, 347), dtype, (0, 7)))
    return getattr(x, op)(t.input((3, 347), dtype, _span(op if op != "power" else "", dtype)))


@cases(*_rows(BINARY), pointwise=True)
def binary_edges(t, op, dtype):
    values = edge_values(dtype)
    if op == "floor_divide" and dtype in FLOATS:
        values = values[
            ~np.isfinite(values) | (values == 0) | ((abs(values) > 0.1) & (abs(values) < 6e4))
        ]
    x, y = np.meshgrid(values, values)
    return getattr(t.feed(x), op)(t.feed(y))


@cases(exponent=[-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 2.5], pointwise=True)
def constant_power(t, exponent):
    return t.feed(np.array([np.nan, -3, -1, -0.25, 0, 0.25, 1, 3, 1e4], "f")) ** exponent


@cases(dtype=["float32", "float16", "int8", "int64", "qint8"])
def binary_tails(t, dtype):
    return [t.input(n, dtype).add(t.input(n, dtype), quant=t.quant(dtype)) for n in TAILS]


@cases()
def row_tails(t):
    return [(t.input((3, n)) * t.data(n) + t.input((3, 1))).tanh() for n in TAILS]


@cases(
    ((), ()),
    ((5,), ()),
    ((), (2, 3)),
    ((1, 2, 1), (2, 2, 2)),
    ((2, 2, 2), (1, 2, 1)),
    ((37, 1), (1, 41)),
    ((2, 9, 11, 3), (3,)),
    ((2, 9, 11, 35), (2, 1, 1, 35)),
    ((2, 1, 5, 1, 3, 1, 2, 1), (1, 3, 1, 2, 1, 4, 1, 5)),
    ((0, 3), (3,)),
    ((4, 0), (4, 1)),
    ((301, 1021), (1021,)),
    ((300_007,), (300_007,)),
    dtype=["float32", "bfloat16", "int64", "quint8"],
)
def broadcasting(t, left, right, dtype):
    return t.input(left, dtype).subtract(t.input(right, dtype), quant=t.quant(dtype))


@cases(shape=[(7, 3), (50, 19), (3, 5, 83), (2, 2500)])
def pairs_of_ops(t, shape):
    a, b, c, d = t.input(shape), t.input(shape[-1]), t.input(shape), t.input((*shape[:-1], 1))
    sums = a * b + c, d + c * 2, a * c - d, b - a * d, a * 3 - c * b, a * 5 + c * d
    return [*sums, (a - 1) * c, (c - b).square(), (a + d).relu()]


@cases(shape=[(1, 301, 257), (1, 70_001, 1), (3, 40, 19), (21, 50, 1)])
def sums_of_simple_terms(t, shape):
    x, center = t.input(shape), t.input((shape[0], 1, shape[2]))
    terms = x - center, (center - x).square(), x.square(), (x - t.input(shape)).square()
    return [values.mean(1) for values in terms] + [x.max(1), x.astype("int32").sum(1)]


@cases(dtype=NUMBERS)
def constant_operands(t, dtype):
    x = t.input((5, 19), dtype)
    return [x + 3, 3 - x, x * t.data(19, dtype), t.data((5, 1), dtype) - x, x.clip(1, 5), x < 2]


@cases()
def wide_integer_constants(t):
    x = t.input(9, "int64")
    return [x + (2**53 + 1), x * -(2**40), x.astype("int32") + (2**24 + 1), x.clip(-(2**62), 5)]


@cases(dtype=DTYPES + QUANTIZED)
def where(t, dtype):
    x, y, quant = t.input((4, 1, 35), dtype), t.input((3, 35), dtype), t.quant(dtype)
    return [t.input(shape, "bool").where(x, y, quant=quant) for shape in [(4, 3, 35), (3, 1), ()]]


@cases(source=DTYPES, target=DTYPES, pointwise=True)
def cast(t, source, target):
    x = np.concatenate(
        [edge_values(source), t.data(70, source, (0, 1) if source == "bool" else (0, 120))]
    )
    return t.feed(x).astype(target)


@cases(dtype=["float16", "bfloat16", "int8", "int32", "bool"], pointwise=True)
def cast_there_and_back(t, dtype):
    return (t.input(131, span=(-200, 200)).astype(dtype).astype("float32") * 3).abs()


@cases(source=["float32", "int32", "int64"], through=DTYPES, pointwise=True)
def cast_twice(t, source, through):
    span = (-1000, 1000)
    return [t.input(35, source, span).astype(through).astype(dtype) for dtype in DTYPES]


@cases(dtype=["int8", "uint8", "float16", "bfloat16"], pointwise=True)
def narrow_result_widened(t, dtype):
    x = t.input((3, 35), dtype)
    wide = "float32" if dtype in FLOATS else "int32"
    return [(x * x).astype(wide), (x * x).max(1), (x + x.flip()).astype(wide).cumsum(1)]


@cases(dtype=QUANTIZED, source=FLOATS + QUANTIZED)
def quantize(t, dtype, source):
    return t.input((5, 67), source).quantize(t.quant(dtype), dtype[1:])


@cases(dtype=QUANTIZED)
def quantize_edges(t, dtype):
    return t.feed(edge_values("float32")).quantize(t.quant(dtype), dtype[1:])


@cases(dtype=QUANTIZED)
def dequantize(t, dtype):
    return [t.input(shape, dtype).dequantize() for shape in [(5, 67), (), (0,)]]


@cases(scheme=["s8", "s8_asym", "u8", "s8_w4", "f32_w4b32", "f32_w4b16_asym"], rows=[5, 700])
def dequantize_weights(t, scheme, rows):
    return t.weights((rows, 100), scheme).dequantize() + t.input(100)


@cases(axis=[0, 1, 2], dtype=["int8", "uint8"])
def per_channel_activations(t, axis, dtype):
    shape = (3, 5, 19)
    quant = xg.Quant(
        t.data(shape[axis], span=(0.01, 0.1)), t.data(shape[axis], "int32", (0, 99)), axis
    )
    return [t.input(shape).quantize(quant, dtype), t.feed(t.data(shape, dtype), quant).dequantize()]


@cases(
    op=[
        "abs",
        "negative",
        "square",
        "exp",
        "tanh",
        "sigmoid",
        "silu",
        "gelu",
        "hardswish",
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "sqrt",
    ],
    dtype=QUANTIZED,
)
def quantized_unary(t, op, dtype):
    return getattr(t.input((3, 347), dtype), op)(quant=t.quant(dtype))


@cases(
    op=[
        "add",
        "subtract",
        "multiply",
        "divide",
        "maximum",
        "minimum",
        "prelu",
        "squared_difference",
    ],
    dtype=QUANTIZED,
)
def quantized_binary(t, op, dtype):
    x = t.input((3, 347), dtype)
    others = t.input((3, 347), dtype), t.input(347, "qint8"), t.input((3, 1)), 0.75
    return [getattr(x, op)(y, quant=t.quant(dtype)) for y in others]


@cases(dtype=QUANTIZED)
def quantized_comparison(t, dtype):
    x = t.input(131, dtype)
    return [x > 0.3, x <= t.input(131, dtype), x.relu(), x.clip(-0.5, 0.7)]


@cases(start=[0, -5, 2**40], count=[0, 1, 70, 70_000], step=[1, -3])
def arange(t, start, count, step):
    return t.builder.arange(start, start + count * step, step) + t.input((), "int64")
