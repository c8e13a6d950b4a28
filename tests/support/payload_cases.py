"""Graphs that the ExecuTorch payloads must be able to express."""

import zlib

import numpy as np
from sketch import Sketch

import xgraph as xg
from xgraph import reference
from xgraph.ir import dtypes

#: Both payloads take the first kind; only XNNPACK takes the second, and only Vulkan the third.
SHARED, QUANTIZED, VULKAN = {}, {}, {}
IMAGE = (2, 7, 6, 4)


def case(table):
    return lambda function: table.setdefault(function.__name__, function)


def build(name):
    t = Sketch(zlib.crc32(name.encode()))
    return t.build((SHARED | QUANTIZED | VULKAN)[name](t)), t.arrays


def assert_near(results, graph, arrays):
    for actual, wanted, port in zip(
        results, reference.run(graph, arrays), graph.outputs, strict=True
    ):
        tolerance = 1e-2 if wanted.dtype.itemsize == 2 else 2e-5
        assert actual.dtype == wanted.dtype
        actual, wanted = actual.reshape(wanted.shape).astype(float), wanted.astype(float)
        np.testing.assert_allclose(
            actual, wanted, tolerance, 1 if port.quant else tolerance, err_msg=port.name
        )


@case(SHARED)
def network(t):
    x = t.input(IMAGE).conv2d(t.data((6, 3, 3, 4)), t.data(6), stride=2, padding="same").relu()
    y = x.depthwise_conv2d(t.data((6, 3, 3, 1)), padding="same").relu6()
    return (x * y.sigmoid() + t.data(6)).mean((1, 2)).fully_connected(t.data((5, 6)), t.data(5))


@case(SHARED)
def elementwise(t):
    x, y = t.input((3, 5)), t.input(5, span=(0.5, 2))
    unary = (
        "abs negative square exp sin cos tanh sigmoid silu gelu approx_gelu hardswish hardsigmoid"
    )
    binary = "add subtract multiply divide maximum minimum prelu"
    return [
        *(getattr(x, op)() for op in unary.split()),
        *(getattr(x, op)(y) for op in binary.split()),
        *(y.sqrt(), y.rsqrt(), x**2, x.leaky_relu(0.2), x.clip(-0.5, 0.25), x.clip(None, 0)),
    ]


@case(SHARED)
def windows(t):
    x, uneven = t.input(IMAGE), ((0, 1), (2, 1))
    return [
        x.conv2d(t.data((6, 2, 3, 2)), stride=(2, 1), dilation=(1, 2), padding=uneven, groups=2),
        x.depthwise_conv2d(t.data((8, 2, 3, 1)), t.data(8), padding=1),
        x.conv_transpose2d(t.data((6, 3, 2, 2)), t.data(6), stride=2, output_padding=1, groups=2),
        x.conv_transpose2d(t.data((3, 3, 4, 4)), stride=(1, 2), padding=uneven),
        x.max_pool2d(3, stride=2, padding=1),
        x.max_pool2d((2, 3), dilation=(2, 1), padding=uneven),
        x.avg_pool2d(3, stride=2, padding=1, count_include_pad=True),
        x.avg_pool2d(3, stride=2, padding=uneven),
        x.resize_bilinear((9, 4)),
        x.resize_bilinear((9, 4), coordinates="align_corners"),
        x.relu().concatenate(x.max_pool2d(1), axis=3).pad([(0, 0), (1, 0), (0, 2), (1, 0)], 0.5),
    ]


@case(SHARED)
def rows(t):
    x, query, key = t.input((2, 3, 8)), t.input((2, 4, 3, 8)), t.input((2, 2, 5, 8))
    return [
        *(x.softmax(), x.softmax(1), x.mean((0, 2)), x.sum(1, keepdims=True)),
        *(x @ t.data((8, 2)), x @ x.swapaxes(1, 2), query @ key[:, :1].swapaxes(2, 3)),
        *(x.layer_norm(t.data(8), t.data(8)), x.layer_norm(), x.rms_norm(t.data(8), t.data(8))),
        *(query.attention(key, key), query.attention(key, key, causal="start")),
        query.attention(key, key, causal="end", window=2),
    ]


@case(SHARED)
def moves(t):
    x = t.input((2, 3, 4))
    joined = [x.concatenate(*[x * i for i in range(count)], axis=1) for count in (1, 2, 3, 4, 10)]
    return [x.T, x.reshape(6, 4), x[1:, :2, 1:3], x[:, :1].broadcast_to((3, 2, 5, 4)), *joined]


@case(SHARED)
def ports(t):
    """An unused input, and outputs that are an input, a constant, repeated, or read again."""
    x, _, scalar = t.input(3), t.input(2), t.input(())
    total = x + scalar
    return [x, t.builder.constant(t.data(2)), total, total, total.relu(), scalar.pad(1)]


@case(SHARED)
def half_precision(t):
    x = t.input(IMAGE, "float16").conv2d(t.data((3, 1, 1, 4), "float16"), t.data(3, "float16"))
    return x.relu().fully_connected(t.data((2, 3), "float16") / np.float16(4))


def _weights(t, shape, dtype="int8", **where):
    scales = (
        {"axis": shape[:1], "block": (shape[0], shape[-1] // 32)}[next(iter(where))]
        if where
        else ()
    )
    low, high = (-7, 7) if dtype == "int4" else (-127, 127)
    # Powers of two, which bfloat16 holds exactly.
    quant = xg.Quant(2.0 ** t.rng.integers(-9, -6, scales), **where)
    stored = t.rng.integers(low, high, shape).astype(dtypes.BY_NAME[dtype])
    return t.builder.constant(stored, quant=quant)


@case(QUANTIZED)
def signed(t):
    x, q = t.input(IMAGE, "qint8"), xg.Quant(0.07, 5)
    return [
        x.conv2d(_weights(t, (5, 3, 3, 4), axis=0), t.data(5, "int32"), quant=q).relu(),
        x.depthwise_conv2d(_weights(t, (8, 3, 3, 1), axis=0), t.data(8), quant=q),
        x.conv_transpose2d(_weights(t, (3, 2, 2, 4)), t.data(3), stride=2, quant=q),
        x.fully_connected(_weights(t, (5, 4)), quant=q),
        x.fully_connected(_weights(t, (5, 4)), t.data(5, "int32")),
        *(x.add(x, quant=q), x.multiply(x, quant=q), x.sigmoid(quant=q), x.mean((1, 2), quant=q)),
        *(x.max_pool2d(2), x.avg_pool2d(2), x.softmax(quant=q), x.pad(1), x.T, x.dequantize()),
    ]


@case(QUANTIZED)
def unsigned(t):
    x = t.input(IMAGE).quantize(xg.Quant(0.03, 120), np.uint8)
    weights = t.builder.constant(t.data((5, 2, 2, 4), "uint8"), quant=xg.Quant(0.01, 131))
    return x.conv2d(weights, t.data(5), quant=xg.Quant(0.1, 99))


@case(QUANTIZED)
def dynamic(t):
    x, odd, image = (t.input((3, 64)), t.input((3, 5)), t.input(IMAGE))
    rows = x.quantize_dynamic()
    return [
        rows.fully_connected(_weights(t, (5, 64)), t.data(5)),
        rows.fully_connected(_weights(t, (5, 64), "int4", axis=0)),
        rows.fully_connected(_weights(t, (5, 64), "int4", block=32), t.data(5)),
        odd.quantize_dynamic().fully_connected(_weights(t, (2, 5), "int4", axis=0)),
        image.quantize_dynamic(3).conv2d(_weights(t, (5, 3, 3, 4), axis=0)),
        image.quantize_dynamic(3).conv2d(_weights(t, (5, 1, 1, 4), axis=0)),
        image.quantize_dynamic().conv2d(_weights(t, (5, 1, 1, 4), axis=0)),
        x.fully_connected(_weights(t, (5, 64), "int4", block=32)),
    ]


@case(QUANTIZED)
def other_nodes(t):
    x = t.input(IMAGE)
    narrow = x.astype(dtypes.BFLOAT16)
    resized = x.resize_bilinear((9, 4), coordinates="asymmetric")
    return [
        x.floor(),
        x.ceil(),
        x.exp().log(),
        x.elu(0.5),
        x.astype(np.float16),
        narrow + narrow,
        resized,
    ]


@case(VULKAN)
def choices(t):
    x, y, picks = t.input(IMAGE), t.input(4), t.feed(np.int32([[0, -1], [3, 2]]))
    query, mask = t.input((1, 2, 3, 4)), t.input((3, 3))
    return [
        *(x == y, x < y, x <= y, x > y, (x >= y).where(x, y), x.abs() ** y),
        *(x.max((1, 2)), x.min(0), x.log_softmax(), x.take(picks, 1), x[:, ::2, ::-1]),
        *(x.resize_nearest((9, 4)), x.resize_nearest((11, 10), scale=(1.7, 1.7))),
        query.attention(query, query, mask, causal=True),
        query.attention(query, query, mask, causal=True, window=2),
    ]
