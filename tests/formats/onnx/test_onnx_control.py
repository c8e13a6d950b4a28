"""ONNX's branches, loops, recurrent layers and computed shapes, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import check, load, model, normal, weights

import xgraph as xg


def test_if_with_branches_of_two_shapes(device):
    proto = model(
        "(float[n, 3] x, bool c) => (float y, int64 s)",
        """h = Relu(x)
        y = If (c) <then_branch = a () => (float[?, 3] r) { r = Concat <axis = 0> (h, x) },
                    else_branch = b () => (float[?, 3] r) { r = ReduceMax(h, zero) }>
        s = Shape(y)""",
        zero=[0],
    )
    runs = ([normal(n, 3), np.array(c)] for n in (1, 4) for c in (True, False))
    check(proto, *runs, device=device)


def test_loop_whose_values_grow(device):
    proto = model(
        "(float[n] x, int64 most, float limit) => (float y, float sums, int64 steps)",
        """y, sums, steps = Loop (most, yes, x) <body = b (int64 i, bool c, float[?] h) =>
            (bool going, float[?] g, float total, int64 j) {
            a = Abs(x)
            g = Concat <axis = 0> (h, a)
            total = ReduceSum <keepdims = 0> (g)
            going = Less(total, limit)
            j = Identity(i) }>""",
        yes=True,
    )
    settings = (40, 1e9), (2**63 - 1, 20), (1, 1e9)
    check(
        proto, *([normal(3), np.array(n), np.float32(x)[...]] for n, x in settings), device=device
    )


def test_a_counted_loop_knows_its_length():
    proto = model(
        "(float[n, 2] x) => (float y)",
        """s = Shape <end = 1> (x)
        n = Squeeze(s)
        y = Loop (n, yes) <body = b (int64 i, bool c) => (bool going, float[2] row) {
            going = Identity(c)
            row = Gather(x, i) }>""",
        yes=True,
    )
    assert load(proto).outputs[0].shape == ("n", 2)
    check(proto, [normal(5, 2)])


def test_a_long_loop_is_not_unrolled():
    proto = model(
        "(int64 x) => (int64 y)",
        """y = Loop (count, , x) <body = b (int64 i, bool c, int64 h) => (bool d, int64 g) {
            d = Identity(c)
            g = Add(h, i) }>""",
        count=100_000,
    )
    assert len((graph := load(proto)).nodes) < 20
    assert xg.Session(graph)(7) == 7 + sum(range(100_000))


def test_scan_along_other_axes_and_backward(device):
    proto = model(
        "(float[2] h, float[2, n] x, float[n, 2] z) => (float last, float y)",
        """last, y = Scan (h, x, z) <num_scan_inputs = 2, scan_input_axes = [1, 0],
            scan_input_directions = [0, 1], scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] s, float[2] p, float[2] q) => (float[2] t, float[2] out) {
            m = Mul(s, p)
            t = Add(m, q)
            out = Tanh(t) }>""",
    )
    check(proto, *([normal(2), normal(2, n), normal(n, 2)] for n in (1, 6)), device=device)


@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [
        ("LSTM", 4, ""),
        ("GRU", 3, ", linear_before_reset = 1"),
        (
            "GRU",
            3,
            ', activations = ["HardSigmoid", "Softsign", "HardSigmoid", "Elu"],'
            " activation_alpha = [0.25, 0.3, 0.5], activation_beta = [0.5, 0.4]",
        ),
        ("RNN", 1, ""),
    ],
)
def test_recurrent_layers_over_a_dynamic_length(device, operator, gates, attributes):
    proto = model(
        "(float[steps, batch, 5] x, int32[batch] lengths) => (float y, float h)",
        f'y, h = {operator} <hidden_size = 8, direction = "bidirectional"{attributes}>'
        " (x, w, r, b, lengths)",
        w=weights(2, 8 * gates, 5),
        r=weights(2, 8 * gates, 8),
        b=normal(2, 16 * gates),
    )
    runs = [normal(7, 3, 5), np.int32([7, 2, 4])], [normal(3, 2, 5), np.int32([1, 3])]
    check(proto, *runs, device=device)


def test_shapes_that_a_run_computes(device):
    proto = model(
        "(float[n, 6] x, int64[1] k) => (float a, float b, float c, int64 d, float e)",
        """rows = Shape <end = 1> (x)
        positive = Abs(k)
        target = Concat <axis = 0> (rows, k, positive)
        sizes = Concat <axis = 0> (positive, rows, one)
        cut = Slice(x, zero, positive, one)
        a = Reshape(cut, target)
        b = Slice(x, k, end)
        ones = ConstantOfShape <value = float[1] {1}> (sizes)
        c = Mul(ones, x)
        stop = Squeeze(k)
        d = Range(three, stop, back)
        pads = Concat <axis = 0> (zero, k, zero, one)
        e = Pad(x, pads)""",
        **{"zero": [0], "one": [1], "end": [2**63 - 1], "three": 3, "back": -1},
    )
    assert load(proto).outputs[2].shape[1:] == ("n", 6)
    check(proto, *([normal(4, 6), np.array([k])] for k in (1, -1)), device=device)
