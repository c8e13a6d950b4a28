"""The builder and the reference against ONNX Runtime, for the ops that NumPy lacks."""

import numpy as np
import pytest
from devices import REFERENCE
from op_cases.images import COORDINATES, ROUNDINGS
from op_cases.products import WINDOWS
from sketch import Sketch, evaluate

import xgraph as xg

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def data(*shape):
    return Sketch(shape).data(shape)


IMAGE = data(2, 11, 13, 8)


def oracle(op, *arrays, results=1, **attributes):
    """One ONNX op on these arrays; None skips an optional operand."""
    helper = onnx.helper
    feeds = {f"x{i}": np.array(a, order="C") for i, a in enumerate(arrays) if a is not None}
    names = [f"x{i}" if a is not None else "" for i, a in enumerate(arrays)]
    outputs = [f"y{i}" for i in range(results)]
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    found = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return found[0] if results == 1 else found


def image_oracle(op, image, *arrays, **attributes):
    return np.moveaxis(oracle(op, np.moveaxis(image, -1, 1), *arrays, **attributes), 1, -1)


def agree(function, x, expected):
    result = evaluate(REFERENCE, function, x)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result, expected, rtol=2e-5, atol=1e-5 * abs(expected).max())


def two(setting):
    return np.broadcast_to(setting, 2).tolist()


def window(kernel, stride=1, dilation=1, padding="valid"):
    attributes = {"kernel_shape": two(kernel), "strides": two(stride), "dilations": two(dilation)}
    if padding == "same" and dilation != 1:
        padding = dilation * (kernel - 1) // 2  # ONNX Runtime refuses this pair.
    if isinstance(padding, str):
        mode = {"valid": "VALID", "same": "SAME_UPPER", "same_lower": "SAME_LOWER"}[padding]
        return {**attributes, "auto_pad": mode}
    (top, bottom), (left, right) = map(two, padding if np.ndim(padding) else two(padding))
    return {**attributes, "pads": [top, left, bottom, right]}


@pytest.mark.parametrize(
    ("function", "op", "attributes"),
    [
        (xg.Value.gelu, "Gelu", {}),
        (xg.Value.approx_gelu, "Gelu", {"approximate": "tanh"}),
        (xg.Value.softplus, "Softplus", {}),
        (xg.Value.hardswish, "HardSwish", {}),
        (xg.Value.hardsigmoid, "HardSigmoid", {"alpha": 1 / 6}),
        (lambda x: x.elu(0.7), "Elu", {"alpha": 0.7}),
        (lambda x: x.leaky_relu(), "LeakyRelu", {}),
        (lambda x: x.softmax(), "Softmax", {}),
        (lambda x: x.softmax(1), "Softmax", {"axis": 1}),
        (lambda x: x.log_softmax(0), "LogSoftmax", {"axis": 0}),
        (lambda x: x.sum_squared(keepdims=True), "ReduceSumSquare", {}),
    ],
)
def test_activation(function, op, attributes):
    agree(function, IMAGE * 3, oracle(op, IMAGE * 3, **attributes))


@pytest.mark.parametrize(("kernel", "options"), WINDOWS)
@pytest.mark.parametrize("groups", [1, 2, 8])
def test_conv2d(kernel, options, groups):
    filter, bias = data(16, *two(kernel), 8 // groups), data(16)
    attributes = window(kernel, **options)
    expected = image_oracle(
        "Conv", IMAGE, np.moveaxis(filter, -1, 1), bias, group=groups, **attributes
    )
    agree(lambda x: x.conv2d(filter, bias, groups=groups, **options), IMAGE, expected)
    if groups == 8:
        agree(lambda x: x.depthwise_conv2d(filter, bias, **options), IMAGE, expected)


def test_conv1d():
    filter, options = data(6, 3, 4), {"strides": [2], "dilations": [3], "pads": [2, 1], "group": 2}
    expected = image_oracle("Conv", IMAGE[0], filter.swapaxes(1, 2), **options)
    agree(
        lambda x: x.conv1d(filter, stride=2, dilation=3, padding=(2, 1), groups=2),
        IMAGE[0],
        expected,
    )


@pytest.mark.parametrize(
    ("kernel", "options", "extra"),
    [
        (2, {"stride": 2}, 0),
        (2, {"padding": "same"}, 0),
        (3, {"stride": 2, "padding": "same"}, 0),
        (5, {"stride": 2, "padding": "same_lower"}, 0),
        (3, {"stride": 2, "padding": 1}, 1),
        ((2, 5), {"stride": (3, 2), "dilation": (2, 1), "padding": ((0, 1), (2, 0))}, (2, 0)),
    ],
)
@pytest.mark.parametrize("groups", [1, 2])
def test_conv_transpose2d(kernel, options, extra, groups):
    filter, bias = data(6, *two(kernel), 8 // groups), data(6)
    theirs = np.concatenate([part.transpose(3, 0, 1, 2) for part in np.split(filter, groups)])
    attributes = {"group": groups, "output_padding": two(extra), **window(kernel, **options)}
    agree(
        lambda x: x.conv_transpose2d(filter, bias, groups=groups, output_padding=extra, **options),
        IMAGE,
        image_oracle("ConvTranspose", IMAGE, theirs, bias, **attributes),
    )


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (2, {"stride": 2}),
        (3, {"stride": 2, "padding": 1}),
        (3, {"stride": 3, "padding": 1}),
        (4, {"stride": 3, "padding": "same"}),
        (4, {"stride": 1, "padding": "same_lower"}),
        ((2, 3), {"stride": (3, 2), "dilation": 2, "padding": ((0, 1), (2, 0))}),
    ],
)
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_pooling(kernel, options, ceil_mode):
    theirs, ours = (
        {**form, "ceil_mode": ceil_mode} for form in (window(kernel, **options), options)
    )
    agree(lambda x: x.max_pool2d(kernel, **ours), IMAGE, image_oracle("MaxPool", IMAGE, **theirs))
    for counted in ({"count_include_pad": 0}, {"count_include_pad": 1}):
        expected = image_oracle("AveragePool", IMAGE, **theirs, **counted)
        agree(lambda x, counted=counted: x.avg_pool2d(kernel, **ours, **counted), IMAGE, expected)


def test_global_pooling():
    expected = image_oracle("GlobalAveragePool", IMAGE)
    agree(lambda x: x.global_avg_pool2d(keepdims=True), IMAGE, expected)


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("rounding", [None, *ROUNDINGS])
@pytest.mark.parametrize(
    ("size", "scale"), [((22, 29), None), ((4, 1), None), ((18, 5), (1.7, 0.73))]
)
def test_resize(coordinates, rounding, size, scale):
    image = IMAGE[:, :, :8]  # ONNX Runtime's float32 puts the centre of 13 pixels below 6.
    operands = [np.array([1, 1, *scale], "f")] if scale else [None, np.array([2, 8, *size])]
    mode = {"mode": "nearest", "nearest_mode": rounding} if rounding else {"mode": "linear"}
    expected = image_oracle(
        "Resize", image, None, *operands, coordinate_transformation_mode=coordinates, **mode
    )

    def resize(x):
        if rounding:
            return x.resize_nearest(size, coordinates=coordinates, scale=scale, rounding=rounding)
        return x.resize_bilinear(size, coordinates=coordinates, scale=scale)

    agree(resize, image, expected)


def test_depth_and_space():
    x = IMAGE[:, :10, :12]
    agree(lambda x: x.depth_to_space(2), x, image_oracle("DepthToSpace", x, blocksize=2))
    agree(lambda x: x.space_to_depth(2), x, image_oracle("SpaceToDepth", x, blocksize=2))


@pytest.mark.parametrize("axis", [-1, 2])
def test_layer_and_rms_norm(axis):
    weight, bias = data(2, *IMAGE.shape[axis:])
    expected = oracle("LayerNormalization", IMAGE, weight, bias, axis=axis, epsilon=0.1)
    agree(lambda x: x.layer_norm(weight, bias, axis=axis, eps=0.1), IMAGE, expected)
    expected = oracle("RMSNormalization", IMAGE, weight, axis=axis)
    agree(lambda x: x.rms_norm(weight, axis=axis), IMAGE, expected)


def test_group_norm():
    weight, bias = data(2, 8)
    expected = image_oracle("GroupNormalization", IMAGE, weight, bias, num_groups=2)
    agree(lambda x: x.group_norm(2, weight, bias), IMAGE, expected)


def test_fully_connected():
    x, weights, bias = data(5, 9), data(7, 9), data(7)
    agree(lambda x: x.fully_connected(weights, bias), x, oracle("Gemm", x, weights, bias, transB=1))


@pytest.mark.parametrize("mask", [None, data(2, 1, 5, 7), np.eye(5, 7, 1) == 0])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("shared", [6, 2])
def test_attention(mask, causal, shared):
    query, key, value = data(2, 6, 5, 8), data(2, shared, 7, 8), data(2, shared, 7, 3)
    expected = oracle("Attention", query, key, value, mask, is_causal=causal)
    agree(lambda x: x.attention(key, value, mask, causal=causal and "start"), query, expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("axis", [None, 3])
def test_quantize_and_dequantize(dtype, axis):
    scale, zero = np.linspace(0.01, 0.05, 8, dtype="f"), np.arange(3, 11, dtype=dtype)
    parameters = (scale[0], zero[0]) if axis is None else (scale, zero)
    quant = xg.Quant(*parameters, axis)
    stored = oracle("QuantizeLinear", IMAGE, *parameters, axis=3)
    np.testing.assert_array_equal(
        evaluate(REFERENCE, lambda x: x.quantize(quant, dtype), IMAGE), stored
    )
    real = oracle("DequantizeLinear", stored, *parameters, axis=3)
    agree(lambda x: x.quantize(quant, dtype).dequantize(), IMAGE, real)


def test_dynamic_quantization():
    x, identity = IMAGE[0, 0] + 1, np.eye(8, dtype="int8")
    stored, scale, zero = oracle("DynamicQuantizeLinear", x, results=3)
    weights = xg.Builder().constant(identity, quant=xg.Quant(1))
    expected = (stored.astype("f") - zero) * scale
    agree(lambda x: x.quantize_dynamic(2).fully_connected(weights), x, expected)


@pytest.mark.parametrize("scheme", ["u8", "u8_ws8"])
def test_quantized_convolution(scheme):
    t = Sketch(0)
    y = t.conv(t.activations(IMAGE.shape, scheme), 6, 3, scheme, stride=2, padding=1)
    x, weights, bias = y.inputs

    def parameters(value):
        return value.quant.scale, value.quant.zero_point.astype(value.dtype)

    # ONNX Runtime's kernel for unsigned weights is the one that never saturates a 16-bit pair.
    shift = 128 * (weights.dtype == np.int8)
    filter, zero = (
        (a.astype(int) + shift).astype("uint8") for a in (weights.data, weights.quant.zero_point)
    )
    operands = *parameters(x), np.moveaxis(filter, -1, 1), weights.quant.scale, zero, *parameters(y)
    expected = image_oracle("QLinearConv", *t.arrays, *operands, bias.data, **window(3, 2, 1, 1))
    np.testing.assert_array_equal(REFERENCE(t.build(y))(*t.arrays), expected)
