"""Functions at their exact and saturating points, norms with outliers, and very long sums."""

import numpy as np
import pytest

import xgraph as xg

INF = np.inf
HUGE = [100, 1e4, 1e10, 1e20, 3e38]

pytestmark = pytest.mark.usefixtures("each_isa")


def run(build, *arrays, threads=1):
    b = xg.Builder()
    values = [b.input(f"x{i}", array.shape) for i, array in enumerate(arrays)]
    return xg.Session(b.output("y", build(*values)).build(), threads=threads)(*arrays)


def at(points, results):
    return np.stack(np.broadcast_arrays(points, results)).astype(np.float32)


def odd(*parts):
    return [*parts, *(-part for part in parts)]


WHOLE, TURNS, FOURS = np.arange(256.0), np.arange(-20, 21), 4.0 ** np.arange(-60, 61)
BELOW = [-x for x in HUGE[1:]]
RECTIFIER = [at(0, [0]), at(HUGE, HUGE), at(BELOW, 0), at([INF, -INF], [INF, np.nan])]
POINTS = {
    "sqrt": [at(WHOLE**2, WHOLE), at([INF], INF)],
    "rsqrt": [at(FOURS, FOURS**-0.5), at([0, INF], [INF, 0])],
    "cbrt": odd(at(WHOLE**3, WHOLE), at((WHOLE / 64) ** 3, WHOLE / 64), at([INF], INF)),
    "exp": [at([0, 1e-9, -1e-9], 1), at([*BELOW, -INF], 0), at([89, *HUGE, INF], INF)],
    "log": [at([0, 1, INF, -1], [-INF, 0, INF, np.nan])],
    "sin": [at([0], 0), at((TURNS + 0.5) * np.pi, (-1.0) ** TURNS)],
    "cos": [at([1e-5, -1e-9], 1), at(TURNS * np.pi, (-1.0) ** TURNS)],
    "tanh": odd(at([0, 1e-10], [0, 1e-10]), at([9.02, 10, 20, *HUGE, INF], 1)),
    "erf": odd(at([0], 0), at([4, 6, *HUGE, INF], 1)),
    "sigmoid": [at([0], 0.5), at([18, 40, *HUGE, INF], 1), at([*BELOW, -INF], 0)],
    "hardsigmoid": [at([0], 0.5), at([3, *HUGE, INF], 1), at([-3, *BELOW, -INF], 0)],
    "softplus": [at([20, *HUGE, INF], [20, *HUGE, INF]), at([*BELOW, -INF], 0)],
    "elu": [at([0, 1, INF], [0, 1, INF]), at([-20, *BELOW, -INF], -1)],
    "silu": [*RECTIFIER, at([18], 18)],
    "gelu": [*RECTIFIER, at([6], 6)],
    "approx_gelu": [*RECTIFIER, at([6], 6)],
    "hardswish": [*RECTIFIER, at([3, -3], [3, 0])],
}


@pytest.mark.parametrize("op", POINTS)
def test_exact_points_alone_and_after_a_product(op):
    x, wanted = np.concatenate(POINTS[op], 1)
    function = getattr(xg.Value, op)
    np.testing.assert_array_equal(run(function, x), wanted)
    ones = np.ones((40, 1), np.float32)
    fused = run(lambda x: function(x.fully_connected(ones)), x[:, None].copy())
    np.testing.assert_array_equal(fused, wanted[:, None] * ones.T)


@pytest.mark.parametrize("op", ["sin", "cos", "tanh", "erf", "sigmoid"])
def test_bounded_functions_stay_in_bounds(op):
    assert abs(run(getattr(xg.Value, op), np.linspace(-20, 20, 500_001, dtype="f"))).max() == 1


@pytest.mark.parametrize(("root", "y"), [(2, 0.5), (2, 1.5), (4, 0.25), (4, 0.75), (3, 1 / 3)])
def test_powers_of_perfect_powers(root, y):
    bases = np.arange(int(2 ** (24 / max(root, root * y))), dtype=np.float64)
    actual = run(lambda x: x.power(y), (bases**root).astype(np.float32))
    # A third is a little more as a float, which shows in large results.
    wanted = ((bases**root) ** float(np.float32(y))).astype(np.float32)
    np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(("base", "low", "high"), [(2, -126, 128), (-2, -126, 128), (10, -30, 11)])
def test_whole_powers_of_a_base(base, low, high):
    k = np.arange(low, high, dtype=np.float32)
    actual = run(xg.Value.power, np.full_like(k, base), k)
    np.testing.assert_array_equal(actual, (float(base) ** k.astype(np.float64)).astype(np.float32))


def test_powers_of_any_operands():
    random = np.random.default_rng(0)
    x = (2 ** random.normal(0, 3, 20_000)).astype(np.float32)
    y = random.normal(0, 12, 20_000).astype(np.float32)
    special = np.float32([0, -0.0, 1, -1, 0.5, -0.5, 2, -3, 40, INF, -INF, np.nan])
    x[:144], y[:144] = (grid.ravel() for grid in np.meshgrid(special, special))
    wanted = (x.astype(np.float64) ** y).astype(np.float32)
    np.testing.assert_allclose(run(xg.Value.power, x, y), wanted, rtol=5e-6, atol=2.0**-125)


@pytest.mark.parametrize("size", [1, 5, 1e-37, 3e38, INF])
def test_arctan2_on_the_axes_and_diagonals(size):
    y, x = np.float32(np.meshgrid(*[[-size, -0.0, 0, size]] * 2))
    wanted = np.arctan2(y.astype(np.float64), x).astype(np.float32)
    np.testing.assert_array_equal(run(xg.Value.arctan2, y, x), wanted)


def test_resizing_keeps_a_flat_image_flat():
    x = np.broadcast_to(np.arange(256, dtype=np.float32), (1, 7, 5, 256)).copy()
    assert (run(lambda x: x.resize_bilinear((23, 18)), x) == np.arange(256)).all()


@pytest.mark.parametrize("length", [40, 768, 20_001])
@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
def test_norms_of_rows_with_outliers_large_means_and_extreme_sizes(op, length):
    x = np.random.default_rng(1).standard_normal((10, length), np.float32)
    x[0, 0], x[1, 1], x[2, -1], x[3, 0] = 3e4, 3e4, -1e7, 1e25
    x[4] += 1e6
    x[5] *= 1e30
    x[6] *= 1e-30
    x[7, 3] = np.nan
    centered = x.astype(np.float64)
    centered -= centered.mean(1, keepdims=True) * (op == "layer_norm")
    wanted = centered / np.sqrt((centered**2).mean(1, keepdims=True))
    actual = run(lambda x: getattr(x, op)(eps=0), x)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(wanted))
    typical = np.median(abs(wanted), 1, keepdims=True)
    assert not (abs(actual - wanted) > 5e-6 * (abs(wanted) + typical)).any()
    np.testing.assert_array_equal(actual[8:], run(lambda x: getattr(x, op)(eps=0), x[8:]))


def test_layer_norm_of_a_constant_row_is_zero():
    x = np.repeat(np.float32([[0.1], [1e6 / 3], [-3e38]]), 777, 1)
    assert not run(xg.Value.layer_norm, x).any()


N = 1 << 21


def ones(*shape):
    return np.ones(shape, np.float32)


#: Each gives the count of its terms, and is applied to tenths of this shape.
LONG_SUMS = {
    "sum": (N, (N,), lambda x: x.sum()),
    "columns": (N, (N, 2), lambda x: x.sum(0)),
    "mean": (1, (N,), lambda x: x.mean()),
    "cumsum": (N, (N,), lambda x: x.cumsum()[-1]),
    "cumsum of columns": (N, (N, 2), lambda x: x.cumsum(0)[-1]),
    "softmax": (1, (N,), lambda x: (x.cumsum() > 0.15).where(0, x).softmax()[1] * (0.1 * N)),
    "pool": (1, (1, 1024, 2048, 1), lambda x: x.avg_pool2d((1024, 2047))),
    "vectors": (0.1 * N, (N,), lambda x: x @ x),
    "matrices": (0.1 * N / 8, (5, N // 8), lambda x: x @ x.T),
    "weights": (N / 8, (2, N // 8), lambda x: x.fully_connected(ones(3, N // 8))),
    "depthwise": (15_000, (1, 1, 15_003, 2), lambda x: x.conv2d(ones(2, 1, 15_000, 1), groups=2)),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_long_sums_of_equal_terms_do_not_drift(name):
    count, shape, build = LONG_SUMS[name]
    np.testing.assert_allclose(run(build, np.full(shape, 0.1, np.float32)), 0.1 * count, rtol=1e-5)


def test_a_long_product_keeps_its_infinities():
    x = ones(5, 40_000)
    x[0, 7], x[1, -1] = INF, -INF
    actual = run(lambda x: x.fully_connected(ones(3, 40_000)), x)
    np.testing.assert_array_equal(actual[:, 0], [INF, -INF, 40_000, 40_000, 40_000])
