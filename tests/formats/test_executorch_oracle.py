"""Checks against ExecuTorch itself. These tests run only where it is installed."""

import json
import re
import subprocess
from importlib import resources

import numpy as np
import pytest

pytest.importorskip("executorch")

import torch
import torch_models
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.vulkan.serialization import vulkan_graph_serialize as vulkan_tools
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch_runtime import run_payload, run_program
from payload_cases import QUANTIZED, SHARED, assert_near, build
from promises import results_of
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import xgraph as xg
from xgraph.formats import executorch
from xgraph.formats import flatbuffer as fb
from xgraph.formats.executorch import header

PARTITIONERS = {"portable": [], "xnnpack": [XnnpackPartitioner], "vulkan": [VulkanPartitioner]}


def make(name):
    torch.manual_seed(0)
    module, shapes = getattr(torch_models, name)()
    return module.eval(), tuple(torch.randn(shape) for shape in shapes)


def export(module, inputs, backend, dynamic_shapes=None, **config):
    exported = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
    partitioners = [partitioner() for partitioner in PARTITIONERS[backend]]
    edge = to_edge_transform_and_lower(exported, partitioner=partitioners)
    return edge.to_executorch(ExecutorchBackendConfig(**config))


def check(graph, inputs, expected, tolerance=1e-5):
    expected = expected if isinstance(expected, tuple | list) else [expected]
    results = results_of(xg.Session(graph, device="reference"), [x.numpy() for x in inputs])
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        wanted = wanted.detach().numpy() if isinstance(wanted, torch.Tensor) else wanted
        np.testing.assert_allclose(
            actual, wanted, tolerance, tolerance, err_msg=str(index), strict=True
        )


@pytest.mark.parametrize("backend", PARTITIONERS)
@pytest.mark.parametrize("name", ["elementwise", "images", "rows", "interrupted"])
def test_exports_match_pytorch(name, backend):
    module, inputs = make(name)
    # ExecuTorch's exporter asks XNNPACK for the exact GELU in place of the approximate one.
    tolerance = 1e-3 if (name, backend) == ("elementwise", "xnnpack") else 1e-5
    check(xg.load(export(module, inputs, backend).buffer), inputs, module(*inputs), tolerance)


@pytest.mark.parametrize("backend", PARTITIONERS)
def test_dynamic_shapes(backend):
    module, inputs = make("classifier")
    axes = {0: torch.export.Dim("batch", max=4), 2: torch.export.Dim("height", min=4, max=12)}
    graph = xg.load(export(module, inputs, backend, dynamic_shapes=[axes]).buffer)
    assert graph.inputs[0].shape[1] == 3
    smaller = [torch.randn(3, 3, 7, 12)]
    check(graph, smaller, module(*smaller))


@pytest.mark.parametrize("backend", ["portable", "xnnpack"])
def test_channels_last(backend):
    module, (x,) = make("classifier")
    module = module[:4]
    inputs = (x.to(memory_format=torch.channels_last),)
    check(xg.load(export(module, inputs, backend).buffer), inputs, module(*inputs))


@pytest.mark.parametrize("backend", ["portable", "xnnpack"])
def test_float16_exports_do_not_overflow(backend):
    """The Vulkan exporter leaves alpha out of the file."""

    def forward(x, layer):
        return (
            x.var(1),
            torch.addmm(layer.bias, x, x.T, alpha=1e-7),
            x.mean(dtype=torch.float32),
            layer(x),
        )

    torch.manual_seed(0)
    module = torch_models.Function(forward, layer=torch.nn.Linear(256, 4)).half()
    inputs = ((torch.rand(4, 256) * 255).half(),)
    check(xg.load(export(module, inputs, backend).buffer), inputs, module(*inputs), 2e-3)


@pytest.mark.parametrize("backend", ["portable", "xnnpack"])
def test_float64_tables(backend):
    def forward(x):
        angles = torch.arange(6, dtype=torch.float64).view(2, 3) * 100000.5 + 0.25
        y = x.double().T.float().T + (angles * angles).sin().float()
        return y, y

    module, inputs = torch_models.Function(forward), (torch.randn(2, 3),)
    check(xg.load(export(module, inputs, backend).buffer), inputs, module(*inputs))


def test_external_constants(tmp_path):
    module, inputs = make("interrupted")
    program = export(module, inputs, "portable", external_constants=True)
    (tmp_path / "model.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(str(tmp_path))
    check(xg.load(tmp_path / "model.pte"), inputs, module(*inputs))
    with pytest.raises(xg.Error, match=r"\.ptd"):
        xg.load(program.buffer)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["classifier", "interrupted"])
def test_quantized_exports_match_the_runtime(name, dynamic):
    module, inputs = make(name)
    config = xnnpack_quantizer.get_symmetric_quantization_config(True, is_dynamic=dynamic)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    observed = prepare_pt2e(torch.export.export(module, inputs).module(), quantizer)
    observed(*inputs)
    data = export(convert_pt2e(observed), inputs, "xnnpack").buffer
    check(xg.load(data), inputs, run_program(data, inputs))


@pytest.mark.parametrize("name", [*SHARED, *QUANTIZED])
def test_the_runtime_runs_our_xnnpack_payloads(name):
    graph, arrays = build(name)
    assert_near(run_payload(graph.to_bytes("executorch-xnnpack"), graph, arrays), graph, arrays)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("executorch_program", "schema/program.fbs"),
        ("executorch_data", "extension/flat_tensor/serialize/flat_tensor.fbs"),
        ("executorch_xnnpack", "backends/xnnpack/serialization/runtime_schema.fbs"),
        ("executorch_vulkan", "backends/vulkan/serialization/schema.fbs"),
    ],
)
def test_our_schemas_have_every_field_that_can_change_a_result(ours, theirs):
    text = re.sub("//.*", "", (resources.files("executorch") / theirs).read_text())
    known, missing = fb.load_schema(ours).types, set()
    aliases = {"_XNNNode1x1": "Unary", "_XNNNode2x1": "Binary", "_XNNCat": "Concatenate"}
    aliases |= {"_XNNNodeConv": "Convolution", "_XNNPooling2D": "Pooling"}
    aliases |= {"BackendDelegateInlineData": "Buffer"}
    for name, body in re.findall(r"table (\w+)\s*{(.*?)}", text, re.DOTALL):
        table, fields = known.get(aliases.get(name, name)), re.findall(r"(\w+)\s*:[^;]*;", body)
        read = [field for field in fields if not re.search(rf"{field}:[^;]*deprecated", body)]
        missing |= {f"{name}.{field}" for field in read[len(table.fields) :]} if table else {name}
    assert missing <= {
        *("ContainerMetadata", "CompileSpec", "Frame", "FrameList", "Chain.stacktrace"),
        *("ExtraTensorInfo.device_type", "ExtraTensorInfo.device_index", "NonConstBufferDevice"),
        *("ExecutionPlan.non_const_buffer_sizes", "ExecutionPlan.non_const_buffer_device"),
    }


def test_a_slice_of_size_0_takes_the_whole_axis_as_in_the_runtime():
    b, x = xg.Builder(), np.arange(12, dtype=np.float32).reshape(3, 4)
    graph, schema = (
        b.output("y", b.input("x", (3, 4))[:, 1:3]).build(),
        fb.load_schema("executorch_xnnpack"),
    )
    root = fb.read(schema, header.split(memoryview(graph.to_bytes("executorch-xnnpack")))[0])
    root.xnodes[0].xnode_union.value.sizes = 0, 2
    payload = header.join(header.XNNPACK, fb.write(schema, root), [])
    (expected,) = run_payload(payload, graph, [x])
    np.testing.assert_array_equal(xg.Session(xg.load(payload))(x), expected, strict=True)


def test_the_xnnpack_tools_decode_our_payload(tmp_path):
    payload = build("network")[0].to_bytes("executorch-xnnpack")
    header = XNNHeader.from_bytes(payload[: XNNHeader.EXPECTED_LENGTH])
    assert header.is_valid()
    (tmp_path / "graph.bin").write_bytes(payload[header.flatbuffer_offset :])
    schema = resources.files("executorch.backends.xnnpack.serialization") / "schema.fbs"
    command = ["flatc", "--json", "--strict-json", str(schema), "--", "graph.bin"]
    subprocess.run(command, cwd=tmp_path, check=True)
    nodes = json.loads((tmp_path / "graph.json").read_text().replace(": inf", ": Infinity"))[
        "xnodes"
    ]
    assert [node["xnode_union_type"] for node in nodes[:2]] == ["XNNConv2d", "XNNDepthwiseConv2d"]


@pytest.mark.parametrize("name", SHARED)
def test_the_vulkan_tools_decode_our_payloads(name):
    graph, _ = build(name)
    payload = graph.to_bytes("executorch-vulkan")
    header = vulkan_tools.VulkanDelegateHeader.from_bytes(payload[:30])
    assert header.to_bytes() == executorch.Header.from_bytes(payload).to_bytes()
    decoded = vulkan_tools.flatbuffer_to_vk_graph(vulkan_tools.extract_vk_flatbuffer(payload))
    shapes = [tuple(decoded.values[id].value.dims) for id in decoded.input_ids + decoded.output_ids]
    assert shapes == [port.shape for port in graph.inputs + graph.outputs]
    for call in decoded.chain:
        namespace, operator, overload = call.name.split(".")
        schema = getattr(getattr(getattr(torch.ops, namespace), operator), overload)._schema
        assert len(call.args) == len(schema.arguments) + 1, call.name
