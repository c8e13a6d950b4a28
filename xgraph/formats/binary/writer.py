"""Writes a graph file. Equal things are stored once, whether or not they are one object."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from xgraph.formats import arrays, flatbuffer
from xgraph.formats.binary import container
from xgraph.formats.collector import collector_paused
from xgraph.graph import Graph
from xgraph.ir import dim_text, dtypes
from xgraph.ir.array_pool import SHARE_FROM_SIZE, ArrayPool
from xgraph.ir.attributes import exact_key, settings
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import Array
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.names import Name
from xgraph.value import Value

_Table = dict[str, Any]


def chunks(graph: Graph) -> Iterator[bytes | memoryview]:
    """The file, piece by piece, with the constants straight from their arrays."""
    encoder = _Encoder()
    with collector_paused():
        root = flatbuffer.write(flatbuffer.load_schema("xgraph"), encoder.graph(graph))
    return container.frame(root, encoder.data_size, encoder.data_chunks())


def _in_order(names: tuple[Name, ...], ids: dict[Value, int]) -> list[Name]:
    return sorted(names, key=lambda name: (ids[name.value], name.text))


class _Encoder:
    def __init__(self) -> None:
        self.data: list[tuple[_Table, Array]] = []
        self.data_size = 0
        self.types: dict[Any, _Table] = {}
        self.attributes: dict[Any, _Table] = {}
        self.dims: dict[str, _Table] = {}
        self.origins: dict[Any, _Table] = {}
        self.pool = ArrayPool()
        #: By the id of the array that stands for all the equal ones.
        self.constants: dict[int, _Table] = {}

    def graph(self, graph: Graph) -> _Table:
        ids = {value: index for index, value in enumerate(graph.values)}
        return {
            "inputs": [
                {"name": port.name, "external_id": port.external_id, "type": self.type(port.value)}
                for port in graph.inputs
            ],
            "nodes": [self.node(value, ids) for value in graph.values[len(graph.sources) :]],
            "outputs": [
                {"name": port.name, "external_id": port.external_id, "value": ids[port.value]}
                for port in graph.outputs
            ],
            "states": [
                {"name": state.name, "type": self.type(state.value), "update": ids[state.update]}
                for state in graph.states
            ]
            or None,
            "names": [self.name(name, ids) for name in _in_order(graph.named, ids)] or None,
        }

    def name(self, name: Name, ids: dict[Value, int]) -> _Table:
        view = [
            {"axes": list(items)} if kind == "transpose" else {"shape": self.shape(items)}
            for kind, items in name.view
        ]
        table = {"text": name.text, "value": ids[name.value], "view": view or None}
        return table | {"replaceable": name.is_replaceable}

    def node(self, value: Value, ids: dict[Value, int]) -> _Table:
        node: _Table = {"op": value.op.name, "type": self.type(value)}
        if value.data is not None:
            node["data"] = self.constant(value.data)
        if value.inputs:
            node["operands"] = [ids[operand] for operand in value.inputs]
        if value.attrs:
            node["attributes"] = [self.attribute(*setting) for setting in settings(value)]
        if fields := value.origin.saved:
            node["origin"] = self.origins.setdefault(value.origin[:3], fields)
        return node

    def attribute(self, name: str, kind: str, setting: Any) -> _Table:
        key = name, kind, exact_key(kind, setting)
        if key not in self.attributes:
            stored = self.shape(setting) if kind == "Shape" else setting
            self.attributes[key] = {"name": name, "setting": (kind.title(), {"value": stored})}
        return self.attributes[key]

    def type(self, value: Value) -> _Table:
        key = value.dtype, exact_key("Shape", value.dims), value.quant
        table = self.types.get(key)
        if table is None:
            table = self.types[key] = {
                "dtype": value.dtype.name,
                "shape": self.shape(value.dims),
                "quantization": value.quant and self.quantization(value.quant),
            }
        return table

    def shape(self, shape: Shape) -> list[_Table]:
        texts = map(dim_text.expression, shape)
        return [
            self.dims.setdefault(text, {"size": dim} if type(dim) is int else {"expression": text})
            for dim, text in zip(shape, texts, strict=True)
        ]

    def quantization(self, quant: Quant) -> tuple[str, _Table]:
        if quant is DYNAMIC:
            return "Dynamic", {}
        if quant.per_tensor:
            return "PerTensor", {"scale": float(quant.scale), "zero_point": int(quant.zero_point)}
        scales = quant.scale
        zeros = quant.zero_point if quant.stored_parameters[1].any() else None
        table: _Table = {"axis": quant.axis} if quant.block is None else {"block": quant.block}
        if quant.block is not None:
            if (scales := dtypes.narrowest_floats(scales)).dtype != dtypes.FLOAT32:
                table["scale_dtype"] = scales.dtype.name
            for dtype in dtypes.INT8, dtypes.UINT8:
                if zeros is not None and (narrow := dtypes.exactly(zeros, dtype)) is not None:
                    zeros, table["zero_point_dtype"] = narrow, dtype.name
        table["scales"] = self.extent(scales)
        table["zero_points"] = None if zeros is None else self.extent(zeros)
        return "PerChannel" if quant.block is None else "PerBlock", table

    def constant(self, array: Array) -> _Table:
        if array.nbytes < SHARE_FROM_SIZE:  # Else the bytes would show which are one object.
            return self.extent(array)
        key = id(self.pool.shared(array))
        if key not in self.constants:
            self.constants[key] = self.extent(array)
        return self.constants[key]

    def extent(self, array: Array) -> _Table:
        offset = container.aligned(self.data_size)
        size = arrays.stored_size(array.shape, array.dtype)
        self.data.append(({"offset": offset, "size": size}, array))
        self.data_size = offset + size
        return self.data[-1][0]

    def data_chunks(self) -> Iterator[bytes | memoryview]:
        end = 0
        for extent, array in self.data:
            yield bytes(extent["offset"] - end)
            yield from arrays.stored_chunks(array)
            end = extent["offset"] + extent["size"]
