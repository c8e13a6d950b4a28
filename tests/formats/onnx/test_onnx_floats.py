"""Models in float16, bfloat16 and float64."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_models import check, load, model, normal, oracle, weights
from onnxruntime.transformers.float16 import convert_float_to_float16

import xgraph as xg
from xgraph.onnx import backend


def half(*numbers):
    return np.array(numbers, np.float16)


@pytest.mark.parametrize(
    "body",
    [
        "a = MatMul(x, w)  y = Div(a, w)",
        "y = Gemm <alpha = 1e-8> (x, w)",
        "a = Mul(x, x)  b = Transpose(a)  c = Concat <axis = 0> (b, w)  d = ReduceMean(c)"
        " y = Sqrt(d)",
        "a = Mul(x, x)  b = ReduceSum(a)  y = Sqrt(b)",
    ],
)
def test_intermediate_values_do_not_overflow(device, body):
    x = np.full((2, 2), 600, np.float16)
    narrow = model("(float16[2, 2] x) => (float16 y)", body, w=x)
    wide = model("(float[2, 2] x) => (float y)", body, w=x.astype(np.float32))
    actual = device(load(narrow))(x)
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual, oracle(wide, x.astype(np.float32))[0], rtol=1e-3)


def test_bfloat16_is_rounded_once():
    body = "a = Add(x, big)  y = Sub(a, big)"
    x, big = (np.array([n], ml_dtypes.bfloat16) for n in (1, 4096))
    y = xg.Session(load(model("(bfloat16[1] x) => (bfloat16 y)", body, big=big)))(x)
    assert (y.dtype, y.item()) == (x.dtype, 1)


@pytest.mark.parametrize(
    "body",
    [
        "y = Cast <to = 1> (h)",
        "g = Transpose(h)  y = Cast <to = 1> (g)",
        "g = IsInf(h)  y = Cast <to = 1> (g)",
        "g = Add(h, h)  y = Cast <to = 1> (g)",
    ],
)
def test_a_cast_rounds_where_onnx_runtimes_does(body):
    proto = model("(float[3] x) => (float y)", f"h = Cast <to = 10> (x)  {body}", 20)
    x = np.float32([1.0001, 70000, 1e-9])
    np.testing.assert_array_equal(xg.Session(load(proto))(x), oracle(proto, x)[0])


def test_a_single_node_keeps_its_dtypes():
    node = onnx.helper.make_node("LayerNormalization", ["x", "scale"], ["y", "mean"])
    y, mean = backend.run_node(node, [half(1, 3), half(1, 1)])
    assert (y.dtype, mean.dtype) == (np.float16, np.float32)


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_a_converted_model_fuses_alike_and_its_weights_stay_narrow(keep_io_types):
    body = """
        e = Gather(table, ids)  q = MatMul(e, w)  t = Transpose <perm = [0, 2, 1]> (e)
        s = MatMul(q, t)  p = Softmax(s)  a = MatMul(p, e)
        b = Div(a, root)  c = Erf(b)  d = Add(c, one)  f = Mul(a, d)  g = Mul(f, half)
        back = Transpose(table)  y = MatMul(g, back)"""
    constants = {"table": weights(50, 8), "w": weights(8, 8), "root": 2**0.5, "one": 1.0}
    proto = model("(int64[1, n] ids) => (float y)", body, half=0.5, **constants)
    ids = [np.array([[3, 49, 0, 7]])]
    wide = check(proto, ids)
    converted = convert_float_to_float16(proto, keep_io_types=keep_io_types)
    narrow = check(converted, ids, tolerance=5e-3)
    del narrow["cast"]
    assert narrow == wide
    assert wide["attention"] == wide["gelu"] == 1
    stored = [v.data for v in load(converted).values if v.data is not None and v.data.size > 8]
    assert {array.dtype for array in stored} == {np.dtype(np.float16)}


TABLE = np.array([[0.1, 2 - 1e-12], [2.0**24 + 1, -1e-60]])


@pytest.mark.parametrize(
    ("result", "body"),
    [
        ("float", "a = Add(t, big)  b = Sub(a, big)  c = Sin(b)  y = Cast <to = 1> (c)"),
        ("float", "a = MatMul(t, t)  b = ReduceSum(a)  y = CastLike(b, x)"),
        ("float", "a = Abs(x)  e = Div(big, big)  y = Pow(a, e)"),
        ("bool", "a = Mul(t, t)  y = Greater(a, t)"),
        ("float", "a = Gather(t, i)  b = Transpose(a)  y = Cast <to = 1> (b)"),
        ("int64", "a = Gather(t, i)  y = Cast <to = 7> (a)"),
        ("float", "a = Cast <to = 11> (x)  b = Concat <axis = 0> (a, t)  y = Cast <to = 1> (b)"),
        (
            "float",
            "n = Shape(i)  a = ConstantOfShape <value = double[1] {0.1}> (n) y = Cast <to = 1> (a)",
        ),
        (
            "float",
            "n = Size(i)  d = Cast <to = 11> (n)  r = Sqrt(d)  f = Cast <to = 1> (r) y = Div(x, f)",
        ),
    ],
)
def test_float64_that_is_gone_before_the_model_runs(result, body):
    signature = f"(float[2, 2] x, int64[n] i) => ({result} y)"
    proto = model(signature, body, t=TABLE, big=np.array(1e9))
    check(proto, [normal(2, 2), np.array([1, 0, 1])], tolerance=1e-7)


@pytest.mark.parametrize(
    "body",
    [
        "a = Gather(t, i)  b = Add(a, a)  y = Cast <to = 1> (b)",
        "a = Gather(t, i)  b = Cast <to = 9> (a)  y = Cast <to = 1> (b)",
        "y = Gather(t, i)",
    ],
)
def test_float64_that_would_have_to_run_is_refused(body):
    with pytest.raises(xg.Error, match="float64 is supported only"):
        load(model("(int64[n] i) => (float y)", body, t=TABLE))
