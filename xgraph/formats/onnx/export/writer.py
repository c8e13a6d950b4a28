"""Writes a graph's nodes into an ONNX model, each in the graph or subgraph that first needs it."""

from __future__ import annotations

import itertools
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import xxhash
from onnx import helper

import xgraph
from xgraph.errors import Error
from xgraph.formats.foreign import Refusals
from xgraph.formats.onnx.export.calls import OPERATOR, SIZES, TABLE
from xgraph.formats.onnx.export.layout import prepared
from xgraph.formats.onnx.export.rules import spelled
from xgraph.formats.onnx.export.sizes import SizeWriter
from xgraph.formats.text.labels import in_full, labels
from xgraph.graph import Graph, missing_values
from xgraph.ir import dims
from xgraph.ir.dtypes import BOOL, INT4, INT64, UINT8, Array
from xgraph.ir.origin import NOWHERE, inheriting, joined
from xgraph.ir.packed_int4 import held_bytes, to_pairs
from xgraph.ops import control
from xgraph.ops.control import COND, CONTROL_OPS, LOOP, RESULT, SIZE
from xgraph.value import Value

#: A model asks for a later opset only if it needs one, since more runtimes take this.
_OPSET, _OPSET_OF_BLOCKS = 20, 21
_LATER_OPSETS = {"Attention": 23, "RMSNormalization": 23}
_WRITTEN_OPS = CONTROL_OPS | {OPERATOR, SIZES, TABLE}


def raw_data(array: Array) -> memoryview:
    """The bytes that ONNX holds for an array."""
    if array.dtype == INT4:
        array = to_pairs(array if array.ndim and array.shape[-1] % 2 == 0 else array.reshape(-1))
    return np.ascontiguousarray(array).reshape(-1).view(UINT8).data


def _memory_of(array: Array) -> tuple[int, int]:
    """What a constant has in common with its transposes."""
    return held_bytes(array).ctypes.data, held_bytes(array).nbytes


class Writer:
    """Makes `model`, whose initializers have no data yet, and the `arrays` for them."""

    def __init__(self, source: Graph) -> None:
        self.arrays: list[Array] = []
        self._graph = graph = prepared(source)
        self._refused: dict[Value, str] = {}
        self._spelled: dict[Value, Value] = {}
        self._results: dict[Value, list[str]] = {}
        self._constants: dict[Any, str] = {}
        self._initializers: list[onnx.TensorProto] = []
        self._opsets, self._origin = {"": _OPSET}, NOWHERE
        #: The open graph's nodes, and the tensor of each value and size that they can read.
        self._nodes: list[onnx.NodeProto] = []
        self._known: ChainMap[Any, str] = ChainMap({p.value: p.name for p in graph.inputs})

        self._numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._taken = {*graph.ports, ""}
        self._names = {name.value: name.text for name in graph.named}
        self._weight_names = {
            _memory_of(name.value.data): name.text
            for name in source.named
            if name.value.data is not None
        }
        self._reserved = {*self._names.values(), *self._weight_names.values()}
        self.model = self._model()
        self._check()

    def _model(self) -> onnx.ModelProto:
        graph = self._graph
        inputs = [self._declared(port.name, port.value) for port in graph.inputs]
        outputs = []
        for port in graph.outputs:
            # ONNX has one set of names for inputs and outputs.
            is_free = all(other.name != port.name for other in graph.inputs)
            name = port.name if is_free else self._fresh(port.name)
            outputs.append(self._declared(name, port.value))
        self._write_results(graph.results, [output.name for output in outputs])
        body = helper.make_graph(self._nodes, "main", inputs, outputs, self._initializers)
        opsets = [helper.make_opsetid(*entry) for entry in self._opsets.items()]
        return helper.make_model(
            body,
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets, ignore_unknown=True),
            producer_name="xgraph",
            producer_version=xgraph.__version__,
        )

    def _check(self) -> None:
        refusals, known = Refusals(), labels(self._graph) if self._refused else {}
        for value, cause in self._refused.items():
            place = f"{in_full(known.get(value, value.op.name))} {value.signature}"
            refusals.add(value.op.name, place, cause)
        refusals.check("ONNX cannot express this graph")

    def _declared(self, name: str, value: Value, is_port: bool = True) -> onnx.ValueInfoProto:
        """A subgraph's sizes get no names, since they may change from step to step."""
        shape = [n if isinstance(n, int) else str(n) if is_port else None for n in value.dims]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(value.dtype), shape
        )

    def _fresh(self, stem: str, wanted: str = "") -> str:
        name = wanted
        while name in self._taken or (name != wanted and name in self._reserved):
            name = f"{wanted or stem}_{next(self._numbers[wanted or stem])}"
        self._taken.add(name)
        return name

    def _node(
        self,
        operator: str,
        *inputs: str,
        results: int = 1,
        index: int = 0,
        wanted: str = "",
        **attributes: Any,
    ) -> str:
        domain, _, kind = operator.rpartition(".")
        opset = _OPSET_OF_BLOCKS if "block_size" in attributes else _LATER_OPSETS.get(operator, 1)
        self._opsets[domain] = 1 if domain else max(self._opsets[""], opset)
        stem = joined(self._origin.scope, self._origin.node or kind)
        outputs = [self._fresh(stem) for _ in range(results)]
        name = outputs[0]
        if wanted:
            outputs[index] = self._fresh(stem, wanted)
        self._nodes.append(
            helper.make_node(kind, inputs, outputs, name, domain=domain or None, **attributes)
        )
        return outputs[index]

    def _constant(self, array: Array) -> str:
        wanted = self._weight_names.get(_memory_of(array), "")
        key = wanted, array.dtype, array.shape, xxhash.xxh3_128_digest(raw_data(array))
        if key not in self._constants:
            name = self._constants[key] = self._fresh("constant", wanted)
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            self._initializers.append(onnx.TensorProto(name=name, data_type=kind, dims=array.shape))
            self.arrays.append(array)
            if array.dtype == INT4:
                self._opsets[""] = max(self._opsets[""], _OPSET_OF_BLOCKS)
        return self._constants[key]

    def _tensor(self, value: Value) -> str:
        return self._known[value] if value.data is None else self._constant(value.data)

    def _needs(self, value: Value) -> Sequence[Value]:
        if value.op not in _WRITTEN_OPS and value not in self._refused:
            if value not in self._spelled:
                try:
                    with inheriting(value.origin):
                        self._spelled[value] = spelled(value)
                except Error as error:
                    self._refused[value] = str(error)
                    return self._needs(value)
                if value in self._names:
                    self._names.setdefault(self._spelled[value], self._names[value])
            needed: Sequence[Value] = [self._spelled[value]]
        elif value.op is OPERATOR or value in self._refused:
            needed = value.inputs
        else:
            needed = control.eager_needs(value, self._graph.found_sizes)
        return [x for x in needed if x.data is None]

    def _write(self, wanted: Sequence[Value]) -> list[str]:
        for value in missing_values(
            [x for x in wanted if x.data is None], self._known, self._needs
        ):
            self._origin = value.origin
            self._known[value] = self._write_one(value)
        return list(map(self._tensor, wanted))

    def _write_one(self, value: Value) -> str:
        attrs = value.attrs
        if value in self._refused:
            return ""
        if value in self._spelled:
            return self._tensor(self._spelled[value])
        if value.op is OPERATOR:
            return self._operator(value)
        if value.op is SIZES:
            first, *others = map(self._sizes(self._known).write, attrs["items"])
            return self._node("Concat", first, *others, axis=0) if others else first
        if value.op is TABLE:
            return self._table(value)
        if value.op is SIZE:
            name = dims.only_factor(attrs["name"][0])
            axes = self._constant(np.zeros(1, INT64))
            self._known[name] = self._node("Unsqueeze", self._tensor(value.inputs[0]), axes)
            return self._known[name]
        if value.op is RESULT:
            return self._results[value.inputs[0]][attrs["index"]]
        assert value.op in (COND, LOOP)
        (self._if if value.op is COND else self._loop)(value)
        self._results[value] = list(self._nodes[-1].output)
        return ""

    def _operator(self, value: Value) -> str:
        name, attributes = value.attrs["name"], dict(value.attrs["attributes"])
        index, wanted = attributes.pop("index", 0), self._names.get(value, "")
        inputs = list(map(self._tensor, value.inputs))
        for place in value.attrs["gaps"]:
            inputs.insert(place, "")
        while inputs and not inputs[-1]:
            inputs.pop()
        # Equal calls share a node, but for random numbers and for a result that needs its name.
        key = name, *inputs, repr(attributes)
        if wanted or not inputs or (key, index) not in self._known:
            self._node(name, *inputs, index=index, wanted=wanted, **attributes)
            self._known.update(((key, i), x) for i, x in enumerate(self._nodes[-1].output))
        return self._known[key, index]

    def _sizes(self, known: ChainMap[Any, str]) -> SizeWriter:
        return SizeWriter(self._node, self._constant, self._input_size, known)

    def _input_size(self, name: str) -> str:
        size = dims.named(name)
        port = next(port for port in self._graph.inputs if size in port.value.dims)
        axis = port.value.dims.index(size)
        return self._node("Shape", port.name, start=axis, end=axis + 1)

    def _table(self, value: Value) -> str:
        count = self._node("Squeeze", self._sizes(self._known).write(value.dims[0]))
        zero, one = (self._constant(np.array(n, INT64)) for n in (0, 1))
        index = {dims.only_factor(dims.INDEX): self._node("Range", zero, count, one)}
        sizes = self._sizes(self._known.new_child(index))
        entries = self._node("Expand", *map(sizes.write, (*value.attrs["items"], *value.dims)))
        return self._node("Cast", entries, to=helper.np_dtype_to_tensor_dtype(value.dtype))

    def _write_results(self, results: Sequence[Value], names: Sequence[str]) -> None:
        """Gives the open graph's results these names, with an Identity only where it must."""
        tensors = self._write(results)
        own = {name for node in self._nodes for name in node.output} - {*self._names.values()}
        renamed: dict[str, str] = {}
        for tensor, name in zip(tensors, names, strict=True):
            if tensor in own and tensor not in renamed:
                renamed[tensor] = name
            else:
                self._nodes.append(helper.make_node("Identity", [tensor], [name], name))
        _rename(self._nodes, renamed)

    def _subgraph(
        self, name: str, results: Sequence[Value], parameters: Sequence[Value] = ()
    ) -> onnx.GraphProto:
        outer = self._nodes, self._known, self._origin
        own = {parameter: self._fresh("carried") for parameter in parameters}
        self._nodes, self._known = [], self._known.new_child(dict(own))
        outputs = [self._declared(self._fresh("result"), x, is_port=False) for x in results]
        self._write_results(results, [output.name for output in outputs])
        inputs = [self._declared(tensor, x, is_port=False) for x, tensor in own.items()]
        graph = helper.make_graph(self._nodes, self._fresh(name), inputs, outputs)
        self._nodes, self._known, self._origin = outer
        return graph

    def _if(self, cond: Value) -> None:
        predicate, if_true, if_false, _ = control.branches_of(cond)
        then, otherwise = self._subgraph("then", if_true), self._subgraph("else", if_false)
        self._node(
            "If",
            self._tensor(predicate),
            results=len(if_true),
            then_branch=then,
            else_branch=otherwise,
        )

    def _loop(self, node: Value) -> None:
        loop = control.loop_of(node)
        unread = [Value.new_input((), dtype, None, None) for dtype in (INT64, BOOL)]
        body = self._subgraph("body", [loop.repeats, *loop.updates], [*unread, *loop.parameters])
        inputs = map(self._tensor, [loop.enters, *(x.inputs[0] for x in loop.parameters)])
        self._node("Loop", "", *inputs, results=len(loop.updates), body=body)


def _rename(nodes: Sequence[onnx.NodeProto], renamed: dict[str, str]) -> None:
    for node in nodes:
        for names in node.input, node.output:
            if not renamed.keys().isdisjoint(names):
                names[:] = [renamed.get(name, name) for name in names]
        for attribute in node.attribute:
            _rename(attribute.g.node, renamed)
