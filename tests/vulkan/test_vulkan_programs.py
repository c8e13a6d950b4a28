"""Programs on Vulkan: many sizes from few shaders, and runs that are cut into submissions."""

import itertools
import random
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from promises import WHOLE_MODEL, check
from sketch import Sketch

import xgraph as xg
from xgraph import _native, _vulkan, vulkan
from xgraph.compiler.records import RECORDS, parse_records
from xgraph.vulkan import costs

data = Sketch(0).data
#: 0, 1, and both ends of three classes.
EDGES = [0, 1, 2, 7, 8, 31, 32, 127]

# name: (the shapes of the inputs, the outputs)
FAMILIES = {
    "elementwise": ([("n", 3), (3, "n")], lambda x, y: [x * y.T + 1, x.pad([(1, 2), (0, 0)])]),
    "rows": ([(3, "n")], lambda x: [x.softmax(), x.layer_norm()]),
    "reductions": ([("n", 5), (2, "n")], lambda x, y: [x.sum(0), y.sum(1), y.cumsum(1)]),
    "product": ([("n", 9), (9, "n")], lambda x, y: [x @ y, y @ x]),
    "attention": ([(1, 2, "n", 8)], lambda x: [x.attention(x, x, causal="start")]),
}


def graph_with(shapes, build):
    b = xg.Builder()
    for i, y in enumerate(build(*[b.input(f"x{i}", shape) for i, shape in enumerate(shapes)])):
        b.output(f"y{i}", y)
    return b.build()


def check_at(session, **sizes):
    graph = session.graph
    arrays = [data(tuple(sizes.get(dim, dim) for dim in port.shape)) for port in graph.inputs]
    check(lambda _: session, graph, arrays, WHOLE_MODEL)


def roundings_in(session):
    (loaded,) = session.backend._sets[0].loaded
    code = loaded.code[-RECORDS["Header"].unpack(loaded.code)["code"] :]
    return parse_records(_vulkan.RECORDS)["Contents"].unpack(code)["roundings"]


def submissions_of(session, *arrays):
    before = _vulkan.submissions(session.backend.device.handle)
    result = session(*arrays)
    return _vulkan.submissions(session.backend.device.handle) - before, result


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_between_the_edges_need_no_more_programs_or_shaders(gpu, family):
    session, rng = gpu(graph_with(*FAMILIES[family])), random.Random(0)
    for n in rng.sample(EDGES, len(EDGES)):
        check_at(session, n=n)
    compiled = len(session.backend.programs), len(session.backend.pipelines)
    assert compiled[0] <= 5
    for n in rng.sample(range(128), 16):
        check_at(session, n=n)
    assert (len(session.backend.programs), len(session.backend.pipelines)) == compiled


def test_sums_of_a_dynamic_length_that_workgroups_share(gpu):
    def sums(x, y, q):
        keys = x.reshape(1, 1, -1, 8)
        return [x.sum(0), x.cumsum(0), y.cumsum(1), y @ x, q.attention(keys, keys)]

    session = gpu(graph_with([("n", 8), (8, "n"), (1, 1, 2, 8)], sums))
    for n in 2048, 8191, 4609, 5000:
        check_at(session, n=n)
    assert len(session.backend.programs) == 2


def test_sizes_that_outnumber_the_push_words_go_to_a_table(gpu):
    def total(*xs):
        return [sum(x[: xs[0].shape[0], :2, :2, :2, :2] for x in xs[1:])]

    shapes = [("n",), *(("n", *(f"{axis}{i}" for axis in "abcd")) for i in range(7))]
    session, rng = gpu(graph_with(shapes, total)), random.Random(0)
    for _ in range(3):
        check_at(session, **{name: rng.randint(2, 4) for name in session.graph.dynamic_dims})
    (loaded,) = session.backend._sets[0].loaded
    assert RECORDS["Header"].unpack(loaded.code)["tables"] > 0


def test_a_call_on_host_arrays_stays_out_of_python(gpu, monkeypatch):
    session = gpu(graph_with(*FAMILIES["rows"]), sizes={"n": (8, 20)})
    monkeypatch.setattr(xg.Session, "_call", None)
    for n in 8, 20, 13:
        check_at(session, n=n)


def chain(length, rows=("n",)):
    def layers(x):
        for _ in range(length):
            x = (x @ np.eye(64, dtype="f4")[::-1]).softmax()
        return [x]

    return graph_with([(*rows, 64)], layers)


def test_a_new_size_starts_before_it_is_recorded_and_a_known_one_is_replayed(gpu):
    session = gpu(chain(20), sizes={"n": (8, 12)})
    counts = [submissions_of(session, data((n, 64)))[0] for n in (8, 9, 8, 9)]
    assert counts == [3, 3, 1, 1]
    check_at(session, n=8)


def test_large_outputs_come_back_in_chunks(gpu):
    graph = graph_with([("n",), (3,), ("m",)], lambda x, y, z: [z + 1, y * 2, x[::-1]])
    session, random = gpu(graph), np.random.default_rng(0)
    # Chunks end within arrays and between them. The last run is a replay.
    for sizes in (1_000_003, 3, 700_001), (2**19, 3, 2**20), (2**19, 3, 2**20):
        x, y, z = (random.random(size, np.float32) for size in sizes)
        count, results = submissions_of(session, x, y, z)
        assert count >= 4
        for result, expected in zip(results, (z + 1, y * 2, x[::-1]), strict=True):
            np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.uint8])
@pytest.mark.parametrize("pixels", [37, 100_003])
def test_an_input_is_rounded_alike_from_the_host_and_on_the_device(gpu, dtype, pixels):
    quant, random = xg.Quant(0.3, 5), np.random.default_rng(0)

    def build(z, x):
        image = x.transpose((0, 2, 3, 1))
        if dtype == np.float16:
            return [image.conv2d(np.eye(3, dtype=np.float32).reshape(3, 1, 1, 3)), z * 2]
        return [image.quantize(quant, dtype).max_pool2d(1).dequantize(), z * 2]

    graph = graph_with([(5,), (1, 3, 1, "n")], build)
    session = xg.Session(graph, device="vulkan", precision="float16")
    z, x = data((5,)), 30 * random.standard_normal((1, 3, 1, pixels), np.float32)
    x[0, 0, 0, :4] = 2049, 2051, 0.45, 0.75  # Ties.
    if dtype == np.float16:
        expected = x.astype(dtype)
    else:
        x[0, 1, 0, :3] = np.nan, np.inf, -np.inf
        limits, steps = np.iinfo(dtype), np.rint(np.nan_to_num(x / np.float32(0.3), nan=0))
        expected = np.float32(0.3) * steps.clip(limits.min - 5, limits.max - 5)
    expected = expected.transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(session(z, x)[0], expected)
    tensors = vulkan.upload(x), vulkan.zeros(x.shape)
    for tensor, wanted in zip(tensors, (expected, 0), strict=True):
        np.testing.assert_array_equal(session(z, tensor)[0].numpy(), wanted)
    assert roundings_in(session) == 1


def test_an_image_that_a_loop_or_a_state_carries_is_rounded_in_each_step(gpu):
    b, turn = xg.Builder(), np.roll(np.eye(3, dtype=np.float32), 1, 0).reshape(3, 1, 1, 3)
    x, past = b.input("x", ("n", 1, 4, 4, 3)), b.state("past", (1, 4, 4, 3))
    last, _ = b.scan(lambda total, image: (total.conv2d(turn) + image,) * 2, past.conv2d(turn), x)
    b.update(past, last)
    session = xg.Session(b.output("y", last).build(), device="vulkan", precision="float16")
    state, expected = session.new_state(), np.zeros((1, 4, 4, 3), np.float32)
    for images in np.random.default_rng(0).integers(-9, 9, (2, 5, 1, 4, 4, 3)).astype(np.float32):
        expected = np.roll(expected, 1, 3)
        for image in images:
            expected = np.roll(expected, 1, 3) + image
        np.testing.assert_array_equal(session(images, state=state), expected)


def test_an_input_that_something_reads_exactly_is_not_rounded(gpu):
    weights, x = np.ones((4, 1, 1, 3), np.float32), data((1, 5, 5, 3))
    graph = graph_with([x.shape], lambda x: [x.conv2d(weights), x * 2])
    session = xg.Session(graph, device="vulkan", precision="float16")
    np.testing.assert_array_equal(session(x)[1], x * 2)
    assert roundings_in(session) == 0


def test_the_steps_of_a_counted_loop_share_submissions(gpu):
    b, table = xg.Builder(), data((5, 4))

    def step(total, index):
        total = total / 2 + b.gather(table, index)
        return total, total

    totals = b.scan(step, np.zeros(4, np.float32), b.input("indices", ("n",), np.int32))[1]
    session = gpu(b.output("totals", totals).build())
    indices = np.random.default_rng(0).integers(0, 5, 600, np.int32)
    expected = list(itertools.accumulate(table[indices], lambda total, row: total / 2 + row))
    session(indices)
    count, result = submissions_of(session, indices)
    assert count < len(indices) / 4
    np.testing.assert_allclose(result, expected, atol=1e-6)
    for position in 100, 599:
        with pytest.raises(xg.Error, match="out of range"):
            session(np.where(np.arange(600) == position, 5, indices))
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(session, [indices[:n] for n in (300, 4, 299)]):
            np.testing.assert_allclose(result, expected[: len(result)], atol=1e-6)


@pytest.mark.parametrize("max_groups", [65535, 19])
def test_long_runs_and_long_dispatches_are_cut(gpu, pretend, monkeypatch, max_groups):
    pretend(max_groups=max_groups)
    graph, x = chain(2, (301,)), data((301, 64))
    count, expected = submissions_of(gpu(graph), x)
    assert count == 1
    for seconds, fewest in (0.06, 4), (0.75, 4 * 5):
        monkeypatch.setattr(costs, "_START_NANOSECONDS", int(seconds * 1e9))
        session = gpu(graph)
        for count, result in (submissions_of(session, x) for _ in range(2)):
            assert count >= fewest
            np.testing.assert_array_equal(result, expected)
        executable, *ports = session.prepare({"x0": x})
        before = _vulkan.submissions(session.backend.device.handle)
        assert executable.time(*ports, 3, False) > 0
        assert _vulkan.submissions(session.backend.device.handle) - before >= 3 * fewest


@pytest.mark.parametrize("handler", ["raises", "calls", "closes"])
def test_a_signal_reaches_a_long_run(gpu, monkeypatch, handler):
    monkeypatch.setattr(costs, "_START_NANOSECONDS", 60_000_000)
    session, x = gpu(chain(1, (8,))), data((8, 64))
    expected, (executable, *ports) = session(x), session.prepare({"x0": x})

    def handle(*_):
        if handler == "calls":
            session(x)
        elif handler == "closes":
            session.close()
        raise TimeoutError

    previous = signal.signal(signal.SIGVTALRM, handle)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(xg.Error if handler == "calls" else TimeoutError):
            executable.time(*ports, 10**9, False)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    if handler != "closes":
        np.testing.assert_array_equal(session(x), expected)


def test_every_field_of_the_code_is_checked(gpu):
    backend = gpu(chain(1, (8,))).backend
    (loaded,) = backend._sets[0].loaded
    header = RECORDS["Header"].unpack(loaded.code)
    start, accepted = len(loaded.code) - header["code"], 0
    for offset in range(start, start + header["fixed_code"], 8):
        code = bytearray(loaded.code)
        struct.pack_into("q", code, offset, 1 << 40)
        try:
            program = backend._load(bytes(code), loaded.constants, (np.dtype(np.float32),) * 2)
            accepted += isinstance(program, _native.Program)
        except xg.Error as error:
            assert "cannot be loaded" in str(error)
    # Flags take any value: one in the contents, and at most two in each dispatch.
    assert 3 <= accepted <= 5
