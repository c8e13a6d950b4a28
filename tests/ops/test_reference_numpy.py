"""The builder and the reference against NumPy, `math` and direct loops."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
from devices import REFERENCE
from sketch import SCHEMES, Sketch, evaluate

import xgraph as xg

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 3, 4, 6)).astype("f")


def run(function, *arrays):
    return evaluate(REFERENCE, function, *arrays)


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


FLOAT_FUNCTIONS = {
    **{name: getattr(math, name) for name in ["exp", "sin", "cos", "tanh", "erf", "floor", "ceil"]},
    "cbrt": math.cbrt,
    "abs": abs,
    "negative": operator.neg,
    "rint": round,
    "sign": lambda x: (x > 0) - (x < 0),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sqrt": lambda x: math.sqrt(x) if x > 0 else math.nan,
    "rsqrt": lambda x: x**-0.5 if x > 0 else math.nan,
    "log": lambda x: math.log(x) if x > 0 else math.nan,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: min(max(x, 0), 6),
}
BINARY_FUNCTIONS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "fmod": math.fmod,
    "maximum": max,
    "minimum": min,
    "squared_difference": lambda x, y: (x - y) ** 2,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
FLOAT_PAIRS = {
    "divide": operator.truediv,
    "copysign": math.copysign,
    "arctan2": math.atan2,
    "prelu": lambda x, y: x * y if x < 0 else x,
}
BIT_PAIRS = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "shift_right_logical": lambda x, y: x % 2**32 >> y,
    "power": operator.pow,
}


@pytest.mark.parametrize("name", FLOAT_FUNCTIONS)
def test_float_function(name):
    x = np.arange(-7.25, 8, 0.75, dtype="f")
    expected = [FLOAT_FUNCTIONS[name](item) for item in x.tolist()]
    np.testing.assert_allclose(run(getattr(xg.Value, name), x), expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "function", "dtype", "others"),
    [
        *(
            (*row, "float32", [-2.5, -1, 0.75, 3])
            for row in (BINARY_FUNCTIONS | FLOAT_PAIRS).items()
        ),
        *((*row, "int32", [-4, -1, 3, 7]) for row in BINARY_FUNCTIONS.items()),
        *((*row, "int32", [1, 2, 5]) for row in BIT_PAIRS.items()),
        ("power", operator.pow, "float32", [-2, 1, 3]),
    ],
)
def test_binary_function(name, function, dtype, others):
    values = [-9, -4, -1, 3, 7, 12]
    result = run(getattr(xg.Value, name), np.array(values, dtype)[:, None], np.array(others, dtype))
    expected = [[function(x, y) for y in others] for x in values]
    np.testing.assert_allclose(result, expected, rtol=1e-7 if dtype == "float32" else 0)


@pytest.mark.parametrize("bits", [32, 64])
def test_bit_counts(bits):
    values = [0, 1, 5, 2**20, -1, -6, 2 ** (bits - 1) - 1]
    x = np.array(values, f"int{bits}")
    zeros, ones, flipped = run(lambda x: [x.count_leading_zeros(), x.popcount(), ~x], x)
    assert zeros.tolist() == [bits - (v % 2**bits).bit_length() for v in values]
    assert ones.tolist() == [(v % 2**bits).bit_count() for v in values]
    assert flipped.tolist() == [~v for v in values]


def test_cast_truncates_and_saturates():
    x = np.array([1.9, -1.9, 300, -300, np.nan, np.inf], "f")
    assert run(lambda x: x.astype("int8"), x).tolist() == [1, -1, 127, -128, 0, 127]
    assert run(lambda x: x.astype("int32").astype("uint8"), x[:4]).tolist() == [1, 255, 44, 212]


#: `m` is the numpy module or a Builder.
EXPRESSIONS = [
    lambda m, x: (-x + 1) * abs(x) / 3 - (2 - +x) ** 2 + 2**x + 1 / (x * x + 1),
    lambda m, x: ((x > 0) & ~(x >= 1) | (x < -1)) ^ (x != x[0]) ^ (x == x[1]) ^ (x <= 0.5),
    lambda m, x: (X * 4).astype("int32") // 3 % ((x > 0).astype("int32") + 2) << 2 >> 1,
    lambda m, x: X[0, 0, 0] * x + X[:, :1],
    lambda m, x: m.where(x > 0, x, -1),
    lambda m, x: m.clip(x, x[0], 0.5),
    lambda m, x: m.clip(x, None, X[0, 0]),
    lambda m, x: m.logical_xor(m.logical_and(x, x > 0), m.logical_or(m.logical_not(x), x > 1)),
    lambda m, x: m.isinf(1 / m.maximum(x, 0)) ^ m.isnan(m.sqrt(x + 1)),
    lambda m, x: x @ x.swapaxes(-1, -2),
    lambda m, x: x[:, :1] @ x[0].transpose(0, 2, 1),
    lambda m, x: x @ X[0, 0, 0],
    lambda m, x: X[0, 0, :, 0] @ x,
    lambda m, x: x[0, 0, 0] @ x[1, 1, 1],
    lambda m, x: x.sum((0, -1), keepdims=True) + x.mean(1, keepdims=True),
    lambda m, x: x.max() - x.min((1, 2)) * x.prod((-2, 1)),
    lambda m, x: x.argmax() + x.argmin(2) + x.argmax(keepdims=True),
    lambda m, x: (x > 1).any(1) ^ (x > -1).all(1),
    lambda m, x: x.cumsum(1).flatten() + x.cumsum(),
    lambda m, x: x.reshape(4, -1).T.reshape((-1, 2, 9)).copy(),
    lambda m, x: m.expand_dims(x[:1], (0, -1)).squeeze(),
    lambda m, x: m.moveaxis(x, 1, -1),
    lambda m, x: m.broadcast_to(x[:, :1], (5, 2, 7, 4, 6)),
    lambda m, x: m.tile(x, (2, 1, 3)),
    lambda m, x: m.tile(x[0, 0], (2, 2, 1)),
    lambda m, x: m.concatenate([x, X, x[:, :1]], 1),
    lambda m, x: m.stack([x, X], axis=-2),
    lambda m, x: m.concatenate(m.split(x, 3, -1) + m.split(x, [2, 4], 3)),
    lambda m, x: m.flip(x, (0, 2)) + m.flip(x),
    lambda m, x: m.take(x, [[5, -1], [0, 2]], 3),
    lambda m, x: x.take([100, -3]),
    lambda m, x: m.take_along_axis(x, x[:1].argmax(2, keepdims=True), 2),
    lambda m, x: m.pad(x, ((0, 1), (2, 0), (1, 1), (0, 0)), constant_values=7),
    *(
        lambda m, x, mode=mode: m.pad(x[:1], (3, 9), mode=mode)
        for mode in ["edge", "reflect", "symmetric", "wrap"]
    ),
    lambda m, x: m.arange(7, -8, -3) * x.argmax(),
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression_as_in_numpy(expression):
    with np.errstate(all="ignore"):
        expected = expression(np, X)
    t = Sketch(0)
    result = REFERENCE(t.build(expression(t.builder, t.feed(X))))(X)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8"])
def test_bytes_add_up_as_in_numpy_without_wrapping_around(dtype, device):
    x = np.full((300, 3), 100).astype(dtype)
    results = evaluate(device, lambda x: [x.sum(), x.prod(1), x.cumsum(0), x.sum_squared(0)], x)
    expected = [x.sum(), x.prod(1), x.cumsum(0), np.square(x, dtype=np.int64).sum(0)]
    assert [y.tolist() for y in results] == [y.tolist() for y in expected]


@pytest.mark.parametrize(
    "key",
    [
        lambda n, m: slice(-(m - 1), None),
        lambda n, m: slice(m - n),
        lambda n, m: slice(n - 3, m - 2),
        lambda n, m: slice(m - 3, n - 1),
        lambda n, m: slice(1 - m, m - 5, -2),
        lambda n, m: (m - 2) % n - m % 2,
    ],
)
def test_a_dynamic_index_that_may_be_negative_as_in_numpy(key):
    b = xg.Builder()
    x, other = b.input("x", "n"), b.input("other", "m")
    session = REFERENCE(b.output("y", x[key(*x.shape, *other.shape)]).build())
    for n, m in itertools.product(range(1, 7), range(7)):
        numbers = np.arange(n, dtype="f")
        assert session(numbers, np.zeros(m, "f")).tolist() == numbers[key(n, m)].tolist()


@pytest.mark.parametrize("shape", [X.shape, ("a", "b", "c", "d")], ids=["fixed", "dynamic"])
def test_random_subscripts_as_in_numpy(shape):
    pick = random.Random(0).choice
    ends = [None, None, *range(-8, 9)]
    for _ in range(1000):
        parts = [slice(pick(ends), pick(ends), pick([None, 1, 2, 3, -1, -2])) for _ in range(5)]
        key = [pick([part, part, part, pick(range(-3, 4)), None, ...]) for part in parts]
        key[pick(range(5))] = pick([parts[0], [1, -1, 0], np.array([[0], [1]])])
        key = tuple(key[: pick(range(6))])
        t = Sketch(0)
        x = t.feed(X, shape=shape)
        try:
            expected = X[key]
        except IndexError:
            with pytest.raises(xg.Error):
                REFERENCE(t.build(x[key]))(X)
        else:
            np.testing.assert_array_equal(
                REFERENCE(t.build(x[key]))(X), expected, str(key), strict=True
            )


def test_composites_of_half_floats_do_not_overflow_inside():
    x = np.array([300, 0, 0, 0], "float16")
    assert run(lambda x: x.mean_squared(), x) == np.float16(22500)


def test_rope_turns_each_pair_by_its_angle():
    angles = RNG.uniform(0, 6, (5, 3))
    table = np.concatenate([np.cos(angles), np.sin(angles)], 1).astype("f")
    turned = (X[..., :3] + 1j * X[..., 3:]) * np.exp(1j * angles[:3, None])
    expected = np.concatenate([turned.real, turned.imag], -1)
    np.testing.assert_allclose(run(lambda x: x.rope(table), X), expected, atol=1e-6)


def test_unpooling_returns_each_maximum_to_its_place():
    def both(x):
        maxima, positions = x.argmax_pool2d((3, 2))
        return positions, maxima.unpool2d(positions, (3, 2))

    positions, restored = run(both, X)
    expected = np.zeros_like(X)
    for n, column, c in np.ndindex(2, 2, 6):
        window = X[n, :, 2 * column : 2 * column + 2, c]
        assert positions[n, 0, column, c] == window.argmax()
        y, x = divmod(window.argmax(), 2)
        expected[n, y, 2 * column + x, c] = window.max()
    np.testing.assert_array_equal(restored, expected)


def _real_weights(weights):
    real, quant = weights.data.astype(np.float64), weights.quant
    for row, column in np.ndindex(real.shape if quant else (0, 0)):
        at = (row, column // quant.block) if quant.block else () if quant.axis is None else row
        real[row, column] = (real[row, column] - quant.zero_point[at]) * quant.scale[at]
    return real


@pytest.mark.parametrize("scheme", [name for name, s in SCHEMES.items() if s.constant])
def test_fully_connected_is_near_its_real_product(scheme):
    t = Sketch(0)
    y = t.dense(t.activations((5, 40), scheme), 7, scheme)
    x, weights, bias = y.inputs
    real = t.arrays[0].astype(np.float64)
    if SCHEMES[scheme].x == "dynamic":
        step = np.ptp(real, axis=1, keepdims=True) / 255
        real = np.rint(real / step) * step
    elif x.quant:
        real = (real - x.quant.zero_point) * x.quant.scale
    unit = x.quant.scale * weights.quant.scale if bias.dtype == np.int32 else 1
    expected = real @ _real_weights(weights).T + bias.data.astype(np.float64) * unit
    result = REFERENCE(t.build(y))(*t.arrays).astype(np.float64)
    if y.quant:
        info = np.iinfo(y.dtype)
        expected = np.clip(expected / y.quant.scale + y.quant.zero_point, info.min, info.max)
        assert abs(result - expected).max() <= 0.51
    else:
        rounding = 1e-6 if y.dtype == np.float32 else 2**-8
        np.testing.assert_allclose(result, expected, rtol=rounding, atol=1e-5)


@pytest.mark.parametrize("scheme", ["s8", "s8_asym", "u8", "s8_w4"])
def test_quantized_convolution_gives_the_bytes_of_a_direct_loop(scheme):
    t = Sketch(0)
    y = t.conv(t.activations((1, 5, 4, 4), scheme), 6, 3, scheme, groups=2, stride=2, padding=1)
    (x, weights, bias), (image,) = y.inputs, t.arrays
    scales, zeros = (np.broadcast_to(a, 6) for a in (weights.quant.scale, weights.quant.zero_point))
    expected = np.empty(y.shape, y.dtype)
    for row, column, out in np.ndindex(y.shape[1:]):
        total = int(bias.data[out])
        for i, j, c in itertools.product(range(3), range(3), range(2)):
            if 0 <= (top := 2 * row + i - 1) < 5 and 0 <= (left := 2 * column + j - 1) < 4:
                pixel = int(image[0, top, left, out // 3 * 2 + c]) - int(x.quant.zero_point)
                total += pixel * (int(weights.data[out, i, j, c]) - int(zeros[out]))
        scaled = np.float32(total) * (x.quant.scale * scales[out] / y.quant.scale)
        stored = round(float(scaled)) + int(y.quant.zero_point)
        expected[0, row, column, out] = min(
            max(stored, np.iinfo(y.dtype).min), np.iinfo(y.dtype).max
        )
    np.testing.assert_array_equal(REFERENCE(t.build(y))(image), expected)
