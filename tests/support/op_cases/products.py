"""Matrix products, convolutions and attention."""

import numpy as np
from sketch import FLOATS, QUANTIZED, SCHEMES, UNBLOCKED, VIEWS

from op_cases.table import TAILS, cases

MAIN = ["f32", "s8"]
COMMON = [*MAIN, "f32_runtime", "bf16", "u8", "dyn_w8"]


@cases((1, 128, 40), (13, 71, 67), (70, 288, 130), scheme=SCHEMES)
@cases(
    (1, 1, 1),
    (0, 16, 16),
    (16, 0, 16),
    (4, 16, 0),
    (1, 2048, 1000),
    (2, 9001, 3),
    (3001, 3, 5),
    (7, 4099, 129),
    (131, 1100, 259),
    (523, 70, 1030),
    scheme=[*COMMON, "dyn_w4b32", "f32_w4b32"],
)
def fully_connected(t, rows, depth, columns, scheme):
    return t.dense(t.activations((rows, depth), scheme), columns, scheme)


@cases(axis=["rows", "depth", "columns"], scheme=[*COMMON, "dyn_w4b32"])
def fully_connected_tails(t, axis, scheme):
    sizes = [{"rows": 7, "depth": 19, "columns": 21, axis: n}.values() for n in TAILS]
    return [fully_connected(t, *size, scheme) for size in sizes]


@cases(depth=[1, 19, 32])
def one_short_row(t, depth):
    """As in a recurrent cell, with each count of vectors."""
    x, widths = t.input((1, depth)), [3, 8, 13, 24, 31, 48, 50, 70, 96, 100, 128, 150, 263]
    gates = [(t.dense(x, n, "f32") + t.input((1, n))).tanh() for n in widths]
    return [gate * t.input(gate.shape).sigmoid() + 1 for gate in gates]


@cases(shape=[(33,), (2, 3, 33), (2, 1, 3, 2, 33)], scheme=COMMON)
def fully_connected_without_bias(t, shape, scheme):
    return t.dense(t.activations(shape, scheme), 17, scheme, bias=False)


@cases(batch=[3, 40])
def fully_connected_with_time_first(t, batch):
    steps = t.input((batch, 7, 33)).swapaxes(0, 1)
    return t.dense(steps, 70) + t.input((7, 1, 70))


@cases(axes=[2, 3])
def dynamic_quantization_of_several_rows(t, axes):
    return t.dense(t.activations((3, 5, 33), "dyn_w8", axes), 17, "dyn_w8")


@cases(axes=[1, 2, 4])
def dynamic_quantization_of_pixels(t, axes):
    return t.conv(t.activations((2, 3, 5, 33), "dyn_w8", axes), 17, 1, "dyn_w8")


@cases()
def mixed_constant_and_runtime_parameters(t):
    x = t.input((5, 33))
    return [
        x.fully_connected(t.weights((17, 33)), t.input(17)),
        x.fully_connected(t.input((17, 33)), t.data(17)),
        t.builder.fully_connected(t.data((5, 33)), t.input((17, 33))),
        t.data((9, 5)) @ x,
        x @ x.T,
        x.fully_connected_sparse(t.data((17, 33))),
    ]


@cases(
    ((13, 71), (71, 67)),
    ((3, 13, 17), (3, 17, 19)),
    ((2, 3, 13, 17), (17, 19)),
    ((13, 17), (2, 17, 19)),
    ((2, 1, 5, 17), (1, 3, 17, 7)),
    ((17,), (2, 17, 19)),
    ((2, 0, 4), (2, 4, 3)),
    ((2, 16, 0), (2, 0, 16)),
    ((0, 3, 4), (0, 4, 3)),
    ((300, 1, 9), (300, 9, 1)),
    ((4, 130, 600), (4, 600, 70)),
    scheme=["f32", "f32_runtime", "f16", "s8", "s8_runtime", "u8", "dyn_w8"],
)
def matmul(t, left, right, scheme):
    y = t.weights(right, scheme, axis=len(right) - 1, fan_in=right[-2])
    x = t.activations(left, "f32" if len(left) == 1 and scheme == "dyn_w8" else scheme)
    return x.matmul(y, quant=t.result_quant(scheme) if x.quant else None)


@cases(dtype=FLOATS)
def matmul_of_vectors(t, dtype):
    return [t.input(shape, dtype) @ t.input(37, dtype) for shape in [37, (5, 37), (2, 5, 37)]]


@cases((37, 5), (4100, 70), (9, 1100), (130, 40))
def matrix_and_vector_that_change(t, rows, columns):
    x, batch = t.input((rows, columns)), t.input((2, rows, 19))
    row, column = t.input(rows), t.input(columns)
    return [x.T @ row + column, (x @ column).relu(), row @ batch, t.input((3, rows)) @ x]


SAME = {"padding": "same"}
WINDOWS = [
    (1, {}),
    (1, {"stride": 2}),
    (1, {"padding": 1}),
    (2, SAME),
    (3, {}),
    (3, SAME),
    (3, {"stride": 2, "padding": "same"}),
    (3, {"stride": 2, "padding": 1}),
    (3, {"dilation": 2, "padding": "same"}),
    (3, {"padding": ((0, 4), (3, 1))}),
    (4, {"stride": 4}),
    (5, SAME),
    (5, {"stride": 2, "padding": "same_lower"}),
    (7, {"stride": 2, "padding": 3}),
    ((1, 7), SAME),
    ((32, 1), SAME),
    ((2, 3), {"stride": (3, 1), "dilation": (1, 3), "padding": (1, 2)}),
    ((11, 13), {}),
]


def _conv(t, shape, outputs, kernel, scheme, **options):
    return t.conv(t.activations(shape, scheme, axes=3), outputs, kernel, scheme, **options)


@cases(*WINDOWS, scheme=MAIN, channels=[3, 19])
def conv2d(t, kernel, options, scheme, channels):
    return _conv(t, (2, 11, 13, channels), 21, kernel, scheme, **options)


@cases(*WINDOWS, scheme=MAIN)
def depthwise(t, kernel, options, scheme):
    return _conv(t, (2, 11, 13, 35), 35, kernel, scheme, groups=35, **options)


@cases(scheme=UNBLOCKED, groups=[1, 2, 18], op=["conv2d", "conv_transpose2d"])
def conv_types(t, scheme, groups, op):
    return _conv(t, (2, 7, 9, 18), 18, 3, scheme, op=op, groups=groups, stride=2, padding=1)


@cases(kernel=[1, 3], scheme=["f32_w4b32", "dyn_w4b32"])
def conv_block_weights(t, kernel, scheme):
    return _conv(t, (2, 5, 6, 64), 18, kernel, scheme, **SAME)


@cases(
    (4, 12, 20),
    (3, 3, 96),
    (7, 7, 14),
    (2, 70, 2),
    (1, 1, 1),
    (1, 1, 33),
    (32, 128, 128),
    scheme=MAIN,
    kernel=[1, 3],
)
def grouped(t, groups, inputs, outputs, scheme, kernel):
    return _conv(t, (2, 9, 7, inputs), outputs, kernel, scheme, groups=groups, bias=False, **SAME)


@cases(axis=["width", "inputs", "outputs"], scheme=MAIN)
def conv_tails(t, axis, scheme):
    sizes = [{"width": 5, "inputs": 5, "outputs": 7, axis: n}.values() for n in TAILS]
    return [_conv(t, (1, 3, width, c), outputs, 3, scheme, **SAME) for width, c, outputs in sizes]


@cases(axis=["width", "channels"], stride=[1, 2], scheme=MAIN)
def depthwise_tails(t, axis, stride, scheme):
    sizes = [{"width": 5, "channels": 19, axis: n}.values() for n in TAILS]
    return [_conv(t, (1, 4, w, c), c, 3, scheme, groups=c, stride=stride, **SAME) for w, c in sizes]


@cases(
    ((1, 56, 56, 64), 64),
    ((1, 28, 28, 128), 128),
    ((1, 14, 14, 256), 256),
    ((1, 7, 7, 512), 512),
    ((3, 17, 23, 67), 45),
    ((2, 3, 50, 32), 100),
    ((5, 1, 1, 64), 64),
    padding=["same", ((0, 2), (3, 0))],
)
@cases(((2, 30, 21, 48), 80), padding=["valid"])
def winograd(t, shape, outputs, padding):
    return _conv(t, shape, outputs, 3, "f32", padding=padding)


@cases()
def winograd_tails(t):
    return [_conv(t, (1, 8 + n, 21 - n, 64), 64, 3, "f32", **SAME) for n in range(13)]


@cases(
    ((1, 112, 112, 3), 64, 7, {"stride": 2, "padding": 3}),
    ((1, 96, 96, 3), 32, 3, {"stride": 2, "padding": "same"}),
    ((1, 64, 64, 3), 96, 16, {"stride": 16}),
    ((1, 56, 56, 64), 256, 1, {}),
    ((2, 7, 7, 2048), 200, 1, {}),
    ((1, 28, 28, 256), 130, 1, {"stride": 2}),
    ((1, 15, 15, 300), 140, 3, {"stride": 2, "padding": 1}),
    ((1, 28, 28, 64), 64, 3, SAME),
    ((1, 56, 56, 144), 144, 3, {"groups": 144, "padding": 1}),
    ((2, 57, 57, 96), 96, 5, {"groups": 96, "stride": 2, "padding": 2}),
    ((1, 7, 7, 1152), 1152, 5, {"groups": 1152, "padding": 2}),
    ((1, 1, 3000, 8), 8, (1, 9), SAME),
    ((70, 2, 2, 16), 16, 3, SAME),
    scheme=[*MAIN, "bf16"],
)
def large_conv(t, shape, outputs, kernel, options, scheme):
    return _conv(t, shape, outputs, kernel, scheme, **options)


@cases(
    ((0, 5, 5, 4), 6, 1),
    ((0, 5, 5, 4), 4, 4),
    ((2, 5, 5, 0), 6, 1),
    ((2, 5, 5, 4), 0, 1),
    scheme=MAIN,
    op=["conv2d", "conv_transpose2d"],
)
def empty_conv(t, shape, outputs, groups, scheme, op):
    return _conv(t, shape, outputs, 3, scheme, op=op, groups=groups)


@cases(
    (1, {}),
    (1, {"stride": 2}),
    (2, {"stride": 2}),
    (2, SAME),
    (2, {"stride": 3, "padding": "same"}),
    (3, {"stride": 2, "padding": 1, "output_padding": 1}),
    (4, {"stride": 2, "padding": 1}),
    (3, {"stride": 2, "dilation": 2}),
    (3, {"padding": 3}),
    ((2, 5), {"stride": (3, 2), "dilation": (2, 1), "padding": ((0, 1), (2, 0)), "groups": 2}),
    scheme=MAIN,
)
def conv_transpose2d(t, kernel, options, scheme):
    return _conv(t, (2, 6, 7, 10), 22, kernel, scheme, op="conv_transpose2d", **options)


@cases(scheme=MAIN)
def large_conv_transpose2d(t, scheme):
    return _conv(t, (1, 24, 24, 130), 70, 4, scheme, op="conv_transpose2d", stride=2, padding=1)


@cases(
    options=[{}, {"stride": 2, "padding": (2, 0)}, {"dilation": 3, **SAME}],
    scheme=[*MAIN, "f32_runtime"],
)
def conv1d(t, options, scheme):
    return t.layer("conv1d", t.activations((2, 41, 10), scheme), (12, 3, 10), scheme, **options)


@cases(options=[{"stride": 2, "padding": (2, 0)}, {"dilation": 3, "groups": 2}], scheme=MAIN)
def wide_conv1d(t, options, scheme):
    x = t.activations((2, 41, 33 * options.get("groups", 1)), scheme)
    return t.layer("conv1d", x, (12, 3, 33), scheme, **options)


@cases(multiplier=[1, 2, 32], scheme=MAIN)
def depthwise_multiplier(t, multiplier, scheme):
    x = t.activations((1, 6, 7, 5), scheme)
    return t.layer("depthwise_conv2d", x, (5 * multiplier, 3, 3, 1), scheme, **SAME)


def _attention(t, batch, heads, shared, queries, keys, depth, width, dtype="float32", **options):
    query, key = (
        t.input((batch, heads, queries, depth), dtype),
        t.input((batch, shared, keys, depth), dtype),
    )
    return query.attention(key, t.input((batch, shared, keys, width), dtype), **options)


@cases(
    (1, 1, 1, 1, 1, 1, 1),
    (2, 3, 3, 13, 13, 8, 8),
    (2, 6, 2, 5, 19, 17, 9),
    (1, 4, 1, 19, 5, 32, 70),
    (1, 12, 12, 128, 128, 32, 32),
    (1, 8, 2, 1, 1500, 64, 64),
    (1, 2, 2, 300, 530, 130, 128),
    (0, 2, 2, 3, 3, 4, 4),
    (1, 2, 2, 0, 3, 4, 4),
    (1, 2, 2, 3, 0, 4, 4),
    causal=[False, "start", "end"],
)
def attention(t, *sizes, causal):
    return _attention(t, *sizes, causal=causal)


@cases(axis=["queries", "keys", "depth"])
def attention_tails(t, axis):
    sizes = [{"queries": 5, "keys": 7, "depth": 6, axis: n}.values() for n in TAILS]
    return [_attention(t, 1, 2, 2, queries, keys, d, d) for queries, keys, d in sizes]


@cases(
    shape=[(2, 3, 13, 70), (2, 1, 1, 70), (13, 70), (13, 1), ()],
    kind=["float32", "bool", "constant"],
)
def attention_mask(t, shape, kind):
    mask = (
        np.where(t.data(shape) > 0, -np.inf, 0).astype("f")
        if kind == "constant"
        else t.input(shape, kind)
    )
    causal = len(shape) == 2 and "end"
    return _attention(t, 2, 3, 3, 13, 70, 16, 16, mask=mask, causal=causal, scale=0.3)


@cases(dtype=FLOATS[1:] + QUANTIZED)
def attention_types(t, dtype):
    return _attention(t, 2, 4, 2, 13, 21, 16, 16, dtype, quant=t.quant(dtype))


@cases(
    (3, 1, 300, 64, None),
    (2, 2, 70, 21, 33),
    (1, 5, 200, 40, 7),
    (3, 70, 150, 24, 40),
    (1, 40, 9, 8, 1),
    cache=FLOATS,
    causal=["start", "end"],
)
def attention_over_cache(t, group, queries, keys, depth, window, cache, causal):
    query = t.input((2, 2 * group, queries, depth))
    key, value = (t.input((2, 2, keys + 3, depth), cache)[:, :, :keys] for _ in range(2))
    return query.attention(key, value, causal=causal, window=window)


@cases(shape=[(9, 8), (3, 9, 8)])
def attention_of_lower_rank(t, shape):
    x = t.input(shape)
    return x.attention(x, x)


@cases(shape=[(2, 9, 3, 20), (1, 1, 1, 2), (1, 150, 2, 70), (1, 3, 1, 2200), (2, 0, 3, 8)])
def rope(t, shape):
    return t.input(shape).rope(t.data((shape[1] + 7, shape[3])))


@cases(positions=[(9,), (1, 9), (2, 9)])
def rope_at_positions(t, positions):
    places = (t.input(positions).abs() * 9).clip(0, 39).astype("int32")
    return t.input((2, 9, 3, 20)).rope(t.data((40, 20)), places)


@cases(view=[None, *VIEWS], pairs=[1, 5, 37])
def rotation_of_neighbours(t, view, pairs):
    t.view = view
    x, cos, sin = t.input((3, 50, pairs, 2)), t.input((50, pairs, 1)), t.input((50, 1, 1))
    a, b = x.split(2, axis=-1)
    turned = (cos * a - b * sin).concatenate(cos * b + a * sin, axis=-1)
    return turned, (a * cos - b * sin).concatenate(a * cos + b * sin, axis=-1)
