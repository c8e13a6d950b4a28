"""The graph of PyTorch JIT's XNNPACK delegate, whose only op is add."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from xgraph.builder import Builder
from xgraph.formats import flatbuffer as fb
from xgraph.formats.arrays import stored_chunks
from xgraph.formats.exporter import Exporter
from xgraph.formats.foreign import Refusals, array_of, entry, present, require, stand_in
from xgraph.formats.narrow_floats import widened
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ir.dtypes import DType
from xgraph.value import Value

_NONE = 0xFFFFFFFF
_IS_INPUT, _IS_OUTPUT = 1, 2
# The commit of XNNPACK that PyTorch names here. No reader checks it.
_VERSION = "ae108ef49aa5623b896fc93d4298c49d1750d9ba"
_DTYPES = {"fp32": dtypes.FLOAT32, "fp16": dtypes.FLOAT16}

_Tensor = dict[str, Any]


def _dtype(tensor: fb.Table) -> DType:
    require(
        tensor.datatype in _DTYPES,
        f"the datatype must be fp32 or fp16, not {tensor.datatype}: the format holds no scales",
    )
    return _DTYPES[tensor.datatype]


def read(data: memoryview, path: Path | None = None) -> Graph:
    root = fb.read(fb.load_schema("torch_jit"), data)
    require(root.xvalues, "this FlatBuffer has no identifier, and is no PyTorch JIT XNNPACK graph")
    tables = [present(value.xvalue and value.xvalue.value, "a tensor") for value in root.xvalues]
    tensors = {tensor.id_out: tensor for tensor in tables}
    require(len(tensors) == len(tables), "two values have the same id")
    builder, refusals = Builder(), Refusals()
    values: dict[int, Value] = {}

    def tensor_of(id: int) -> fb.Table:
        return present(tensors.get(id), f"value {id}")

    def value_of(id: int) -> Value:
        if id not in values:
            tensor = tensor_of(id)
            if index := tensor.constant_buffer_idx:
                stored = entry(root.constant_buffer, index, "constant").storage
                values[id] = Value.new_constant(array_of(stored, _dtype(tensor), tensor.dims))
            else:
                require(refusals, f"value {id} is read before any node writes it")
                values[id] = stand_in(tensor.dims, _dtype(tensor))
        return values[id]

    # A session takes its arguments in the order of their ids, so ids in another order cannot stay.
    ids = root.input_ids + root.output_ids
    keep_ids = len(set(ids)) == len(ids) and all(
        list(order) == sorted(order) for order in (root.input_ids, root.output_ids)
    )
    for position, id in enumerate(root.input_ids):
        tensor = tensor_of(id)
        values[id] = builder.input(
            f"input{position}", tensor.dims, _dtype(tensor), external_id=id if keep_ids else None
        )
    for position, xnode in enumerate(root.xnodes):
        with refusals.of(xnode.xnode and xnode.xnode.kind, f"node {position}"):
            node = xnode.xnode and xnode.xnode.value
            require(node, "this kind of node is unknown")
            total = widened(value_of(node.input1_id)) + widened(value_of(node.input2_id))
            values[node.output_id] = total.astype(_dtype(tensor_of(node.output_id)))
    refusals.check("cannot import this PyTorch JIT XNNPACK graph")
    for position, id in enumerate(root.output_ids):
        builder.output(f"output{position}", value_of(id), external_id=id if keep_ids else None)
    return builder.build()


class _Writer(Exporter[_Tensor]):
    FORMAT = "torch-jit-xnnpack"

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, {"add": _Writer.add})
        self.tensors: list[_Tensor] = []
        self.adds: list[list[_Tensor]] = []
        self.buffers: dict[bytes, int] = {}

    def tensor(self, value: Value) -> _Tensor:
        datatype = next((name for name, dtype in _DTYPES.items() if dtype == value.dtype), None)
        require(datatype, "tensors must be float32 or float16")
        fields = {"datatype": datatype, "num_dims": value.ndim, "dims": value.dims}
        self.tensors.append({**fields, "external_id": _NONE, "flags": 0})
        return self.tensors[-1]

    def leaf(self, value: Value) -> _Tensor:
        tensor = self.tensor(value)
        if value.data is None:
            tensor["flags"] = _IS_INPUT
        else:
            stored = b"".join(stored_chunks(value.data))
            tensor["constant_buffer_idx"] = self.buffers.setdefault(stored, len(self.buffers) + 1)
        return tensor

    def add(self, node: Value) -> _Tensor:
        self.adds.append([*map(self.written, node.inputs), self.tensor(node)])
        return self.adds[-1][-1]

    def output(self, position: int, value: Value) -> None:
        require(value.data is None, "a constant cannot be an output")
        self.written(value)["flags"] |= _IS_OUTPUT


def write(graph: Graph) -> bytes:
    writer = _Writer(graph)
    writer.write_graph(placeholder={})
    # Externals are numbered from 0 without gaps, and the other values follow them.
    ports = sorted(graph.inputs + graph.outputs, key=lambda port: port.external_id)
    externals = list(
        {id(tensor): tensor for tensor in (writer.written(p.value) for p in ports)}.values()
    )
    for number, tensor in enumerate(externals):
        tensor["external_id"] = number
    internals = [tensor for tensor in writer.tensors if not tensor["flags"]]
    for number, tensor in enumerate(externals + internals):
        tensor["id_out"] = number
    fields = "input1_id", "input2_id", "output_id"
    root = {
        "version": _VERSION,
        "xnodes": [
            {"xnode": ("XNNAdd", {key: t["id_out"] for key, t in zip(fields, add, strict=True)})}
            for add in writer.adds
        ],
        "xvalues": [{"xvalue": ("XNNTensorValue", tensor)} for tensor in writer.tensors],
        "num_externs": len(externals),
        "input_ids": [writer.written(port.value)["id_out"] for port in graph.inputs],
        "output_ids": [writer.written(port.value)["id_out"] for port in graph.outputs],
        "constant_buffer": [{}, *({"storage": stored} for stored in writer.buffers)],
        "mem_buffer_sizes": [0, *map(len, writer.buffers)],
    }
    return fb.write(fb.load_schema("torch_jit"), root)
