"""Programs and payloads in float16, bfloat16 and float64."""

import functools

import ml_dtypes
import numpy as np
import pytest
from programs import Program, payload

import xgraph as xg

RNG = np.random.default_rng(0)
IMAGE = RNG.uniform(0, 255, (4, 256)).astype(np.float16)


def run(p, outputs, *arrays):
    return xg.Session(xg.load(p.to_bytes(outputs)))(*arrays)


def test_a_variance_does_not_overflow(device):
    p = Program()
    y = p.call("var", p.input(IMAGE.shape, "float16"), (1,), 1, False, shape=(4,), dtype="float16")
    expected = IMAGE.astype(np.float64).var(1, ddof=1).astype(np.float16)
    np.testing.assert_allclose(device(xg.load(p.to_bytes([y])))(IMAGE), expected, 1e-3, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_small_alpha_is_not_rounded_and_weights_stay_narrow(dtype, device):
    p, x, weights = Program(), IMAGE.astype(dtype), IMAGE[:3].astype(dtype)
    transposed = p.call("permute_copy", weights, (1, 0), shape=(256, 3), dtype=dtype)
    arguments = np.ones(3, dtype), p.input(x.shape, dtype), transposed, 1e-8, 1e-8
    graph = xg.load(p.to_bytes([p.call("addmm", *arguments, shape=(4, 3), dtype=dtype)]))
    expected = (x.astype(float) @ weights.astype(float).T + 1) * 1e-8
    actual = device(graph)(x)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual.astype(float), expected, float(ml_dtypes.finfo(dtype).eps))
    assert {v.dtype for v in graph.values if v.data is not None and v.ndim == 2} == {
        np.dtype(dtype)
    }


def test_a_table_of_embeddings_stays_narrow():
    p = Program()
    y = p.call("embedding", IMAGE, p.input((2,), "int64"), shape=(2, 256), dtype="float16")
    assert [node.op.name for node in xg.load(p.to_bytes([y])).nodes] == ["take"]


@pytest.mark.parametrize("format", ["xnnpack", "vulkan"])
def test_values_stay_wide_through_delegates_and_views(format):
    p, x = Program(), np.full((2, 3), 300, np.float16)
    source, squared, y = (
        p.input((2, 3), "float16"),
        p.tensor((2, 3), "float16", order=(0, 1), address=0),
        p.tensor((3, 2), "float16"),
    )
    backend = f"{format.title()}Backend"
    p.delegate(backend, payload(format, lambda x: x * x + x, dtype=np.float16), [source, squared])
    view = p.tensor((3, 2), "float16", address=0)
    p.delegate(backend, payload(format, lambda x: x.sqrt(), (3, 2), dtype=np.float16), [view, y])
    np.testing.assert_array_equal(
        run(p, [y], x), np.full((3, 2), 90300**0.5, np.float16), strict=True
    )


def test_a_cast_in_the_model_rounds_a_tensor_but_not_a_number():
    p, x = Program(), np.float32([1.0001, 3000.5])
    half = functools.partial(p.call, dtype="float16")
    rounded = half("_to_copy", p.input((2,)), shape=(2,))
    small = half("mul", rounded, half("_to_copy", np.array(1e-9)), shape=(2,))
    y = p.call("_to_copy", small, shape=(2,))
    np.testing.assert_allclose(run(p, [y], x), x.astype(np.float16).astype(float) * 1e-9, 1e-6)


def test_a_cast_survives_a_payload():
    b, x = xg.Builder(), np.float32([1.0001, 3000.5])
    graph = b.output("y", b.input("x", (2,)).astype(np.float16).astype(np.float32) * 2).build()
    assert xg.Session(xg.load(graph.to_bytes("executorch-xnnpack")))(x).tolist() == [2, 6000]


def test_float64_constants_keep_their_digits():
    p, factors = Program(), np.array([[1e5 + 0.1], [np.pi * 1e6]])
    double = functools.partial(p.call, dtype="float64")
    steps = double("mul", double("arange", 0.1, 5, 1, shape=(5,)), 1000.1, shape=(5,))
    table = double("sin", double("mul", factors, steps, shape=(2, 5)), shape=(2, 5))
    rows = double("index_select", table, 0, p.input((3,), "int64"), shape=(3, 5))
    above = p.call("gt", factors, 1e5 + 0.0999999, shape=(2, 1), dtype="bool")
    actual, is_above = run(p, [p.call("_to_copy", rows, shape=(3, 5)), above], np.int64([1, 0, 1]))
    expected = np.sin(factors * ((np.arange(5) + 0.1) * 1000.1))[[1, 0, 1]]
    np.testing.assert_array_equal(actual, expected.astype(np.float32), strict=True)
    assert is_above.all()


def test_float64_is_not_computed_on_at_run_time():
    p = Program()
    wide = p.call("_to_copy", p.input((3,)), shape=(3,), dtype="float64")
    total = p.call("sum", wide, None, dtype="float64")
    with pytest.raises(xg.Error, match="moved and cast, but not computed on"):
        xg.load(p.to_bytes([p.call("_to_copy", total)]))
