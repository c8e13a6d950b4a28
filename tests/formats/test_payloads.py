"""Writing and reading ExecuTorch's XNNPACK and Vulkan payloads."""

import functools
import re
import struct

import numpy as np
import pytest
from payload_cases import QUANTIZED, SHARED, VULKAN, assert_near, build
from promises import results_of

import xgraph as xg
from xgraph.formats import executorch
from xgraph.formats import flatbuffer as fb
from xgraph.formats.executorch import header, vulkan_writer, xnnpack_writer

NONE = 0xFFFFFFFF
CASES = {"xnnpack": SHARED | QUANTIZED, "vulkan": SHARED | VULKAN}


def decoded(payload):
    """A payload's root table and data section."""
    schema = "executorch_vulkan" if payload[4:8] == b"VH00" else "executorch_xnnpack"
    flatbuffer, section = header.split(memoryview(payload))
    return fb.read(fb.load_schema(schema), flatbuffer), bytes(section)


@functools.cache
def round_trip(format, name):
    graph, arrays = build(name)
    return graph, xg.load(graph.to_bytes(f"executorch-{format}")), arrays


@pytest.mark.parametrize(("format", "name"), [(f, name) for f in CASES for name in CASES[f]])
@pytest.mark.parametrize("kind", ["reference", "cpu"])
def test_round_trip(format, name, kind):
    graph, loaded, arrays = round_trip(format, name)
    fed = [array.reshape(port.shape) for array, port in zip(arrays, loaded.inputs, strict=True)]
    assert_near(results_of(xg.Session(loaded, device=kind), fed), graph, arrays)


@pytest.mark.parametrize(
    ("format", "writer"), [("xnnpack", xnnpack_writer), ("vulkan", vulkan_writer)]
)
def test_the_cases_reach_every_rule(format, writer):
    assert {node.op.name for name in CASES[format] for node in build(name)[0].nodes} >= set(
        writer.RULES
    )


def test_xnnpack_layout():
    b, weights = xg.Builder(), np.float32([[1, 2, 3]])
    y = b.input("x", (2, 3), external_id=1).fully_connected(weights).relu()
    payload = b.output("y", y, external_id=4).build().to_bytes("executorch-xnnpack")
    magic, length, start, size, data, count = struct.unpack_from("<4sHIIIQ", payload, 4)
    assert (payload[:4], magic, length, start) == (bytes(4), b"XH00", 30, 32)
    assert payload[36:40] == b"XN01"
    assert (data, data + count) == (32 + size + -size % 16, len(payload))
    root, section = decoded(payload)
    (node,) = root.xnodes
    assert (node.xnode_union.kind, node.xnode_union.value.bias_id) == ("XNNFullyConnected", NONE)
    assert vars(node.output_min_max) == {"output_min": 0, "output_max": np.inf}
    tensors = [value.xvalue_union.value for value in root.xvalues]
    assert [(t.external_id, t.flags, t.constant_buffer_idx) for t in tensors] == [
        (1, 1, 0),
        (NONE, 0, 1),
        (4, 2, 0),
    ]
    assert [tuple(vars(c).values()) for c in root.constant_data] == [(0, 0, None), (0, 12, None)]
    assert (section[:12], root.num_externs) == (weights.tobytes(), 5)
    loaded = xg.load(payload)
    assert [port.external_id for port in loaded.inputs + loaded.outputs] == [1, 4]


def test_quantized_layers_stay_integer():
    _, loaded, _ = round_trip("xnnpack", "signed")
    layers = [port.value for port in loaded.outputs[1:4]]
    assert all(x.dtype.kind == "i" for layer in layers for x in layer.inputs)


def test_vulkan_images_stay_channels_first_between_convolutions():
    root, _ = decoded(build("network")[0].to_bytes("executorch-vulkan"))
    assert sum("permute" in call.name for call in root.chain) == 2


def test_vulkan_constants_alone():
    constants = [b"abc", b"", bytes(range(16)), b"z" * 17]
    payload = executorch.vulkan_payload(constants)
    root, section = decoded(payload)
    assert [(c.offset, c.length) for c in root.constants] == [(0, 3), (16, 0), (16, 16), (32, 17)]
    assert [section[c.offset :][: c.length] for c in root.constants] == constants
    assert (len(section), len(payload) % 16, root.chain, root.values) == (64, 0, (), ())
    graph = xg.Builder().output("c", np.float32([1, 2])).build()
    assert xg.Session(xg.load(graph.to_bytes("executorch-vulkan")))().tolist() == [1, 2]


def test_the_header_on_its_own():
    built = executorch.Header(b"VH00", 0x20, 0x1122, 0x33440, 0x55_0000_0066)
    raw = bytes.fromhex("00000000 56483030 1e00 20000000 22110000 40340300 6600000055000000")
    assert (built.to_bytes(), executorch.Header.from_bytes(raw)) == (raw, built)
    damaged = (
        raw[:-1],
        raw.replace(b"VH", b"ZH"),
        raw.replace(b"\x1e", b"\x1d"),
        raw.replace(b"@4\x03", b"@\0\0"),
    )
    for data in damaged:
        with pytest.raises(xg.Error):
            executorch.Header.from_bytes(data)


def bare(nodes, *tensors, **root):
    """An XN00 graph without a header. Each tensor is (dims, other fields), with ids from 10."""
    values = []
    for id, (dims, fields) in enumerate(tensors, 10):
        parameters = fields.pop("quant", None)
        tensor = {"datatype": "fp32", "dims": dims, "id_out": id, "external_id": id - 10, **fields}
        quantized = "XNNQuantizedTensorValue", {"tensor_value": tensor, "quant_params": parameters}
        values.append({"xvalue_union": quantized if parameters else ("XNNTensorValue", tensor)})
    root |= {"xnodes": [{"xnode_union": node} for node in nodes], "xvalues": values}
    return fb.write(fb.load_schema("executorch_xnnpack"), root, identifier=b"XN00")


def test_old_payload_with_inline_constants_and_a_dynamically_quantized_input():
    scales = "PerChannelQuant", {"scale": [0.5, 2], "channel_dim": 1}
    payload = bare(
        [
            (
                "XNNFullyConnected",
                {"input1_id": 10, "filter_id": 12, "bias_id": NONE, "output_id": 11, "flags": 1},
            )
        ],
        ((1, 3), {"flags": 1, "dq_datatype": "qint8"}),
        ((1, 2), {"flags": 2}),
        ((3, 2), {"datatype": "qcint4", "constant_buffer_idx": 1, "quant": scales}),
        constant_buffer=[{}, {"storage": bytes([0x09, 0x88, 0xFA])}],
    )
    # The weights are [[1, -8], [0, 0], [2, 7]], and 100.4 rounds to a step of 1.
    assert xg.Session(xg.load(payload))(np.float32([[255, 0, 100.4]])).tolist() == [[227.5, -2680]]


@pytest.mark.parametrize(
    ("kind", "fields", "tensor", "cause"),
    [
        ("XNNBatchMatrixMultiply", {"input1_id": 10, "input2_id": 10, "flags": 2}, {}, "flags 0x2"),
        ("XNNAbs", {"input_id": 10}, {"flags": 5}, "flags 0x5"),
        ("XNNAbs", {"input_id": 10}, {"num_dims": 1}, "num_dims"),
    ],
)
def test_fields_that_are_not_honoured_are_refused(kind, fields, tensor, cause):
    tensors = ((2, 2), {"flags": 1} | tensor), ((2, 2), {"flags": 2})
    with pytest.raises(xg.Error, match=cause):
        xg.load(bare([(kind, fields | {"output_id": 11})], *tensors))


def test_nodes_that_only_other_writers_use():
    ids = {"input_id": 10, "output_id": 11}
    image = np.float32([3, 9, 1, 0, 2, 4, 7, 5]).reshape(1, 2, 4, 1)

    def run(kind, fields, outputs=1):
        tensors = [(image.shape, {"flags": 1})] + [((1,), {"flags": 2}) for _ in range(outputs)]
        return results_of(xg.Session(xg.load(bare([(kind, fields)], *tensors))), [image])

    window = {"pooling_height": 2, "pooling_width": 2}
    pooled = run(
        "XNNArgMaxPooling2d",
        {"input_id": 10, "output_value_id": 11, "output_index_id": 12, **window},
        2,
    )
    assert [result.ravel().tolist() for result in pooled] == [[9, 7], [1, 2]]
    same = {**ids, **window, "stride_height": 2, "stride_width": 3, "flags": 4}
    assert run("XNNAvgPooling2d", same)[0].ravel().tolist() == [4.5, 2.5]
    assert run("XNNGlobalAvgPooling2d", ids)[0].tolist() == [[3.875]]
    assert run("XNNStaticReshape", {**ids, "new_shape": (0, 2)})[0].shape == (4, 2)
    clipped = {**ids, "offsets": (0, 1, 2, 0), "sizes": (9, 9, 9, 9)}
    assert run("XNNStaticSlice", clipped)[0].ravel().tolist() == [7, 5]
    np.testing.assert_allclose(run("XNNApproxGelu", ids)[0][0, 0, 2], 0.841192, rtol=1e-6)
    operands = dict.fromkeys(["query_id", "key_id", "value_id", "scale_id"], 10)
    scores = image * image @ image.swapaxes(2, 3)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    (attended,) = run(
        "XNNScaledDotProductAttention", {**operands, "mask_id": NONE, "output_id": 11}
    )
    expected = weights / weights.sum(3, keepdims=True) @ image
    np.testing.assert_allclose(attended, expected, rtol=1e-5)


@pytest.mark.parametrize("format", ["executorch-xnnpack", "executorch-vulkan", "torch-jit-xnnpack"])
def test_refusals_name_every_node(format):
    b = xg.Builder()
    x = b.input("x", (2, 3))
    graph = b.output("y", x.cumsum(0) + x.erf() + x.cumsum(1)).build()
    lines = graph.to_text().splitlines()
    first, second, erf = (
        1 + next(i for i, line in enumerate(lines) if all(word in line for word in words))
        for words in [("cumsum(", "axis=0"), ("cumsum(", "axis=1"), ("erf(",)]
    )
    with pytest.raises(xg.Error) as caught:
        graph.to_bytes(format)
    assert re.sub(r"\(test_payloads.py:\d+\)", "(here)", str(caught.value)).splitlines() == [
        f"{format} cannot express this graph:",
        f"  cumsum (cumsum:{first} (here) float32[2, 3], cumsum:{second} (here) float32[2, 3]):"
        " the format has no such op",
        f"  erf (erf:{erf} (here) float32[2, 3]): the format has no such op",
    ]


@pytest.mark.parametrize(
    ("format", "shape", "function", "cause"),
    [
        ("xnnpack", ("n", 3), lambda x: x + 1, r"dynamic dimensions \['n'\]"),
        ("xnnpack", (4,), lambda x: x[::2], "step must be 1"),
        ("xnnpack", (1,) * 7, lambda x: x + 1, "at most 6 axes"),
        ("xnnpack", (0, 3), lambda x: x + 1, "each size must be 1 to"),
        ("xnnpack", (4,), lambda x: x.astype(np.int32), "floats and quantized numbers only"),
        ("xnnpack", (1, 2, 2, 1), lambda x: x.conv2d(x), "must be constants"),
        ("xnnpack", (1, 2, 2, 1), lambda x: x.resize_nearest((4, 4)), "only bilinear"),
        ("vulkan", (4,), lambda x: x.quantize(xg.Quant(1)).relu(), "no quantized tensors"),
    ],
)
def test_refusals_give_the_cause(format, shape, function, cause):
    b = xg.Builder()
    with pytest.raises(xg.Error, match=cause):
        b.output("y", function(b.input("x", shape))).build().to_bytes(f"executorch-{format}")
