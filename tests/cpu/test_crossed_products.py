"""Each result of a crossed product is accurate beside its own terms, whatever the operands."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import xgraph as xg

pytestmark = pytest.mark.usefixtures("each_isa")


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def session_for(weights, rows="rows", threads=1, algorithm="crossed"):
    b = xg.Builder()
    y = b.input("x", (rows, weights.shape[1])).fully_connected(weights)
    return xg.Session(b.output("y", y).build(), threads=threads, force={"algorithm": algorithm})


def check(x, weights):
    """Returns whether the layer was given to the crossed kernel."""
    session = session_for(weights, len(x))
    with np.errstate(invalid="ignore"):
        wanted = np.einsum("ik,jk->ij", x, weights, dtype=np.float64)
        terms = np.einsum("ik,jk->ij", abs(x), abs(weights), dtype=np.float64)
        actual, finite = session(x), np.isfinite(wanted)
        np.testing.assert_array_equal(actual[~finite], wanted[~finite])
        assert (abs(actual - wanted) <= 5e-6 * terms)[finite].all()
        errors = np.linalg.norm(np.where(finite, actual - wanted, 0), axis=1)
    assert (errors <= 5e-6 * np.linalg.norm(np.where(finite, wanted, 0), axis=1)).all()
    return "crossed" in str(session.plan({"x": x}))


@pytest.mark.parametrize(("terms", "columns"), [(49, 70), (400, 33)])
def test_hard_rows(random, terms, columns):
    x = normal(random, 150, terms)
    x[0], x[1], x[2, 1:] = 0, 1, 0
    x[3:9, 7] = -9999, 1e30, -3e37, np.nan, np.inf, -np.inf
    x[9:16] *= np.float32([1e-25, 1e-15, 1e-9, 1e9, 1e14, 1e20, 1e36])[:, None]
    x[16] = np.resize([1, 1, 1, -1], terms)
    x[20:60, 7] = np.geomspace(1, 1e4, 40)
    x[60:100] = np.maximum(x[60:100] - np.linspace(0, 3, 40)[:, None], 0)
    x[100:120] *= np.exp(normal(random, 20, terms) * np.linspace(0, 6, 20)[:, None])
    weights = normal(random, columns, terms) / 20
    weights[::2, 7], weights[1] = 0, 0
    weights[3] *= 1e-6
    assert check(x, weights)


@pytest.mark.parametrize("size", [1e-25, 1, 1e4])
def test_rows_that_are_mostly_zeros(random, size):
    x, weights = normal(random, 70, 700), normal(random, 45, 700) * np.float32(size)
    x *= random.random(x.shape) < np.linspace(0, 0.5, 70)[:, None]
    x[1], x[2, :600], x[3, 100:] = 0, 0, 0
    x[4:8, 7] = np.nan, np.inf, 1e14, 1e20
    weights[::2, 7] = 0
    if size > 1:
        x[8] = np.eye(1, 700) * 2e-38
    assert check(x, weights)


def test_identity_rows_give_the_weights(random):
    weights = normal(random, 70, 300)
    np.testing.assert_array_equal(session_for(weights)(np.eye(300, dtype=np.float32)), weights.T)


@pytest.mark.parametrize("weakness", [0, 1e-3, 0.02, 0.1])
@pytest.mark.parametrize("weak_columns", [1, 40])
def test_rows_that_lie_where_weights_are_small(random, weak_columns, weakness):
    x, weights = normal(random, 64, 256), normal(random, 40, 256)
    weights[:weak_columns, :32] *= weakness
    x[:, 32:] *= np.append(0, np.geomspace(1e-5, 1, 63))[:, None]
    assert check(x, weights)


@pytest.mark.parametrize("size", [50, 300])
def test_large_neighbours_in_a_row(random, size):
    x, weights = normal(random, 16, 5120), normal(random, 32, 5120)
    x[:, 240:242], weights[:16, 240:242] = size, 0
    x[::2, 242:244], weights[:16, 242:244] = size, 0
    actual, wanted = session_for(weights)(x)[:, :16], x.astype(np.float64) @ weights[:16].T
    assert np.linalg.norm(actual - wanted) < 2e-6 * np.linalg.norm(wanted)


@pytest.mark.parametrize("size", [1e-25, 1e-3, 100])
def test_weights_of_any_size(random, size):
    x = normal(random, 12, 64) * np.geomspace(1e-6, 1e20, 12, dtype=np.float32)[:, None]
    assert check(x, normal(random, 20, 64) * np.float32(size))


@pytest.mark.parametrize(
    "kind", ["integers", "blocks", "tiny", "neighbours", "units", "infinite", "subnormal if scaled"]
)
def test_weights_that_need_the_plain_algorithm(random, kind):
    weights = normal(random, 40, 1024)
    if kind == "integers":
        weights[39] = random.integers(1, 100, 1024)
    elif kind == "blocks":
        weights[5, 512:] = 0
    elif kind == "tiny":
        weights[5] = np.eye(1, 1024) * 1e-34
    elif kind == "neighbours":
        weights[5, 240:242] = 200
    elif kind == "units":
        weights *= np.geomspace(1e-4, 1e4, 1024, dtype=np.float32)
    else:
        weights *= 1e6
        weights[2, 3] = np.inf if kind == "infinite" else 1e-35
    x = normal(random, 9, 1024)
    with pytest.raises(xg.Error, match="crossed"):
        session_for(weights)(x)


@pytest.mark.parametrize("terms", [64, 512, 5120])
@pytest.mark.parametrize("is_positive", [False, True])
def test_the_error_is_near_the_plain_one(random, terms, is_positive):
    x, weights = normal(random, 24, terms), normal(random, 32, terms)
    x = abs(x) + 1 if is_positive else x
    wanted = x.astype(np.float64) @ weights.T
    crossed, plain = (session_for(weights, 24, algorithm=name)(x) for name in ("crossed", "gemm"))
    assert np.linalg.norm(crossed - wanted) < 2 * np.linalg.norm(plain - wanted)


def test_a_row_does_not_depend_on_the_others(random):
    x, weights = normal(random, 301, 300), normal(random, 50, 300)
    x[::7, 0], x[::5, 40:] = 1e6, 0
    expected, order = session_for(weights)(x), random.permutation(len(x))[:203]
    shuffled = x[order]
    shuffled[::2] = np.nan
    actual = session_for(weights, threads=3)(shuffled)
    np.testing.assert_array_equal(actual[1::2], expected[order][1::2])


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "depth", "activation"),
    [(13, 3, 2, 16, "relu"), (9, 1, 2, 51, "gelu"), (6, 2, 1, 24, "silu"), (1, 1, 1, 70, "relu")],
)
def test_convolutions_with_epilogues(random, size, kernel, stride, depth, activation):
    x, filters = normal(random, 2, size, size, depth), normal(random, 45, kernel, kernel, depth) / 9
    x[0, :5, :5], x[1, -1, -1, 1:], padding = 0, 0, (kernel - 1) // 2
    padded = np.pad(x.astype(np.float64), [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)])
    windows = sliding_window_view(padded, (kernel, kernel), (1, 2))[:, ::stride, ::stride]
    sums = np.einsum("nyxchw,ohwc->nyxo", windows, filters)
    bias, residual = normal(random, 45), normal(random, *sums.shape)
    b = xg.Builder()
    y = b.input("x", x.shape).conv2d(filters, bias, stride=stride, padding=padding)
    y = getattr(y + b.input("residual", sums.shape), activation)()
    session = xg.Session(b.output("y", y).build(), threads=2, force={"algorithm": "crossed"})
    b = xg.Builder()
    finish = b.output("y", getattr(b.input("x", sums.shape), activation)()).build()
    wanted = xg.Session(finish, device="reference")((sums + bias + residual).astype(np.float32))
    np.testing.assert_allclose(session(x, residual), wanted, atol=1e-5)
