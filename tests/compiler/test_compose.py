"""Calling a graph on values, and taking graphs apart."""

import numpy as np
import pytest

import xgraph as xg

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((3, 4), np.float32)


def _layer():
    b = xg.Builder()
    x, y = b.input("x", ("n", 4)), b.input("y", ("n", 3))
    total = x.fully_connected(WEIGHTS) + y
    return b.output("total", total).output("flat", total.flatten() * x.shape[0]).build()


def _running_total():
    b = xg.Builder()
    x, past = b.input("x", ("n", 2)), b.state("rows", ("past", 2))
    rows = b.concatenate([past, x])
    return b.update(past, rows).output("sum", rows.sum(0)).build()


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_call_binds_dynamic_sizes_to_those_of_the_values(device):
    b = xg.Builder()
    rows = b.input("image", ("batch", "n", 4)).reshape(-1, 4)
    _, flat = xg.load(_layer().to_bytes())(rows, rows[:, 1:])
    session = xg.Session(b.output("flat", flat).build(), device=device)
    for shape in (2, 3, 4), (1, 5, 4):
        x = RNG.standard_normal(shape, np.float32)
        rows = x.reshape(-1, 4)
        expected = (rows @ WEIGHTS.T + rows[:, 1:]).ravel() * len(rows)
        np.testing.assert_allclose(session(x), expected, atol=1e-4)


def test_a_call_on_like_inputs_gives_an_equal_graph():
    b = xg.Builder()
    total, flat = _layer()(b.input("x", ("n", 4)), b.input("y", ("n", 3)))
    assert b.output("total", total).output("flat", flat).build() == _layer()


def test_sizes_that_a_call_cannot_compare_are_checked_on_each_run():
    b = xg.Builder()
    fixed = b.output("y", b.input("x", (2, 6)) + 1).build()
    b = xg.Builder()
    session = xg.Session(b.output("y", fixed(b.input("x", ("h", "w")))).build())
    assert session(np.zeros((2, 6), np.float32)).sum() == 12
    for shape in (3, 4), (1, 6), (2, 1):
        with pytest.raises(xg.Error, match="cannot take shape"):
            session(np.zeros(shape, np.float32))


def test_a_call_refuses_values_that_do_not_fit():
    b = xg.Builder()
    x, y = b.input("x", (2, 4)), b.input("y", (5, 3))
    for values, message in [
        ((x,), "takes 2 inputs"),
        ((x, y), r"input 'y': it must be float32\[n, 3\], with n = 2, not float32\[5, 3\]"),
        ((x.astype(np.int32), y), "input 'x': it must be float32"),
        ((WEIGHTS, WEIGHTS), "use a Session"),
    ]:
        with pytest.raises(xg.Error, match=message):
            _layer()(*values)


def test_a_call_declares_the_graphs_state():
    b = xg.Builder()
    graph = b.output("y", _running_total()(b.input("x", ("past", 2)) * 2)).build()
    session = xg.Session(graph)
    state = session.new_state()
    session(np.ones((3, 2), np.float32), state=state)
    assert session(np.ones((1, 2), np.float32), state=state).tolist() == [8, 8]
    assert graph.state_dims == ("past_1",)
