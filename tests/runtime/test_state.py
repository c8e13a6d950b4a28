"""Values that last between runs, against NumPy doing the same by hand."""

import copy
import mmap
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import devices
import numpy as np
import pytest
from devices import REFERENCE
from sketch import Sketch

import xgraph as xg
from xgraph import reference
from xgraph.runtime import programs

data = Sketch(0).data
WEIGHTS = data((8, 8)) / 3


def decoder(dtype=np.float32):
    b = xg.Builder()
    x = b.input("x", (1, 2, "n", 8))
    past, total = b.state("keys", (1, 2, "past", 8), dtype), b.state("total", (8,))
    keys = past.concatenate(x.fully_connected(WEIGHTS).astype(dtype), axis=2)
    b.update(past, keys).update(total, total + x.sum((0, 1, 2)))
    real = keys.astype(np.float32)
    return b.output("y", x.attention(real, real, causal="end") + total).build()


def by_hand(chunks):
    """The decoder's last result, after these chunks."""
    keys, x = np.concatenate(chunks, 2).astype(np.float64) @ WEIGHTS.T, chunks[-1]
    scores = x @ keys.swapaxes(2, 3) / 8**0.5
    seen = np.tri(*scores.shape[2:], keys.shape[2] - x.shape[2], dtype=bool)
    weights = np.exp(scores) * seen
    total = sum(chunk.sum((0, 1, 2)) for chunk in chunks[:-1])
    return weights / weights.sum(3, keepdims=True) @ keys + total


def tokens(n):
    return data((1, 2, n, 8))


def assert_follows(session, state, chunks, *more):
    for chunk in more:
        chunks.append(chunk)
        np.testing.assert_allclose(session(chunk, state=state), by_hand(chunks), atol=2e-4)


def started(device, *counts):
    session, chunks = device(decoder()), []
    state = session.new_state()
    assert_follows(session, state, chunks, *map(tokens, counts))
    return session, state, chunks


def test_a_cache_grows_past_its_capacity(device):
    _, state, chunks = started(device, 1, 1, 5, 0, 56, 1, 1, 70, 1)
    assert state.sizes == {"past": 136} and list(state) == ["keys", "total"]
    np.testing.assert_allclose(state["keys"], np.concatenate(chunks, 2) @ WEIGHTS.T, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_appending_costs_only_what_it_writes(native_device, dtype):
    b = xg.Builder()
    x, past = b.input("x", (2, "n", 8)), b.state("past", (2, "length", 8), dtype)
    b.update(past, past.concatenate(x.astype(dtype), x.tanh().astype(dtype), axis=1))
    session = native_device(b.output("y", x.sum()).build())
    state, new = session.new_state(length=5000), data((2, 3, 8))
    assert sum(step.bytes for step in session.plan({"x": new}, state=state).steps) < 2000
    session(new, state=state)
    expected = np.concatenate([np.zeros((2, 5000, 8)), new, np.tanh(new)], 1)
    np.testing.assert_allclose(state["past"], expected, atol=2e-3)


def test_decoding_inside_given_ranges_compiles_nothing(native_device, monkeypatch):
    session = native_device(decoder(), sizes={"n": 1, "past": (30, 70)})
    state, chunks = session.new_state(), []
    assert_follows(session, state, chunks, tokens(30))
    monkeypatch.setattr(programs.ProgramBackend, "_build", lambda *_: pytest.fail("it compiled"))
    assert_follows(session, state, chunks, *map(tokens, [1] * 40))


def test_a_cache_of_no_or_one_token_needs_no_program_of_its_own(native_device):
    session, _, _ = started(native_device, 1, 1, 1, 1)
    assert len(session.backend.programs) == 1


@pytest.mark.linux
def test_spare_capacity_is_not_resident():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    b = xg.Builder()
    x, past = b.input("x", (32, "n", 256)), b.state("past", (32, "length", 256))
    session = xg.Session(b.update(past, past.concatenate(x, axis=1)).output("y", x[0, 0]).build())
    chunk = np.ones((32, 1024, 256), np.float32)
    session(chunk, state=session.new_state())
    before, state = resident(), session.new_state()
    session(chunk, state=state)
    assert resident() - before < 1.3 * chunk.nbytes


def test_updates_read_the_old_values(device):
    b = xg.Builder()
    first, second, fixed = (b.state(name, (), np.int64) for name in ("first", "second", "fixed"))
    b.update(first, second).update(second, first + second + fixed)
    session = device(b.output("first", first).build())
    state = session.new_state()
    state["second"], state["fixed"] = 1, 1
    assert [session(state=state) for _ in range(7)] == [0, 1, 2, 4, 7, 12, 20]
    assert state["fixed"] == 1


def test_a_window_slides(device):
    b = xg.Builder()
    x, recent = b.input("x", ("n",)), b.state("recent", ("kept",))
    joined = recent.concatenate(x)
    session = device(b.update(recent, joined[-4:]).output("y", joined).build())
    state = session.new_state()
    results = [session(chunk, state=state).tolist() for chunk in ([1], [2, 3, 4, 5], [6])]
    assert results == [[1], [1, 2, 3, 4, 5], [2, 3, 4, 5, 6]]
    state.truncate(kept=2)
    assert session([9], state=state).tolist() == [3, 4, 9]


def test_a_size_that_an_input_shares_comes_from_the_first_run(device):
    b = xg.Builder()
    x, total = b.input("x", ("batch", 2)), b.state("total", ("batch", 2))
    session = device(b.update(total, total + x).output("y", total).build())
    state = session.new_state()
    with pytest.raises(xg.Error, match="no size 'batch' yet"):
        state["total"]
    assert session.new_state(batch=3)["total"].tolist() == [[0, 0]] * 3
    session([[1, 2]], state=state)
    with pytest.raises(xg.Error, match="make 'batch' 2, but the state has 1"):
        session([[1, 2], [3, 4]], state=state)
    assert session([[1, 2]], state=state).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "fork", [xg.State.copy, copy.deepcopy, lambda state: pickle.loads(pickle.dumps(state))]
)
def test_a_copy_goes_its_own_way(device, fork):
    session, state, chunks = started(device, 4, 1)
    other, others = fork(state), list(chunks)
    assert_follows(session, state, chunks, tokens(2))
    assert_follows(session, other, others, tokens(1), tokens(1))
    assert_follows(session, state, chunks, tokens(1))


def test_a_state_moves_between_sessions_of_equal_graphs(native_device):
    session, state, chunks = started(native_device, 4, 1)
    assert_follows(REFERENCE(xg.load(session.graph.to_bytes())), state, chunks, tokens(2))
    assert_follows(session, state, chunks, tokens(1))
    with pytest.raises(xg.Error, match="another graph"):
        native_device(decoder(np.float16))(tokens(1), state=state)


def test_truncating_and_setting(device):
    session, state, chunks = started(device, 4)
    total = state["total"]
    session(tokens(3), state=state)
    state.truncate(past=4)
    state["total"] = total
    assert_follows(session, state, chunks, tokens(1))
    fresh = session.new_state()
    for name, array in state.items():
        fresh[name] = array
        array[...] = 0
    assert_follows(session, fresh, chunks, tokens(2))


def test_a_run_that_raises_leaves_the_state_as_it_was(device):
    b = xg.Builder()
    index, seen, count = b.input("i", (1,), np.int64), b.state("seen", ("n",)), b.state("count", ())
    b.update(seen, seen.concatenate(b.gather(np.float32([5, 6]), index))).update(count, count + 1)
    session = device(b.output("y", count).build())
    state = session.new_state()
    session([1], state=state)
    with pytest.raises(xg.Error, match="out of range"):
        session([2], state=state)
    session([0], state=state)
    assert (state["seen"].tolist(), state["count"]) == ([6, 5], 2)


def test_steps_that_repeat_check_what_may_differ(native_device):
    b = xg.Builder()
    x, total, seen = (
        b.input("x", ("batch",)),
        b.state("total", ("batch",)),
        b.state("seen", ("past",)),
    )
    b.update(total, total + x).update(seen, joined := b.concatenate([seen, x]))
    session = native_device(b.output("y", total + joined.sum()).build())
    first, second, wide = (session.new_state() for _ in range(3))
    session(np.ones(3, np.float32), state=wide)
    for step in range(80):
        for state, unit in (first, 1), (second, 2):
            y = session(np.full(2, unit, np.float32), state=state)
            assert y.tolist() == [unit * (3 * step + 2)] * 2
    with pytest.raises(xg.Error, match="the state has 3"):
        session(np.ones(2, np.float32), state=wide)
    first.truncate(past=4)
    assert session(np.ones(2, np.float32), state=first.copy()).tolist() == [86, 86]
    session.close()
    with pytest.raises(xg.Error, match="closed"):
        session(np.ones(2, np.float32), state=second)


def test_run_and_bind_take_a_state(device):
    session, state, chunks = started(device, 3)
    x, y = tokens(1), tokens(1)
    step = session.bind({"x": x}, {"y": y}, state=state)
    for _ in range(3):
        x[:] = tokens(1)
        step()
        chunks.append(x.copy())
        np.testing.assert_allclose(y, by_hand(chunks), atol=2e-4)
    result = session.run({"x": x}, state=state)["y"]
    np.testing.assert_allclose(result, by_hand([*chunks, x]), atol=2e-4)


def test_one_session_serves_many_states_at_once(native_device):
    session = native_device(decoder())
    streams = [[tokens(n) for n in (2 + i % 3, 1, 1, 1, 1)] for i in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda run: assert_follows(session, session.new_state(), [], *run), streams))


def test_a_state_takes_one_run_at_a_time(monkeypatch):
    session, state, chunks = started(devices.REFERENCE, 3)
    inside, done, run = threading.Event(), threading.Event(), reference.run

    def slow_run(*arguments):
        inside.set()
        assert done.wait(20)
        return run(*arguments)

    monkeypatch.setattr(reference, "run", slow_run)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(assert_follows, session, state, chunks, tokens(1))
        assert inside.wait(20)
        for use in lambda: session(tokens(1), state=state), lambda: state["keys"], state.copy:
            with pytest.raises(xg.Error, match="in use"):
                use()
        done.set()
        first.result()


def test_ports_become_state_and_back(device):
    plain = decoder().without_state()
    assert [port.name for port in plain.outputs] == ["y", "next keys", "next total"]
    graph = plain.with_state({"keys": "next keys", "total": "next total"})
    assert graph == decoder()
    session = device(graph)
    assert_follows(session, session.new_state(), [], tokens(2), tokens(1))


@pytest.mark.parametrize("form", ["xgraph", "text"])
def test_state_is_saved(form):
    graph = xg.load(decoder().to_bytes(form))
    assert graph == decoder() != decoder().without_state()
    assert [(state.name, state.shape) for state in graph.states] == [
        ("keys", (1, 2, "past", 8)),
        ("total", (8,)),
    ]


def two_caches(extra):
    b = xg.Builder()
    x, first, second = b.input("x", ("n",)), b.state("a", ("past",)), b.state("b", ("past",))
    b.update(first, first.concatenate(x)).update(second, second.concatenate(x[:extra]))
    return b.output("y", first).build()


def _set(state, name, array):
    state[name] = array
    return state


@pytest.mark.parametrize(
    ("misuse", "problem"),
    [
        (lambda s: s([1]), "pass state="),
        (lambda s: s([1], state={}), "pass state="),
        (lambda s: s.bind({"x": data(1)}, {"y": data(0)}), "pass state="),
        (lambda s: s([1, 2, 3], state=s.new_state()), "state 'b' has 2 elements along 'past'"),
        (lambda s: s([1], state=_set(s.new_state(), "a", [1])), "set every state"),
        (lambda s: s.new_state(n=1), "no size 'n'"),
        (lambda s: s.new_state(past=-1), "cannot be -1"),
        (lambda s: s.new_state(past=1 << 50), "limit"),
        (lambda s: s.new_state()["c"], "no state 'c'"),
        (lambda s: s.new_state().truncate(past=1), "only 0"),
        (lambda s: _set(s.new_state(), "a", [[1]]), "must have shape"),
        (lambda s: _set(s.new_state(), "a", np.zeros(1)), "float64"),
        (lambda s: xg.Session(s.graph.without_state()).new_state(), "no state"),
        (lambda s: s.graph.with_state({"x": "z"}), "no output 'z'"),
    ],
)
def test_misuse_is_explained(misuse, problem):
    with pytest.raises(xg.Error, match=problem):
        misuse(xg.Session(two_caches(2)))


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (lambda b, x, s: b.update(x, x), "from this builder's state"),
        (lambda b, x, s: b.update(s, s).update(s, s), "an update already"),
        (lambda b, x, s: b.update(s, s[:, :2]), "cannot update"),
        (lambda b, x, s: b.update(s, s.astype("int32")), "cannot update"),
        (
            lambda b, x, s: b.update(s, s.pad([(1, 0), (0, 0)])).output("y", x).build(),
            "no input has",
        ),
        (lambda b, x, s: b.state("x", ()), "taken"),
        (lambda b, x, s: b.output("y", b.input("s", ())).build(), "taken"),
    ],
)
def test_a_bad_state_is_refused_while_building(record, problem):
    b = xg.Builder()
    with pytest.raises(xg.Error, match=problem):
        record(b, b.input("x", ("n",)), b.state("s", ("n", 3)))


def test_an_update_whose_size_is_a_broadcast(device):
    """An ONNX model whose axes have no names gives one."""
    b = xg.Builder()
    total = b.state("total", ("streams", 2))
    updated = total + b.input("x", ("batch", 2))
    session = device(b.update(total, updated).output("y", updated).build())
    for streams in 0, 1, 3:
        state, expected = session.new_state(streams=streams), np.zeros((streams, 2), np.float32)
        for batch in 1, 3 * bool(streams), 1:
            expected = expected + (x := data((batch, 2)))
            np.testing.assert_array_equal(session(x, state=state), expected)
        with pytest.raises(xg.Error, match="broadcast"):
            session(data((2, 2)), state=state)
        np.testing.assert_array_equal(state["total"], expected)
