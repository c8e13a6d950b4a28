"""Writing and reading the graph of PyTorch JIT's XNNPACK delegate."""

import flatbuffers
import numpy as np
import pytest

import xgraph as xg
from xgraph.formats import flatbuffer as fb

SCHEMA, FORMAT, NONE = fb.load_schema("torch_jit"), "torch-jit-xnnpack", 0xFFFFFFFF
X, ROW = np.arange(6, dtype=np.float32).reshape(2, 3), np.float32([10, 20, 30])


def sums():
    b = xg.Builder()
    x, y = b.input("x", (2, 3)), b.input("y", (3,))
    return b.output("total", x + ROW + y + ROW).output("same", x).build()


def test_layout():
    data = sums().to_bytes(FORMAT)
    root = fb.read(SCHEMA, data)
    tensors = {value.xvalue.value.id_out: value.xvalue.value for value in root.xvalues}
    assert (root.num_externs, root.input_ids, root.output_ids) == (3, (0, 1), (2, 0))
    assert [(tensors[id].external_id, tensors[id].flags) for id in range(4)] == [
        (0, 3),
        (1, 1),
        (2, 2),
        (NONE, 0),
    ]
    assert (root.mem_buffer_sizes, len(root.constant_buffer[0].storage)) == ((0, 12), 0)
    assert sorted(tensor.constant_buffer_idx for tensor in tensors.values())[-3:] == [0, 1, 1]
    assert data.index(ROW.tobytes()) % 16 == 0


def test_round_trip(device):
    total, same = device(xg.load(sums().to_bytes(FORMAT)))(X, ROW)
    np.testing.assert_array_equal(total, X + 3 * ROW)
    np.testing.assert_array_equal(same, X)


def test_external_ids_survive():
    b = xg.Builder()
    y = b.input("input0", (3,), external_id=1) + b.input("input1", (3,), external_id=2)
    graph = b.output("output0", y, external_id=0).build()
    assert xg.load(graph.to_bytes(FORMAT)) == graph


def test_call_order_is_that_of_the_id_lists():
    root = fb.read(SCHEMA, sums().to_bytes(FORMAT))
    root.input_ids, root.output_ids = (1, 0), (2,)
    np.testing.assert_array_equal(xg.Session(xg.load(fb.write(SCHEMA, root)))(ROW, X), X + 3 * ROW)


def test_the_flatbuffers_library_finds_the_same_slots():
    data = sums().to_bytes(FORMAT)
    root = flatbuffers.Table(data, flatbuffers.encode.Get(flatbuffers.packer.uoffset, data, 0))
    offsets = [root.Offset(4 + 2 * slot) for slot in range(8)]
    assert root.String(root.Pos + offsets[0]) == b"ae108ef49aa5623b896fc93d4298c49d1750d9ba"
    assert [root.VectorLen(offsets[slot]) for slot in (1, 2, 4, 5, 6, 7)] == [3, 7, 2, 2, 2, 2]


def test_what_the_format_lacks_is_refused():
    b = xg.Builder()
    b.output("y", b.input("x", (2,), np.int32) + 1).output("c", ROW)
    with pytest.raises(
        xg.Error, match=r"(?s)input:.*float32 or float16.*'c'.*constant cannot be an output"
    ):
        b.build().to_bytes(FORMAT)
