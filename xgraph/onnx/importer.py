"""Turns an ONNX model into a graph."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

import onnx

from xgraph.builder import Builder
from xgraph.errors import Error
from xgraph.graph import Graph, in_order
from xgraph.ir.dtypes import Array
from xgraph.onnx.operands import Operand, coded, lift
from xgraph.onnx.tensors import TensorReader, graph_dtype, stored_dtype
from xgraph.onnx.translator import Failed, Scope, Translator, opsets_of
from xgraph.onnx.wire import parse_model
from xgraph.rewrite.simplify import simplify
from xgraph.value import Value

#: What exporters write for a size that they have no name for. These do not tie sizes together.
_NO_NAME = ("", "?", "None", "-1")


class UnsupportedModel(Error):
    """Lists everything in a model that cannot be imported."""

    #: Inputs whose contents decide the structure of the graph.
    structural_inputs: frozenset[str] = frozenset()


def read(data: memoryview, path: Path | None) -> Graph:
    """The graph of a serialized model. Its constants are views of `data`, which must not change."""
    return convert(parse_model(data), TensorReader(data, path), {})


def convert(model: onnx.ModelProto, tensors: TensorReader, fixed: Mapping[str, Array]) -> Graph:
    """The graph of a model, with the inputs in `fixed` as constants."""
    if not model.graph.output:
        raise Error("the ONNX model has no outputs; is it cut short?")
    if not model.opset_import:
        raise Error("the ONNX model names no opset; is it cut short?")
    builder, translator = Builder(), Translator(model, tensors)
    names: dict[str, Operand | Failed] = {name: lift(array) for name, array in fixed.items()}
    taken = {dim.dim_param for x in model.graph.input for dim in x.type.tensor_type.shape.dim}
    for declared in required_inputs(model.graph):
        if declared.name not in fixed:
            try:
                dtype = graph_dtype(stored_dtype(_tensor_type(declared).elem_type))
                names[declared.name] = builder.input(declared.name, _shape(declared, taken), dtype)
            except Error as error:
                names[declared.name] = translator.refuse(f"input: {error}", declared.name)
    inputs = dict(names)

    results = translator.translate(
        model.graph, Scope(ChainMap(names), opsets_of(model.opset_import))
    )
    complete = not any(isinstance(x, Failed) for x in (*inputs.values(), *results))
    for declared, result in zip(model.graph.output, results, strict=True):
        try:
            if not isinstance(result, Failed):
                builder.output(declared.name, coded(result))
        except Error as error:
            translator.refuse(f"output: {error}", declared.name)
            complete = False
    if not complete:
        raise _refusal(translator, inputs)
    return simplify(builder.build())


def required_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs without an initializer. Those that have one are imported as constants."""
    initialized = {tensor.name for tensor in graph.initializer}
    return [declared for declared in graph.input if declared.name not in initialized]


def _tensor_type(declared: onnx.ValueInfoProto) -> onnx.TypeProto.Tensor:
    if not declared.type.HasField("tensor_type"):
        raise Error("only tensors are supported, not sequences, maps or optionals")
    if not declared.type.tensor_type.HasField("shape"):
        raise Error("its rank is not declared")
    return declared.type.tensor_type


def _shape(declared: onnx.ValueInfoProto, taken: set[str]) -> list[int | str]:
    shape: list[int | str] = []
    for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        elif dim.dim_param not in _NO_NAME:
            shape.append(dim.dim_param)
        else:
            names = (f"{declared.name}_{axis}{'_' * n}" for n in itertools.count())
            shape.append(name := next(name for name in names if name not in taken))
            taken.add(name)
    return shape


def _refusal(translator: Translator, inputs: Mapping[str, Operand | Failed]) -> UnsupportedModel:
    lines = ["cannot import this ONNX model:"]
    for problem, places in translator.problems.items():
        others = f" and {len(places) - 1} more" if len(places) > 1 else ""
        lines.append(f"- {problem} (at {places[0]!r:.80}{others})")
    sources = set(in_order([], translator.needed))
    structural = [name for name, x in inputs.items() if isinstance(x, Value) and x in sources]
    if structural:
        lines.append(
            f"What must be known depends on the inputs {', '.join(map(repr, structural))}."
        )
    error = UnsupportedModel("\n".join(lines))
    error.structural_inputs = frozenset(structural)
    return error
