"""Arithmetic on dynamic dimensions, against the same arithmetic on numbers."""

import operator
import pickle
import random

import numpy as np
import pytest

import xgraph as xg
from xgraph.ir import dims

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
            assert dims.parse(dims.expression(dim)) == dim == pickle.loads(pickle.dumps(dim))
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
    assert x.shape[0] + 1 != mask.shape[0] == "n + 1"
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
        dims.parse(text)


def test_growth_is_refused():
    with pytest.raises(xg.Error, match="too long"):
        dim = A + B
        for _ in range(20):
            dim = dim * dim + 1
