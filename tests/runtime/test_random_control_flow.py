"""Random nests of branches, loops, masks and scatters, against the same program in plain NumPy."""

import functools
import random

import numpy as np
import pytest

import xgraph as xg

WIDTH = 4


class Eager:
    """The builder's control flow, on arrays."""

    @staticmethod
    def cond(predicate, if_true, if_false):
        return if_true() if predicate else if_false()

    @staticmethod
    def while_loop(keep_going, body, carry):
        while keep_going(carry):
            carry = body(carry)
        return carry

    @staticmethod
    def scan(body, carry, xs):
        ys = np.zeros((len(xs), WIDTH), np.int64)
        for i, x in enumerate(xs):
            carry, ys[i] = body(carry, x)
        return carry, ys


def written(x, index, number):
    if isinstance(x, xg.Value):
        return x.at[index].set(number)
    return np.where(np.arange(WIDTH) == index, number, x)


def program(b, seed, pool, depth, count):
    """`count` vectors made from those in the pool. The seed alone decides how."""
    rng, pool = random.Random(seed), list(pool)
    for _ in range(rng.randint(1, 4)):
        x, y, z = rng.choices(pool, k=3)
        kinds = ["add", "write", "mask", "slice", *["cond", "while", "scan"] * (depth > 0)]
        kind, first, second = rng.choice(kinds), rng.random(), rng.random()
        inner = functools.partial(program, b, depth=depth - 1)
        if kind == "add":
            pool.append((x + 3 * y[::-1]) % 11)
        elif kind == "write":
            pool.append(written(x, y[0] % WIDTH, z[1]))
        elif kind == "mask":
            pool.append((x + np.cumsum(y[z > 4]).sum()) % 11)
        elif kind == "slice":
            pool.append((x + y[z[0] % 5 - 2 :].sum()) % 11)
        elif kind == "cond":
            branches = (functools.partial(inner, s, pool[:], count=2) for s in (first, second))
            pool += b.cond(x[0] > y[1], *branches)
        elif kind == "while":

            def step(carry, inner=inner, seed=first, outer=tuple(pool)):
                return carry[0] - 1, *inner(seed, outer + carry[1:] * 3, count=2)

            pool += b.while_loop(lambda carry: carry[0] > 0, step, (z[0] % 4, x, y))[1:]
        else:

            def row(carry, number, inner=inner, seed=first, outer=tuple(pool)):
                return inner(seed, (*outer, carry, carry, carry + number), count=2)

            last, rows = b.scan(row, x, y[z % 2 == 0])
            pool += last, np.cumsum(rows, 0).sum(0) % 11
    return tuple(rng.choice(pool[-3:] if rng.random() < 0.8 else pool) for _ in range(count))


def check(seed, device):
    b = xg.Builder()
    inputs = [b.input(name, WIDTH, np.int64) for name in "xy"]
    for position, result in enumerate(program(b, seed, inputs, depth=3, count=3)):
        b.output(str(position), result)
    session = device(xg.load(b.build().to_bytes()))
    for arrays in np.random.default_rng(seed).integers(0, 11, (3, 2, WIDTH)):
        kept = arrays.copy()
        np.testing.assert_array_equal(session(*arrays), program(Eager, seed, arrays, 3, 3))
        np.testing.assert_array_equal(arrays, kept)


@pytest.mark.parametrize("seed", range(20))
def test_on_the_cpu(seed):
    check(seed, xg.Session)


@pytest.mark.parametrize("seed", [20, 21])
def test_on_every_device(seed, device):
    check(seed, device)
