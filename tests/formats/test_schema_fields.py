"""Every field of TFLite's and ExecuTorch's schemas is honoured, refused, or changes no result."""

import inspect
import re
from pathlib import Path

import pytest
from tflite_models import SCHEMA, Model

import xgraph as xg
from xgraph.formats import flatbuffer as fb
from xgraph.formats.flatbuffer.schema import SCHEMAS, TableType, Union, parse_schema

FORMATS = Path(xg.__file__).parent / "formats"

#: By schema: each field that the importer never reads, under the reason why.
UNREAD = {
    "tflite": {
        "describes the model": "description debug_metadata_index has_rank",
        "repeats what tensors declare": "depth_multiplier quantized_bias_type output_type out_type"
        " idx_out_type num_splits values_count num mutating_variable_inputs",
        "belongs to something that is refused": "pot_scale_int16 options_2 custom"
        " quantized_dimensions external_buffers id group length packing",
        "has one value": "custom_options_format",
        "LiteRT's default kernels ignore it": "asymmetric_quantize_inputs",
    },
    "executorch_program": {
        "describes the program": "requires_grad container_meta_type",
        "is about placement or memory": "compile_specs value_index",
        "is read with the rest of its table": "memory_id memory_offset_low memory_offset_high",
    },
    "executorch_data": {},
    "executorch_xnnpack": {
        "describes the graph": "debug_handle",
        "repeats what values declare": "num_externs mem_buffer_sizes",
        "is read by its number": "input3_id input4_id input5_id",
    },
    "executorch_vulkan": {
        "describes the graph": "node_id",
        "is about placement or memory": "mem_obj_id storage_type memory_layout"
        " storage_type_override memory_layout_override",
        "ExecuTorch's runtime ignores it": "shaders",
    },
}
#: The options of operators that are refused, or that repeat what tensors declare (Cast).
OTHER_OPTIONS = (
    "ConcatEmbeddings LSHProjection SVDF RNN SequenceRNN BidirectionalSequenceRNN LSTM"
    " BidirectionalSequenceLSTM Call SkipGram EmbeddingLookupSparse SparseToDense FakeQuant"
    " ReverseSequence Hashtable Random Bucketize ReduceWindow Cast"
)


def slot_count(table):
    return max((field.slot + 1 for field in table.fields.values()), default=0)


@pytest.mark.parametrize("name", UNREAD)
def test_each_field_is_read_or_has_a_reason(name):
    files = (FORMATS / name.split("_")[0]).glob("*.py")
    readers = [path for path in files if not re.search("writer|emitter|lowering", path.name)]
    words = set(re.findall(r'[."](\w+)', "".join(path.read_text() for path in readers)))
    tables = (kind for kind in fb.load_schema(name).types.values() if isinstance(kind, TableType))
    unread = {field for table in tables for field in table.fields} - words
    assert unread == set(" ".join(UNREAD[name].values()).split())


def test_the_schema_has_all_of_litert():
    generated = pytest.importorskip("ai_edge_litert.schema_py_generated")
    source = inspect.getsource(generated)
    counts = re.findall(r"def (\w+)Start\(builder\):\s+builder\.StartObject\((\d+)\)", source)
    others = set()
    for name, count in counts:
        if name in SCHEMA.types:
            assert slot_count(SCHEMA.types[name]) == int(count), name
        elif int(count) and name.endswith("Options") and not name.lower().startswith("stablehlo"):
            others.add(name.removesuffix("Options"))
    assert others == set(OTHER_OPTIONS.split())
    for name in "TensorType", "BuiltinOperator", "BuiltinOptions", "QuantizationDetails":
        kind = SCHEMA.types[name]
        ours = kind.tags if isinstance(kind, Union) else kind.numbers
        assert ours.items() <= vars(getattr(generated, name)).items()


def test_a_field_from_a_later_schema_is_refused(monkeypatch):
    text = re.sub("//.*", "", (SCHEMAS / "tflite.fbs").read_text())
    later = parse_schema(text.replace("{ beta: float; }", "{ beta: float; axis: int; }"))
    monkeypatch.setattr("tflite_models.SCHEMA", later)
    m = Model()
    with pytest.raises(xg.Error, match="field 1 of the table SoftmaxOptions"):
        xg.load(m.to_bytes(m.op("SOFTMAX", m.input((2, 2)), options="Softmax", beta=1.0, axis=1)))


def test_a_quant_spec_is_refused():
    m = Model()
    operands = m.input((1, 32)), m.constant(m.random((4, 32), "int8"), (0.1, 0)), None
    y = m.op("FULLY_CONNECTED", *operands, options="FullyConnected", quant_spec=b"\0\0\1")
    with pytest.raises(xg.Error, match="quant_spec"):
        xg.load(m.to_bytes(y))
