"""A TFLite model gives what LiteRT gives at every size, with dynamic sizes and with fixed ones."""

import itertools

import numpy as np
import pytest
from promises import results_of
from tflite_models import Model, litert

import xgraph as xg
from xgraph.formats import tflite

SIZES = 0, 1, 2, 5


def strided(m, x, start, end, step=1, **options):
    spans = (m.op("PACK", bound, options="Pack", values_count=1) for bound in (start, end))
    return m.op("STRIDED_SLICE", x, *spans, [step], options="StridedSlice", **options)


def shape(m, *sizes):
    return m.op("PACK", *sizes, options="Pack", values_count=len(sizes))


def reduced(name, dtype="float32"):
    return lambda m, x, n, k: m.op(name, m.op("CAST", x, dtype=dtype), [0], options="Reducer")


#: Each takes x, of shape [n, 3], and the sizes n and k as tensors. LiteRT runs it where `holds`.
MODELS = {
    "last k": (lambda m, x, n, k: strided(m, x, m.op("NEG", k), 0, end_mask=1), None),
    "all but the last k": (lambda m, x, n, k: strided(m, x, 0, m.op("NEG", k)), None),
    "from k - n": (lambda m, x, n, k: strided(m, x, m.op("SUB", k, n), 9, 2), None),
    "back from -k": (lambda m, x, n, k: strided(m, x, m.op("NEG", k), -9, -2), None),
    "back to -k": (lambda m, x, n, k: strided(m, x, 9, m.op("NEG", k), -1), None),
    "row -k": (
        lambda m, x, n, k: strided(m, x, m.op("NEG", k), 0, shrink_axis_mask=1),
        lambda n, k: 0 < n >= k,
    ),
    "slice of k - 1": (
        lambda m, x, n, k: m.op("SLICE", x, [0, 0], shape(m, m.op("SUB", k, 1), 2)),
        lambda n, k: k - 1 <= n,
    ),
    "slice of n - 1": (
        lambda m, x, n, k: m.op("SLICE", x, [0, 0], shape(m, m.op("SUB", n, 1), 2)),
        None,
    ),
    "split at k": (
        lambda m, x, n, k: m.op(
            "SPLIT_V", x, shape(m, k, -1), 0, options="SplitV", num_splits=2, count=2
        ),
        lambda n, k: k <= n,
    ),
    "reshape": (lambda m, x, n, k: m.op("RESHAPE", x, shape(m, n, -1, 1)), None),
    "reshape to a computed 0": (lambda m, x, n, k: m.op("RESHAPE", x, shape(m, 3, n)), None),
    "range": (lambda m, x, n, k: m.op("RANGE", k, n, 2), lambda n, k: k <= n),
    "fill": (lambda m, x, n, k: m.op("FILL", shape(m, k, n), 1.5, dtype="float32"), None),
    "tile": (lambda m, x, n, k: m.op("TILE", x, shape(m, k, 2)), None),
    "pad": (
        lambda m, x, n, k: m.op("PAD", x, m.op("RESHAPE", shape(m, k, 0, 1, k), [2, 2])),
        lambda n, k: n,
    ),
    "reverse": (lambda m, x, n, k: m.op("REVERSE_V2", x, [0]), None),
    "cumsum": (lambda m, x, n, k: m.op("CUMSUM", x, 0, options="Cumsum", exclusive=1), None),
    "product": (
        lambda m, x, n, k: m.op(
            "FULLY_CONNECTED", x, m.random((2, 3)), None, options="FullyConnected"
        ),
        None,
    ),
    **{
        f"{name} of {dtype}": (reduced(name, dtype), None)
        for name in ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")
        for dtype in ("float32", "int32")
    },
}


def build(model):
    m = Model()
    x, other = m.input((5, 3), shape_signature=(-1, 3)), m.input((2,), shape_signature=(-1,))
    shapes = (
        m.op("SHAPE", v, options="Shape", out_type="INT32", dtype="int32") for v in (x, other)
    )
    sizes = [strided(m, sizes, 0, 1, shrink_axis_mask=1) for sizes in shapes]
    return m, model(m, x, *sizes)


@pytest.mark.parametrize("name", MODELS)
def test_every_size(name):
    m, outputs = build(MODELS[name][0])
    data, holds = m.to_bytes(outputs), MODELS[name][1]
    dynamic = xg.Session(xg.load(data))
    assert len(dynamic.graph.dynamic_dims) == 2
    for n, k in itertools.product(SIZES, SIZES):
        if holds and not holds(n, k):
            continue
        arrays = [m.random((n, 3)) * 5, m.random(k)]
        fixed = xg.Session(tflite.read(memoryview(data), shapes={"t0": (n, 3), "t1": (k,)}))
        expected = litert(data, arrays)
        for session in dynamic, fixed:
            for actual, wanted in zip(results_of(session, arrays), expected, strict=True):
                np.testing.assert_allclose(
                    actual, wanted, 1e-5, 1e-5, err_msg=f"{n=} {k=}", strict=True
                )


def test_an_offset_counts_from_a_dynamic_start():
    """LiteRT crashes unless these are constants."""
    m, y = build(lambda m, x, n, k: strided(m, x, m.op("NEG", k), 2, offset=1))
    session = xg.Session(xg.load(m.to_bytes(y)))
    for n, k in itertools.product(SIZES, SIZES):
        x = m.random((n, 3))
        np.testing.assert_array_equal(session(x, m.random(k)), x[-k:][:2], strict=True)


@pytest.mark.parametrize("bounds", [(3, 3, 1), (3, 1, 1), (3.0, 3.0, 0.5), (1.0, 3.0, -0.5)])
def test_an_empty_range(bounds):
    m = Model()
    assert xg.Session(xg.load(m.to_bytes(m.op("RANGE", *bounds))))().shape == (0,)
