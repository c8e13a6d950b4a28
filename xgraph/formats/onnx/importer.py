"""Turns an ONNX model into a graph."""

from __future__ import annotations

import itertools
import os
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

import onnx

from xgraph.builder import Builder
from xgraph.compiler.rewrite.simplify import simplify
from xgraph.errors import Error
from xgraph.formats.onnx.operands import Operand, labelled, lift
from xgraph.formats.onnx.tensors import TensorReader, graph_dtype, stored_dtype
from xgraph.formats.onnx.translator import Failed, Scope, Translator, opsets_of
from xgraph.formats.onnx.wire import parse_model
from xgraph.formats.storage import read_file
from xgraph.graph import Graph, in_order
from xgraph.ir.dtypes import Array
from xgraph.value import Value

#: What exporters write for a size that they have no name for. These do not tie sizes together.
_NO_NAME = ("", "?", "None", "-1")


class UnsupportedModel(Error):
    """Lists everything in a model that cannot be imported."""

    #: Inputs whose contents decide the structure of the graph.
    structural_inputs: frozenset[str] = frozenset()


def load(path: str | os.PathLike[str], *, sizes: Mapping[str, int]) -> Graph:
    """`xg.load` for an ONNX file, with a size for some of its dynamic dimensions."""
    return read(read_file(Path(path)), Path(path), sizes)


def read(data: memoryview, path: Path | None, sizes: Mapping[str, int] | None = None) -> Graph:
    """The graph of a serialized model. Its constants are views of `data`, which must not change."""
    return convert(parse_model(data), TensorReader(data, path), {}, sizes or {})


def convert(
    model: onnx.ModelProto,
    tensors: TensorReader,
    fixed: Mapping[str, Array],
    sizes: Mapping[str, int],
) -> Graph:
    """The graph of a model, with the inputs in `fixed` as constants and these `sizes`."""
    if not model.graph.output:
        raise Error("the ONNX model has no outputs; is it cut short?")
    if not model.opset_import:
        raise Error("the ONNX model names no opset; is it cut short?")
    builder, translator = Builder(), Translator(model, tensors)
    names: dict[str, Operand | Failed] = {name: lift(array) for name, array in fixed.items()}
    taken = {dim.dim_param for x in model.graph.input for dim in x.type.tensor_type.shape.dim}
    dynamic: set[str] = set()
    for declared in required_inputs(model.graph):
        if declared.name not in fixed:
            try:
                dtype = graph_dtype(stored_dtype(_tensor_type(declared).elem_type))
                shape = _shape(declared, taken)
                dynamic.update(dim for dim in shape if isinstance(dim, str))
                shape = [sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in shape]
                names[declared.name] = builder.input(declared.name, shape, dtype)
            except Error as error:
                names[declared.name] = translator.refuse("input", declared.name, error)
    if unknown := sizes.keys() - dynamic:
        raise Error(f"the dynamic dimensions are {sorted(dynamic)}; there is no {min(unknown)!r}")
    inputs = dict(names)

    results = translator.translate(
        model.graph, Scope(ChainMap(names), opsets_of(model.opset_import))
    )
    complete = not any(isinstance(x, Failed) for x in (*inputs.values(), *results))
    for declared, result in zip(model.graph.output, results, strict=True):
        try:
            if not isinstance(result, Failed):
                builder.output(declared.name, labelled(result))
        except Error as error:
            translator.refuse("output", declared.name, error)
            complete = False
    if not complete:
        raise _refusal(translator, inputs, sorted(dynamic - sizes.keys()))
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


def _refusal(
    translator: Translator, inputs: Mapping[str, Operand | Failed], dynamic: list[str]
) -> UnsupportedModel:
    lines = ["cannot import this ONNX model:", *translator.refusals.lines()]
    sources = set(in_order([], translator.needed))
    structural = [name for name, x in inputs.items() if isinstance(x, Value) and x in sources]
    if structural:
        lines.append(
            f"What must be known depends on the inputs {', '.join(map(repr, structural))}."
        )
    if dynamic:
        lines.append(
            f"If an operator needs any of the sizes {dynamic} fixed, give it to"
            " xgraph.onnx.load(path, sizes={...})."
        )
    error = UnsupportedModel("\n".join(lines))
    error.structural_inputs = frozenset(structural)
    return error
