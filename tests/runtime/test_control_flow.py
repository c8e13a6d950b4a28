"""Branches, loops and sizes found at run time, on every device, against plain Python."""

import re
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xgraph as xg

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def built(function, **inputs):
    b = xg.Builder()
    values = [
        b.input(name, *(kind if isinstance(kind, list) else [kind]))
        for name, kind in inputs.items()
    ]
    results = function(b, *values)
    for i, result in enumerate(results if isinstance(results, tuple) else [results]):
        b.output(f"y{i}", result)
    return b.build()


def check(session, oracle, *arrays):
    got, expected = (
        x if isinstance(x, tuple) else (x,) for x in (session(*arrays), oracle(*arrays))
    )
    for actual, wanted in zip(got, expected, strict=True):
        assert actual.shape == np.shape(wanted)
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)


INTEGER = [(), np.int64]


def test_cond_picks_a_branch(device):
    def function(b, x):
        h = x.exp()
        return b.cond(x.sum() > 0, lambda: (h * 2, 1.0), lambda: (x - h, 2))

    def oracle(x):
        return (np.exp(x) * 2, 1) if x.sum() > 0 else (x - np.exp(x), 2)

    session = device(built(function, x=("n", 3)))
    for n in 1, 4, 0, 9, 4:
        x = normal(n, 3)
        check(session, oracle, x)
        check(session, oracle, -x)


def test_the_other_branch_raises_nothing(device):
    def function(b, x, i):
        return b.cond(i < x.shape[0], lambda: x[i] + x[4], lambda: -1.0)

    session = device(built(function, x=("n",), i=INTEGER))
    assert session(np.arange(6, dtype=np.float32), 3) == 7
    assert session(np.arange(2, dtype=np.float32), 9) == -1
    with pytest.raises(xg.Error, match="out of range"):
        session(np.arange(2, dtype=np.float32), 0)


def test_while_loop_with_a_branch_inside(device):
    def function(b, n):
        def step(carry):
            n, steps = carry
            return b.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        return b.while_loop(lambda carry: carry[0] != 1, step, (n, 0))[1]

    session = device(built(function, n=INTEGER))
    assert [session(n) for n in (1, 2, 6, 27)] == [0, 1, 8, 111]


def test_a_counter_with_a_limit_that_is_fixed_or_not(device):
    def function(b, i, n):
        def step(c):
            return c[0] + 1, c[0], c[2] + c[0] * c[1]

        fixed = b.while_loop(lambda c: c[0] < n, step, (i, -1, 0))
        moving = b.while_loop(lambda c: c[0] < b.arange(n - c[0]).size, step, (i, -1, 0))
        return *fixed, moving[0]

    session = device(built(function, i=INTEGER, n=INTEGER))
    assert list(session(2, 6)) == [6, 5, 36, 3]
    assert list(session(7, 6)) == [7, -1, 0, 7]


def test_carried_values_trade_places(device):
    def function(b, x, y, n):
        return b.while_loop(lambda c: c[2] > 0, lambda c: (c[1], c[0], c[2] - 1), (x, y, n))[:2]

    session = device(built(function, x=(3,), y=(3,), n=INTEGER))
    for n in range(4):
        check(session, lambda x, y, n: (y, x) if n % 2 else (x, y), normal(3), normal(3), n)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", ["n", 0, 1, 5])
def test_scan(device, length, reverse):
    weights = normal(4, 4)

    def function(b, xs, h):
        def cell(h, x):
            h = (h.fully_connected(weights) + x).tanh()
            return h, {"h": h, "total": h.sum()}

        last, ys = b.scan(cell, h, xs, reverse=reverse)
        return last, ys["h"], ys["total"]

    def oracle(xs, h):
        ys = np.zeros_like(xs)
        for i in range(len(xs))[:: -1 if reverse else 1]:
            h = ys[i] = np.tanh(h @ weights.T + xs[i])
        return h, ys, ys.sum((1, 2))

    session = device(built(function, xs=(length, "batch", 4), h=("batch", 4)))
    for n in (3, 0, 1, 20) if length == "n" else (length,):
        check(session, oracle, normal(n, 2, 4), normal(2, 4))


def test_nested_loops_use_outer_values(device):
    def function(b, x):
        def outer(total, row):
            scale = row.max()
            inner, _ = b.scan(lambda c, v: (c * 0.5 + v * scale + x[0, 0], None), total, row)
            return inner, inner

        return b.scan(outer, 0.0, x)[1]

    def oracle(x):
        total, totals = 0, []
        for row in x:
            for v in row:
                total = total * 0.5 + v * row.max() + x[0, 0]
            totals.append(total)
        return np.array(totals)

    session = device(built(function, x=("n", "m")))
    for shape in (3, 4), (1, 1), (5, 2), (0, 2):
        check(session, oracle, normal(*shape))


def test_a_scatter_in_a_loop_leaves_its_source_alone(device):
    def function(b, x):
        start = x * 2
        last, _ = b.scan(lambda c, i: (c.at[i].add(c[i - 1]), None), start, b.arange(1, 5))
        own, _ = b.scan(lambda c, i: (c.at[i].set(0), None), x, b.arange(2))
        return last, start + 0 * last, own

    session, x = device(built(function, x=(5,))), normal(5)
    kept = x.copy()
    check(session, lambda x: (np.cumsum(x * 2), x * 2, np.r_[0, 0, x[2:]]), x)
    np.testing.assert_array_equal(x, kept)


def test_computed_bounds(device):
    def function(b, x, i, j):
        return x[i:j], b.arange(i, j, 2), x[:6].reshape(abs(i) % 3 + 1, -1), x[i:j].sum()

    def oracle(x, i, j):
        return x[i:j], np.arange(i, j, 2), x[:6].reshape(abs(i) % 3 + 1, -1), x[i:j].sum()

    session = device(built(function, x=("n",), i=INTEGER, j=INTEGER))
    for i, j in (0, 3), (2, 50), (-4, -1), (5, 2), (-30, 4):
        check(session, oracle, normal(8), i, j)


def test_sizes_that_differ_between_branches_and_steps(device):
    def function(b, x, k):
        short = b.cond(k > 0, lambda: x[:k], lambda: x)
        return b.while_loop(lambda c: c.sum() > 3, lambda c: c[: c.argmax()], short)

    def oracle(x, k):
        c = x[:k] if k > 0 else x
        while c.sum() > 3:
            c = c[: c.argmax()]
        return c

    session = device(built(function, x=("n",), k=INTEGER))
    for k in 0, 3, 7:
        check(session, oracle, np.arange(9, dtype=np.float32), k)


def test_rows_whose_size_is_found_in_the_body(device):
    graph = built(
        lambda b, x: b.scan(lambda c, k: (c, b.arange(k) * k), None, x)[1], x=[("n",), int]
    )
    session = device(graph)
    assert session(np.full(40, 3)).tolist() == [[0, 3, 6]] * 40
    with pytest.raises(xg.Error):
        session(np.array([2, 3]))


def test_a_negative_size_is_an_error(device):
    session = device(built(lambda b, k: b.broadcast_to(1.0, k), k=INTEGER))
    assert session(2).tolist() == [1, 1]
    with pytest.raises(xg.Error, match="is -3"):
        session(-3)


def with_caches(late):
    """States that grow, are scattered into and stay, which a loop reads before and after."""
    b = xg.Builder()
    x, at = b.input("x", (1, 3)), b.input("at", (), np.int64)
    grown, fixed = b.state("grown", ("past", 3)), b.state("fixed", (3,))
    ring, stale = b.state("ring", (300, 3)), b.state("stale", (4, 3))
    longer, turned = grown.concatenate(x), ring.at[at].set(x[0] + ring[at])
    changed = stale.at[at].add(x[0])
    read = (grown, longer, ring) if late else (grown, longer, turned, changed)
    total = b.while_loop(
        lambda t: t.sum() < 50, lambda t: t + 9 + fixed + sum(v.sum(0) for v in read), x[0]
    )
    b.update(grown, longer).update(ring, turned.at[0].add(total) if late else turned)
    b.update(stale, changed).output(
        "y", total + stale.sum(0) + longer.max(0) + grown[grown > 1].sum()
    )
    return b.output("old", fixed).output("ends", longer[:, 0] > 1).build()


@pytest.mark.parametrize("late", [False, True])
def test_state_is_updated_in_place(native_device, late):
    graph = with_caches(late)
    sessions = native_device(graph), xg.Session(graph, device="reference")
    states = [session.new_state(past=100) for session in sessions]
    for step in range(6):
        feeds = {"x": np.float32([[step % 3, 1, 2]]), "at": np.int64(step % 4)}
        ours, wanted = (
            session.run(feeds, state=state) | dict(state)
            for session, state in zip(sessions, states, strict=True)
        )
        for name in wanted:
            np.testing.assert_allclose(ours[name], wanted[name], rtol=1e-5)
    steps = sessions[0].plan(feeds, state=states[0]).steps
    # Only `stale`, which is small, is read by a block that follows its update.
    assert all(x.bytes < 500 for x in steps if x.kernel.startswith("copy"))


def test_state_with_a_found_size(device):
    b = xg.Builder()
    x, k, kept = b.input("x", ("n",)), b.input("k", (), np.int64), b.state("kept", ("past",))
    runs = b.state("runs", (), np.int64)
    b.update(kept, b.concatenate([kept, x[:k]])).update(runs, runs + 1)
    session = device(b.output("y", kept.sum()).build())
    state, x = session.new_state(), np.arange(1, 5, dtype=np.float32)
    assert [session(x, k, state=state) for k in (2, 0, 3)] == [0, 3, 3]
    assert state.copy()["kept"].tolist() == [1, 2, 1, 2, 3]
    assert state["runs"] == 3 and state.sizes == {"past": 5}


def _growing(b, x, k):
    return b.while_loop(lambda c: c.sum() > k, lambda c: c[: c.argmax()], x[: k.astype(int)])


@pytest.mark.parametrize("format", ["xgraph", "text"])
def test_files_hold_control_flow(format):
    graph = built(_growing, x=("n",), k=())
    loaded = xg.load(graph.to_bytes(format))
    assert loaded == graph == built(_growing, x=("n",), k=())
    assert graph.outputs[0].shape[0] in graph.found_sizes
    assert xg.Session(loaded)(np.arange(9, dtype=np.float32), 4.0).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, x: b.cond(x > 0, lambda: x, lambda: x), "one element"),
        (lambda b, x: b.cond(b.input("p", ("n", 2), bool), lambda: x, lambda: x), "one element"),
        (lambda b, x: b.cond(x[0] > 0, x, x), "takes functions"),
        (lambda b, x: b.cond(x[0] > 0, lambda: x, lambda: x[1:]), r"float32\[3\] and float32\[2\]"),
        (lambda b, x: b.cond(x[0] > 0, lambda: x, lambda: (x, x)), r"value and \(value, value\)"),
        (lambda b, x: b.while_loop(lambda c: c[0] > 0, lambda c: c > 0, x), "one dtype and shape"),
        (lambda b, x: b.scan(lambda c, v: c + v, 0.0, x), "a pair"),
        (lambda b, x: b.scan(lambda c, v: (c, None), 0.0, (x, x[1:])), r"lengths \[3, 2\]"),
        (lambda b, x: x[: x[0]], "one integer"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(xg.Error, match=message):
        built(function, x=(3,))


def test_a_value_cannot_leave_its_loop():
    def function(b, x):
        seen = []
        b.scan(lambda c, v: (seen.append(c + v) or c, None), 0.0, x)
        return seen[-1]

    with pytest.raises(xg.Error, match="inside a loop's body"):
        built(function, x=(3,))


WEIGHTS = normal(2, 32, 32) / 6


def _network(b, xs):
    def cell(h, x):
        mixed = (h + x).fully_connected(WEIGHTS[0]).tanh()
        h = b.cond(x[0] > 0, lambda: mixed.fully_connected(WEIGHTS[1]), lambda: mixed)
        return h, h

    ys = b.scan(cell, np.zeros(32, np.float32), xs)[1]
    return ys[xs[:, 1] > 0]


def test_tools_see_inside(native_device):
    graph, inputs = built(_network, xs=("n", 32)), {"xs": normal(12, 32)}
    session = native_device(graph)
    profile = session.profile(inputs)
    taken = np.count_nonzero(inputs["xs"][:, 0] > 0)
    products = [step for step in profile.plan.steps if "fully_connected" in " ".join(step.nodes)]
    assert [step.flops // (2 * 32 * 32) for step in products] == [12, taken]
    assert all(step.seconds > 0 for step in profile.steps if "times" in step.kernel)
    comparison = xg.compare(graph, inputs, device=native_device.kind)
    assert not comparison.findings and any("tanh" in name for name in comparison.errors)


@pytest.mark.parametrize("scheme", ["int8", "dynamic-int8", "int4"])
def test_quantization_reaches_inside(scheme):
    graph, xs = built(_network, xs=("n", 32)), normal(12, 32)
    samples = {"calibration": [{"xs": xs}]} if scheme == "int8" else {}
    quantized = xg.quantize(graph, scheme, **samples)
    assert all(x.inputs[1].quant for x in quantized.nodes if x.op.is_product)
    expected = xg.Session(graph)(xs)
    assert np.linalg.norm(xg.Session(quantized)(xs) - expected) < 0.3 * np.linalg.norm(expected)


def test_a_graph_with_control_flow_can_be_called_twice():
    inner, xs = built(_network, xs=("n", 32)), normal(12, 32)
    twice = xg.Session(built(lambda b, xs: inner(inner(xs)), xs=("m", 32)))
    once = xg.Session(inner)
    np.testing.assert_allclose(twice(xs), once(once(xs)), atol=1e-5)


def test_a_cache_holds_every_block(native_device, tmp_path, monkeypatch):
    graph, xs = built(_network, xs=("n", 32)), normal(12, 32)
    expected = native_device(graph, cache=tmp_path / "cache")(xs)
    session = native_device(graph, cache=tmp_path / "cache")
    monkeypatch.setattr(session.backend, "_compile", None)
    np.testing.assert_array_equal(session(xs), expected)


def test_sizes_compiles_the_blocks_ahead(monkeypatch):
    graph = built(_network, xs=("n", 32))
    session = xg.Session(graph, sizes=dict.fromkeys(["n", *graph.found_sizes], (0, 20)))
    monkeypatch.setattr(session.backend, "_compile", None)
    for n in range(21):
        xs = normal(n, 32)
        assert len(session(xs)) == np.count_nonzero(xs[:, 1] > 0)


def test_threads_share_a_session(native_device):
    session = native_device(built(_network, xs=("n", 32)))
    inputs = [normal(n % 9, 32) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for xs, result in zip(inputs, list(pool.map(session, inputs)), strict=True):
            np.testing.assert_array_equal(result, session(xs))


def test_bind_takes_outputs_whose_size_is_known(native_device):
    x, y = normal(5), np.empty(5, np.float32)
    sums = built(lambda b, x: b.scan(lambda c, v: (c + v, c + v), 0.0, x)[1], x=("n",))
    native_device(sums).bind({"x": x}, {"y0": y})()
    np.testing.assert_allclose(y, np.cumsum(x), rtol=1e-5)
    with pytest.raises(xg.Error, match="only a run finds its size"):
        native_device(built(lambda b, x: x[x > 0], x=("n",))).bind({"x": x}, {"y0": y})


def test_many_found_sizes_need_few_programs(native_device):
    def function(b, x):
        return b.concatenate([(row[row > 1] * 2).sort() for row in x]).cumsum()

    session = native_device(built(function, x=(12, 6)))
    for _ in range(20):
        check(
            session,
            lambda x: np.cumsum([2 * v for r in x for v in np.sort(r[r > 1])]),
            normal(12, 6),
        )
    assert sum(len(programs.programs) for programs in session.backend._sets) < 25


def _endless(b, n):
    return b.while_loop(lambda c: c != 0, lambda c: c | 1, n)


def test_ctrl_c_stops_an_endless_loop(native_device):
    session = native_device(built(_endless, n=INTEGER))
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        session(1)
    assert session(0) == 0


def test_closing_stops_an_endless_loop(native_device):
    session = native_device(built(_endless, n=INTEGER))
    threading.Timer(0.1, session.close).start()
    with pytest.raises(xg.Error, match="closed"):
        session(1)


def test_a_session_is_freed_without_the_collector():
    session = xg.Session(built(_network, xs=("n", 32)))
    session(normal(3, 32))
    backend = weakref.ref(session.backend)
    del session
    assert backend() is None


def test_every_field_of_a_flow_is_checked():
    session, xs = xg.Session(built(_network, xs=("n", 32))), normal(1, 32)
    backend, rng = session.backend, np.random.default_rng(0)
    (programs, *_), expected, refused = backend._sets, session(xs), 0
    words = np.frombuffer(programs.loaded[0].code, np.int64)
    length = len(backend.flow.header.data) // 8 + 3 * len(backend.flow.commands)
    for position in range(len(words) - length, len(words)):
        damaged = words.copy()
        damaged[position] = rng.choice([-1, 1 << 40])
        try:
            program = backend._loaded(programs.graph, damaged.tobytes(), ()).program
        except xg.Error:
            refused += 1
        else:  # Nothing reads this field.
            np.testing.assert_array_equal(program.bind((1,), (xs, None))()[0], expected)
    assert refused > length // 2


def test_a_loop_appends_until_its_value_is_long_enough(device):
    b = xg.Builder()
    numbers = b.while_loop(
        lambda c: (c.shape[0] < 6) & (c.sum() < 100),
        lambda c: c.concatenate(c[-2:].sum(keepdims=True)),
        b.input("x", ("n",), np.int64),
    )
    session = device(b.output("y", numbers).build())
    assert session([1, 1]).tolist() == [1, 1, 2, 3, 5, 8]
    assert session([30, 30]).tolist() == [30, 30, 60]


def test_a_branch_on_whether_a_mask_picks_anything(device):
    b = xg.Builder()
    x = b.input("x", ("n",))
    picked = x[x > 0]
    session = device(b.output("y", b.cond(picked.size == 0, lambda: -1, picked.min)).build())
    assert [session(x).item() for x in ([3, -2, 2], [-4, -5])] == [2, -1]


def test_a_negative_size_names_its_node(device):
    b = xg.Builder()
    x = b.input("x", ("n",), np.int64)
    session = device(b.output("y", b.arange(x.sum().as_size())).build())
    with pytest.raises(xg.Error, match=r"node size:\d+.* is -3, .*test_control_flow\.py"):
        session([1, -4])


def test_a_carried_value_may_start_empty():
    def powers(b, limit):
        def step(c):
            return c.concatenate(c.sum(keepdims=True) + 1)

        return b.while_loop(lambda c: c.sum() < limit, step, np.zeros(0, np.float32))

    session = xg.Session(built(powers, limit=()))
    assert [session(limit).tolist() for limit in (0.0, 5.0)] == [[], [1, 2, 4]]


@pytest.mark.parametrize(
    "x",
    [
        [[[1, 2], [1, 0]], [[1, 2], [0, 0]]],
        [[[1, 2], [1, 0]], [[2, 2], [0, 0]]],  # (2, 1) and (1, 2) are equally large.
        [[[0, 2], [0, 0]], [[1, 2], [0, 0]]],
    ],
)
def test_rows_of_different_shapes_are_an_error(device, x):
    def function(b, x):
        return b.scan(lambda c, v: (c, v[v[:, 0] > 0][:, v[0] > 1]), None, x)[1]

    graph = xg.load(built(function, x=("n", 2, 2)).to_bytes())
    with pytest.raises(xg.Error, match=r"one shape in all steps, .* from [02] to 1"):
        device(graph)(np.float32(x))


def test_scan_names_lengths_that_differ(device):
    def function(b, x, y):
        return b.scan(lambda c, v: (c, v[0] + v[1]), None, (x, y))[1]

    with pytest.raises(xg.Error, match="length 2, but takes 3 steps"):
        device(built(function, x=("n",), y=("m",)))(normal(3), normal(2))


def test_an_error_shows_shapes_and_no_found_names(native_device):
    session = native_device(built(lambda b, x: x[x > 0] + x[x > 1], x=("n",)))
    with pytest.raises(xg.Error, match=r"node add:\d+: add\(float32\[3\], float32\[2\]\)"):
        session(np.float32([1, 2, 3]))


def test_each_branch_keeps_its_own_quantization(device):
    def function(b, x):
        fine, coarse = (x.quantize(xg.Quant(scale), np.int8) for scale in (1 / 64, 1))
        return b.cond(x.max() < 2, lambda: fine, lambda: coarse)

    session = device(built(function, x=(2,)))
    for x in [0.25, 1.5], [3, 100]:
        assert session(np.float32(x)).tolist() == x


@pytest.mark.parametrize("length", [1, "n"])
def test_a_quantized_carry_stays_quantized(device, length):
    def function(b, first, x):
        initial = first.quantize(xg.Quant(1), np.int8)
        return b.scan(lambda c, v: (c.dequantize() + v, None), initial, x)[0]

    session = device(built(function, first=(3,), x=(length, 3)))
    assert session(np.zeros(3, np.float32), np.float32([[0.3, 0.6, 300]])).tolist() == [0, 1, 127]


def test_sizes_covers_each_use_of_a_shared_block(monkeypatch):
    def sums(b, i, j):
        return b.cond(i > 0, lambda: b.arange(i).sum(), lambda: b.arange(j).sum())

    graph = built(sums, i=INTEGER, j=INTEGER)
    session = xg.Session(graph, sizes={"found0": (900, 999), "found1": (0, 3)})
    monkeypatch.setattr(type(session.backend), "_compile", None)
    assert session(950, 0) == sum(range(950)) and session(0, 3) == 3


def test_a_loop_that_starts_from_its_own_parameter_is_refused():
    def function(b, i):
        return b.while_loop(lambda c: c[0] < 9, lambda c: (c[0] + c[1], c[1]), (i, i))

    text = built(function, i=INTEGER).to_text()
    before, _, after = text.rpartition("parameter(i,")
    first = re.search(r"(\w+): int64 = parameter", text)[1]
    with pytest.raises(xg.Error, match="its own parameters"):
        xg.load(f"{before}parameter({first},{after}".encode())


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("s: int64 = size(i, name=[k])\nt: int64 = size(i, name=[k])", "two nodes find the size"),
        ("s: int64 = size(total, name=[k])", "'k' is used before it is found"),
    ],
)
def test_a_text_with_inconsistent_sizes_is_refused(lines, message):
    text = f"""xgraph 2
i: int64 = input('i', id=0)
r: int64[k] = arange(span=[0, k, 1])
total: int64 = sum(r, axes=[0], keepdims=False)
{lines}
output('y', total, id=1)
end
"""
    with pytest.raises(xg.Error, match=message):
        xg.load(text.encode())
