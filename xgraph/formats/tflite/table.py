"""The table of rules, and what a rule may ask about the operator that it translates."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from xgraph.compiler.rewrite.computed_sizes import shape_in
from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.formats.foreign import entry, finished, relabelled, require
from xgraph.formats.narrow_floats import as_stored, widened
from xgraph.formats.tflite.tensors import Tensors
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.node import Ints
from xgraph.ir.quant import Quant
from xgraph.ops.control import found_count, found_offset
from xgraph.value import Value

ACTIVATIONS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0, math.inf),
    "RELU_N1_TO_1": (-1, 1),
    "RELU6": (0, 6),
}


def options_of(operator: fb.Table, name: str) -> Any:
    """The operator's options, or the defaults. `name` is that of their table, without "Options"."""
    kind, table = operator.options or (None, None)
    defaults = fb.load_schema("tflite").types[f"{name}Options"].defaults
    return table if kind == f"{name}Options" else fb.Table(**defaults)


class Call:
    """One operator of a model. `call[i]` is its input i, with narrow floats as float32."""

    def __init__(self, tensors: Tensors, operator: fb.Table, options: str | None) -> None:
        self.tensors, self.inputs, self.outputs = tensors, operator.inputs, operator.outputs
        self.operator = operator
        self.dtype = tensors.dtype(entry(self.outputs, 0, "output"))
        self.options: Any = options_of(operator, options) if options else fb.Table()

    def __getitem__(self, position: int) -> Value:
        return widened(self.declared(position))

    def declared(self, position: int) -> Value:
        """An input in the dtype that the model gives it."""
        return self.tensors[entry(self.inputs, position, "input")]

    def stored(self, position: int) -> Value:
        """An input that stays narrow if it is a constant."""
        return as_stored(self[position])

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] != -1

    def optional(self, position: int) -> Value | None:
        return self[position] if self.has(position) else None

    def operands(self) -> list[Value]:
        return [self[0], *(self[position] for position in range(1, len(self.inputs)))]

    def quant(self, x: Value) -> Quant | None:
        """The result's parameters, for an op on `x`."""
        return self.tensors.quant(self.outputs[0]) if x.quant else None

    def sizes(self, position: int, find: Callable[[Value], Dim] = found_count) -> Shape:
        """`find` makes a size of each element that only a run computes."""
        if (sizes := shape_in(self[position], find)) is None:
            raise Error(f"input {position} must be a few integers")
        return sizes

    def offsets(self, position: int) -> Shape:
        """Sizes that may be negative."""
        return self.sizes(position, found_offset)

    def ints(self, position: int) -> Ints:
        sizes = self.sizes(position)
        require(dims.is_static(sizes), f"input {position} must be known before the model runs")
        return tuple(map(int, sizes))

    def number(self, position: int) -> int:
        numbers = self.ints(position)
        require(len(numbers) == 1, f"input {position} must be one number, not {len(numbers)}")
        return numbers[0]


Translation: TypeAlias = Callable[[Call], Value | Sequence[Value]]


class Rule(NamedTuple):
    translate: Translation
    #: The name of the operator's table of options, without "Options".
    options: str | None = None

    def run(self, tensors: Tensors, operator: fb.Table) -> None:
        """Translates, then gives each result its declared type and any fused activation."""
        call = Call(tensors, operator, self.options)
        activation = getattr(call.options, "activation", "NONE")
        require(activation in ACTIVATIONS, f"the fused activation {activation} is not supported")
        result = self.translate(call)
        results = [result] if isinstance(result, Value) else result
        require(len(results) == len(call.outputs), f"there must be {len(results)} outputs")
        read = {index: tensors.known[index] for index in call.inputs if index in tensors.known}
        doubles = [value for index, value in read.items() if tensors.is_float64(index)]
        for index, value in zip(call.outputs, results, strict=True):
            quant, dtype = tensors.quant(index), tensors.dtype(index)
            require(
                dtype != dtypes.INT32
                or value.real_dtype not in dtypes.FLOATS
                or not tensors.parameters(index),
                "a quantized result must have 8 bits",
            )
            # An operator that only moves elements copies their bytes, whatever its result declares.
            value = relabelled(value, quant) if value.quant and quant else value
            value = finished(value, dtype, quant, *ACTIVATIONS[activation])
            is_double = tensors.is_float64(index)
            tensors.known[index] = tensors.float64.result(
                value, [*read.values()], doubles, is_double
            )


#: By the name of the builtin operator, or by `CUSTOM 'name'`.
RULES: dict[str, Rule] = {}


def rule(name: str, options: str | None = None) -> Callable[[Translation], Translation]:
    def register(translate: Translation) -> Translation:
        RULES[name] = Rule(translate, options)
        return translate

    return register
