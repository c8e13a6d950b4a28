"""A small graph with a known result."""

import numpy as np

import xgraph as xg

WEIGHTS = np.random.default_rng(0).standard_normal((8, 16), np.float32)


def numbers(shape, dtype=np.float32):
    return (np.random.default_rng(1).standard_normal(shape) * 40).astype(np.int32).astype(dtype)


def layer(rows="rows", weights=WEIGHTS):
    b = xg.Builder()
    return b.output("y", b.input("x", (rows, 16)).fully_connected(weights).relu().sum(1)).build()


def check_layer(result, x):
    np.testing.assert_allclose(result, np.maximum(x @ WEIGHTS.T, 0).sum(1), 1e-5, 1e-4)
