"""Rotary embedding at positions that are given with each run."""

import numpy as np
import pytest
from sketch import Sketch, evaluate, graph_of

import xgraph as xg

ANGLES = np.arange(50)[:, None] * 0.9 ** np.arange(6)
TABLE = np.concatenate([np.cos(ANGLES), np.sin(ANGLES)], axis=1).astype(np.float32)
X = Sketch(0).data((2, 3, 4, 12))


def rope(x, positions):
    return x.rope(TABLE, positions)


@pytest.mark.parametrize("positions", [[7, 0, 49], [[7, 8, 9], [30, 2, 2]]])
def test_it_turns_each_pair_as_a_complex_number(device, positions):
    positions = np.array(positions)
    turned = (X[..., :6] + 1j * X[..., 6:]) * np.exp(1j * ANGLES[positions])[..., None, :]
    expected = np.concatenate([turned.real, turned.imag], axis=-1)
    np.testing.assert_allclose(evaluate(device, rope, X, positions), expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_the_rotation_is_one_step(shape):
    graph = graph_of(rope, X, positions := np.zeros(shape, np.int32))
    inputs = {port.name: x for port, x in zip(graph.inputs, (X, positions), strict=True)}
    assert [step.kernel for step in xg.Session(graph).plan(inputs).steps] == ["gather", "rotate"]


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        (np.zeros(3, "f"), "must be integers"),
        (np.zeros((), "i"), "must be integers of shape"),
        (np.zeros(1, "i"), "count of positions must be 3"),
        (np.zeros((3, 3), "i"), "must be 1 or 2"),
    ],
)
def test_bad_positions_are_refused(positions, message):
    with pytest.raises(xg.Error, match=message):
        graph_of(rope, X, positions)


def test_a_run_needs_a_position_in_the_table_for_each_token(device):
    b = xg.Builder()
    x, positions = b.input("x", (2, "n", 4, 12)), b.input("positions", ("m",), np.int64)
    session = device(b.output("y", rope(x, positions)).build())
    for wrong in [0], [0, 1, 50]:
        with pytest.raises(xg.Error):
            session(X, np.array(wrong))
