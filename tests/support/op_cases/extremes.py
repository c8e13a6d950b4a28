"""Sizes, settings and mixes of types that are allowed but rare."""

import numpy as np
from sketch import int4

import xgraph as xg
from op_cases.table import cases

LARGEST = 2**31 - 1


@cases(
    (3, {"stride": LARGEST}),
    (1, {"dilation": LARGEST}),
    (3, {"dilation": 300, "padding": "same"}),
    (3, {"stride": 200, "padding": 400}),
    (31, {"padding": "same"}),
    groups=[1, 4],
)
def extreme_window(t, kernel, options, groups):
    return t.conv(t.input((1, 5, 6, 4)), 4, kernel, groups=groups, **options)


@cases(length=[30_000, 1_000_000], constant=[True, False])
def long_product_of_one_sign(t, length, constant):
    weights = t.data((length, 2), span=(0, 1))
    return t.input((2, length), span=(0, 1)) @ (weights if constant else t.feed(weights))


@cases(scheme=["f32", "f32_runtime", "f16", "f32_w8", "f32_w4b32"])
def long_fully_connected(t, scheme):
    return t.dense(t.activations((2, 1, 70_001), scheme), 3, scheme)


@cases(scheme=["u8", "dyn_w8"])
def longest_integer_sum(t, scheme):
    return t.dense(t.activations((2, 33_025), scheme), 3, scheme)


@cases()
def long_rows(t):
    x = t.input((1, 1, 300_000, 4), span=(1, 2))
    return [
        x.flatten().layer_norm(),
        x[:, :, :1].attention(x, x),
        x[:, :, :9000].avg_pool2d((1, 9000)),
    ]


@cases()
def highest_rank(t):
    x = t.input((2,) * 8)
    return [
        x.T.sum((0, 2, 4, 6)).softmax(1),
        x.pad(1).cumsum(3),
        x[:, :1, :, :1] @ x[:1, :, :1],
        x[0, 0, 0].take(t.input((2, 2, 2, 2), "int32", (0, 1)), 1),
        x[:, :: 2**62, :: -(2**70)],
    ]


@cases(op=["sin", "cos"], reach=[1e4, 1e9, 1e30])
def large_angles(t, op, reach):
    return getattr(t.input(200, span=(-reach, reach)), op)()


@cases(block=[1, 7, 2**40], kind=["int4", "uint8", "runtime"])
def odd_blocks(t, block, kind):
    stored = t.data((5, 30), "uint8", (0, 7))
    quant = xg.Quant(t.data((5, -(-30 // block)), span=(0.01, 0.1)), 3, block=block)
    make = t.feed if kind == "runtime" else t.builder.constant
    weights = make(int4(stored) if kind == "int4" else stored, quant=quant)
    x = t.input((3, 30))
    return [x.fully_connected(weights), x.quantize_dynamic().fully_connected(weights)]


@cases()
def rare_mixes(t):
    x, stored = t.input((3, 64)), t.input((3, 64), "qint8")
    dynamic = t.input((3, 64), "float16").quantize_dynamic()
    bias = t.feed(t.data(5, "int32"), xg.Quant(0.01, 3))
    return [
        *(t.dense(dynamic, 4, scheme) for scheme in ("dyn_w8", "f32", "dyn_w4b32")),
        dynamic.fully_connected(t.weights((5, 64), "s8"), quant=t.quant("qint8")),
        x.fully_connected(t.weights((5, 64), "s8"), quant=t.quant("qint8")),
        stored.fully_connected(t.weights((5, 64), "s8"), bias, quant=t.quant("qint8")),
        x.concatenate(stored, t.input((3, 64), "quint8")),
        stored.clip(50, 60),
        bias.dequantize(),
    ]


@cases()
def non_finite_constants(t):
    y = t.dense(t.input((3, 8)), 4) * np.float32([0, np.inf, np.nan, -1])
    x = t.input((1, 1, 4, 4))
    masks = (np.where(np.eye(4), *two).astype("f") for two in [(np.nan, 0), (0, -3.4e38)])
    return [y + np.float32([np.inf, 0, 0, 0]), *(x.attention(x, x, mask) for mask in masks)]
