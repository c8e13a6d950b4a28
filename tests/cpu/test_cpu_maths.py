"""The CPU's vector maths against NumPy, element by element, over the whole range of floats."""

import ml_dtypes
import numpy as np
import pytest

import xgraph as xg

SMALLEST = 2.0**-125

pytestmark = pytest.mark.usefixtures("each_isa")


def run(build, *arrays, threads=1):
    b = xg.Builder()
    values = [b.input(f"x{i}", array.shape, array.dtype) for i, array in enumerate(arrays)]
    return xg.Session(b.output("y", build(*values)).build(), threads=threads)(*arrays)


def floats(seed, count=20_000):
    """Half are of ordinary size, and half of any."""
    random = np.random.default_rng(seed)
    wide = random.choice([-1, 1], count) * 2 ** random.uniform(-120, 127.9, count)
    return np.concatenate([random.normal(0, 6, count), wide]).astype(np.float32)


@pytest.mark.parametrize(
    ("op", "exact", "floor"),
    [
        ("exp", np.exp, SMALLEST),
        ("log", np.log, 0),
        ("cbrt", np.cbrt, 0),
        ("tanh", np.tanh, 0),
        ("sin", np.sin, 1e-9),
        ("cos", np.cos, 1e-9),
        ("rsqrt", lambda x: x**-0.5, 0),
        ("elu", lambda x: np.where(x < 0, np.expm1(x), x), 0),
        ("softplus", lambda x: np.logaddexp(x, 0), SMALLEST),
    ],
)
def test_functions_keep_their_relative_accuracy(op, exact, floor):
    x = np.concatenate([floats(0), np.linspace(-100, 100, 9001, dtype=np.float32)])
    wanted = exact(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run(getattr(xg.Value, op), x), wanted, rtol=1e-6, atol=floor)


def test_whole_powers_are_exact():
    x, y = (grid.astype(np.float32) for grid in np.meshgrid(range(-10, 11), range(8)))
    np.testing.assert_array_equal(run(xg.Value.power, x, y), x.astype(np.float64) ** y)


def test_arctan2():
    y, x = floats(1), floats(2)
    wanted = np.arctan2(y.astype(np.float64), x)
    np.testing.assert_allclose(run(xg.Value.arctan2, y, x), wanted, rtol=1e-6, atol=SMALLEST)


@pytest.mark.parametrize("op", ["fmod", "remainder", "floor_divide"])
def test_division_with_remainder_is_exact(op):
    a, b = floats(3), floats(4)
    # Near multiples, the rounded quotient is on the wrong side of a whole number.
    a[:10_000] = b[:10_000] * np.arange(-5000, 5000, dtype=np.float32)
    wanted = getattr(np, op)(a.astype(np.float64), b).astype(np.float32)
    rounding = 2e-7 * (abs(wanted) > 2**24)
    actual = run(getattr(xg.Value, op), a, b)
    assert np.isclose(actual, wanted, rounding, SMALLEST).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_narrow_float_and_every_tie(dtype):
    narrow = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = narrow.astype(np.float32)
    np.testing.assert_array_equal(run(lambda x: x.astype(np.float32), narrow), wide)
    ties = wide[:-1] / 2 + wide[1:] / 2
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), floats(5)])
    actual = run(lambda x: x.astype(dtype), x)
    np.testing.assert_array_equal(actual.astype(np.float32), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("length", [1, 15, 64, 771, 4001, 70_000])
def test_bools_are_counted_whatever_their_bytes(length):
    stored = np.random.default_rng(6).choice(np.uint8([0, 1, 2, 255]), (3, length))
    stored[1], stored[2] = 0, 7
    flags, truth = stored.view(bool), stored != 0
    assert (run(lambda x: x.astype(np.float32).sum(1), flags) == truth.sum(1)).all()
    assert (run(lambda x: x.all(1), flags) == truth.all(1)).all()
    for row, wanted in zip(flags, truth, strict=True):
        assert run(lambda x: (~x).astype(np.float32).mean(), row, threads=2) == pytest.approx(
            (~wanted).mean()
        )


@pytest.mark.parametrize("offset", [0, 30, -30, 200, -200])
def test_attention_takes_scores_of_any_size(offset):
    query, key, value = np.random.default_rng(9).normal(0, 1, (3, 1, 2, 70, 16)).astype(np.float32)
    mask = np.zeros((70, 70), np.float32)
    mask[20:40] = offset
    chances = np.exp(query.astype(np.float64) @ key.swapaxes(2, 3) / 4)
    wanted = chances / chances.sum(-1, keepdims=True) @ value
    np.testing.assert_allclose(run(xg.Value.attention, query, key, value, mask), wanted, atol=1e-5)


def test_a_product_with_an_early_zero_does_not_overflow():
    x = np.full(1000, 1e30, np.float32)
    x[0] = 0
    assert run(xg.Value.prod, x) == 0


@pytest.mark.parametrize("threads", [2, 3, 4])
def test_threads_share_one_long_dynamically_quantized_row(threads):
    x = np.random.default_rng(7).normal(1, 2, (120, 384)).astype(np.float32)
    weights = np.random.default_rng(8).integers(-127, 128, (5, 384), np.int8)

    def product(threads):
        b = xg.Builder()
        quantized = b.input("x", x.shape).quantize_dynamic(axes=2)
        y = quantized.fully_connected(b.constant(weights, quant=xg.Quant(0.1)))
        return xg.Session(b.output("y", y).build(), threads=threads)(x)

    np.testing.assert_array_equal(product(threads), product(1))
