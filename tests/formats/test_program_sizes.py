"""A program gives what Python and NumPy give at every size, with dynamic sizes and fixed ones."""

import itertools

import numpy as np
import pytest
from programs import Program

import xgraph as xg

SIZES = 0, 1, 2, 5


def minus(p, a, b):
    return p.call("executorch_prim::sub", a, b, dtype=int)


#: Each is a call on x, of shape [n, 3], and the sizes n and k; and then the same in NumPy.
CALLS = {
    "last k": (
        lambda p, x, n, k: ("slice_copy", x, 0, minus(p, 0, k), None, 1),
        lambda x, n, k: x[-k:],
    ),
    "all but the last k": (
        lambda p, x, n, k: ("slice_copy", x, 0, None, minus(p, 0, k), 1),
        lambda x, n, k: x[:-k],
    ),
    "from k - n": (
        lambda p, x, n, k: ("slice_copy", x, 0, minus(p, k, n), 2**63 - 1, 2),
        lambda x, n, k: x[k - n :: 2],
    ),
    "row -k": (lambda p, x, n, k: ("select_copy", x, 0, minus(p, 0, k)), lambda x, n, k: x[-k]),
    "view": (lambda p, x, n, k: ("view_copy", x, (3, n)), lambda x, n, k: x.reshape(3, n)),
    "inferred": (lambda p, x, n, k: ("view_copy", x, (3, -1)), lambda x, n, k: x.reshape(3, n)),
    "range": (lambda p, x, n, k: ("arange", k, n, 2), lambda x, n, k: np.arange(k, n, 2)),
    "range down": (lambda p, x, n, k: ("arange", n, k, -1), lambda x, n, k: np.arange(n, k, -1)),
    "range of halves": (
        lambda p, x, n, k: ("arange", k, n, 0.5),
        lambda x, n, k: np.arange(k, n, 0.5),
    ),
    "repeat": (lambda p, x, n, k: ("repeat", x, (k, 2)), lambda x, n, k: np.tile(x, (k, 2))),
    "full": (lambda p, x, n, k: ("full", (k, n), n), lambda x, n, k: np.full((k, n), n)),
    "pad": (
        lambda p, x, n, k: ("constant_pad_nd", x, (k, -1, 1, k), 0),
        lambda x, n, k: np.pad(x[:, :2], [(1, k), (k, 0)]),
    ),
    "sum": (
        lambda p, x, n, k: ("sum", x, (0,), True, None),
        lambda x, n, k: x.sum(0, keepdims=True),
    ),
    "cumsum": (lambda p, x, n, k: ("cumsum", x, 0, None), lambda x, n, k: x.cumsum(0)),
}


def load(name, sizes, expected, dynamism):
    p = Program()
    inputs = [p.input(shape, shape_dynamism=dynamism) for shape in [(sizes[0], 3), sizes[1:]]]
    sizes = [p.call("sym_size", x, 0, dtype=int) for x in inputs]
    call = CALLS[name][0](p, inputs[0], *sizes)
    y = p.call(*call, shape=expected.shape, shape_dynamism=dynamism)
    return xg.Session(xg.load(p.to_bytes([y])))


@pytest.mark.parametrize("name", CALLS)
def test_every_size(name):
    rng, function = np.random.default_rng(0), CALLS[name][1]
    dynamic = load(name, (8, 6), function(np.zeros((8, 3)), 8, 6), 1)
    for n, k in itertools.product(SIZES, SIZES):
        arrays = rng.standard_normal((n, 3), np.float32), np.zeros(k, np.float32)
        try:
            expected = function(arrays[0], n, k).astype(np.float32)
        except IndexError:
            with pytest.raises(xg.Error, match="out of range"):
                dynamic(*arrays)
            continue
        for session in dynamic, load(name, (n, k), expected, 0):
            np.testing.assert_allclose(
                session(*arrays), expected, 1e-5, 1e-6, err_msg=f"{n=} {k=}", strict=True
            )
