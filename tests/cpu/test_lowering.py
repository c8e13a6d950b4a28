"""Views and the arena, against NumPy and brute force."""

import itertools

import numpy as np
import pytest

from xgraph.compiler.lower.arena import plan_arena
from xgraph.compiler.lower.view import Buffer, View, coalesce


def _random_view(rng):
    """The same strided elements, as an array and as a view."""
    shape = rng.integers(1, 7, rng.integers(1, 5))
    array = np.arange(shape.prod(), dtype=np.int32).reshape(shape)
    view = View.constant(array)
    for axis, size in enumerate(shape):
        step = int(rng.choice([1, 1, 1, 2, -1]))
        chosen = range(size)[::step]
        array = array[(slice(None),) * axis + (slice(None, None, step),)]
        view = view.slice(axis, chosen[0], len(chosen), step)
    order = rng.permutation(len(shape)) if rng.random() < 0.4 else range(len(shape))
    return array.transpose(order), view.transpose(order)


def _factorization(rng, count):
    sizes = []
    for _ in range(rng.integers(0, 4)):
        sizes.append(int(rng.choice([n for n in range(1, count + 1) if count % n == 0])))
        count //= sizes[-1]
    return (*sizes, count)


def test_a_view_reshapes_just_when_numpy_needs_no_copy():
    rng = np.random.default_rng(0)
    for _ in range(1000):
        array, view = _random_view(rng)
        shape = _factorization(rng, array.size)
        expected, reshaped = array.reshape(shape), view.reshape(shape)
        assert (reshaped is not None) == np.shares_memory(expected, array)
        if reshaped is not None:
            np.testing.assert_array_equal(reshaped.array(), expected)


def test_coalescing_keeps_the_order_of_elements():
    rng = np.random.default_rng(1)
    for _ in range(300):
        array, view = _random_view(rng)
        dense = np.arange(array.size, dtype=np.int32).reshape(array.shape)
        first, second = coalesce([view, View.constant(dense)])
        assert first.shape == second.shape
        np.testing.assert_array_equal(first.array().ravel(), array.ravel())
        np.testing.assert_array_equal(second.array().ravel(), dense.ravel())


@pytest.mark.parametrize("seed", range(10))
def test_buffers_that_are_alive_together_do_not_overlap(seed):
    rng = np.random.default_rng(seed)
    lives = {}
    for _ in range(150):
        first = int(rng.integers(100))
        lives[Buffer("temporary", int(rng.integers(5000)))] = first, first + int(rng.integers(20))
    levels = [[b for b, life in lives.items() if level in life] for level in range(120)]
    offsets, size = plan_arena(levels, 64)
    assert all(offsets[b] % 64 == 0 and offsets[b] + b.size <= size for b in lives)
    for a, b in itertools.combinations(lives, 2):
        if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
            assert offsets[a] + a.size <= offsets[b] or offsets[b] + b.size <= offsets[a]
    assert size < sum(b.size for b in lives) / 2
