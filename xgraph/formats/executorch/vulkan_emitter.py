"""Collects the values, operator calls and constants of a Vulkan payload."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from xgraph.formats import flatbuffer as fb
from xgraph.formats.arrays import stored_chunks
from xgraph.formats.executorch import header
from xgraph.formats.exporter import Exporter
from xgraph.formats.foreign import TO_NCHW, TO_NHWC, require
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ir.dims import Shape
from xgraph.value import Value

_NOT_QUANTIZED = "the format has no quantized tensors"
_SCALARS = {bool: "Bool", int: "Int", float: "Double", str: "String"}


def _bytes_of(constant: Any) -> header.Blob:
    if isinstance(constant, bytes):
        return constant
    # PyTorch shares no tensor that has a gradient.
    array = dtypes.as_array(constant.detach() if hasattr(constant, "detach") else constant)
    require(
        not array.dtype.hasobject, f"a constant must be bytes or a tensor, not {constant!r:.60}"
    )
    return array.tobytes()


def vulkan_payload(constants: Sequence[Any], graph: Mapping[str, Any] | None = None) -> bytes:
    """A payload that holds `constants`, in order. `graph` gives other fields of its VkGraph.

    Each constant is bytes, or an array or tensor, whose elements are stored in row-major order.
    """
    constants = list(map(_bytes_of, constants))
    empty: dict[str, Any] = dict.fromkeys(
        ("chain", "values", "input_ids", "output_ids", "shaders"), ()
    )
    # ExecuTorch's Python decoder fails on a constant without a key, even an empty one.
    places = [
        {"offset": offset, "length": size, "named_key": ""}
        for offset, size in header.places(constants)
    ]
    root = {"version": "0", **empty, **(graph or {}), "constants": places}
    return header.join(
        header.VULKAN, fb.write(fb.load_schema("executorch_vulkan"), root), constants
    )


class Id(NamedTuple):
    """An argument that is already in the table of values."""

    number: int


#: A value's ids by layout: True for NCHW, False for the graph's own order. The first is the one
#: that an operator wrote, and the other is added when something needs it.
Forms: TypeAlias = dict[bool, Id]


class Emitter(Exporter[Forms]):
    FORMAT = "executorch-vulkan"

    def __init__(self, graph: Graph, rules: Mapping[str, Rule]) -> None:
        super().__init__(graph, rules)
        self.values: list[tuple[str, dict[str, Any]]] = []
        self.chain: list[dict[str, Any]] = []
        self.constants: dict[bytes, int] = {}
        self.output_ids: list[int] = []

    def lowered(self, node: Value) -> Value | None:
        """Parameters take the dtype of the input that they meet."""
        require(not any(x.quant for x in node.inputs[:1]), _NOT_QUANTIZED)
        parameters = node.inputs[1:]
        if node.dtype not in dtypes.FLOATS or all(
            x.dtype == node.dtype or x.real_dtype not in dtypes.FLOATS for x in parameters
        ):
            return None
        require(node.inputs[0].dtype == node.dtype, _NOT_QUANTIZED)
        floats = (x.dequantize().astype(node.dtype) for x in parameters)
        return node.with_inputs(node.inputs[0], *floats)

    def add(self, kind: str, **fields: Any) -> Id:
        self.values.append((kind, fields))
        return Id(len(self.values) - 1)

    def new_tensor(self, like: Value, nchw: bool = False, shape: Shape | None = None) -> Id:
        require(not like.quant, _NOT_QUANTIZED)
        require(like.dtype != dtypes.BFLOAT16, "the format has no bfloat16")
        shape = like.dims if shape is None else shape
        sizes = [shape[axis] for axis in TO_NCHW] if nchw else shape
        datatype = like.dtype.name.upper()
        return self.add("VkTensor", datatype=datatype, dims=sizes, constant_id=-1, mem_obj_id=-1)

    def stored(self, value: Value | None) -> Id | None:
        """Weights, which an operator uploads by itself if they are constant."""
        if value is None or (value := self.folded(value)).data is None:
            return None if value is None else self.tensor(value)
        id, data = self.new_tensor(value), b"".join(stored_chunks(value.data))
        index = self.constants.setdefault(data, len(self.constants))
        self.values[id.number][1]["constant_id"] = index
        return id

    def leaf(self, value: Value) -> Forms:
        if value.data is None:
            return {False: self.new_tensor(value)}
        return self.call("et_vk.prepack.default", value, self.stored(value))

    def is_nchw(self, value: Value) -> bool:
        return self.folded(value).data is None and next(iter(self.written(value)))

    def tensor(self, value: Value, nchw: bool = False) -> Id:
        if nchw and (value.ndim < 4 or self.folded(value).data is not None):
            return self.tensor(value.expand_dims(range(4 - value.ndim)).transpose(TO_NCHW))
        forms = self.written(value)
        if nchw not in forms:
            axes = TO_NCHW if nchw else TO_NHWC
            forms |= self.call("permute_copy", value, forms[not nchw], axes, nchw=nchw)
        return forms[nchw]

    def argument(self, argument: Any, nchw: bool) -> int:
        if isinstance(argument, Id):
            return argument.number
        if isinstance(argument, Value):
            return self.tensor(argument, nchw).number
        if argument is None:
            return self.add("Null").number
        if type(argument) is float and math.isinf(argument):
            # ExecuTorch's tools go through JSON, which has no infinity. This narrows to it.
            argument = math.copysign(sys.float_info.max, argument)
        if type(argument) in _SCALARS:
            return self.add(_SCALARS[type(argument)], value=argument).number
        if all(type(item) is int for item in argument):
            return self.add("IntList", items=argument).number
        return self.add("ValueList", items=[self.argument(item, nchw) for item in argument]).number

    def call(
        self, name: str, result: Value, *arguments: Any, nchw: bool = False, more: Sequence[Id] = ()
    ) -> Forms:
        """With `nchw`, values are passed and returned in that layout. `more` are other results."""
        if not name.startswith("et_vk."):
            name = f"aten.{name}" if "." in name else f"aten.{name}.default"
        args = [self.argument(argument, nchw) for argument in arguments]
        id = self.new_tensor(result, nchw)
        args.append(self.argument([id, *more] if more else id, nchw))
        self.chain.append({"node_id": len(self.chain), "name": name, "args": args})
        return {nchw: id}

    def output(self, position: int, value: Value) -> None:
        id = self.tensor(value)
        if id.number < len(self.graph.inputs) or id.number in self.output_ids:
            id = self.call("clone", value, id, None)[False]
        self.output_ids.append(id.number)

    def payload(self) -> bytes:
        self.write_graph(placeholder={False: Id(0)})
        fields = {
            "chain": self.chain,
            "values": [{"value": value} for value in self.values],
            "input_ids": range(len(self.graph.inputs)),
            "output_ids": self.output_ids,
        }
        return vulkan_payload(list(self.constants), fields)


Rule: TypeAlias = Callable[[Emitter, Value], Forms | Value]
