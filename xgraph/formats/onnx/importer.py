"""Turns an ONNX model into a graph."""

from __future__ import annotations

import contextlib
import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import onnx

from xgraph.builder import Builder
from xgraph.compiler.rewrite.caches import narrow_caches
from xgraph.compiler.rewrite.simplify import simplify
from xgraph.compiler.specialize import specialize
from xgraph.errors import Error
from xgraph.formats.collector import collector_paused
from xgraph.formats.empty_extremes import allow_empty_extremes
from xgraph.formats.onnx.branch_inputs import untie_branch_inputs
from xgraph.formats.onnx.operands import Operand, labelled, lift
from xgraph.formats.onnx.probing import Failed
from xgraph.formats.onnx.tensors import TensorReader, graph_dtype, stored_dtype
from xgraph.formats.onnx.translator import Scope, Translator, opsets_of
from xgraph.formats.onnx.wire import parse_model
from xgraph.formats.storage import read_file, user_path
from xgraph.graph import Graph, in_order
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOATS, Array, DType
from xgraph.ir.node import check_limits
from xgraph.value import Value

#: What exporters write for a size that they have no name for. These do not tie sizes together.
_NO_NAME = ("", "?", "None", "-1")
_FLOAT_TYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in FLOATS
}
#: Given to every dynamic size, to learn whether fixing sizes would help a refused model.
_TRIAL_SIZE = 32

Shapes: TypeAlias = Mapping[str, Sequence[int | str]]


class UnsupportedModel(Error):
    """Lists everything in a model that cannot be imported."""

    #: Inputs whose contents decide the structure of the graph.
    structural_inputs: frozenset[str] = frozenset()
    #: The dynamic dimensions, and the operators that may have been refused because of them.
    dynamic: tuple[str, ...] = ()
    suspects: frozenset[str] = frozenset()


def load(
    path: str | os.PathLike[str],
    *,
    sizes: Mapping[str, int] | None = None,
    shapes: Shapes | None = None,
) -> Graph:
    """`xg.load` for an ONNX file, with a size for some of its dynamic dimensions.

    `shapes` replaces the declared shapes of some inputs, as to untie sizes that share a name.
    """
    file = user_path(path)
    return read(read_file(file), file, sizes, shapes)


def read(
    data: memoryview,
    path: Path | None,
    sizes: Mapping[str, int] | None = None,
    shapes: Shapes | None = None,
) -> Graph:
    """The graph of a serialized model. Its constants are views of `data`, which must not change."""
    model = parse_model(data)
    untie_branch_inputs(model.graph, required_inputs(model.graph), sizes or {})
    _redeclare(model.graph, shapes or {})
    return convert(model, TensorReader(data, path), {}, sizes or {})


def read_model(model: onnx.ModelProto) -> Graph:
    return convert(model, TensorReader(memoryview(b""), None), {}, {})


def _redeclare(graph: onnx.GraphProto, shapes: Shapes) -> None:
    inputs = {declared.name: declared for declared in required_inputs(graph)}
    for name, given in shapes.items():
        if name not in inputs:
            raise Error(f"the inputs are {list(inputs)}; there is no {name!r}")
        shape, tensor = dims.as_shape(given), inputs[name].type.tensor_type
        check_limits(shape)
        if tensor.HasField("shape") and len(shape) != len(tensor.shape.dim):
            raise Error(f"input {name!r} has rank {len(tensor.shape.dim)}, not {len(shape)}")
        spelled = [dim if isinstance(dim, int) else str(dim) for dim in shape]
        inputs[name].type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, spelled))


@collector_paused()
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
    try:
        return _translate(model, tensors, fixed, sizes, nonempty=False)
    except UnsupportedModel as error:
        if not (error.dynamic and error.suspects):
            raise
    try:
        # A slice such as x[-1:] has one element unless x is empty, and a branch or a rank may
        # depend on that. Such a graph raises an error when it runs on an empty x.
        return _translate(model, tensors, fixed, sizes, nonempty=True)
    except UnsupportedModel as error:
        # What follows a squeeze may need the lower rank, as Silero's LSTM does.
        with contextlib.suppress(UnsupportedModel):
            return _translate(model, tensors, fixed, sizes, nonempty=True, squeezes=True)
        trial = {**sizes, **dict.fromkeys(error.dynamic, _TRIAL_SIZE)}
        if error.suspects - _suspects(model, tensors, fixed, trial):
            hint = (
                f"Some of these need a size at import. Fix those among {list(error.dynamic)} with"
                " xgraph.onnx.load(path, sizes={...})."
            )
            error.args = (f"{error}\n{hint}",)
        raise


def _suspects(
    model: onnx.ModelProto, tensors: TensorReader, fixed: Mapping[str, Array], sizes: dict[str, int]
) -> frozenset[str]:
    """The operators that are still refused with these sizes."""
    with contextlib.suppress(Error):
        try:
            _translate(model, tensors, fixed, sizes, nonempty=False)
        except UnsupportedModel as error:
            return error.suspects
    return frozenset()


def _translate(
    model: onnx.ModelProto,
    tensors: TensorReader,
    fixed: Mapping[str, Array],
    sizes: Mapping[str, int],
    nonempty: bool,
    squeezes: bool = False,
) -> Graph:
    builder, translator = Builder(), Translator(model, tensors, nonempty, squeezes)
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
    outputs: set[str] = set()
    reserved = {declared.name for declared in model.graph.output}
    for declared, result in zip(model.graph.output, results, strict=True):
        name = _unused(declared.name, reserved) if declared.name in outputs else declared.name
        outputs.add(name)
        try:
            if not isinstance(result, Failed):
                builder.output(name, _as_declared(labelled(result), declared))
            elif declared.type.tensor_type.elem_type:
                graph_dtype(stored_dtype(declared.type.tensor_type.elem_type))
        except Error as error:
            translator.refuse("output", declared.name, error)
            complete = False
    if not complete:
        raise _refusal(translator, inputs, sorted(dynamic - sizes.keys()))
    graph = builder.build()
    if translator.fixed_sizes:
        free = {name: dims.named(name) for name in graph.dynamic_dims}
        graph = specialize(graph, free | translator.fixed_sizes)
    return allow_empty_extremes(
        narrow_caches(simplify(graph, translator.scalar_dtypes, translator.names))
    )


def _as_declared(result: Value, declared: onnx.ValueInfoProto) -> Value:
    """Rules compute in float32, so a narrower output is rounded here, once."""
    dtype = _FLOAT_TYPES.get(declared.type.tensor_type.elem_type)
    return result.astype(dtype) if dtype is not None and result.dtype in FLOATS else result


def _unused(name: str, taken: set[str]) -> str:
    """The name, with underscores after it until it is new. It is then taken."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name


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
            shape.append(_unused(f"{declared.name}_{axis}", taken))
    return shape


def _refusal(
    translator: Translator, inputs: Mapping[str, Operand | Failed], dynamic: list[str]
) -> UnsupportedModel:
    lines = ["cannot import this ONNX model:", *translator.refusals.lines()]

    def inputs_behind(values: list[Value]) -> list[str]:
        sources = set(in_order([], values))
        return [name for name, x in inputs.items() if isinstance(x, Value) and x in sources]

    if structural := inputs_behind(translator.needed):
        lines.append(
            f"What must be known depends on the inputs {', '.join(map(repr, structural))}."
        )
    error = UnsupportedModel("\n".join(lines))
    error.structural_inputs = frozenset(structural or inputs_behind(translator.found))
    error.dynamic = tuple(dynamic)
    error.suspects = frozenset(translator.refusals.kinds())
    return error
