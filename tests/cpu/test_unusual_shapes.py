"""Long signals, channel multipliers, long sums and single rows take CPU paths of their own."""

import numpy as np
import pytest
from devices import CPUS
from guard_pages import run_guarded
from promises import assert_kept, expect, results_of
from sketch import Sketch, evaluate

pytestmark = pytest.mark.parametrize("cpu", CPUS, ids=str)


def steps_after_checking(cpu, t, result, threads):
    graph = t.build(result)
    session = cpu(graph, threads=threads)
    results = run_guarded(session, graph, t.arrays, results_of(session, t.arrays))
    assert_kept(results, expect(graph, t.arrays))
    names = [port.name for port in graph.inputs]
    return session.prepare(dict(zip(names, t.arrays, strict=True)))[0].steps()


@pytest.mark.parametrize("scheme", ["f32", "f32_runtime", "s8", "u8"])
@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "padding"),
    [(3, 1, 1, (1, 1)), (5, 2, 1, (4, 0)), (2, 3, 1, (7, 11)), (3, 1, 20, (40, 0))],
)
def test_a_long_signal_is_folded_into_rows(cpu, scheme, groups, kernel, stride, dilation, padding):
    t = Sketch(0)
    x = t.activations((2, 1, 2501, 6), scheme)
    geometry = {"stride": (1, stride), "dilation": (1, dilation), "padding": ((0, 0), padding)}
    y = t.conv(x, 6, (1, kernel), scheme, groups=groups, **geometry)
    y = y if y.quant else (y + t.input(y.shape)).relu() * t.data(6)
    steps = steps_after_checking(cpu, t, y, threads=3)
    assert sum(any(node.op.name == "conv2d" for node in step.nodes) for step in steps) > 1


def test_the_end_of_a_folded_signal_may_lie_wholly_in_padding(cpu):
    t = Sketch(0)
    t.sizes["n"] = 3000
    y = t.conv(t.input((1, 1, "n", 6)), 6, (1, 2), stride=(1, 3), padding=((0, 0), (0, 11)))
    graph = t.build(y)
    session = cpu(graph, threads=3)
    for length in range(2876, 2884):
        arrays = [t.arrays[0][:, :, :length]]
        assert_kept(results_of(session, arrays), expect(graph, arrays))


@pytest.mark.parametrize("scheme", ["f32", "f32_runtime", "s8", "u8"])
def test_a_channel_multiplier_uses_the_depthwise_kernel(cpu, scheme):
    t = Sketch(0)
    y = t.conv(t.activations((2, 9, 11, 7), scheme), 14, 3, scheme, groups=7, padding="same")
    assert "depthwise" in steps_after_checking(cpu, t, y, threads=2)[-1].kernel


@pytest.mark.parametrize("length", [1024, 16_384])
def test_a_long_sum_of_equal_terms_stays_accurate(cpu, length):
    t = Sketch(0)
    weights = np.tile(np.linspace(0.05, 1, 64, dtype=np.float32), (length, 1))
    graph = t.build(t.feed(np.ones((7, length), np.float32)) @ weights)
    assert_kept(results_of(cpu(graph), t.arrays), expect(graph, t.arrays), pointwise=True)


@pytest.mark.parametrize("mask", [None, (1, 1, 1, 70), (2, 6, 1, 70), (6, 1, 1)])
@pytest.mark.parametrize("causal", [False, "start", "end"])
def test_single_queries_that_share_their_keys(cpu, mask, causal):
    t = Sketch(0)
    query, key, value = map(t.input, [(2, 6, 1, 20), (2, 2, 70, 20), (2, 2, 70, 24)])
    result = query.attention(key, value, mask and t.input(mask), causal=causal)
    steps_after_checking(cpu, t, result, threads=3)


def test_a_dot_product_does_not_pack_a_panel(cpu):
    t = Sketch(0)
    graph = t.build(t.input(100_000, span=(0, 1)) @ t.input(100_000))
    session = cpu(graph)
    assert_kept(results_of(session, t.arrays), expect(graph, t.arrays))
    executable, *_ = session.prepare({"x0": t.arrays[0], "x1": t.arrays[1]})
    assert executable.arena_size < 2 * t.arrays[0].nbytes


@pytest.mark.parametrize("threads", [7, 13])
def test_one_row_is_shared_by_a_prime_number_of_threads(cpu, threads):
    t = Sketch(0)
    steps_after_checking(cpu, t, t.dense(t.input((1, 30_000)), 250), threads)


@pytest.mark.parametrize(("terms", "outputs"), [(513, 32), (1300, 77), (16_384, 32)])
def test_one_row_that_takes_several_passes(cpu, terms, outputs):
    t = Sketch(0)
    y = t.dense(t.input((1, terms)), outputs) + t.input((1, outputs))
    steps_after_checking(cpu, t, y.relu(), threads=1)


@pytest.mark.parametrize("queries", [1, 3])
def test_attention_over_values_of_one_channel(cpu, queries):
    t = Sketch(0)
    query, key, value = map(t.input, [(1, 2, queries, 20), (1, 2, 40, 20), (1, 2, 40, 1)])
    steps_after_checking(cpu, t, query.attention(key, value), threads=2)


@pytest.mark.parametrize("shape", [(37, 150), (5, 70), (3, 20, 1100)])
def test_a_formula_over_transposed_and_broadcast_operands(cpu, shape):
    def function(x, y, row, column):
        return x.swapaxes(-1, -2) * row + y - column

    sketch = Sketch(0)
    y, row, column = map(sketch.data, (shape, shape[-1:], (shape[-2], 1)))
    x = sketch.data((*shape[:-2], shape[-1], shape[-2]))
    arrays = x, y, row, column
    np.testing.assert_allclose(evaluate(cpu, function, *arrays), function(*arrays), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("algorithm", "inputs", "outputs", "groups", "kernel", "stride"),
    [
        ("permuted_products", 1, 1, 1, (3, 4), 1),
        ("permuted_products", 1, 2, 1, 3, 2),
        ("permuted_products", 3, 3, 3, 5, 1),
        ("permuted_products", 4, 4, 1, 1, 1),
        ("permuted_products", 22, 44, 11, 3, 2),
        ("few_outputs", 37, 1, 1, 3, 1),
        ("few_outputs", 20, 3, 1, (2, 1), 2),
        ("few_outputs", 70, 2, 1, 1, 1),
    ],
)
def test_few_channels_fill_whole_vectors(cpu, algorithm, inputs, outputs, groups, kernel, stride):
    t = Sketch(0)
    scheme = "f32_runtime" if outputs == 2 else "f32"
    x = t.input((2, 3, 139, inputs))
    y = t.conv(x, outputs, kernel, scheme, groups=groups, stride=stride, padding="same")
    y = (y + t.input(y.shape)).relu() if outputs == 3 else y
    steps = steps_after_checking(cpu, t, y, threads=2)
    assert algorithm in steps[-1].kernel or cpu.name not in ("avx2", "avx512")


@pytest.mark.parametrize("scheme", ["f32", "s8"])
def test_a_dilated_depthwise_filter_slides_along_each_phase(cpu, scheme):
    t = Sketch(0)
    x = t.activations((1, 4, 41, 20), scheme)
    steps_after_checking(cpu, t, t.conv(x, 20, (1, 5), scheme, groups=20, dilation=3), threads=2)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(4, 4, 4), (1, 7, 3), (9, 2, 23)])
def test_a_batch_of_small_matrices_is_not_packed(cpu, rows, depth, columns):
    t = Sketch(0)
    a, b = t.input((2, 30, rows, depth)), t.input((30, columns, depth))
    y = a @ b.transpose((0, 2, 1)) + t.input((30, rows, columns))
    assert "small_products" in steps_after_checking(cpu, t, y.relu(), threads=2)[-1].kernel
