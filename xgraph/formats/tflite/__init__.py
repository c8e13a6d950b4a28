"""Reads TFLite models."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from xgraph.builder import Builder
from xgraph.compiler.rewrite.simplify import simplify
from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.formats.foreign import Refusals, entry, require
from xgraph.formats.ordering import dependency_order
from xgraph.formats.storage import read_file, user_path
from xgraph.formats.tflite import arithmetic, layers, mediapipe, recurrent, selection, shapes
from xgraph.formats.tflite.control import control_rules
from xgraph.formats.tflite.resources import EFFECTS, Resources
from xgraph.formats.tflite.table import RULES
from xgraph.formats.tflite.tensors import Tensors
from xgraph.formats.variables import Variables
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.origin import inheriting
from xgraph.ops.method import DimLike
from xgraph.value import Value

__all__ = [
    "EFFECTS",
    "RULES",
    "arithmetic",
    "layers",
    "load",
    "mediapipe",
    "read",
    "recurrent",
    "selection",
    "shapes",
]

#: The operators that run other subgraphs. If one is refused, the error covers those too.
_CALLERS = "CALL", "IF", "WHILE", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE"

#: The body of a loop is translated more than once, so time doubles with each level.
_MOST_NESTING = 8


def load(
    path: str | os.PathLike[str],
    *,
    sizes: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[DimLike]] | None = None,
    state: bool = False,
) -> Graph:
    """`xg.load` for a TFLite file, with a size for some of its dynamic dimensions, or with new
    shapes for some of its inputs. A string in a shape names a dynamic dimension. With `state`,
    an LSTM goes on from where its last run ended.
    """
    return read(read_file(user_path(path)), None, sizes, shapes, state)


def read(
    data: memoryview,
    path: Path | None = None,
    sizes: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[DimLike]] | None = None,
    state: bool = False,
) -> Graph:
    """The model's main subgraph.

    The sizes that its signature leaves open are dynamic, unless an operator needs them fixed.
    """
    model = fb.read(fb.load_schema("tflite"), data, strict=True)
    require(model.version == 3, f"the model's schema version must be 3, not {model.version}")
    main = entry(model.subgraphs, 0, "subgraph")
    dynamic, stored = _input_shapes(main, sizes or {}, shapes or {})
    if dynamic != stored:
        with contextlib.suppress(Error):
            return _graph(data, model, dynamic, state)
    return _graph(data, model, stored, state)


def _input_shapes(
    main: fb.Table, sizes: Mapping[str, int], shapes: Mapping[str, Sequence[DimLike]]
) -> tuple[list[Shape], list[Shape]]:
    """The inputs' shapes with the open sizes dynamic, and with those as stored."""
    names = _names(main, main.inputs, "input")
    if unknown := shapes.keys() - set(names):
        raise Error(f"the inputs are {names}; there is no {min(unknown, key=str)!r}")
    dynamic, stored = [], []
    for name, index in zip(names, main.inputs, strict=True):
        tensor = entry(main.tensors, index, "tensor")
        stored.append(dims.as_shape(shapes.get(name, tensor.shape)))
        dynamic.append(list(stored[-1]))
        for axis, size in enumerate(tensor.shape_signature[: len(tensor.shape)]):
            if size == -1 and name not in shapes:
                only_batch = (axis, len(names)) == (0, 1)
                dynamic[-1][axis] = dims.named("batch" if only_batch else f"{name}_dim{axis}")
    named = dims.names_in(*(dim for shape in dynamic for dim in shape))
    if unknown := sizes.keys() - named:
        raise Error(
            f"the dynamic dimensions are {sorted(named)}; there is no {min(unknown, key=str)!r}."
            " To change a fixed size, give the input's whole shape in shapes="
        )

    def sized(shape: Sequence[dims.Dim], other: Sequence[dims.Dim]) -> Shape:
        pairs = zip(map(dims.name_of, shape), other, strict=True)
        return dims.as_shape(sizes.get(name or "", dim) for name, dim in pairs)

    return list(map(sized, dynamic, dynamic)), list(map(sized, dynamic, stored))


def _operator_name(code: fb.Table) -> str:
    known = fb.load_schema("tflite").types["BuiltinOperator"]
    number = max(
        known.numbers.get(code.builtin_code, code.builtin_code), code.deprecated_builtin_code
    )
    name = known.names.get(number, f"operator {number}")
    return f"CUSTOM {code.custom_code!r}" if name == "CUSTOM" else name


def _names(main: fb.Table, indices: tuple[int, ...], kind: str) -> list[str]:
    """The tensors' own names or, if any is missing or repeated, their positions."""
    names = [entry(main.tensors, index, "tensor").name for index in indices]
    usable = all(names) and len(set(names)) == len(names)
    return names if usable else [f"{kind}{position}" for position in range(len(indices))]


def _run_order(main: fb.Table) -> Iterator[int]:
    # A variable may be read before it is written.
    given = {*main.inputs, -1, *(i for i, tensor in enumerate(main.tensors) if tensor.is_variable)}
    writes = [set(operator.outputs) - given for operator in main.operators]
    return dependency_order([operator.inputs for operator in main.operators], writes)


def _operators(model: fb.Table, subgraph: fb.Table) -> list[tuple[str, fb.Table]]:
    return [
        (_operator_name(entry(model.operator_codes, op.opcode_index, "operator code")), op)
        for op in subgraph.operators
    ]


def _graph(data: memoryview, model: fb.Table, input_shapes: Sequence[Shape], state: bool) -> Graph:
    builder, refusals, main = Builder(), Refusals(), model.subgraphs[0]
    names = _names(main, main.inputs, "input")
    variables = Variables(builder, names)
    outputs = _names(main, main.outputs, "output")
    ports = dict(zip((*main.outputs, *main.inputs), (*outputs, *names), strict=True))
    tensors = Tensors(data, model, main, refusals, variables if state else None, ports)
    for name, index, shape in zip(names, main.inputs, input_shapes, strict=True):
        with refusals.of("input", repr(name)):
            dtype, quant = tensors.port_dtype(index), tensors.quant(index)
            tensors.known[index] = builder.input(name, shape, dtype, quant=quant)
            tensors.name(index)

    def run(subgraph: fb.Table, tensors: Tensors, noun: str) -> None:
        operators = _operators(model, subgraph)
        for position in _run_order(subgraph):
            name, operator = operators[position]
            place = f"{noun} {position}"
            with refusals.of(name, place), inheriting(tensors.origin(operator, name, place)):
                if name in EFFECTS:
                    require(len(calling) == 1, "variables in a branch or a loop are not supported")
                    EFFECTS[name](resources, tensors, operator)
                else:
                    require(name in rules, "this operator is not supported")
                    rules[name].run(tensors, operator)
                for index in operator.outputs:
                    tensors.name(index, operator.inputs)

    @functools.cache
    def initialize(index: int) -> None:
        subgraph = entry(model.subgraphs, index, "subgraph")
        require(index and not subgraph.inputs, "an initializer is another subgraph, without inputs")
        run(subgraph, Tensors(data, model, subgraph, refusals, None), "initializer's operator")

    def call(index: int, inputs: Sequence[Value]) -> list[Value]:
        subgraph = entry(model.subgraphs, index, "subgraph")
        require(index not in calling and len(calling) < _MOST_NESTING, "subgraphs nest too deeply")
        require(len(inputs) == len(subgraph.inputs), f"subgraph {index} takes other inputs")
        own = Tensors(data, model, subgraph, refusals, None)
        own.known.update(zip(subgraph.inputs, inputs, strict=True))
        calling.append(index)
        try:
            run(subgraph, own, f"subgraph {index}'s operator")
        finally:
            calling.pop()
        return [own[output] for output in subgraph.outputs]

    calling, rules = [0], RULES | control_rules(call)
    resources = Resources(variables, _operators(model, main), initialize)
    run(main, tensors, "operator")
    if not refusals:
        with refusals.of("variables", "after the run"):
            resources.finish()
            tensors.update_variables()
    for name, index in zip(outputs, main.outputs, strict=True):
        with refusals.of("output", repr(name)):
            tensors.port_dtype(index)
    if any(name in _CALLERS and name not in rules for name, _ in _operators(model, main)):
        for index, subgraph in enumerate(model.subgraphs[1:], 1):
            run(
                subgraph,
                Tensors(data, model, subgraph, refusals, None),
                f"subgraph {index}'s operator",
            )
    refusals.check("cannot import this TFLite model")
    for name, index in zip(outputs, main.outputs, strict=True):
        builder.output(name, tensors[index])
    return simplify(builder.build(), lineage=tensors.names)
