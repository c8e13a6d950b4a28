"""Models from ONNX Runtime's quantizers become integer ops with the same meaning."""

import logging

import numpy as np
import onnx
import pytest
from onnx_models import check, load, model, normal, oracle, weights
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

SHAPE = 2, 3, 12, 12
CNN = model(
    f"(float{list(SHAPE)} x) => (float y)",
    """
    a = Conv <pads = [1, 1, 1, 1]> (x, first, bias)
    b = Relu(a)
    c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
    d = Conv <pads = [1, 1, 1, 1], group = 8> (c, depthwise)
    e = Add(d, c)
    f = Sigmoid(e)
    g = Mul(e, f)
    h = Concat <axis = 1> (g, c)
    i = AveragePool <kernel_shape = [2, 2]> (h)
    j = GlobalAveragePool(i)
    k = Reshape(j, rows)
    y = Gemm <transB = 1> (k, classes, bias)
    """,
    first=weights(8, 3, 3, 3),
    bias=normal(8),
    depthwise=weights(8, 1, 3, 3),
    classes=weights(8, 16),
    rows=[2, 16],
)


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR)


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.inputs = iter([{"x": normal(*SHAPE, seed=seed)} for seed in range(4)])

    def get_next(self):
        return next(self.inputs, None)


def quantized(quantizer, proto, folder, **options):
    onnx.save(proto, folder / "float.onnx")
    quantizer(folder / "float.onnx", folder / "quantized.onnx", **options)
    return onnx.load(folder / "quantized.onnx")


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("form", "activations"),
    [
        (QuantFormat.QDQ, QuantType.QUInt8),
        (QuantFormat.QDQ, QuantType.QInt8),
        (QuantFormat.QOperator, QuantType.QUInt8),
    ],
)
def test_a_static_model_stays_in_integers(device, tmp_path, form, activations, per_channel):
    options = {"quant_format": form, "activation_type": activations, "per_channel": per_channel}
    proto = quantized(
        quantization.quantize_static, CNN, tmp_path, calibration_data_reader=Samples(), **options
    )
    graph, x = load(proto), normal(*SHAPE)
    assert [node.op.name for node in graph.nodes if not node.quant] == ["dequantize"]
    assert [node.op.name for node in graph.nodes].count("transpose") == 1
    step = graph.outputs[0].value.inputs[0].quant.scale
    np.testing.assert_allclose(device(graph)(x), oracle(proto, x)[0], rtol=0, atol=1.01 * step)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
def test_dynamic_layers_share_one_quantized_input(device, tmp_path, weight_type, per_channel):
    layers = model(
        "(float[n, 5, 16] x) => (float y, float z)",
        "product = MatMul(x, first) y = Add(product, bias) z = MatMul(x, second)",
        first=weights(16, 8),
        second=weights(16, 4),
        bias=normal(8),
    )
    options = {"weight_type": weight_type, "per_channel": per_channel}
    proto = quantized(quantization.quantize_dynamic, layers, tmp_path, **options)
    ops = check(proto, [normal(3, 5, 16)], [np.zeros((1, 5, 16), np.float32)], device=device)
    assert ops == {"quantize_dynamic": 1, "fully_connected": 2}


def test_a_dynamic_convolution(device, tmp_path):
    layer = model(
        "(float[n, 3, 9, 9] x) => (float y)",
        "y = Conv <pads = [1, 1, 1, 1]> (x, filter, bias)",
        filter=weights(4, 3, 3, 3),
        bias=normal(4),
    )
    proto = quantized(quantization.quantize_dynamic, layer, tmp_path, weight_type=QuantType.QUInt8)
    ops = check(proto, [normal(2, 3, 9, 9)], device=device)
    assert ops == {"transpose": 2, "quantize_dynamic": 1, "conv2d": 1}


def test_a_dynamic_product_of_two_activations(tmp_path):
    product = model("(float[3, 8] a, float[8, 4] b) => (float y)", "y = MatMul(a, b)")
    options = {"extra_options": {"MatMulConstBOnly": False}}
    proto = quantized(quantization.quantize_dynamic, product, tmp_path, **options)
    assert "MatMulInteger" in [node.op_type for node in proto.graph.node]
    check(proto, [normal(3, 8), normal(8, 4)])


def bytes_of(*shape, low=0):
    return np.random.default_rng(shape).integers(low, 256, shape).astype(np.uint8)


@pytest.mark.parametrize(
    "operator",
    [
        "QLinearLeakyRelu <alpha = 0.3>",
        "QLinearSoftmax <axis = 1, opset = 11>",
        "QLinearSoftmax <axis = 1, opset = 13>",
        "QLinearGlobalAveragePool <channels_last = 1>",
        "QLinearAveragePool <channels_last = 1, kernel_shape = [2, 3]>",
    ],
)
def test_operators_on_an_integer_input(device, operator):
    proto = model(
        "(uint8[2, 3, 4, 5] x) => (uint8 y)",
        f"y = com.microsoft.{operator} (x, scale, zero, y_scale, y_zero)",
        scale=0.01,
        zero=np.uint8(20),
        y_scale=1 / 256,
        y_zero=np.uint8(0),
    )
    x = bytes_of(2, 3, 4, 5)
    actual, (wanted,) = device(load(proto))(x), oracle(proto, x)
    assert actual.dtype == np.uint8
    np.testing.assert_allclose(actual.astype(int), wanted, rtol=0, atol=1)


def test_integer_sums_beyond_float32_are_exact(device):
    a, b, filter = (
        bytes_of(3, 2001, low=200),
        bytes_of(2001, 5, low=200),
        bytes_of(4, 99, 3, 3, low=200),
    )
    zero = np.uint8(3)
    proto = model(
        "(uint8[3, 2001] a) => (int32 y)", "y = MatMulInteger(a, b, zero, zero)", b=b, zero=zero
    )
    wanted = (a.astype(np.int64) - 3) @ (b.astype(np.int64) - 3)
    assert (wanted != wanted.astype(np.float32)).any()
    np.testing.assert_array_equal(device(load(proto))(a), wanted)
    body = "y = ConvInteger <group = 2, pads = [1, 0, 0, 1]> (x, filter, zero)"
    proto = model("(uint8[1, 198, 5, 5] x) => (int32 y)", body, filter=filter, zero=zero)
    check(proto, [bytes_of(1, 198, 5, 5, low=200)], device=device)


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("bits", "accuracy"), [(4, 0), (4, 4), (8, 0)])
@pytest.mark.parametrize("depth", [96, 80])
def test_weights_in_blocks(device, depth, bits, accuracy, zero_points):
    scales = normal(6, 3)  # ONNX Runtime's symmetric quantizer gives them either sign.
    scales[0, 0] = 0
    proto = model(
        f"(float[n, {depth}] x) => (float y)",
        f"""y = com.microsoft.MatMulNBits
            <K = {depth}, N = 6, bits = {bits}, block_size = 32, accuracy_level = {accuracy}>
            (x, packed, scales, {"zeros" * zero_points}, , bias)""",
        packed=bytes_of(6, 3, 4 * bits),
        scales=scales,
        zeros=bytes_of(6, -(-3 * bits // 8)),
        bias=normal(6),
    )
    rounds = accuracy and depth % 32 == 0
    ops = check(proto, [normal(5, depth)], device=device, tolerance=0.03 if accuracy else 1e-5)
    assert ops == {"fully_connected": 1, **({"quantize_dynamic": 1} if rounds else {})}


def test_blocked_int4_weights_behind_dequantize_stay_narrow(device):
    int4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    proto = model(
        "(float[2, 64] x) => (float y)",
        "w = DequantizeLinear <axis = 0, block_size = 32> (stored, scales) y = MatMul(x, w)",
        opset=21,
        stored=(bytes_of(64, 5).view(np.int8) >> 4).astype(int4),
        scales=normal(2, 5),
    )
    assert check(proto, [normal(2, 64)], device=device) == {"fully_connected": 1}


def test_quantized_integers_can_be_read_as_integers(device):
    proto = model(
        "(float[40] x) => (uint8 q, int32 plain, float other)",
        """
        q = QuantizeLinear(x, scale, zero)
        plain = Cast <to = 6> (q)
        other = DequantizeLinear(q, other_scale)
        """,
        scale=0.013,
        zero=np.uint8(100),
        other_scale=3.0,
    )
    check(proto, [normal(40)], device=device)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (1, 3), (3, 1), (3, 3)])
@pytest.mark.parametrize("scales", [0.25, [0.25, 0.5, 0.125]])
def test_qgemm_broadcasts_its_bias(shape, scales):
    rng = np.random.default_rng(0)
    proto = model(
        "(uint8[3, 4] a) => (float y)",
        "y = com.microsoft.QGemm <alpha = 0.5> (a, unit, zero, b, scales, zeros, c)",
        unit=0.5,
        zero=np.uint8(3),
        b=rng.integers(-9, 9, (4, 3), np.int8),
        scales=scales,
        zeros=np.zeros(np.shape(scales), np.int8),
        c=rng.integers(-900, 900, shape, np.int32),
    )
    check(proto, [rng.integers(0, 99, (3, 4), np.uint8)])
