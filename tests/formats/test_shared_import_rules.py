"""What the importers of ONNX, TFLite and ExecuTorch have in common."""

import functools
import itertools
import math

import numpy as np
import pytest
from programs import Program
from tflite_models import Model

import xgraph as xg
from xgraph.formats import slices
from xgraph.formats.ordering import dependency_order
from xgraph.ir import dims

X = np.linspace(-4, 4, 32, dtype=np.float16)


def tanh_gelu(x, multiply, add, tanh):
    def half(number):
        return np.array(number, np.float16)

    cubic = multiply(multiply(multiply(x, x), x), half(0.044715))
    inner = multiply(add(x, cubic), half(math.sqrt(2 / math.pi)))
    return multiply(multiply(x, half(0.5)), add(tanh(inner), half(1)))


def tflite_gelu():
    m = Model()
    ops = (functools.partial(m.op, name) for name in ("MUL", "ADD", "TANH"))
    return m.to_bytes(tanh_gelu(m.input(X), *ops))


def executorch_gelu():
    p = Program()
    call = functools.partial(p.call, shape=X.shape, dtype="float16")
    ops = (
        functools.partial(call, "mul"),
        lambda a, b: call("add", a, b, 1),
        lambda a: call("tanh", a),
    )
    return p.to_bytes([tanh_gelu(p.input(X.shape, "float16"), *ops)])


@pytest.mark.parametrize("model", [tflite_gelu, executorch_gelu])
def test_a_gelu_with_float16_coefficients_becomes_one_op(model):
    graph = xg.load(model())
    assert [node.op.name for node in graph.nodes if node.op.name != "cast"] == ["approx_gelu"]
    expected = tanh_gelu(X.astype(np.float64), np.multiply, np.add, np.tanh)
    np.testing.assert_allclose(xg.Session(graph)(X), expected, 2e-3, 1e-4)


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_a_span_picks_what_python_does(step):
    k, n = dims.named("k"), dims.named("n")
    bounds = None, 0, 2, -2, 1 << 62, -(1 << 62), k, -k, k - n
    for start, stop in itertools.product(bounds, repeat=2):
        dynamic = slices.span(start, stop, step, n)
        for size, amount in itertools.product(range(5), range(6)):
            value = dims.evaluator({"n": size, "k": amount})
            ends = [None if bound is None else value(bound) for bound in (start, stop)]
            for first, count, _ in map(value, dynamic), slices.span(*ends, step, size):
                assert range(first, first + count * step, step) == range(size)[slice(*ends, step)]


def test_operators_follow_their_writers_and_a_cycle_is_cut():
    assert list(dependency_order(["", "a", "b"], "abc")) == [0, 1, 2]
    assert list(dependency_order(["c", "", "b"], "abc")) == [1, 2, 0]
    assert sorted(dependency_order("ba", "ab")) == [0, 1]
