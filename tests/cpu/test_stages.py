"""What the CPU back end makes of a graph."""

import numpy as np
import pytest
from fuzz import l2_cache_of
from program_bytes import recorded_programs

import xgraph as xg


def _normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32) / 4


def _inverted_residual(size=("batch", "height", "width")):
    b = xg.Builder()
    x = b.input("x", (*size, 24))
    wide = x.conv2d(_normal(144, 1, 1, 24), _normal(144)).relu6()
    wide = wide.depthwise_conv2d(_normal(144, 3, 3, 1), padding="same").silu()
    return b.output("y", wide.conv2d(_normal(24, 1, 1, 144)) + x).build()


def _assert_like_reference(session, *arrays):
    expected = xg.Session(session.graph, device="reference")(*arrays)
    assert np.linalg.norm(session(*arrays) - expected) <= 1e-5 * np.linalg.norm(expected)


def test_an_inverted_residual_is_one_stage_without_an_arena():
    session = xg.Session(_inverted_residual(), threads=1)
    executable, *_ = session.prepare({"x": _normal(1, 80, 80, 24)})
    assert len(executable.steps()) == 1
    assert executable.arena_size == 0


@pytest.mark.parametrize("threads", [1, 2, 5, 16])
@pytest.mark.parametrize("cache", [1 << 12, 1 << 17])
def test_results_do_not_depend_on_the_bands(threads, cache):
    with l2_cache_of(cache), recorded_programs() as programs:
        session = xg.Session(_inverted_residual(), threads=threads)
        for size in (1, 37, 29), (3, 9, 14), (1, 1, 200), (1, 200, 1):
            _assert_like_reference(session, _normal(*size, 24))
    assert {p.read(f) for p in programs for f in p.fields() if f.name == "l2_size"} == {cache}


def test_a_new_shape_packs_nothing():
    session = xg.Session(_inverted_residual())
    with recorded_programs() as programs:
        for size in (1, 5, 5), (2, 40, 33), (1, 1, 1):
            _assert_like_reference(session, _normal(*size, 24))
            packing = [p for p in programs if p.dtypes == (np.int32,)]
            assert len(packing) == 3


@pytest.mark.parametrize(("groups", "depth", "outputs"), [(3, 19, 21), (2, 16, 70), (2, 130, 130)])
def test_grouped_winograd(native_device, groups, depth, outputs):
    b = xg.Builder()
    x, other = (b.input(n, (2, 9, 6, groups * c)) for n, c in (("x", depth), ("other", outputs)))
    filters, bias = _normal(groups * outputs, 3, 3, depth), _normal(groups * outputs)
    y = (x.conv2d(filters, bias, padding=1, groups=groups) + other).relu()
    session = native_device(b.output("y", y).build())
    _assert_like_reference(session, _normal(*x.shape), _normal(*other.shape))


@pytest.mark.parametrize(("depth", "kernel", "outputs"), [(3, 7, 64), (65, 1, 20), (9, 3, 8)])
def test_bfloat16_keeps_a_nan_in_its_windows_with_odd_channels(device, depth, kernel, outputs):
    b = xg.Builder()
    x = b.input("x", (2, 21, 19, 8)).conv2d(_normal(depth, 1, 1, 8))
    y = x.conv2d(_normal(outputs, kernel, kernel, depth), stride=2, padding="same")
    graph, image = b.output("y", y).build(), _normal(2, 21, 19, 8)
    image[1, 10, 8] = np.nan
    expected = xg.Session(graph, device="reference")(image)
    result = device(graph, precision="bfloat16")(image)
    np.testing.assert_allclose(result, expected, atol=0.02 * np.nanmax(abs(expected)))


@pytest.mark.parametrize("depth", [16, 67, 5000])
@pytest.mark.parametrize("rows", [1, 3, 37, 300])
def test_vectors_times_a_matrix_input(native_device, rows, depth):
    b = xg.Builder()
    matrix, vectors = b.input("matrix", (2, rows, depth)), b.input("vectors", (2, depth))
    by_column = (matrix @ vectors[0] + matrix[..., 0]).tanh()
    by_rows = (vectors @ matrix.swapaxes(1, 2)).relu()
    session = native_device(b.output("y", by_rows + by_column[:, None]).build())
    _assert_like_reference(session, _normal(*matrix.shape), _normal(*vectors.shape))


@pytest.mark.parametrize(("queries", "keys"), [(1, 90), (3, 40), (130, 70), (101, 600), (600, 600)])
@pytest.mark.parametrize("causal", ["start", "end"])
def test_causal_attention_in_bands(native_device, queries, keys, causal):
    b = xg.Builder()
    query, key, value = (
        b.input(name, (1, 2, tokens, channels))
        for name, tokens, channels in (("q", queries, 24), ("k", keys, 24), ("v", keys, 80))
    )
    session = native_device(b.output("y", query.attention(key, value, causal=causal)).build())
    _assert_like_reference(session, *(_normal(*x.shape) for x in (query, key, value)))


@pytest.mark.parametrize(("depth", "block"), [(1560, 24), (1280, 256), (64, 64)])
def test_many_rows_times_4_bit_weights(native_device, depth, block):
    rng, b = np.random.default_rng(0), xg.Builder()
    blocks = 75, depth // block
    quant = xg.Quant(rng.random(blocks) + 0.1, rng.integers(-8, 8, blocks), block=block)
    weights = b.constant(rng.integers(-8, 8, (75, depth)).astype("int4"), quant=quant)
    y = b.input("x", (270, depth)).fully_connected(weights, _normal(75)).relu()
    _assert_like_reference(native_device(b.output("y", y).build()), _normal(270, depth))


@pytest.mark.parametrize("size", [(1, 500_000), (500_000, 1)])
def test_a_huge_window_keeps_its_mean_accurate(size):
    b = xg.Builder()
    session = xg.Session(b.output("y", b.input("x", (1, *size, 1)).avg_pool2d(size)).build())
    assert session(np.full((1, *size, 1), 0.7, np.float32)) == pytest.approx(0.7, rel=1e-5)


def test_both_halves_of_a_rotary_embedding_are_one_op():
    b = xg.Builder()
    graph = b.output("y", b.input("x", (1, 5, 2, 40)).rope(_normal(5, 40))).build()
    x = _normal(1, 5, 2, 40)
    assert [step.kernel for step in xg.Session(graph).plan({"x": x}).steps] == ["rotate"]
    assert xg.Session(graph)(x).tobytes() == xg.Session(graph, optimize=False)(x).tobytes()
