"""The operators that ONNX Runtime's optimizer and quantizer write, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from devices import CPUS
from onnx_models import check, load, model, normal, weights

import xgraph as xg

LOWEST = float(np.finfo(np.float32).min)


def integers(shape, high, dtype=np.int32):
    return np.random.default_rng(high).integers(0, high, shape).astype(dtype)


def single(operator, signature, inputs, outputs="y", constants=None, **attributes):
    """A model of one operator. Outputs are floats, unless `outputs` gives their types."""
    typed = [x if " " in x else f"float {x}" for x in outputs.split(", ")]
    names = ", ".join(x.split()[1] for x in typed)
    body = f"{names} = com.microsoft.{operator}({inputs})"
    proto = model(f"({signature}) => ({', '.join(typed)})", body, **(constants or {}))
    proto.graph.node[0].attribute.extend(onnx.helper.make_attribute(*x) for x in attributes.items())
    return proto


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.2]),
        ("Clip", [-0.5, 0.7]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_conv(activation, parameters):
    options = {"activation": activation, "pads": [1, 1, 1, 1], "group": 2}
    options |= {"activation_params": parameters} if parameters else {}
    constants = {"w": weights(4, 2, 3, 3), "b": normal(4)}
    signature = "float[n, 4, 5, 5] x, float[n, 4, 5, 5] z"
    proto = single("FusedConv", signature, "x, w, b, z", "y", constants, **options)
    check(proto, [normal(2, 4, 5, 5), normal(2, 4, 5, 5, seed=1)], device=CPUS[-1])


@pytest.mark.parametrize(
    "activation",
    [
        "Relu",
        "Tanh",
        "Sigmoid",
        "Softplus",
        "Softsign",
        "Elu",
        "LeakyRelu",
        "ThresholdedRelu",
        "Selu",
        "HardSigmoid",
        "ScaledTanh",
        "ParametricSoftplus",
    ],
)
def test_fused_gemm(activation):
    options = {"activation_alpha": 0.3, "activation_beta": 0.6, "activation_gamma": 1.5}
    options |= {"activation": activation, "alpha": 2.0, "beta": 0.5, "transA": 1, "transB": 1}
    constants = {"w": weights(6, 4), "b": normal(6)}
    check(
        single("FusedGemm", "float[4, n] x", "x, w, b", "y", constants, **options), [normal(4, 3)]
    )


@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul(flags):
    names = "transA", "transB", "transBatchA", "transBatchB"
    options = {name: flags >> i & 1 for i, name in enumerate(names)}
    signature = "float[3, 3, 3, 3] a, float[3, 3, 3, 3] b"
    proto = single("FusedMatMul", signature, "a, b", alpha=0.5, **options)
    check(proto, [normal(3, 3, 3, 3), normal(3, 3, 3, 3, seed=1)])


def test_fused_matmul_does_not_transpose_a_vector():
    proto = single("FusedMatMul", "float[3] a, float[2, 4, 3] b", "a, b", transA=1, transB=1)
    check(proto, [normal(3), normal(2, 4, 3)])


#: For two sequences of 5 keys, of which the last 3 are queries.
MASKS = {
    "ends": [5, 3],
    "ends and starts": [5, 4, 0, 3],
    "offsets": [5, 3, 0, 3, 6, 0, 5, 8],
    "keys": [[1, 1, 1, 1, 0], [0, 0, 0, 1, 1]],
    "pairs": integers((2, 3, 5), 2) | np.eye(3, 5, dtype=np.int32),
    "one number": [[1]],
}


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("fill", [-3.0, LOWEST])
@pytest.mark.parametrize("name", MASKS)
def test_attention_with_each_mask(name, fill, unidirectional):
    mask = np.array(MASKS[name], np.int32)
    shape = "m" if mask.ndim == 1 else ", ".join(map(str, mask.shape))
    proto = single(
        "Attention",
        f"float[b, n, 6] x, int32[{shape}] mask, float[2, b, 2, p, 4] past",
        "x, w, bias, mask, past",
        "y, present",
        {"w": weights(6, 24), "bias": normal(24)},
        num_heads=2,
        unidirectional=unidirectional,
        mask_filter_value=fill,
    )
    assert check(proto, [normal(2, 3, 6), mask, normal(2, 2, 2, 2, 4)])["attention"] == 1


def test_attention_with_narrower_values_and_a_bias(device):
    proto = single(
        "Attention",
        "float[b, n, 6] x, int32[b] ends, float[1, 2, n, n] added",
        'x, w, bias, ends, "", added',
        constants={"w": weights(6, 20), "bias": normal(20)},
        num_heads=2,
        qkv_hidden_sizes=[8, 8, 4],
        scale=0.7,
    )
    runs = ([normal(2, n, 6), np.array([n, 1], np.int32), normal(1, 2, n, n)] for n in (1, 5))
    check(proto, *runs, device=device)


def test_a_mask_of_another_length_is_an_error():
    constants = {"w": weights(6, 24), "bias": normal(24)}
    signature = "float[b, n, 6] x, int32[m] mask"
    proto = single("Attention", signature, "x, w, bias, mask", "y", constants, num_heads=2)
    with pytest.raises(xg.Error):
        xg.Session(load(proto))(normal(2, 3, 6), np.ones(3, np.int32))


def quantized_layer(columns, dtype=np.int8):
    return {
        "w": integers((6, columns), 100, dtype),
        "ws": abs(normal(columns)) / 100,
        "wz": integers(columns, 90, dtype),
        "bias": normal(columns),
    }


QUANTIZED = {
    "QAttention <num_heads = 2, unidirectional = 1>": 'q, w, bias, s, ws, "", z, wz',
    "MatMulIntegerToFloat": "q, w, s, ws, z, wz, bias",
    "MatMulIntegerToFloat ": "q, w, ws, s, z, wz",
}


@pytest.mark.parametrize("operator", QUANTIZED)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_products_of_a_quantized_input(operator, is_dynamic):
    first = "q, s, z = DynamicQuantizeLinear(x)" if is_dynamic else "q = QuantizeLinear(x, s, z)"
    fixed = {} if is_dynamic else {"s": 0.02, "z": np.uint8(120)}
    body = f"{first} y = com.microsoft.{operator}({QUANTIZED[operator]})"
    proto = model("(float[b, n, 6] x) => (float y)", body, **quantized_layer(24), **fixed)
    counts = check(proto, [normal(2, 3, 6)], device=CPUS[-1])
    assert counts["fully_connected"] == 1 and counts["quantize_dynamic"] == is_dynamic


TABLES = {"words": normal(9, 8), "places": normal(7, 8), "segments": normal(2, 8)}
TABLES |= {"gamma": normal(8), "beta": normal(8, seed=1)}
TOKENS = "int32[b, n] ids, int32[b, n] kinds, int32[b, n] mask, int32[1, n] at"
TOKEN_ARRAYS = [
    integers((2, 5), 9),
    integers((2, 5), 2),
    np.tri(2, 5, 2, np.int32),
    integers((1, 5), 7),
]


@pytest.mark.parametrize(
    "inputs",
    [
        "ids, kinds, words, places, segments, gamma, beta, mask, at",
        'ids, "", words, places, "", gamma, beta',
    ],
)
def test_embed_layer_normalization(inputs, device):
    outputs = "y, int32 lengths, total"
    proto = single("EmbedLayerNormalization", TOKENS, inputs, outputs, TABLES, epsilon=0.1)
    check(proto, TOKEN_ARRAYS, device=device)


def test_quantized_embed_layer_normalization():
    constants = {name: integers(x.shape, 200 + len(name), np.uint8) for name, x in TABLES.items()}
    constants |= {f"{name}_scale": 0.01 * len(name) for name in TABLES}
    constants |= {f"{name}_zero": np.uint8(20 * len(name)) for name in TABLES}
    inputs = ", ".join(["ids", "kinds", *[*constants][:5], "mask", *[*constants][5:]])
    proto = single("QEmbedLayerNormalization", TOKENS, inputs, "y, int32 lengths", constants)
    check(proto, TOKEN_ARRAYS, device=CPUS[-1])


def test_quantized_operators_with_channels_last():
    proto = model(
        "(uint8[n, 6, 6, 2] x, bool[3] c) => (uint8 y)",
        """a = com.microsoft.QLinearConv <channels_last = 1> (x, s, z, w, s, wz, t, z)
        b = com.microsoft.NhwcMaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (a)
        y = com.microsoft.QLinearWhere(c, b, t, z, z, s, z, t, z)""",
        w=integers((3, 2, 2, 2), 9, np.int8),
        s=0.125,
        t=0.37,
        z=np.uint8(128),
        wz=np.int8(0),
    )
    check(proto, [integers((2, 6, 6, 2), 256, np.uint8), np.array([True, False, True])])


@pytest.mark.parametrize(
    ("bits", "zeros", "shuffled"),
    [(2, None, False), (2, np.uint8, False), (4, np.float32, False), (4, None, True)],
)
def test_matmul_nbits(bits, zeros, shuffled):
    constants = {"w": integers((3, 4, 2 * bits), 256, np.uint8), "s": normal(12)}
    if zeros:
        constants["z"] = (
            integers((3, bits // 2), 255, zeros) if zeros is np.uint8 else normal(12) + 7
        )
    if shuffled:
        constants["g"] = np.arange(64, dtype=np.int32) % 4
    options = {"K": 64, "N": 3, "bits": bits, "block_size": 16}
    proto = single(
        "MatMulNBits",
        "float[n, 64] x",
        ", ".join(["x", *constants]).replace("s, g", 's, "", g'),
        "y",
        constants,
        **options,
    )
    check(proto, [normal(2, 64)], device=CPUS[-1])


def optimized(proto, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return onnx.load(path)


def test_a_saved_model_imports_to_the_ops_of_its_original(tmp_path):
    proto = model(
        "(float[n, 4, 3, 3] x) => (float y)",
        """c = Conv(x, w) r = Relu(c) f = Flatten(r) g = Gemm(f, m) t = Tanh(g)
        mean = ReduceMean <axes = [-1]> (t) d = Sub(t, mean) p = Pow(d, two)
        v = ReduceMean <axes = [-1]> (p) e = Add(v, eps) root = Sqrt(e) unit = Div(d, root)
        scaled = Mul(unit, gamma) q = Add(scaled, gamma)
        k = Transpose(q) products = MatMul(q, k) scores = Div(products, two)
        a = Softmax(scores) y = MatMul(a, q)""",
        opset=14,
        w=weights(2, 4, 1, 1),
        m=weights(18, 8),
        gamma=normal(8),
        two=2.0,
        eps=1e-5,
    )
    saved, arrays = optimized(proto, tmp_path / "saved.onnx"), [normal(3, 4, 3, 3)]
    fused = {"FusedConv", "FusedGemm", "FusedMatMul", "LayerNormalization"}
    assert {node.op_type for node in saved.graph.node} >= fused
    assert check(saved, arrays) == check(proto, arrays)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantize_lstm(per_channel, device):
    scales = abs(normal(2, 16) if per_channel else normal(2)) / 100
    constants = {"w": integers((2, 3, 16), 100, np.int8) - 50, "b": normal(2, 32)}
    constants |= {"r": integers((2, 4, 16), 90, np.int8) - 45, "p": normal(2, 12)}
    constants |= {"s": scales, "z": np.zeros(scales.shape, np.int8)}
    proto = single(
        "DynamicQuantizeLSTM",
        "float[t, n, 3] x, float[2, n, 4] h",
        'x, w, r, b, "", h, "", p, s, z, s, z',
        "y, hidden, cell",
        constants,
        direction="bidirectional",
        hidden_size=4,
    )
    check(proto, [normal(5, 2, 3), normal(2, 2, 4)], device=device, tolerance=1e-4)
