"""Products and gathers with weights that stay narrow, against plain NumPy."""

import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from narrow_weights import FORMS, exact_inputs, prepared, weights

import xgraph as xg


def assert_close(got, wanted):
    assert got.shape == wanted.shape
    assert np.abs(got - wanted).max() <= 1e-5 * np.abs(wanted).max()


@pytest.mark.parametrize("mode", ["float", "row", 32, 8])
@pytest.mark.parametrize("form", FORMS)
def test_products(device, form, mode):
    if device.sampled and (mode not in ("float", 32) or form not in ("int4", "uint8_zeros")):
        pytest.skip("software Vulkan is slow")
    b = xg.Builder()
    (w, real), bias = weights(b, form, (75, 576)), np.arange(75, dtype=np.float32)
    x, residual = b.input("x", ("n", 576)), b.input("residual", ("n", 75))
    y = (prepared(x, mode).fully_connected(w, bias) + residual).relu()
    session = device(xg.load(b.output("y", y).build().to_bytes()))
    for rows in 1, 7, 41:
        given, added = exact_inputs((rows, 576), mode), np.ones((rows, 75), np.float32)
        got = session(given.astype(np.float32), added)
        assert_close(got, np.maximum(given @ real.T + bias + added, 0))


def test_blocks_round_to_nearest_and_keep_faults_in_their_row(device):
    b = xg.Builder()
    x = b.input("x", (5, 64)).quantize_dynamic(block=32)
    identity = np.eye(64)
    for dtype in np.int8, ml_dtypes.int4:
        w = b.constant(identity.astype(dtype), quant=xg.Quant(np.ones((64, 2)), block=32))
        b.output(np.dtype(dtype).name, x.fully_connected(w))
    b.output("float", x.fully_connected(identity.astype(np.float32)))
    given = np.random.default_rng(0).standard_normal((5, 2, 32), np.float32)
    given[0, 0, 0], given[1, 0] = 1e6, 0
    steps = np.abs(given).max(2, keepdims=True) / 127
    given[3, 0, 5], given[4, 1, 7] = np.nan, np.inf
    for got in device(b.build())(given.reshape(5, 64)):
        assert np.all(np.abs(got.reshape(5, 2, 32) - given)[:3] <= 0.501 * steps[:3])
        assert np.isnan(got[3:]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"block": 5}, "divide"), ({"block": 0}, "positive"), ({"axes": 2, "block": 4}, "not both")],
)
def test_bad_blocks(arguments, message):
    with pytest.raises(xg.Error, match=message):
        xg.Builder().input("x", (2, 8)).quantize_dynamic(**arguments)


def step_names(session, **inputs):
    return [step.kernel for step in session.plan(inputs).steps]


def test_products_that_share_an_input_quantize_it_once():
    b = xg.Builder()
    x = b.input("x", (1, 64))
    for seed in range(3):
        b.output(f"y{seed}", x.fully_connected(weights(b, "float32", (32, 64), seed)[0]))
    session = xg.Session(xg.quantize(b.build(), "int4"))
    names = step_names(session, x=np.ones((1, 64), np.float32))
    assert [name[:14] for name in names] == ["quantize_block"] + ["gemm_int8_int4"] * 3


@pytest.mark.parametrize("mode", ["float", "row", 32])
@pytest.mark.parametrize("form", FORMS)
def test_experts(device, form, mode):
    if device.sampled and (mode != 32 or form not in ("int4", "float16")):
        pytest.skip("software Vulkan is slow")
    b = xg.Builder()
    experts, real = weights(b, form, (5, 70, 64))
    x = prepared(b.input("x", ("n", 1, "rows", 64)), mode)
    indices, index = b.input("indices", ("n", 2), np.int32), b.input("index", (), np.int64)
    bias = np.arange(70, dtype=np.float32)
    b.output("several", x @ experts.gather(indices).swapaxes(-1, -2))
    b.output("one", x.fully_connected(experts[index], bias))
    session = device(xg.load(b.build().to_bytes()))
    chosen = np.array([[4, 0], [-1, 2], [1, 1]], np.int32)
    for rows in 1, 30:
        given = exact_inputs((3, 1, rows, 64), mode).astype(np.float32)
        several, one = session(given, chosen, np.array(3))
        assert_close(several, given @ real[chosen].swapaxes(-1, -2))
        assert_close(one, given @ real[3].T + bias)
    with pytest.raises(xg.Error, match="out of range"):
        session(given, chosen, np.array(5))
    if device.kind != "reference":
        names = step_names(session, x=given, indices=chosen, index=np.array(3))
        assert not any("gather" in name for name in names)


@pytest.mark.parametrize("scheme", [None, "int4"])
def test_experts_stored_as_in_by_out(device, scheme):
    b = xg.Builder()
    experts, real = weights(b, "float32", (3, 64, 20))
    y = b.input("x", (4, 1, 64)) @ experts.gather(b.input("indices", (4,), np.int64))
    graph = b.output("y", y).build()
    given, chosen = exact_inputs((4, 1, 64), 32).astype(np.float32), np.array([2, 0, 1, 2])
    got = device(xg.quantize(graph, scheme) if scheme else graph)(given, chosen)
    error = np.linalg.norm(got - given @ real[chosen]) / np.linalg.norm(got)
    assert 0.01 < error < 0.12 if scheme else error < 1e-6


@pytest.mark.parametrize("length", [96, 45])
@pytest.mark.parametrize("form", FORMS)
def test_tables_stay_narrow(device, form, length):
    b = xg.Builder()
    table, real = weights(b, form, (1000, length))
    rows = table.widened().gather(b.input("ids", ("n",), np.int32))
    session = device(xg.load(b.output("rows", rows).build().to_bytes()))
    ids = np.array([999, 0, -3], np.int32)
    assert_close(session(ids), real[ids])
    if device.kind == "cpu" and form != "float32":
        constants = [value.data for value in session.backend._sets[0].graph.values]
        assert max(data.nbytes for data in constants if data is not None) <= 2 * real.size


@pytest.mark.parametrize("form", ["float16", "int8", "uint8_zeros"])
@pytest.mark.parametrize(
    ("kernel", "image", "stride", "dilation"),
    [((3, 3), (11, 12), 2, 1), ((1, 5), (1, 7), 1, 1), ((7, 6), (14, 13), 1, 2)],
)
def test_filters_of_any_size_stay_narrow(device, form, kernel, image, stride, dilation):
    b, x = xg.Builder(), np.random.default_rng(1).standard_normal((2, *image, 48), np.float32)
    filters, real = weights(b, form, (70, *kernel, 48))
    options = {"stride": stride, "dilation": dilation, "padding": "same"}
    session = device(b.output("y", b.input("x", x.shape).conv2d(filters, **options)).build())
    b = xg.Builder()
    plain = b.output("y", b.input("x", x.shape).conv2d(real.astype("f"), **options)).build()
    assert_close(session(x), xg.Session(plain, device="reference")(x))
    if device.kind == "cpu":
        assert any(filters.dtype.name in step.kernel for step in session.plan({"x": x}).steps)


@pytest.mark.parametrize("form", ["int8", "uint8_zeros", "int8_blocks", "int4", "int4_zeros"])
def test_a_tied_table_is_gathered_from_its_panels(device, form):
    b = xg.Builder()
    table, real = weights(b, form, (300, 128))
    rows = table.gather(b.input("ids", ("n",), np.int32))
    graph = b.output("rows", rows).output("logits", rows.fully_connected(table)).build()
    session, ids = device(xg.load(graph.to_bytes())), np.array([0, 299, 64, -2], np.int32)
    got, logits = session(ids)
    assert_close(got, real[ids])
    assert_close(logits, real[ids] @ real.T)
    if device.kind == "cpu":
        steps = session.plan({"ids": ids}).steps
        # One finds where the rows start in the panels, and one reads them.
        assert [(step.kernel, step.result) for step in steps[:2]] == [
            ("gather", steps[0].result)
        ] * 2


def test_a_tied_table_is_int4_for_both_uses(device):
    b, table = xg.Builder(), np.random.default_rng(0).standard_normal((1100, 64), np.float32)
    rows = b.gather(table, b.input("ids", (2, "n"), np.int32))
    graph = b.output("rows", rows).output("logits", rows.fully_connected(table)).build()
    file = xg.quantize(graph, "int4").to_bytes()
    assert len(file) < 0.65 * table.size
    session, ids = device(xg.load(file)), np.array([[0, 1099, 65], [-1, 64, 63]], np.int32)
    got, logits = session(ids)
    rounded = np.asarray(session(np.arange(1100, dtype=np.int32).reshape(2, -1))[0]).reshape(-1, 64)
    assert np.linalg.norm(rounded - table) < 0.1 * np.linalg.norm(table)
    assert np.array_equal(got, rounded[ids])
    assert np.linalg.norm(logits - got @ rounded.T) < 0.02 * np.linalg.norm(logits)
    with pytest.raises(xg.Error, match="out of range"):
        session(ids + 1)


def test_int4_errs_less_than_scaling_the_largest_weight_to_minus_8():
    b, real = xg.Builder(), np.random.default_rng(0).standard_t(5, (64, 256)).astype(np.float32)
    graph = xg.quantize(
        b.output("y", b.input("x", (256, 256)).fully_connected(real)).build(), "int4"
    )
    got = xg.Session(graph)(np.eye(256, dtype=np.float32)).T
    blocks = real.reshape(-1, 32)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1) / -8
    plain = np.clip(np.rint(blocks / scales), -8, 7) * scales
    assert np.square(got - real).sum() < 0.97 * np.square(plain - blocks).sum()
    assert len(graph.to_bytes()) < real.size * 4.5 / 8 + 1500


def test_int4_from_a_file_acts_as_an_array(tmp_path):
    b = xg.Builder()
    w, _ = weights(b, "int4", (128, 64))
    graph = b.output("y", b.input("x", (2, 64)).fully_connected(w)).build()
    loaded = xg.load(graph.to_bytes())
    assert loaded.to_bytes() == graph.to_bytes() and loaded.to_text() == graph.to_text()
    assert not xg.diff(graph, loaded) and not xg.diff(pickle.loads(pickle.dumps(loaded)), graph)
    assert loaded.to_bytes("executorch-xnnpack") == graph.to_bytes("executorch-xnnpack")
    (tensor,) = (tensor for tensor in loaded.tensors if tensor.data is not None)
    assert type(tensor.data) is np.ndarray and np.array_equal(tensor.data, w.data)
    x = np.ones((2, 64), np.float32)
    for _ in range(2):
        assert_close(xg.Session(loaded, cache=tmp_path / "cache")(x), xg.Session(graph)(x))


MEASURE = """
import sys, numpy as np, xgraph as xg, xgraph.cpu.compiler
def resident():
    return next(int(l.split()[1]) << 10 for l in open("/proc/self/status") if "VmRSS" in l)
before = resident()
session = xg.Session(xg.load(sys.argv[1]), threads=1)
session(np.ones((1, 4096), np.float32))
print(resident() - before)
"""


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.int8, np.float16])
@pytest.mark.linux
def test_weights_are_held_once(tmp_path, dtype):
    b, random = xg.Builder(), np.random.default_rng(0)
    y = b.input("x", (1, 4096))
    bits = (ml_dtypes.finfo if dtype is np.float16 else ml_dtypes.iinfo)(dtype).bits
    for _ in range(32 // bits):
        stored = np.frombuffer(random.bytes(np.dtype(dtype).itemsize << 24), np.uint8) & 15
        quant = None if bits == 16 else xg.Quant(np.ones((4096, 128)), block=32)
        y = y.fully_connected(b.constant(stored.view(dtype).reshape(4096, -1), quant=quant))
    b.output("y", y).build().save(path := tmp_path / "model.xg")
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, path])
    assert int(printed) < 1.2 * (32 // bits) * (bits + 0.5 * (bits < 16)) * 2**21
