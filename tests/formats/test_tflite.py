"""TFLite models give what LiteRT gives."""

import functools

import numpy as np
import pytest
from promises import results_of
from tflite_cases import CASES, IMAGE, SCHEMES, build, layer
from tflite_models import SCHEMA, Model, litert

import xgraph as xg
from xgraph.formats import flatbuffer as fb
from xgraph.formats import tflite


def assert_close(results, expected, graph):
    for actual, wanted, port in zip(results, expected, graph.outputs, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=2e-5)
        else:
            assert abs(actual.astype(int) - wanted).max() <= bool(port.quant)


@functools.lru_cache(1)
def prepared(name):
    data, arrays = build(name)
    return xg.load(data), arrays, litert(data, arrays)


@pytest.mark.parametrize("kind", ["reference", "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_matches_litert(name, kind):
    graph, arrays, expected = prepared(name)
    assert_close(results_of(xg.Session(graph, device=kind), arrays), expected, graph)


@pytest.mark.parametrize("name", [f"depthwise-{scheme}-SAME" for scheme in SCHEMES])
def test_each_scheme_on_every_device(name, native_device):
    graph, arrays, expected = prepared(name)
    assert_close(results_of(native_device(graph), arrays), expected, graph)


def test_the_cases_reach_every_rule():
    codes = (code for name in CASES for code in fb.read(SCHEMA, build(name)[0]).operator_codes)
    assert {code.builtin_code for code in codes} == set(tflite.RULES)


@pytest.mark.parametrize("kernel", [1, 3])
def test_dynamic_range_follows_litert_defaults(kernel, device):
    m = Model()
    operands = layer(m, "dynamic", IMAGE, (4, kernel, kernel, 4))[:3]
    data = m.to_bytes(
        m.op("CONV_2D", *operands, options="Conv2D", stride_h=1, stride_w=1, shape=IMAGE)
    )
    graph = xg.load(data)
    assert_close(results_of(device(graph), m.arrays), litert(data, m.arrays, "AUTO"), graph)


def test_quantized_layers_stay_integer():
    graph = xg.load(build("conv-int8-SAME")[0])
    assert [node.op.name for node in graph.nodes] == ["conv2d", "clamp"]
    assert all(value.dtype.kind == "i" for value in graph.values)


def test_ports_keep_their_names_order_and_parameters():
    m = Model()
    first, second = m.input((2,), "int8", (0.5, 3)), m.input((2,), "int8", (0.25, -1))
    m.inputs.reverse()
    graph = xg.load(m.to_bytes([m.op("ADD", first, second, quant=(1.0, 0)), first]))
    assert [(port.name, port.quant) for port in graph.inputs + graph.outputs] == [
        ("t1", xg.Quant(0.25, -1)),
        ("t0", xg.Quant(0.5, 3)),
        ("t2", xg.Quant(1.0)),
        ("t0", xg.Quant(0.5, 3)),
    ]


def test_open_sizes_become_fixed_where_an_operator_needs_that():
    m = Model()
    x = m.input(IMAGE, shape_signature=(-1, 7, 6, -1))
    y = m.op("CONV_2D", x, m.random((2, 1, 1, 4)), options="Conv2D", stride_h=1, stride_w=1)
    assert xg.load(m.to_bytes(y)).inputs[0].shape == IMAGE


def test_a_coordinate_out_of_range_does_not_reach_the_next_row():
    m = Model()
    graph = xg.load(m.to_bytes(m.op("GATHER_ND", m.input((3, 3)), m.input(np.int32([[0, 4]])))))
    with pytest.raises(xg.Error, match="out of range"):
        xg.Session(graph)(*m.arrays)


def test_weights_in_blocks():
    m = Model()
    stored, scales = m.random((3, 64), "int4"), abs(m.random((3, 2), "float16")) + np.float16(0.1)
    weights = m.constant(stored)
    details = {"scales": m.constant(scales).index, "zero_points": -1, "block_size": 32}
    m.tensors[weights.index]["quantization"] = {"details": ("BlockwiseQuantization", details)}
    graph = xg.load(m.to_bytes(m.op("DEQUANTIZE", weights, dtype="float32")))
    expected = stored.astype(np.float32) * scales.repeat(32, axis=1)
    np.testing.assert_array_equal(xg.Session(graph, device="reference")(), expected)


def test_constants_after_the_flatbuffer():
    m = Model()
    y = m.op("ADD", m.input(np.float32([1, 2])), [0.0, 0.0])
    m.buffers[1] = {"offset": 4099, "size": 8}
    data = m.to_bytes(y).ljust(4099, b"\0") + np.float32([10, 20]).tobytes()
    assert xg.Session(xg.load(data))(*m.arrays).tolist() == [11, 22]
    with pytest.raises(xg.Error, match="truncated"):
        xg.load(data[:-1])


def test_one_error_lists_everything_unsupported():
    m = Model()
    x = m.op("SVDF", m.op("SVDF", m.input((2, 4)), shape=(2, 4)), shape=(2, 4))
    x = m.op("ADD", x, x, options="Add", activation="SIGN_BIT", shape=(2, 4))
    x = m.op("CUSTOM", m.op("CAST", x, dtype="int16", shape=(2, 4)), dtype="float32")
    m.codes[-1]["custom_code"] = "Detect\x1b[2J"
    with pytest.raises(xg.Error) as caught:
        xg.load(m.to_bytes(x))
    assert str(caught.value).splitlines()[1:] == [
        "  SVDF (operator 0, operator 1): this operator is not supported",
        "  ADD (operator 2): the fused activation SIGN_BIT is not supported",
        "  CAST (operator 3): tensors of type INT16 are not supported",
        r"  CUSTOM 'Detect\x1b[2J' (operator 4): this operator is not supported",
    ]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda m: m.operators[0].update(inputs=[0, 2]), "nothing writes it"),
        (lambda m: m.operators[0].update(inputs=[0, 99]), "no tensor 99"),
        (lambda m: m.tensors[1].update(shape=[3]), "12 bytes"),
        (lambda m: m.tensors[1].update(shape=[2**31 - 1] * 3), "limit"),
        (lambda m: m.tensors[1].update(sparsity={}), "sparse"),
        (lambda m: m.tensors[1].update(is_variable=True), "state"),
    ],
)
def test_damage_is_named(damage, cause):
    m = Model()
    y = m.op("ADD", m.input((2,)), [1.0, 2.0])
    damage(m)
    with pytest.raises(xg.Error, match=cause):
        xg.load(m.to_bytes(y))
