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
    names = {f"CUSTOM {c.custom_code!r}" if c.custom_code else c.builtin_code for c in codes}
    assert names == set(tflite.RULES)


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


def test_operators_may_come_in_any_order():
    m = Model()
    x = m.input((2, 3))
    first, second = m.op("NEG", x), m.op("EXP", x)
    y = m.op("SUB", m.op("MUL", first, second), m.op("ADD", first, first))
    (expected,) = litert(m.to_bytes(y), m.arrays)
    for _ in range(10):
        m.rng.shuffle(m.operators)
        np.testing.assert_allclose(xg.Session(xg.load(m.to_bytes(y)))(*m.arrays), expected, 1e-5)


def test_float16_results_stay_float32_until_the_output(device):
    m = Model()
    x, weights = m.input(np.full((1, 64), 100, np.float16)), np.full((3, 64), 50, np.float16)
    total = m.op("FULLY_CONNECTED", x, weights, None, options="FullyConnected")
    graph = xg.load(m.to_bytes(m.op("SQRT", total)))
    expected = np.full((1, 3), 320_000**0.5, np.float16)
    np.testing.assert_array_equal(device(graph)(*m.arrays), expected, strict=True)


def test_float16_weights_stay_narrow():
    for name in "conv-float16-SAME", "depthwise-float16-SAME", "fully_connected-float16-0":
        layers = [node for node in xg.load(build(name)[0]).nodes if node.op.is_product]
        assert [node.inputs[1].dtype for node in layers] == [np.float16]


def test_float64_is_refused_where_float32_would_differ():
    m = Model()
    wide = m.op("CAST", m.input(3, "int32"), dtype="float64")
    outputs = [m.op("CAST", wide, dtype="int32"), m.op("SIGN", wide)]
    with pytest.raises(xg.Error, match=r"(?s)cast to int32 could differ.*not computed on"):
        xg.load(m.to_bytes(outputs))


def test_inputs_can_be_resized(tmp_path):
    m, path = Model(), tmp_path / "model.tflite"
    x = m.input((1, 7, 6, 4), shape_signature=(1, -1, 6, 4))
    y = m.op(
        "CONV_2D", x, m.random((2, 3, 3, 4)), m.random(2), options="Conv2D", stride_h=2, stride_w=1
    )
    path.write_bytes(m.to_bytes(y))
    arrays = [m.random((3, 5, 9, 4))]
    for shape in (3, 5, 9, 4), ("n", 5, "w", 4):
        graph = tflite.load(path, shapes={"t0": shape})
        assert graph.inputs[0].shape == shape
        assert_close([xg.Session(graph)(*arrays)], litert(path.read_bytes(), arrays), graph)
    assert tflite.load(path, sizes={"t0_dim1": 9}).outputs[0].shape == (1, 5, 6, 2)
    with pytest.raises(xg.Error, match=r"inputs are \['t0'\]; there is no 'x'"):
        tflite.load(path, shapes={"x": (1,)})
    with pytest.raises(xg.Error, match=r"no 'batch'.*shapes="):
        tflite.load(path, sizes={"batch": 2})
    with pytest.raises(xg.Error, match="channel count"):
        tflite.load(path, shapes={"t0": (1, 7, 6, "c")})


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


def test_the_error_covers_subgraphs_and_outputs():
    m = Model()
    m.op("SVDF", m.tensor((2, 4)), shape=(2, 4))
    m.others.append({"tensors": m.tensors, "operators": m.operators, "inputs": [0]})
    m.tensors, m.operators = [], []
    with pytest.raises(xg.Error) as caught:
        xg.load(m.to_bytes(m.op("CALL", m.input((2, 4)), dtype="int16")))
    assert str(caught.value).splitlines()[1:] == [
        "  CALL (operator 0): this operator is not supported",
        "  output ('t1'): tensors of type INT16 are not supported",
        "  SVDF (subgraph 1's operator 0): this operator is not supported",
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
        (lambda m: m.tensors[1].update(external_buffer=1), "another file"),
        (lambda m: m.tensors[2].update(type="FLOAT64"), "FLOAT64|float64"),
        (lambda m: m.tensors[2].update(type="INT32", quantization={"scale": [0.1]}), "8 bits"),
    ],
)
def test_damage_is_named(damage, cause):
    m = Model()
    y = m.op("ADD", m.input((2,)), [1.0, 2.0])
    damage(m)
    with pytest.raises(xg.Error, match=cause):
        xg.load(m.to_bytes(y))


def test_tensors_keep_their_names_and_layouts():
    def depthwise(filter):
        m = Model()
        x = m.input((1, 5, 5, 2))
        fields = {"options": "DepthwiseConv2D", "stride_w": 1, "stride_h": 1}
        hidden = m.op("DEPTHWISE_CONV_2D", x, filter, np.float32([1, 2]), **fields)
        return m, hidden

    old, new = np.random.default_rng(0).standard_normal((2, 1, 3, 3, 2), np.float32)
    m, hidden = depthwise(old)
    graph = xg.load(m.to_bytes(m.op("ABS", hidden)))
    assert graph.nodes[0].origin[1:3] == ("t3", "DEPTHWISE_CONV_2D")
    edited = graph.replace({"t1": new}).extract(outputs=["t3"])
    m, hidden = depthwise(new)
    (expected,) = litert(m.to_bytes(hidden), m.arrays)
    np.testing.assert_allclose(xg.Session(edited)(*m.arrays), expected, atol=1e-5)
