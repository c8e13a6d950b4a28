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


def test_a_call_takes_inputs_by_name():
    b = xg.Builder()
    x, y = b.input("x", ("n", 4)), b.input("y", ("n", 3))
    with pytest.raises(xg.Error, match=r"left to name are \['y'\], not \['x'\]"):
        _layer()(x, x=y)
    total, flat = _layer()(y=y, x=x)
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


def _named_layers():
    b = xg.Builder()
    x, shift = b.input("x", ("n", 4)), b.input("shift", (3,))
    hidden = x.fully_connected(b.constant(WEIGHTS).named("w")).relu().named("hidden")
    return b.output("y", (hidden + shift).flatten()).build()


X, SHIFT = RNG.standard_normal((5, 4), np.float32), np.float32([1, 2, 3])
HIDDEN = np.maximum(X @ WEIGHTS.T, 0)


def _assert_gives(graph, arrays, expected):
    np.testing.assert_allclose(xg.Session(graph)(*arrays), expected, atol=1e-5)
    assert xg.load(graph.to_text()) == graph


def test_calls_keep_names_apart_and_share_weights():
    b, layers = xg.Builder(), _named_layers()
    x = b.input("x", ("n", 4))
    total = layers(x, SHIFT) + layers(-x, SHIFT)
    with b.scope("third"):
        graph = b.output("y", total + layers(x, SHIFT)).build()
    assert graph.names[2:] == ("hidden", "hidden_1", "third/hidden", "third/w", "w")
    expected = (HIDDEN + 3 * SHIFT).ravel()
    _assert_gives(graph.replace({"w": WEIGHTS * 0}), [X], expected)


def test_scopes_give_each_call_its_own_state():
    b = xg.Builder()
    x = b.input("x", ("n", 2))
    first = _running_total()(x)
    with pytest.raises(xg.Error, match="state 'rows'"):
        _running_total()(x)
    with b.scope("again"):
        graph = b.output("a", first).output("b", _running_total()(x[:1])).build()
    assert [state.name for state in graph.states] == ["rows", "again/rows"]
    assert [state.name for state in graph.extract(outputs=["b"]).states] == ["again/rows"]
    stateless = graph.extract(["x", "rows"], ["a"])
    _assert_gives(stateless, [X[:, :2], X[:2, 2:]], X[:, :2].sum(0) + X[:2, 2:].sum(0))


def test_extract():
    graph = _named_layers()
    _assert_gives(graph.extract(outputs=["hidden"]), [X], HIDDEN)
    _assert_gives(graph.extract(["shift", "hidden"]), [SHIFT, X[:, 1:]], (X[:, 1:] + SHIFT).ravel())
    _assert_gives(graph.extract(["x", "w"], ["hidden"]), [X, WEIGHTS * 2], HIDDEN * 2)
    for inputs, message in (["hidden"], r"depend on the inputs \['shift'\]"), (["x", "x"], "list"):
        with pytest.raises(xg.Error, match=message):
            graph.extract(inputs)


def test_extract_refuses_a_size_that_the_cut_has_lost():
    b = xg.Builder()
    x = b.input("x", ("n", "m"))
    graph = b.output("y", x.flatten().exp().named("flat").reshape(x.shape)).build()
    with pytest.raises(xg.Error, match="uses the size 'm'"):
        graph.extract(["flat"])


def test_replace():
    graph = _named_layers()
    _assert_gives(graph.replace({"w": WEIGHTS * 2}), [X, SHIFT], (HIDDEN * 2 + SHIFT).ravel())
    edited = graph.replace({"hidden": lambda old: (-old).named("minus") * 1, "shift": SHIFT})
    _assert_gives(edited, [X], (SHIFT - HIDDEN).ravel())
    _assert_gives(edited.extract(outputs=["minus"]), [X], -HIDDEN)
    scaled = graph.replace({"x": lambda x: x * 3, "y": lambda y: y + 1})
    _assert_gives(scaled, [X, SHIFT], (HIDDEN * 3 + SHIFT + 1).ravel())
    _assert_gives(graph.replace({"x": X}), [SHIFT], (HIDDEN + SHIFT).ravel())
    assert graph == _named_layers()
    for new in WEIGHTS[:1], WEIGHTS.astype(np.int32):
        with pytest.raises(xg.Error, match=r"'w': the array must be float32\[3, 4\]"):
            graph.replace({"w": new})


def test_graphs_with_control_flow_are_called_cut_and_edited():
    b = xg.Builder()
    x, gain = b.input("x", ("n",)), b.constant(2.0).named("gain")
    kept = x[x > 0].named("kept")
    total, _ = b.scan(lambda carry, item: ((carry * gain).named("scaled") + item, None), 0.0, kept)
    y = b.cond(total.named("total") > 0, lambda: kept * total, lambda: kept)
    graph, x = xg.load(b.output("y", y).build().to_bytes()), np.float32([1, -5, 3])
    _assert_gives(graph.extract(outputs=["kept"]), [x], [1, 3])
    _assert_gives(graph.extract(["kept"], ["total"]), [x], -3)
    _assert_gives(graph.replace({"gain": 4.0}), [x], [7, 21])
    _assert_gives(graph.replace({"scaled": lambda old: old + 1}), [x], [8, 24])
    _assert_gives(graph.replace({"kept": lambda old: old * 2}), [x], [20, 60])
    with pytest.raises(xg.Error, match="inside a loop"):
        graph.extract(outputs=["scaled"])
    b = xg.Builder()
    twice = b.output("y", graph(graph(b.input("x", ("m",))) - 6)).build()
    _assert_gives(twice, [x], [81])
    _assert_gives(twice.extract(outputs=["kept_1"]), [x], [9])
