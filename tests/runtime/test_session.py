"""The boundary between a caller's arrays and a session."""

import array
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from promises import WHOLE_MODEL, check
from sketch import Sketch, graph_of

import xgraph as xg

equal = np.testing.assert_array_equal
X, Y = np.arange(12, dtype="f").reshape(3, 4), np.full((3, 4), 2, "f")


def pair_graph():
    b = xg.Builder()
    x, y = b.input("x", ("n", 4)), b.input("y", ("n", 4))
    return b.output("sum", x + y).output("product", x * y).build()


def network(t):
    t.sizes |= {"batch": 2, "side": 20}
    x = t.conv(t.input(("batch", "side", "side", 16)), 32, 3, padding="same").relu()
    return t.build(t.dense(x.max_pool2d(2).mean((1, 2)), 10).softmax())


@pytest.fixture
def session(device):
    return device(pair_graph())


def test_call_and_run(session):
    results = session(X, Y)
    assert type(results) is tuple
    equal(results, [X + Y, X * Y])
    named = session.run({"y": Y, "x": X})
    assert list(named) == ["sum", "product"]
    equal(list(named.values()), results)


def test_a_graph_without_inputs(device):
    b = xg.Builder()
    session = device(b.output("y", b.constant(X) + 1).build())
    session()[:] = 0
    equal(session.run({})["y"], X + 1, strict=True)


def test_results_belong_to_the_caller(device):
    session = device(graph_of(lambda x: [x, x + 1], X))
    first = session(X)
    session(Y)
    del session
    gc.collect()
    equal(first, [X, X + 1])
    assert all(y.flags.writeable and y.flags.c_contiguous and type(y) is np.ndarray for y in first)
    assert not np.shares_memory(first[0], X)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda s: s(X), "2 inputs|'y'"),
        (lambda s: s(X, Y, Y), "2 inputs"),
        (lambda s: s.run({"x": X}), "'y'"),
        (lambda s: s.run({"x": X, "y": Y, "z": Y}), "'z'"),
        (lambda s: s.run([X, Y]), "dict|mapping"),
        (lambda s: s(X, Y[:, :3]), r"'y'.*\(3, 3\)"),
        (lambda s: s(X, Y[0]), r"'y'.*\(4,\)"),
        (lambda s: s(X, Y[:2]), "'n'"),
        (lambda s: s(X, None), "'y'"),
        (lambda s: s(X, "text"), "'y'"),
        (lambda s: s(X, [[1, 2], [3]]), "'y'"),
        (lambda s: s(X, Y.astype("float64") / 3), "'y'.*float64"),
        (lambda s: s(X, Y.astype("int32") + 2**24 + 1), "'y'.*int32"),
        (lambda s: s(X, Y + 1j), "'y'.*complex"),
    ],
)
def test_bad_inputs_are_named_and_harm_nothing(session, mistake, cause):
    session(X, Y)
    with pytest.raises(xg.Error, match=cause):
        mistake(session)
    equal(session(X, Y), [X + Y, X * Y])


@pytest.mark.parametrize(
    ("dtype", "lossy"),
    [
        ("int32", np.array([2**31])),
        ("int32", np.float32([0.5])),
        ("int32", [0.5]),
        ("int64", np.float32([np.nan])),
        ("int8", np.uint8([200])),
        ("uint8", np.int8([-1])),
        ("bool", np.uint8([2])),
        ("float16", np.float32([70000])),
        ("bfloat16", np.float16([1.001])),
    ],
)
def test_a_lossy_dtype_is_refused(device, dtype, lossy):
    t = Sketch(0)
    session = device(t.build(t.input(1, dtype)))
    with pytest.raises(xg.Error, match=dtype):
        session(lossy)


def test_a_size_that_an_op_cannot_take_is_explained(device):
    session = device(network(Sketch(0)))
    with pytest.raises(xg.Error, match=r"'side' = 1.*max_pool2d"):
        session(np.ones((1, 1, 1, 16), "f"))


def _unaligned(a):
    return np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape)


def _read_only(a):
    return np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1, ::-1],
    "stepped": lambda a: a.repeat(2, -1)[..., ::2],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "unaligned": _unaligned,
    "read_only": _read_only,
    "byte_swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "narrower": lambda a: a.astype("float16"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_acts_as_a_contiguous_copy(device, layout):
    x, weights = (LAYOUTS[layout](Sketch(0).data(shape)) for shape in [(5, 19), (7, 19)])
    plain_x, plain_weights = (np.array(a, "f", order="C") for a in (x, weights))
    expected = device(graph_of(lambda x: x.fully_connected(plain_weights), plain_x))(plain_x)
    session = device(graph_of(lambda x: x.fully_connected(weights), plain_x))
    # The first run with a shape and the later ones may take different paths.
    for _ in range(2):
        np.testing.assert_allclose(session(x), expected, atol=1e-5 * (layout == "narrower"), rtol=0)


class OnlyDLPack:
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


class OnlyArray:
    def __init__(self, source):
        self.__array__ = source.__array__


@pytest.mark.parametrize(
    "wrap",
    [
        memoryview,
        lambda a: array.array("f", a),
        OnlyDLPack,
        lambda a: OnlyDLPack(a.repeat(2)[::2]),
        OnlyArray,
        np.ndarray.tolist,
    ],
    ids=["memoryview", "array", "dlpack", "strided_dlpack", "__array__", "list"],
)
def test_other_containers(device, wrap):
    x = X.ravel()
    session = device(graph_of(lambda x: x + 1, x))
    for _ in range(2):
        equal(session(wrap(x)), x + 1, strict=True)


def test_python_numbers_take_the_inputs_dtype(device):
    graph = graph_of(lambda x, n: x * n.astype("float32"), np.float32(0), np.int32(0))
    assert device(graph)(0.1, 2) == np.float32(0.2)


def test_bind_reads_and_fills_the_same_arrays(session):
    x, outputs = X.copy(), {"product": np.empty_like(X), "sum": np.empty_like(X)}
    step = session.bind({"x": x, "y": Y}, outputs)
    for _ in range(2):
        x += 1
        session(X[:1], Y[:1])
        step()
        equal([outputs["sum"], outputs["product"]], [x + Y, x * Y])


def test_a_binding_keeps_what_it_needs_alive(device):
    y = np.empty_like(X)
    step = device(graph_of(lambda x: x + 1, X)).bind({"x0": X.copy()}, {"y0": y})
    gc.collect()
    litter = [np.zeros_like(X) for _ in range(100)]
    step()
    equal(y, X + 1)
    assert not np.any(litter)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["x", "sum"])
def test_bind_never_works_on_a_stale_copy(session, layout, name):
    arrays = {key: Y.copy() for key in ("x", "y", "sum", "product")}
    arrays[name] = LAYOUTS[layout](arrays[name])
    inputs, outputs = ({k: arrays[k] for k in keys} for keys in (["x", "y"], ["sum", "product"]))
    try:
        step = session.bind(inputs, outputs)
    except xg.Error as error:
        assert repr(name) in str(error)
        return
    if inputs["x"].flags.writeable:
        inputs["x"][:] = X
    step()
    equal(outputs["sum"], inputs["x"] + Y)


def test_bind_refuses_a_container_that_converts_by_copying(session):
    class Table:
        def __array__(self, dtype=None, copy=None):
            return X.copy()

    with pytest.raises(xg.Error, match=r"'sum'.*without a copy"):
        session.bind({"x": X, "y": Y}, {"sum": Table(), "product": X.copy()})


def test_bound_arrays_may_touch_but_not_overlap(session):
    rows = np.ones((9, 4), np.float32)
    inputs = {"x": rows[3:6], "y": rows[3:6]}
    session.bind(inputs, {"sum": rows[:3], "product": rows[6:]})()
    equal(rows[:, 0], [2] * 3 + [1] * 6)
    with pytest.raises(xg.Error, match="'sum' overlaps"):
        session.bind(inputs, {"sum": rows[1:4], "product": rows[6:]})


def test_bind_refuses_outputs_that_do_not_fit(session):
    x, out = X.copy(), np.empty_like(X)
    for outputs in [{}, {"sum": out[:2]}, {"sum": out.astype("int32")}, {"sum": out}, {"sum": x}]:
        with pytest.raises(xg.Error, match=r"'sum'|overlaps"):
            session.bind({"x": x, "y": Y}, {"product": out, **outputs})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "gpu"}, "vulkan"),
        ({"threads": 0}, "threads"),
        ({"threads": -1}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"precision": "int8"}, "bfloat16"),
        ({"isa": 512}, "instruction set"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(xg.Error, match=cause):
        xg.Session(pair_graph(), **options)


def test_a_session_takes_a_graph():
    with pytest.raises(xg.Error, match="Graph"):
        xg.Session(xg.Builder())


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("XGRAPH_ISA", "avx3")
    with pytest.raises(xg.Error, match="avx3"):
        xg.Session(pair_graph())


def test_the_environment_picks_the_instruction_set(device):
    assert device.name in repr(device(pair_graph()))


def test_a_closed_session_refuses_to_run(session):
    with session:
        session(X, Y)
    with pytest.raises(xg.Error, match="closed"):
        session(X, Y)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_lower_precision_stays_close(device, precision):
    t = Sketch(0)
    check(device, network(t), t.arrays, tolerance=100 * WHOLE_MODEL, precision=precision)


def test_pickling(device, monkeypatch):
    t = Sketch(0)
    session = device(network(t), threads=1)
    expected = session(*t.arrays)
    if device.kind == "cpu":
        monkeypatch.setenv("XGRAPH_ISA", device.name)
    equal(pickle.loads(pickle.dumps(session))(*t.arrays), expected)


def test_a_session_outlives_the_bytes_and_the_file_that_it_came_from(device, tmp_path):
    t = Sketch(0)
    graph, path = network(t), tmp_path / "net.xg"
    expected = device(graph)(*t.arrays)
    graph.save(path)
    data = bytearray(graph.to_bytes())
    sessions = [device(xg.load(source)) for source in (bytes(data), data, path)]
    data[:] = bytes(len(data))
    network(Sketch(1)).save(path)
    gc.collect()
    for session in sessions:
        equal(session(*t.arrays), expected)


@pytest.mark.parametrize("shared", [True, False], ids=["one_session", "a_session_each"])
def test_threads_get_the_serial_results(device, shared):
    t = Sketch(0)
    graph = network(t)
    inputs = [t.data((1 + n % 2, 8 + 6 * (n % 3), 8 + 6 * (n % 3), 16)) for n in range(60)]
    expected = list(map(device(graph, threads=2), inputs))
    sessions = [device(graph, threads=2) for _ in range(1 if shared else 4)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: sessions[n % len(sessions)](inputs[n]), range(60))
        equal(np.concatenate(list(results)), np.concatenate(expected))


def test_more_memory_than_there_is_gives_an_error(device):
    b = xg.Builder()
    x = b.input("x", ("n",))
    session = device(b.output("y", (x[:, None] * x).cumsum(0)).build())
    with pytest.raises(xg.Error, match=r"memory|limit"):
        session(np.ones(2**20, "f"))
    with pytest.raises(xg.Error, match=r"2\^40"):
        session(np.ones(2**21, "f"))
    equal(session(np.ones(2, "f")), [[1, 1], [2, 2]])
