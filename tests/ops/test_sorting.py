"""Sorts and searches give what NumPy gives."""

import ml_dtypes
import numpy as np
import pytest
from promises import results_of
from sketch import evaluate

import xgraph as xg

SPECIAL = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1e-42, -1e-42, 3e38, 1, 1])


def session_of(device, function, *inputs):
    """Each input is a shape and a dtype."""
    b = xg.Builder()
    results = function(*(b.input(f"x{i}", *given) for i, given in enumerate(inputs)))
    for i, result in enumerate(results):
        b.output(f"y{i}", result)
    return device(b.build())


def assert_same(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def ranks(x):
    return np.unique(x.astype(np.float64) if x.dtype.kind == "V" else x, return_inverse=True)[1]


def rows_of(rng, n):
    """Orders that trouble a quicksort, and every special float."""
    ramp = np.arange(n)
    rows = (
        rng.normal(size=n),
        ramp,
        -ramp,
        0 * ramp,
        ramp % 7,
        abs(ramp - n // 2),
        1.01 ** (ramp % 8000),
    )
    return np.float32([*rows, rng.choice(SPECIAL, n)])


def test_any_length_and_order(device):
    def sorts(x, k):
        return x.sort(), x.sort(descending=True), x.argsort(), x.top_k(k.shape[0])[1]

    session, rng = session_of(device, sorts, [(8, "n")], [("k",)]), np.random.default_rng(0)
    lengths = [*range(41), *range(41, 700, 13), 5000] if device.kind == "cpu" else [0, 1, 70, 500]
    for n in lengths:
        x, k = rows_of(rng, n), rng.integers(n // 3 + 1)
        up, down = (np.argsort(sign * ranks(x), kind="stable") for sign in (1, -1))
        first, second, *orders = session(x, np.zeros(k, np.float32))
        assert_same(orders, [up, down[:, :k]])
        for values, order in (first, up), (second, down):
            assert values.tobytes() == np.take_along_axis(x, order, -1).tobytes()


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8", "bool", ml_dtypes.bfloat16])
def test_the_whole_range_of_a_dtype(dtype):
    rng = np.random.default_rng(0)
    ends = np.int64([-(1 << 63), (1 << 63) - 1, -(1 << 31), (1 << 31) - 1, 1 << 31, 1 << 32, 0, -1])
    x = np.concatenate([rng.integers(-(1 << 34), 1 << 34, 292), *[ends] * 3]).astype(dtype)
    x = rng.permutation(x).reshape(-1, 2)
    session = session_of(xg.Session, lambda x: [x.sort(None), *x.top_k(9, 0)], (x.shape, x.dtype))
    best = np.argsort(-ranks(x), 0, kind="stable")[:9]
    assert_same(session(x), [np.sort(x, None), np.take_along_axis(x, best, 0), best])


def test_rows_that_outgrow_the_scratch():
    x = np.random.default_rng(0).standard_normal((2, 150_001), np.float32)
    order = np.argsort(x, kind="stable")
    results = evaluate(xg.Session, lambda x: [x.sort(), x.top_k(60_000, largest=False)[1]], x)
    assert_same(results, [np.sort(x), order[:, :60_000]])


def test_k_must_fit_on_each_run(device):
    session = session_of(device, lambda x: x.top_k(3), [("n",)])
    with pytest.raises(xg.Error, match="k is 3, but there are 2 elements"):
        session(np.zeros(2, np.float32))


def test_masks_choose_as_in_numpy(device):
    def chosen(x):
        rows, pixels = x[:, 0, 0] > 0, x[..., 0] > 0
        keys = x > 0, rows, pixels, (..., x[0] > 0), (slice(1, None), None, x[0, :, 0] > 0, 1)
        fixed = x[:, [True, False, True]], x[None, True]
        return [*(x[key] for key in keys), *fixed, *(x > 0).nonzero(), x[rows] * x[rows]]

    session = session_of(device, chosen, [("n", 3, 2)])
    for n, shift in (4, 0), (5, -9):
        x = np.random.default_rng(n).normal(shift, size=(n + 1, 3, 2)).astype(np.float32)
        assert_same(session(x), chosen(x))


def test_updates_through_a_mask(device):
    x = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    results = evaluate(device, lambda x: [x.at[x < 0].set(0), x.at[x > 0].add(x[x > 0])], x)
    assert_same(results, [x.clip(0), np.where(x > 0, 2 * x, x)])


def test_all_uses_of_a_mask_have_one_size():
    x = xg.Builder().input("x", (4, 3))
    mask = x > 0
    assert x[mask].dims == (-x)[mask].dims == mask.nonzero()[1].dims


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_unique(device, axis):
    shape = [2, 3]
    shape[axis or 0] = "n"
    session = session_of(device, lambda x: x.unique_all(axis), (shape, np.float32))
    rng = np.random.default_rng(0)
    for n in 0, 30:
        numbers = SPECIAL[:6] if axis is None else np.float32([-1, 2])
        x = rng.choice(numbers, [n if size == "n" else size for size in shape])
        assert_same(results_of(session, [x]), np.unique(x, True, True, True, axis))


def test_unique_rows_of_dynamic_length():
    x = np.random.default_rng(0).integers(0, 2, (40, 5))
    session = session_of(xg.Session, lambda x: [x.unique(0)], (("n", "m"), x.dtype))
    assert_same([session(x)], [np.unique(x, axis=0)])


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("axis 2 is out of range", lambda x: x.sort(2)),
        ("k is 4, but there are 3", lambda x: x.top_k(4)),
        ("k is -1", lambda x: x.top_k(-1)),
        ("the mask's size on axis 0 must be 4", lambda x: x[[True, False]]),
        ("too many indices", lambda x: x[0, x > 0]),
        ("a scalar has no axes", lambda x: x.sum().nonzero()),
    ],
)
def test_misuse(message, mistake):
    with pytest.raises(xg.Error, match=message):
        mistake(xg.Builder().input("x", (4, 3)))
