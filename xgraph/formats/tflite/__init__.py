"""Reads TFLite models."""

from __future__ import annotations

import contextlib
from pathlib import Path

from xgraph.builder import Builder
from xgraph.compiler.rewrite.simplify import simplify
from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.formats.foreign import Refusals, entry, require
from xgraph.formats.tflite import arithmetic, layers, recurrent, shapes
from xgraph.formats.tflite.table import RULES
from xgraph.formats.tflite.tensors import Tensors
from xgraph.graph import Graph

__all__ = ["RULES", "arithmetic", "layers", "read", "recurrent", "shapes"]


def read(data: memoryview, path: Path | None = None) -> Graph:
    """The model's main subgraph.

    The sizes that its signature leaves open are dynamic, unless an operator needs them fixed.
    """
    model = fb.read(fb.load_schema("tflite"), data)
    require(model.version == 3, f"the model's schema version must be 3, not {model.version}")
    main = entry(model.subgraphs, 0, "subgraph")
    if any(-1 in entry(main.tensors, index, "tensor").shape_signature for index in main.inputs):
        with contextlib.suppress(Error):
            return simplify(_graph(data, model, dynamic=True))
    return simplify(_graph(data, model, dynamic=False))


def _operator_name(code: fb.Table) -> str:
    known = fb.load_schema("tflite").types["BuiltinOperator"]
    number = max(
        known.numbers.get(code.builtin_code, code.builtin_code), code.deprecated_builtin_code
    )
    name = known.names.get(number, f"operator {number}")
    return f"CUSTOM {code.custom_code!r}" if name == "CUSTOM" else name


def _names(tensors: Tensors, indices: tuple[int, ...], kind: str) -> list[str]:
    """The tensors' own names or, if any is missing or repeated, their positions."""
    names = [tensors.table(index).name for index in indices]
    usable = all(names) and len(set(names)) == len(names)
    return names if usable else [f"{kind}{position}" for position in range(len(indices))]


def _graph(data: memoryview, model: fb.Table, dynamic: bool) -> Graph:
    builder, refusals, main = Builder(), Refusals(), model.subgraphs[0]
    tensors = Tensors(data, model, refusals)
    for name, index in zip(_names(tensors, main.inputs, "input"), main.inputs, strict=True):
        tensor = tensors.table(index)
        shape = list(tensor.shape)
        for axis, size in enumerate(tensor.shape_signature[: len(shape)] if dynamic else ()):
            if size == -1:
                shape[axis] = "batch" if (axis, len(main.inputs)) == (0, 1) else f"{name}_dim{axis}"
        with refusals.of("input", repr(name)):
            dtype, quant = tensors.dtype(index), tensors.quant(index)
            tensors.known[index] = builder.input(name, shape, dtype, quant=quant)
    for position, operator in enumerate(main.operators):
        name = _operator_name(entry(model.operator_codes, operator.opcode_index, "operator code"))
        with refusals.of(name, f"operator {position}"):
            require(name in RULES, "this operator is not supported")
            RULES[name].run(tensors, operator)
    refusals.check("cannot import this TFLite model")
    for name, index in zip(_names(tensors, main.outputs, "output"), main.outputs, strict=True):
        builder.output(name, tensors[index])
    return builder.build()
