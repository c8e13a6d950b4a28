"""Reads a graph file. Constants are views of its bytes."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np

from xgraph.builder import Builder
from xgraph.errors import Error
from xgraph.formats import arrays, flatbuffer, replay
from xgraph.formats.binary import container
from xgraph.formats.collector import collector_paused
from xgraph.formats.flatbuffer import Member, Table
from xgraph.formats.replay import TensorType
from xgraph.formats.storage import ALIGNMENT
from xgraph.graph import Graph
from xgraph.ir import dim_text, dtypes
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.origin import NOWHERE, Origin, inheriting
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.ops.control import SIZE
from xgraph.value import Value


@collector_paused()
def read(data: memoryview, path: Path | None = None) -> Graph:
    tables, section = container.sections(data)
    root = flatbuffer.read(flatbuffer.load_schema("xgraph"), tables, strict=True)
    decoder, builder = _Decoder(section), Builder()
    try:
        for port in root.inputs:
            dtype, shape, _ = stated = decoder.type(port.type)
            quant = stated.fixed_quant()
            value = builder.input(
                port.name, shape, dtype, quant=quant, external_id=port.external_id
            )
            decoder.values.append(value)
        for state in root.states:
            dtype, shape, _ = stated = decoder.type(state.type)
            decoder.values.append(
                builder.state(state.name, shape, dtype, quant=stated.fixed_quant())
            )
        for node in root.nodes:
            decoder.values.append(decoder.node(node))
    except Error as error:
        raise Error(f"value {len(decoder.values)}: {error}") from None
    for port in root.outputs:
        if port.value is None or port.value >= len(decoder.values):
            raise Error(f"output {port.name!r} names the unknown value {port.value}")
        builder.output(port.name, decoder.values[port.value], external_id=port.external_id)
    for position, state in enumerate(root.states, len(root.inputs)):
        if state.update is None or state.update >= len(decoder.values):
            raise Error(f"state {state.name!r} names the unknown value {state.update}")
        builder.update(decoder.values[position], decoder.values[state.update])
    builder._found = [value for value in decoder.values if value.op is SIZE]
    for name in root.names:
        if name.value is None or name.value >= len(decoder.values):
            raise Error(f"the name {name.text!r:.60} is for the unknown value {name.value}")
        view = tuple(
            ("transpose", tuple(step.axes)) if step.axes else ("reshape", decoder.shape(step.shape))
            for step in name.view
        )
        replay.name(decoder.values[name.value], name.text, view, name.replaceable)
    return builder.build()


class _Decoder:
    def __init__(self, section: memoryview) -> None:
        self.section = section
        self.unclaimed = len(section)
        self.values: list[Value] = []
        self.types: dict[int, TensorType] = {}
        self.constants: dict[tuple[int, int, Shape, DType], Array] = {}
        self.parse_dim = functools.cache(dim_text.parse)

    def node(self, node: Table) -> Value:
        stated = self.type(node.type)
        if node.op == "constant":
            if node.data is None or node.operands or node.attributes:
                raise Error("a constant has data, and neither operands nor attributes")
            key = node.data.offset, node.data.size, stated.shape, stated.dtype
            if key not in self.constants:
                self.constants[key] = self.array(node.data, stated.shape, stated.dtype)
            return Value.new_constant(self.constants[key], stated.fixed_quant())
        if node.data is not None:
            raise Error(f"only a constant has data, and this is {node.op!r:.60}")
        try:
            operands = tuple([self.values[index] for index in node.operands])
        except IndexError:
            raise Error(
                f"operand {max(node.operands)} is not an earlier value: "
                "the id is unknown, or the graph has a cycle"
            ) from None
        attributes = {item.name: self.setting(item.setting) for item in node.attributes}
        stored = node.origin
        origin = stored and Origin(stored.scope or "", stored.node or "", stored.operator or "")
        with inheriting(origin or NOWHERE):
            return replay.apply(node.op, operands, attributes, stated)

    def setting(self, setting: Member | None) -> Any:
        if setting is None or setting.value is None:
            raise Error("an attribute is of an unknown kind")
        return self.shape(setting.value.value) if setting.kind == "Shape" else setting.value.value

    def shape(self, items: tuple[Table, ...]) -> Shape:
        return tuple(
            dim.size if dim.expression is None else self.parse_dim(dim.expression) for dim in items
        )

    def type(self, table: Table) -> TensorType:
        stated = self.types.get(id(table))
        if stated is None:
            if table.dtype not in dtypes.BY_NAME:
                raise Error(f"unknown dtype {table.dtype}")
            stated = TensorType.checked(dtypes.BY_NAME[table.dtype], self.shape(table.shape))
            if table.quantization is not None:
                stated = stated._replace(quant=self.quant(table.quantization, stated.shape))
            self.types[id(table)] = stated
        return stated

    def quant(self, member: Member, shape: Shape) -> Quant:
        kind, table = member
        if table is None:
            raise Error(f"unknown kind of quantization {kind}")
        if kind == "Dynamic":
            return DYNAMIC
        if kind == "PerTensor":
            return Quant(table.scale, table.zero_point)
        axis, block = (table.axis, None) if kind == "PerChannel" else (None, table.block)
        shape = replay.scales_shape(shape, axis, block)
        names = (None, None) if block is None else (table.scale_dtype, table.zero_point_dtype)
        real, whole = names[0] or "float32", names[1] or "int32"
        if dtypes.BY_NAME.get(real) not in dtypes.FLOATS or whole not in ("int32", "int8", "uint8"):
            raise Error(f"scales cannot be {real!r:.40} with zero points of {whole!r:.40}")
        scales, zeros = self.array(table.scales, shape, dtypes.BY_NAME[real]), np.array(0)
        if table.zero_points is not None:
            zeros = self.array(table.zero_points, shape, dtypes.BY_NAME[whole])
        return Quant.adopting(scales, zeros, axis, block)

    def array(self, extent: Table, shape: Shape, dtype: DType) -> Array:
        stored = flatbuffer.span(self.section, extent.offset, extent.size, "its data")
        if extent.offset % ALIGNMENT:
            raise Error(f"its data, at offset {extent.offset}, is not aligned to {ALIGNMENT} bytes")
        # Otherwise a small file could name its data often enough to fill any memory.
        self.unclaimed -= extent.size
        if self.unclaimed < 0:
            raise Error("its data overlaps that of another value")
        return arrays.from_stored(stored, arrays.fixed_shape(shape), dtype)
