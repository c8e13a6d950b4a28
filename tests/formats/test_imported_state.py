"""TFLite's variables and ExecuTorch's mutable buffers become state."""

from pathlib import Path

import numpy as np
import pytest
from devices import CPUS
from programs import Program
from tflite_cases import int8_lstm, lstm
from tflite_models import Model, litert_runs

import xgraph as xg
from xgraph.compiler.state import choose_storage
from xgraph.formats import WRITERS, tflite

SAMPLES = Path(__file__).parent / "samples" / "state"


def follows_litert(m, data, graph, device=CPUS[-1], atol=1e-5):
    runs = [[m.random(array.shape, array.dtype) for array in m.arrays] for _ in range(3)]
    session = device(graph)
    state = session.new_state()
    for arrays, (wanted,) in zip(runs, litert_runs(data, runs), strict=True):
        actual = session(*arrays, state=state)
        np.testing.assert_allclose(actual.astype(float), wanted.astype(float), atol=atol)
    return state


def sliding_window(initial, quant=None):
    """Each run sums a window, from which it drops the oldest sample."""
    m = Model()
    m.effect("ASSIGN_VARIABLE", m.handle("window"), m.constant(initial, quant))
    m.end_initializer()
    x, window = m.input((1,), initial.dtype, quant), m.handle("window")
    typed = {"dtype": initial.dtype, "quant": quant}
    old = m.op("READ_VARIABLE", window, shape=(3,), **typed)
    joined = m.op("CONCATENATION", old, x, options="Concatenation", shape=(4,), **typed)
    m.effect("ASSIGN_VARIABLE", window, m.op("SLICE", joined, [1], [3], shape=(3,), **typed))
    new = m.op("READ_VARIABLE", m.handle("window"), shape=(3,), **typed)
    return m, m.to_bytes(m.op("CONCATENATION", old, new, options="Concatenation", **typed))


@pytest.mark.parametrize(
    ("initial", "quant", "names"),
    [
        (np.zeros(3, np.float32), None, ["window"]),
        (np.float32([1, -2, 3]), None, ["window", "has run"]),
        (np.full(3, -5, np.int8), (0.1, -5), ["window", "has run"]),
    ],
)
def test_resource_variables(initial, quant, names, device):
    m, data = sliding_window(initial, quant)
    assert list(follows_litert(m, data, xg.load(data), device)) == names


def test_an_initial_value_gives_way_to_the_callers_and_to_later_zeros():
    session = xg.Session(xg.load(sliding_window(np.float32([1, -2, 3]))[1]))
    state, zero = session.new_state(), np.zeros(1, np.float32)
    state["window"] = np.float32([7, 0, 0])
    assert session(zero, state=state).tolist() == [7, 0, 0, 0, 0, 0]
    assert not session(zero, state=state).any()


def test_a_variable_that_only_the_initializer_assigns_is_a_constant():
    m = Model()
    m.effect("ASSIGN_VARIABLE", m.handle("gain"), [2.0, 3.0])
    m.end_initializer()
    gain = m.op("READ_VARIABLE", m.handle("gain"), dtype="float32", shape=(2,))
    graph = xg.load(m.to_bytes(m.op("MUL", m.input((2,)), gain)))
    assert xg.Session(graph)(np.float32([1, 2])).tolist() == [2, 6]


def test_a_variable_cannot_change_its_shape():
    m = Model()
    old = m.op("READ_VARIABLE", handle := m.handle("grows"), dtype="float32", shape=(2,))
    joined = m.op("CONCATENATION", old, m.input((1,)), options="Concatenation")
    m.effect("ASSIGN_VARIABLE", handle, joined)
    with pytest.raises(xg.Error, match=r"'grows'.*cannot update"):
        xg.load(m.to_bytes(joined))


def test_a_variable_tensor_is_read_before_it_is_written():
    m = Model()
    last, x = m.tensor((2,), is_variable=True), m.input((2,))
    y = m.op("SUB", x, last, shape=(2,))
    m.op("NEG", x)
    m.operators[-1]["outputs"] = [last.index]
    data = m.to_bytes(y)
    follows_litert(m, data, tflite.read(memoryview(data), state=True))


@pytest.mark.parametrize("form", ["plain", "time_major", "peepholes", "projected", "normalized"])
@pytest.mark.parametrize("layer", [lstm, int8_lstm])
def test_an_lstm_has_state_on_request(layer, form, tmp_path):
    m = Model()
    (path := tmp_path / "lstm.tflite").write_bytes(data := m.to_bytes(layer(m, form)))
    assert not xg.load(path).states
    graph = tflite.load(path, state=True)
    assert len(follows_litert(m, data, graph, atol=1e-5 if layer is lstm else 2)) == 2


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.pte")), ids=lambda path: path.stem)
def test_mutable_buffers(path, device):
    graph, runs = xg.load(path), np.load(path.with_suffix(".npz"))
    session = device(graph)
    state = session.new_state()
    for x, y in zip(runs["x"], runs["y"], strict=True):
        np.testing.assert_allclose(session(x, state=state), y, atol=1e-5, strict=True)
    assert choose_storage(graph, max(graph.states, key=lambda s: np.prod(s.shape))).is_donated


def test_buffers_keep_their_names():
    names = {state.name for state in xg.load(SAMPLES / "buffers_initialized.pte").states}
    assert names == {"cache", "mean", "count", "has run"}


def test_a_view_shows_a_write_to_its_buffer():
    p = Program()
    x, buffer, view = p.input((2, 2)), p.tensor((2, 2), address=0), p.tensor((4,), address=0)
    before = p.call("neg", view, shape=(4,))
    p.kernel("add_", [buffer, x, p.argument(1)], buffer)
    p.instructions[-1]["instr_args"][1]["args"].pop()  # It has no `out` parameter.
    session = xg.Session(xg.load(p.to_bytes([p.call("mul", view, before, shape=(4,))])))
    state, twos = session.new_state(), np.full((2, 2), 2, np.float32)
    assert [session(twos, state=state)[0] for _ in range(3)] == [0, -8, -24]


@pytest.mark.parametrize("format", [name for name in WRITERS if "torch" in name])
def test_payloads_refuse_state(format):
    b = xg.Builder()
    total = (held := b.state("total", (2,))) + b.input("x", (2,))
    graph = b.update(held, total).output("y", total + total).build()
    with pytest.raises(xg.Error, match=r"cannot hold the states \['total'\]"):
        graph.to_bytes(format)
    assert len(xg.load(graph.without_state().to_bytes(format)).outputs) == 2
