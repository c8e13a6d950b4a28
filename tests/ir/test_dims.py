"""Arithmetic on dynamic dimensions, against the same arithmetic on numbers."""

import operator
import pickle
import random

import numpy as np
import pytest

import xgraph as xg
from xgraph.ir import dim_text, dims
from xgraph.ir.dynamic_size import DynamicSize

A, B = dims.named("a"), dims.named("b c")
OPERATIONS = [
    *((function, function) for function in (operator.add, operator.sub, operator.mul)),
    *((function, function) for function in (operator.floordiv, operator.floordiv, operator.mod)),
    (dims.minimum, min),
    (dims.maximum, max),
]


@pytest.mark.parametrize("seed", range(10))
def test_simplifying_keeps_the_value(seed):
    rng = random.Random(seed)
    for _ in range(100):
        a, b = rng.randint(0, 40), rng.randint(0, 9)
        known = [(A, a), (B, b), *((n, n) for n in rng.sample(range(-3, 8), 3))]
        for _ in range(6):
            symbolic, plain = rng.choice(OPERATIONS)
            (left, x), (right, y) = rng.choice(known), rng.choice(known)
            if y == 0 and plain in (operator.floordiv, operator.mod):
                continue
            dim, size = symbolic(left, right), plain(x, y)
            assert dims.evaluate(dim, {"a": a, "b c": b}) == size, (dim, a, b)
            assert size >= 0 or not dims.never_negative(dim), (dim, a, b)
            assert dim_text.parse(dim_text.expression(dim)) == dim
            assert dims.as_dim(pickle.loads(pickle.dumps(DynamicSize.of(dim)))) == dim
            known.append((dim, size))


def test_equal_sizes_get_one_form():
    assert (A + 1) * (A - 1) + 1 == A * A
    assert A * B * 6 // (B * 2) == A * 3
    assert ((A + 1) // 2 + 1) // 2 == (A + 3) // 4
    assert A - A == 0
    assert dims.maximum((A + 1) // 2 * 2, A) == (A + 1) // 2 * 2
    assert dims.minimum(A % 7, 6) == A % 7


def test_a_name_that_spells_a_sum_is_not_that_sum(device):
    b = xg.Builder()
    x, mask = b.input("x", ("n",)), b.input("mask", ("n + 1",))
    assert x.dims[0] + 1 != mask.dims[0] and mask.shape[0] == "n + 1"
    b.output("a", x + (x.shape[0] + 1)).output("b", x + mask.shape[0])
    assert [y.tolist() for y in device(b.build())([0, 0], [0] * 5)] == [[3, 3], [5, 5]]


@pytest.mark.parametrize("other", [B, 512])
def test_sizes_are_not_ordered_by_their_names(other):
    with pytest.raises(xg.Error, match="no size to compare"):
        max(A, other)


def test_numpy_integers_are_numbers():
    two = np.int64(2)
    assert [two * A, A * two, A + two, two - A, A // two] == [2 * A, 2 * A, A + 2, 2 - A, A // 2]


@pytest.mark.parametrize(
    "text", ["", "a +", "a ** 2", "f(a)", "1.5", "a // 0", "(" * 5000, "a+" * 9000]
)
def test_other_text_is_refused(text):
    with pytest.raises(xg.Error):
        dim_text.parse(text)


def _crop(size, other, low, high):
    return high(low(size, other + 5), size - 3) + low(size, 7) // 2


def _square(size, other, low, high):
    return (size * size + other) // (size + 2) + size // 3


@pytest.mark.parametrize(("grow", "steps"), [(_crop, 150), (_square, 12)])
def test_arithmetic_grows_linearly(grow, steps):
    dim, size = A, 23
    for _ in range(steps):
        dim, size = grow(dim, B, dims.minimum, dims.maximum), grow(size, 4, min, max)
    assert dims.evaluate(dim, {"a": 23, "b c": 4}) == size
    text = dim_text.expression(dim)
    assert dim_text.parse(text) is dim and len(text) < 20_000 * steps


@pytest.mark.parametrize("size", [0, 1, 10, 30, 62, 4095])
def test_float_arithmetic_rounds_as_floats_do(size):
    single = dims.floor(dims.float32(dims.float32(A) * float(np.float32(0.7))))
    double = dims.ceil(dims.sqrt(A / 3) - 0.25)
    for dim, expected in (
        (single, int(np.float32(size) * np.float32(0.7))),
        (double, np.ceil(np.sqrt(size / 3) - 0.25)),
    ):
        assert dims.evaluate(dim_text.parse(dim_text.expression(dim)), {"a": size}) == expected


@pytest.mark.parametrize(
    "branch",
    [
        lambda n, m: n == 1,
        lambda n, m: n != 0,
        lambda n, m: np.int64(2) == n,
        lambda n, m: n == 2.0,
        lambda n, m: n % 2,
        lambda n, m: n,
        lambda n, m: n == m,
        lambda n, m: (n, 3) == (4, 3),
        lambda n, m: 1 in (n, m),
        lambda n, m: n > 0,
        lambda n, m: 2.5 < n,  # noqa: SIM300
    ],
)
def test_a_branch_on_a_dynamic_size_is_refused(branch):
    with pytest.raises(xg.Error, match="until the graph runs"):
        bool(branch(*xg.Builder().input("x", ("n", "m")).shape))


def test_what_holds_for_every_size_is_decided():
    x = xg.Builder().input("x", ("n", 3))
    n = x.shape[0]
    assert x.shape == ("n", 3) == (n, 3) and x.size == 3 * n and isinstance(n, str)
    assert n != -1 and n != 0.5 and n + 1 != n and n + 1 and n >= 0 and n + 1 > n and n % 2 < 2


def test_a_comparison_of_sizes_is_an_operand():
    def comparisons(n, m):
        orderings = [(n < k, n <= k, n > k, n >= k, n == k, n != k) for k in (m, 2, 1.5)]
        combined = (n > 1) & (m > 1), (n > 1) | (m == 0), (n >= 0) & (m < 2), np.int64(2) < n
        return [*combined, *(x for six in orderings for x in six)]

    b = xg.Builder()
    picked = [b.where(x, 1, 0) for x in comparisons(*b.input("x", ("n", "m")).shape)]
    session = xg.Session(b.output("y", b.stack(picked)).build())
    for shape in np.ndindex(4, 4):
        assert session(np.zeros(shape, np.float32)).tolist() == comparisons(*shape)
