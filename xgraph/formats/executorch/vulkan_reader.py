"""Turns the operator calls of a Vulkan payload into values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.formats.executorch import header
from xgraph.formats.executorch.frame import Frame, dtype_named
from xgraph.formats.foreign import Refusals, entry, require
from xgraph.ir import dtypes
from xgraph.ir.dtypes import DType
from xgraph.ir.node import Ints
from xgraph.value import Value

_NAMED = (1 << 64) - 1
# Size arithmetic is named after Python's functions, without a namespace.
_SIZE_OPERATORS = {name: f"executorch_prim.{name}" for name in ("add", "sub", "mul", "floordiv")}
_SIZE_OPERATORS["sym_size.int"] = "aten.sym_size"


class Payload(Frame):
    TENSOR, INDEX_LISTS = "VkTensor", ("ValueList",)

    def __init__(self, data: memoryview, named: header.NamedData, refusals: Refusals) -> None:
        self._named = named
        if fb.identifier(data) != header.VULKAN:
            raise Error(f"a Vulkan payload starts with a VH00 header, not {fb.identifier(data)!r}")
        data, self._section = header.split(data)
        if fb.identifier(data) != b"VK00":
            raise Error(f"a Vulkan graph is marked VK00, not {fb.identifier(data)!r}")
        self.graph = fb.read(fb.load_schema("executorch_vulkan"), data, strict=True)
        super().__init__([value.value for value in self.graph.values], refusals, len(data))

    def declared(self, tensor: fb.Table) -> tuple[Ints, DType]:
        # ExecuTorch's runtime narrows float64 too.
        narrowed = tensor.datatype == "FLOAT64"
        return tensor.dims, dtypes.FLOAT32 if narrowed else dtype_named(tensor.datatype)

    def staging_dtype(self, index: int) -> DType:
        """The dtype in which a caller passes or receives a value."""
        tensor = self.tensor(index)
        unset = tensor.staging_datatype == "UNSET"
        return dtype_named(tensor.datatype if unset else tensor.staging_datatype)

    def contents(self, tensor: fb.Table) -> Value | None:
        if tensor.constant_id < 0:
            return None
        place = entry(self.graph.constants, tensor.constant_id, "constant")
        if place.offset == _NAMED and place.named_key:
            data = self._named(place.named_key)
        else:
            what = f"constant {tensor.constant_id}"
            data = fb.span(self._section, place.offset, place.length, what)
        return self.constant(data, tensor.datatype, tensor.dims)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs for these inputs, both in call order."""
        for index, value in zip(self.graph.input_ids, inputs, strict=True):
            self.write(index, value)
        for position, call in enumerate(self.graph.chain):
            with self.refusals.of(call.name, f"call {position}"):
                require(call.name and call.args, "a call needs a name and a result")
                self.call(_SIZE_OPERATORS.get(call.name, call.name), call.args[:-1], call.args[-1])
        return [self.read(index) for index in self.graph.output_ids]
