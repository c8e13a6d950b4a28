"""TFLite's IF and WHILE, and sizes that a run computes, against LiteRT."""

import numpy as np
import pytest
from tflite_models import Model, litert

import xgraph as xg


def check(device, data, *runs):
    session = device(xg.load(data))
    for arrays in runs:
        results = session(*arrays)
        results = results if isinstance(results, tuple) else [results]
        for actual, wanted in zip(results, litert(data, arrays), strict=True):
            assert actual.shape == wanted.shape
            np.testing.assert_allclose(actual, wanted, rtol=1e-5)


def test_if(device):
    m = Model()
    chosen, x = m.input(np.array([True])), m.input((2, 3))
    options = {
        "then_subgraph_index": m.subgraph(lambda x: [m.op("EXP", x)], x),
        "else_subgraph_index": m.subgraph(
            lambda x: [m.op("CONCATENATION", x, x, options="Concatenation")], x
        ),
    }
    y = m.op("IF", chosen, x, options="If", dtype="float32", **options)
    check(device, m.to_bytes(y), m.arrays, [np.array([False]), m.arrays[1]])


def test_while_writes_rows_as_keras_does(device):
    m = Model()
    count, xs = m.input(np.array(3, np.int32)), m.input((5, 4))
    carried = m.constant(0), count, xs, m.constant(np.zeros((5, 4), np.float32))

    def body(i, count, xs, ys):
        start = m.op("PACK", i, 0, options="Pack", values_count=2, shape=(2,))
        row = m.op("TANH", m.op("SLICE", xs, start, [1, -1]))
        return m.op("ADD", i, 1), count, xs, m.op("DYNAMIC_UPDATE_SLICE", ys, row, start)

    options = {
        "cond_subgraph_index": m.subgraph(
            lambda i, n, *_: [m.op("LESS", i, n, dtype="bool")], *carried
        ),
        "body_subgraph_index": m.subgraph(body, *carried),
    }
    *_, ys = results = m.op("WHILE", *carried, options="While", count=4, **options)
    for result, x in zip(results, carried, strict=True):
        m.tensors[result.index] |= {"type": x.dtype.name.upper(), "shape": x.shape}
    check(device, m.to_bytes(ys), *([np.array(n, np.int32), m.arrays[1]] for n in (3, 0, 5)))


def test_computed_shapes(device):
    m = Model()
    shape, n, x = m.input(np.int32([2, -1])), m.input(np.array(3, np.int32)), m.input((12,))
    outputs = m.op("RESHAPE", x, shape), m.op("RANGE", 1, n, 2)
    runs = (
        [np.int32(s), np.array(n, np.int32), m.arrays[2]] for s, n in (([2, -1], 6), ([4, 3], 1))
    )
    check(device, m.to_bytes(outputs), *runs)


def test_a_subgraph_that_calls_itself_is_refused():
    m = Model()
    chosen = m.input(np.array([True]))
    options = {"options": "If", "then_subgraph_index": 1, "else_subgraph_index": 1}
    m.subgraph(lambda x: [m.op("IF", x, x, **options)], chosen)
    with pytest.raises(xg.Error, match="nest too deeply"):
        xg.load(m.to_bytes(m.op("IF", chosen, chosen, **options)))
