"""Exported models pass ONNX's checker, and keep their results in ONNX Runtime and in xgraph."""

import collections
import itertools
import os
import re

import dynamic_graphs
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import normal, oracle, weights
from op_cases import CASES
from promises import WHOLE_MODEL, Expected, assert_kept, expect, results_of
from specimens import RECIPES, inputs_for, specimen

import xgraph as xg
from xgraph.formats import storage
from xgraph.formats.onnx.export import files

#: Cases whose results ONNX leaves to the runtime, and why.
UNSPECIFIED = {
    "binary_edges-scaled_elu": "the Elu of a tiny number may be 0, and meets an infinity",
    "quantize_edges": "NaN is quantized",
    "reduce_ties_and_nans": "the extreme of NaN",
    "resize_keeps_infinities_in_place": "an infinity has no weight",
    "wide_integer_sums": "ONNX Runtime sums integers as float64",
}


def sampled_cases():
    """Some small ones of each family, and all that have edge values or are empty."""
    for family, names in itertools.groupby(CASES, lambda name: name.partition("-")[0]):
        if not re.search("large|long|huge|beyond|tails|winograd|residual|layer|bands|many", family):
            is_whole = family in ("unary_edges", "binary_edges", "on_empty_batch")
            yield from itertools.islice(names, 0, None, 1 if is_whole else 1000)


def exported(graph):
    model = onnx.load_from_string(graph.to_bytes("onnx"))
    onnx.checker.check_model(model, full_check=True)
    return model


def operators(graph):
    return collections.Counter(node.op_type for node in exported(graph).graph.node)


def check(graph, *runs, in_runtime=True, tolerance=WHOLE_MODEL):
    model = exported(graph)
    graph = graph.without_state()
    loaded = xg.Session(xg.load(model), device="reference")
    # ONNX Runtime takes no arrays of bfloat16.
    in_runtime &= all(port.dtype != ml_dtypes.bfloat16 for port in graph.inputs + graph.outputs)
    for run in runs:
        arrays = [np.asarray(x, port.dtype) for x, port in zip(run, graph.inputs, strict=True)]
        peers = [oracle(model, *arrays)] if in_runtime else []
        for results in results_of(loaded, arrays), *peers:
            if graph.has_control:
                wanted = results_of(xg.Session(graph, device="reference"), arrays)
                expected = list(map(Expected, graph.results, wanted, itertools.repeat(None)))
            else:
                expected = expect(graph, arrays, results)
            assert_kept(results, expected, tolerance)


def built(function, *shapes):
    b = xg.Builder()
    results = function(b, *(b.input(f"x{i}", shape) for i, shape in enumerate(shapes)))
    for i, result in enumerate(results if isinstance(results, tuple) else [results]):
        b.output(f"y{i}", result)
    return b.build()


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "run_count"])
def test_every_op_and_dtype(name):
    graph = specimen(name)
    check(graph, inputs_for(graph).values())


@pytest.mark.parametrize("name", [x for x in sampled_cases() if x != "fresh_seeds_cancel"])
def test_op_cases(name):
    graph, arrays = CASES[name].build()
    check(graph, arrays, in_runtime=not name.startswith((*UNSPECIFIED,)))


@pytest.mark.parametrize("seed", [1, 2, 5, 6, 7, 8, 20, 32, 43])
def test_dynamic_sizes(seed):
    graph, runs, _ = dynamic_graphs.generate(seed, 3)
    check(graph, *runs)


def test_dynamic_resizing_picks_the_same_pixels():
    def function(b, x, like):
        size = like.shape
        return x.resize_nearest(size), x.resize_bilinear(size, scale=1.3), x.resize_cubic(size)

    runs = [(normal(1, h, 26, 2), normal(h + 9, 22)) for h in (1, 6, 14)]
    check(built(function, (1, "h", "w", 2), ("rows", "columns")), *runs)


def test_integer_division_survives_the_runtimes_optimizer():
    def function(b, x):
        whole = x.astype(np.int64)
        return np.roll(x, 1, 0), b.fmod(np.int64(1), whole), 1 // whole

    x = np.float32([1, 2, -3, 5])
    results = onnxruntime.InferenceSession(built(function, ("n",)).to_bytes("onnx")).run(
        None, {"x0": x}
    )
    np.testing.assert_array_equal(results, [np.roll(x, 1), np.fmod(1, x), 1 // x])


def test_branches_loops_and_found_sizes():
    matrix = weights(3, 3)

    def function(b, xs):
        outside = xs.sum().tanh()

        def cell(hidden, x):
            hidden = hidden.fully_connected(matrix) + x * outside
            hidden = b.cond(hidden.sum() > 0, lambda: hidden / 2, lambda: hidden - outside)
            return hidden, hidden.max()

        last, peaks = b.scan(cell, np.zeros(3, np.float32), xs, reverse=True)
        grown = b.while_loop(lambda x: x.sum() < 4, lambda x: x[x > 0].pad(1, 1), peaks)
        return last, peaks, grown, xs[xs > 0], xs.unique()

    graph = built(function, ("steps", 3))
    check(graph, *([normal(steps, 3)] for steps in (0, 1, 6)))
    assert operators(graph)["Loop"] == 2


def test_a_branch_that_is_not_taken_does_not_run():
    def function(b, x, i):
        return b.cond(i < 3, lambda: x.take(i.astype(np.int64)), lambda: -1.0)

    check(built(function, (3,), ()), [normal(3), 2], [normal(3), 7])


def test_state_becomes_pairs_of_ports():
    b = xg.Builder()
    x, total = b.input("x", (2,)), b.state("total", (2,))
    b.update(total, total + x)
    graph = b.output("x", total * x).build()
    ports = exported(graph).graph
    assert [port.name for port in ports.input] == ["x", "total"]
    assert [port.name for port in ports.output] == ["x_0", "next total"]
    check(graph, [normal(2), normal(2, seed=1)])


def test_a_seeded_sequence_is_a_state_and_an_unseeded_one_is_drawn():
    graph = built(lambda b: b.fresh_seed(3).random_normal(5))
    session, count = xg.Session(graph, device="reference"), np.array(0)
    for _ in range(2):
        numbers, count = oracle(exported(graph), count)
        np.testing.assert_allclose(numbers, session(), 1e-6)

    drawn = exported(built(lambda b: b.fresh_seed().random_uniform(9))).SerializeToString()
    runtime = onnxruntime.InferenceSession(drawn)
    assert len(np.unique([runtime.run(None, {}) for _ in range(2)])) > 15


def network(b, x):
    with b.scope("stem"):
        filter = b.constant(weights(8, 3, 3, 3)).named("filter")
        x = x.conv2d(filter, weights(8), padding="same").relu().named("features")
    gate = x.mean((1, 2), keepdims=True).conv2d(weights(8, 1, 1, 8)).sigmoid()
    x = x + (x * gate).depthwise_conv2d(weights(8, 3, 3, 1), padding=1) * weights(8)
    x = x.concatenate(x.max_pool2d(2).resize_bilinear(6), axis=3).conv2d(weights(4, 1, 1, 16))
    return x.global_avg_pool2d().fully_connected(weights(5, 4)).softmax()


def test_images_are_transposed_once_and_names_are_kept():
    graph = built(network, ("batch", 6, 6, 3))
    check(graph, [normal(2, 6, 6, 3)])
    model = exported(graph).graph
    assert operators(graph)["Transpose"] == 1
    assert model.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    conv, relu = model.node[1:3]
    assert (conv.name, conv.input[1], relu.output) == (
        "stem/Conv_0",
        "stem/filter",
        ["stem/features"],
    )
    assert "stem/features" in xg.load(exported(graph))


def test_a_quantized_network_is_in_the_form_that_runtimes_fuse(tmp_path):
    graph = xg.quantize(built(network, (1, 6, 6, 3)), "int8", [{"x0": normal(1, 6, 6, 3)}])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(graph.to_bytes("onnx"), options)
    assert "QLinearConv" in {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert xg.load(exported(graph)).to_text().count("qint8") >= graph.to_text().count("qint8") - 2


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.int8])
@pytest.mark.parametrize("zero_points", [0, np.arange(9).reshape(3, 3) % 5])
def test_weights_in_blocks_become_matmul_nbits(dtype, zero_points):
    stored = (np.arange(3 * 80).reshape(3, 80) % 15 - 7).astype(dtype)
    quant = xg.Quant(abs(normal(3, 3)), zero_points, block=32)
    graph = built(lambda b, x: x.fully_connected(b.constant(stored, quant=quant)), ("n", 80))
    assert operators(graph) == {"MatMulNBits": 1}
    check(graph, [normal(2, 80)])


def test_one_error_lists_what_onnx_lacks():
    def function(b, boxes, scores):
        soft = boxes.non_max_suppression(scores, soft_sigma=0.5, padded=True)
        return soft, boxes.non_max_suppression(scores, -1)

    with pytest.raises(
        xg.Error, match=r"(?s)test_onnx_export.py.*soft_sigma.*negative iou_threshold"
    ):
        built(function, (5, 4), (5,)).to_bytes("onnx")


def layer(seed):
    return built(lambda b, x: x.fully_connected(normal(40, 40, seed=seed), normal(40)), (1, 40))


def test_large_weights_go_beside_the_model_and_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_INLINE", 100)
    path, x, write = tmp_path / "m[0].onnx", normal(1, 40), storage.write_file

    def assert_holds(graph):
        assert len(os.listdir(tmp_path)) == 2 and path.stat().st_size < 1000
        onnx.checker.check_model(path)
        expected = xg.Session(graph)(x)
        np.testing.assert_array_equal(xg.Session(xg.load(path))(x), expected)
        (result,) = onnxruntime.InferenceSession(path).run(None, {"x0": x})
        np.testing.assert_allclose(result, expected, atol=1e-4)

    for seed in 0, 1, 1:
        layer(seed).save(path)
        assert_holds(layer(seed))

    for seed, suffix in itertools.product((1, 2), (".onnx", ".data")):

        def fail(file, chunks, suffix=suffix):
            if file.suffix == suffix:
                raise xg.Error("the disk is full")
            write(file, chunks)

        monkeypatch.setattr(storage, "write_file", fail)
        with pytest.raises(xg.Error, match="full"):
            layer(seed).save(path)
        assert_holds(layer(1))

    monkeypatch.undo()
    layer(0).save(path)
    assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == layer(0).to_bytes("onnx")


def test_bytes_cannot_hold_too_much(monkeypatch):
    monkeypatch.setattr(files, "_LARGEST_MODEL", 1000)
    with pytest.raises(xg.Error, match=r"only 2 GB; use graph.save"):
        layer(0).to_bytes("onnx")
