"""A rewritten graph gives, on each device, what its ops give one by one for special values."""

import itertools
import math

import numpy as np
import pytest
from devices import REFERENCE
from sketch import Sketch, graph_of
from test_rewrites import layer_norm, softmax, tanh_gelu

import xgraph as xg
from xgraph.compiler.rewrite.simplify import simplify

INF, NAN, LOWEST = math.inf, math.nan, float(np.finfo(np.float32).min)


def data(*shape, seed=0):
    return Sketch(seed).data(shape)


def ops_after_checking(device, function, *arrays, tolerance=1e-5, **options):
    graph = graph_of(function, *arrays)
    rewritten = simplify(graph)
    expected = REFERENCE(graph, optimize=False)(*arrays)
    actual = device(rewritten, **options)(*arrays)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)
    return [node.op.name for node in rewritten.nodes]


def spoiled_attention(keys):
    """Each head has one special number in a query, key or value. Rows differ in their masks."""
    places = list(itertools.product(range(3), [0, keys - 1], [NAN, INF, -INF]))
    q, k, v = (data(1, len(places) + 2, n, 4, seed=i) for i, n in enumerate([10, keys, keys]))
    for head, (operand, token, number) in enumerate(places):
        (q, k, v)[operand][0, head, min(token, 9) if operand == 0 else token, 1] = number
    k[0, -2, :, 0] = -INF  # With a positive query, every product is -inf.
    keep, bias = np.ones((10, keys), bool), np.zeros((10, keys), np.float32)
    keep[:7, -1] = keep[1] = keep[6, :2] = False
    bias[2], bias[3], bias[4, 0], bias[5, -1], bias[6, 2:] = LOWEST, -INF, -INF, NAN, LOWEST
    bias[7, -1], bias[8, 0], bias[9] = -INF, INF, data(keys)
    return q, k, v, keep, bias


MASKINGS = {
    "added": lambda s, keep, bias: s * 0.5 + bias,
    "added twice": lambda s, keep, bias: (s + bias) * 2 + keep.where(0.0, LOWEST),
    "lowest": lambda s, keep, bias: keep.where(s + bias, LOWEST),
    "-inf, then added": lambda s, keep, bias: (~keep).where(-INF, s) / 2 + bias,
    "moderate": lambda s, keep, bias: (bias < 0).where(bias, keep.where(s, -2.0)),
}
GUARDS = {
    "none": lambda w, s, bias: w,
    "NaN": lambda w, s, bias: (w != w).where(0, w),
    "scores": lambda w, s, bias: (s == -INF).all(-1, keepdims=True).where(0, w),
    "mask": lambda w, s, bias: (bias.max(-1, keepdims=True) == -INF).where(0, w),
}


def spelled_out(masking, guard):
    def function(q, k, v, keep, bias):
        scores = MASKINGS[masking](q @ k.swapaxes(2, 3), keep, bias)
        return GUARDS[guard](scores.softmax(), scores, bias) @ v

    return function


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("masking", MASKINGS)
def test_attention(device, masking, guard):
    if device.sampled and masking != "lowest" and guard != "none":
        pytest.skip("sampled")
    ops = ops_after_checking(device, spelled_out(masking, guard), *spoiled_attention(70))
    assert "attention" in ops and "softmax" not in ops


@pytest.mark.parametrize("guard", ["none", "NaN", "scores"])
def test_attention_whose_keys_are_shared_out(native_device, guard):
    q, k, v, keep, bias = spoiled_attention(600)
    function = spelled_out("-inf, then added", guard)
    for head in 6, 10, 16, 18:
        heads = (x[:, head : head + 1] for x in (q[:, :, 2:], k, v))
        ops_after_checking(native_device, function, *heads, keep[2:], bias[2:])


@pytest.mark.parametrize("guard", ["none", "NaN", "scores"])
def test_attention_in_float16(device, guard):
    if device.kind != "vulkan":
        pytest.skip("only Vulkan has this precision")
    function, arrays = spelled_out("lowest", guard), spoiled_attention(70)
    ops_after_checking(device, function, *arrays, tolerance=1e-2, precision="float16")


@pytest.mark.parametrize(
    ("size", "before", "after"),
    [(1e20, 1e-20, 1), (2e19, 0.01, 1), (1e-15, 1e15, 1), (1, 0, 1), (1, 1, 0), (1, 1, 1e30)],
)
def test_attention_with_extreme_scales(device, size, before, after):
    def function(q, k, v):
        return (((q * before) @ (k * before).swapaxes(2, 3)) * after).softmax() @ v

    q, k, v = data(3, 1, 2, 5, 4)
    ops_after_checking(device, function, q * np.float32(size), k * np.float32(size), v)


SPECIAL = np.float32(
    [NAN, INF, -INF, 0, -0.0, 1e-30, -50, 50, 1e12, -1e12, -LOWEST / 8, LOWEST / 8]
)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sigmoid() * x,
        lambda x: (x * 0.5) * (1 + (x * math.sqrt(0.5)).erf()),
        tanh_gelu,
        lambda x: x * (x + 3).relu6() / 6,
        lambda x: x * x.hardsigmoid(),
        lambda x: (x + 3).relu6() / 6,
        lambda x: (x * 2 + x * -1) * x.sigmoid(),
        lambda x: (x * 1e30 * 1e-30) * x.sigmoid(),
        lambda x: x**1 + x**2,
        lambda x: x**3,
        lambda x: 1 / x.clip(0.0, 1) - 1 / x.clip(-0.0, 1),
    ],
)
def test_elementwise_functions(device, function):
    ops_after_checking(device, function, SPECIAL)


def spoiled_rows(numbers):
    """Rows that hold one of the numbers first, last or throughout."""
    rows = data(len(numbers), 3, 20)
    rows[:, 0, 0] = rows[:, 1, -1] = numbers
    rows[:, 2] = np.float32(numbers)[:, None]
    return rows


WEIGHT = np.float32([0, INF, -INF, NAN, LOWEST / 8, *data(15)])


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("layer_norm", lambda x: layer_norm(x) * WEIGHT + WEIGHT[::-1]),
        ("rms_norm", lambda x: x * ((x * x).mean(-1, keepdims=True) + 1e-6).rsqrt() * WEIGHT),
        ("rms_norm", lambda x: x / (x * x).mean(-1, keepdims=True).sqrt()),
    ],
)
def test_norms(device, name, function):
    rows = spoiled_rows([NAN, INF, -INF, 0, 2.0**50])
    assert ops_after_checking(device, function, rows) == [name]


def test_rotary_embedding(device):
    def function(x, cos, sin):
        return x * cos + (-x[..., 10:]).concatenate(x[..., :10], axis=2) * sin

    rows = spoiled_rows([NAN, INF, -INF, 0])
    assert "concatenate" not in ops_after_checking(device, function, rows, data(20), WEIGHT)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - shifted.exp().sum(-1, keepdims=True).log()


@pytest.mark.parametrize("function", [lambda x: softmax(x, -1), log_softmax])
def test_softmax(device, function):
    rows = spoiled_rows([NAN, INF, -INF, LOWEST, -LOWEST])
    assert len(ops_after_checking(device, function, rows)) == 1


@pytest.mark.parametrize(
    ("weight", "bias", "factor"),
    [(1, 1, -2), (1, 1, 1e-30), (1, 1, INF), (1e-36, 1, 1e-11), (1e35, 1, 1e5), (1, LOWEST, 0.5)],
)
def test_a_factor_and_an_offset_after_a_layer(device, weight, bias, factor):
    def function(x):
        weights, offsets = np.float32([[weight, 1], [1, 0]]), np.float32([bias, 0])
        return x.fully_connected(weights, offsets) * factor + np.float32([LOWEST / 2, 1])

    ops_after_checking(device, function, np.float32([[0, 1], [INF, 1], [1, -INF], [NAN, 0]]))


def test_padding_before_weights_that_are_not_finite(device):
    def function(x):
        weights = data(2, 2, 2, 3)
        weights[0, 0, 0, 0] = INF
        return x.pad([(0, 0), (1, 1), (1, 1), (0, 0)]).conv2d(weights)

    assert ops_after_checking(device, function, data(1, 3, 3, 3)) == ["conv2d"]


STEP = xg.Quant(2.0**-4)
STORED = np.arange(-8, 8, dtype=np.int8).reshape(2, 8)


def rounded(x):
    return x.quantize(STEP).dequantize()


def quantized_layer(x, bias):
    weights = x.lift(STORED, quant=STEP).dequantize()
    return rounded(x).fully_connected(weights, np.float32([bias, 1]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: rounded(rounded(x).sqrt().clip(0.5, 2)),
        lambda x: rounded((rounded(x) / rounded(x * 0)).relu()),
        lambda x: rounded(x).max_pool2d(1, padding=1),
        lambda x: rounded(x).max_pool2d(2, dilation=4, padding=1),
        *(lambda x, bias=bias: quantized_layer(x, bias) for bias in (NAN, -INF, LOWEST)),
        *(lambda x, bias=bias: rounded(quantized_layer(x, bias)) for bias in (NAN, -INF, LOWEST)),
        lambda x: x.fully_connected(x.lift(STORED, quant=xg.Quant(0.5, 3)).dequantize()),
    ],
)
def test_ops_between_quantized_values(device, function):
    x = data(1, 3, 3, 8)
    x[0, 0, :, 3] = NAN, INF, -INF
    ops_after_checking(device, function, x)
