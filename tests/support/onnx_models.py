"""Small ONNX models from text, and ONNX Runtime as their oracle."""

import copy
import functools
import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests

import xgraph as xg

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(4)

ZERO_POINT_OF_WEIGHTS = {
    "MatMulInteger": 3,
    "DynamicQuantizeMatMul": 3,
    "MatMulIntegerToFloat": 5,
    "QAttention": 7,
}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def weights(*shape, seed=0):
    return normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def model(signature, body, opset=18, functions="", **initializers):
    """`signature` and `body` are in ONNX's text syntax. Python numbers become float32 or int64."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    proto = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }} {functions}")
    for name, data in initializers.items():
        array = np.asarray(data)
        if array.dtype == np.float64 and not isinstance(data, np.ndarray):
            array = array.astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    return proto


def load(proto):
    return xg.load(proto.SerializeToString())


def with_unsigned_weights(proto):
    """ONNX Runtime's products of uint8 and int8 saturate on processors that lack VNNI."""
    proto = copy.deepcopy(proto)
    constants = {tensor.name: tensor for tensor in proto.graph.initializer}
    for number, node in enumerate(proto.graph.node):
        zero_point = ZERO_POINT_OF_WEIGHTS.get(node.op_type)
        stored = zero_point and constants.get(node.input[1])
        if not stored or stored.data_type != onnx.TensorProto.INT8:
            continue
        node.input.extend([""] * (zero_point + 1 - len(node.input)))
        for i in 1, zero_point:
            signed = onnx.numpy_helper.to_array(constants[node.input[i]]) if node.input[i] else 0
            node.input[i] = f"unsigned_{number}_{i}"
            unsigned = np.asarray(np.int16(signed) + 128, np.uint8)
            proto.graph.initializer.append(onnx.numpy_helper.from_array(unsigned, node.input[i]))
    return proto


def oracle(proto, *arrays):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    model = with_unsigned_weights(proto).SerializeToString()
    session = onnxruntime.InferenceSession(model, options)
    names = [declared.name for declared in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))


def check(proto, *runs, device=None, tolerance=1e-5):
    """Compares with ONNX Runtime on each list of inputs, and returns how often each op occurs."""
    graph = load(proto)
    session = device(graph) if device else xg.Session(graph, device="reference")
    for arrays in runs:
        results = session.run({p.name: a for p, a in zip(graph.inputs, arrays, strict=True)})
        for actual, wanted in zip(results.values(), oracle(proto, *arrays), strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            if wanted.dtype.kind == "f":
                size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * size)
            else:
                np.testing.assert_array_equal(actual, wanted)
    return Counter(node.op.name for node in graph.nodes)


def check_some(proto, runs, device, sampled=1, **options):
    """`check`, with only the first `sampled` runs on a device that is slow to compile."""
    check(proto, *runs[: sampled if device.sampled else None], device=device, **options)


@functools.cache
def node_cases():
    """The standard's own test cases. Some draw from NumPy's global generator as they are made."""
    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")
