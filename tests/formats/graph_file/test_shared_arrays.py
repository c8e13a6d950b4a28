"""An array that is used many times is held once."""

from unittest import mock

import numpy as np
import pytest

import xgraph as xg
from xgraph.ir.array_pool import ArrayPool
from xgraph.runtime.weights import Weights

WEIGHTS = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8
X = np.random.default_rng(1).standard_normal((2, 64), np.float32)


def loop(step, count=10):
    b = xg.Builder()
    x = b.input("x", X.shape)
    for _ in range(count):
        x = step(x).tanh()
    return b.output("y", x).build()


def copies(graph):
    return len({value.data.ctypes.data for value in graph.values if value.data is not None})


@pytest.mark.parametrize("format", ["xgraph", "text"])
def test_a_file_holds_equal_arrays_once(format):
    graph = loop(lambda x: x @ WEIGHTS)
    data = graph.to_bytes(format)
    assert len(data) < 1.5 * WEIGHTS.nbytes
    assert copies(xg.load(data)) == 1
    assert xg.load(data) == graph
    separate = loop(lambda x: x @ xg.Value.new_constant(np.array(WEIGHTS, order="F")))
    assert separate.to_bytes(format) == data


@pytest.mark.parametrize("format", ["xgraph", "text"])
def test_an_array_that_changes_between_uses_is_recorded_each_time(format, device):
    weights, expected = WEIGHTS.copy(), X

    def step(x):
        nonlocal expected
        weights[0, 0] *= -1
        expected = np.tanh(expected @ weights)
        return x @ weights

    graph = xg.load(loop(step, 4).to_bytes(format))
    assert copies(graph) == 2
    np.testing.assert_allclose(device(graph)(X), expected, atol=1e-5)


def test_only_equal_bits_shapes_and_dtypes_are_shared():
    zeros = np.zeros((32, 32), np.float32)
    signed = zeros.copy()
    signed[0, 0] = -0.0
    arrays = [zeros, signed, zeros.view(np.int32), zeros.reshape(16, 64), zeros * np.nan]
    pool = ArrayPool()
    assert all(pool.shared(array) is array for array in arrays)
    assert all(pool.shared(np.array(array, order="F")) is array for array in arrays)


STEPS = {
    "fully_connected": lambda x: x.fully_connected(WEIGHTS),
    "matmul": lambda x: x @ WEIGHTS,
    "a new view": lambda x: x @ WEIGHTS.T,
    "a list": lambda x: x @ WEIGHTS.tolist(),
    "a folded scale": lambda x: x.fully_connected(WEIGHTS) * X[0],
}


@pytest.mark.parametrize("step", STEPS)
def test_an_array_in_a_loop_is_held_and_packed_once(step):
    def packings(graph):
        with mock.patch.object(Weights, "allocate", autospec=True, side_effect=allocate) as spy:
            result = xg.Session(graph)(X)
        np.testing.assert_allclose(result, xg.Session(graph, device="reference")(X), atol=1e-4)
        return spy.call_count

    allocate, graph = Weights.allocate, loop(STEPS[step])
    assert len({v.data.ctypes.data for v in graph.values if v.shape == WEIGHTS.shape}) == 1
    assert packings(graph) == packings(loop(STEPS[step], 1)) > 0


def test_equal_integers_keep_their_own_scales(device):
    b, ones = xg.Builder(), np.ones((64, 64), np.int8)
    x = b.input("x", (1, 64))
    for number, scale in enumerate([1, 2, 2, 1]):
        b.output(f"y{number}", x.fully_connected(b.constant(ones, quant=xg.Quant(scale))))
    assert [y[0, 0] for y in device(b.build())(np.ones((1, 64), "f"))] == [64, 128, 128, 64]
