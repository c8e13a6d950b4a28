"""The table of rules, and what a rule may ask about the operator that it translates."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from xgraph.compiler.rewrite.sizes import sizes_in
from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.formats.foreign import clamped, conformed, entry, relabelled, require
from xgraph.formats.tflite.tensors import Tensors
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import Array
from xgraph.ir.node import Ints
from xgraph.ir.quant import Quant
from xgraph.ops.method import integer
from xgraph.value import Value

ACTIVATIONS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0, math.inf),
    "RELU_N1_TO_1": (-1, 1),
    "RELU6": (0, 6),
}


class Call:
    """One operator of a model. `call[i]` is its input i."""

    def __init__(self, tensors: Tensors, operator: fb.Table, options: str | None) -> None:
        self.tensors, self.inputs, self.outputs = tensors, operator.inputs, operator.outputs
        self.dtype = tensors.dtype(entry(self.outputs, 0, "output"))
        self.options: Any = fb.Table()
        if options:
            kind, table = operator.options or (None, None)
            defaults = fb.load_schema("tflite").types[f"{options}Options"].defaults
            self.options = table if kind == f"{options}Options" else fb.Table(**defaults)

    def __getitem__(self, position: int) -> Value:
        return self.tensors[entry(self.inputs, position, "input")]

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] != -1

    def optional(self, position: int) -> Value | None:
        return self[position] if self.has(position) else None

    def operands(self) -> list[Value]:
        return [self[0], *(self[position] for position in range(1, len(self.inputs)))]

    def quant(self, x: Value) -> Quant | None:
        """The result's parameters, for an op on `x`."""
        return self.tensors.quant(self.outputs[0]) if x.quant else None

    def array(self, position: int) -> Array:
        """An input that holds sizes, which may be dynamic dimensions."""
        value = self[position]
        sizes = sizes_in(value) if value.dtype in dtypes.INTEGERS else None
        if sizes is None:
            raise Error(f"input {position} must be a few integers that only shapes decide")
        return sizes

    def sizes(self, position: int) -> Shape:
        return dims.as_shape(self.array(position).flat)

    def ints(self, position: int) -> Ints:
        return tuple(integer(size, f"input {position}") for size in self.sizes(position))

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
        for index, value in zip(call.outputs, results, strict=True):
            quant = tensors.quant(index)
            # An operator that only moves elements copies their bytes, whatever its result declares.
            value = relabelled(value, quant) if value.quant and quant else value
            value = conformed(value, tensors.dtype(index), quant)
            tensors.known[index] = clamped(value, *ACTIVATIONS[activation])


#: By the name of the builtin operator.
RULES: dict[str, Rule] = {}


def rule(name: str, options: str | None = None) -> Callable[[Translation], Translation]:
    def register(translate: Translation) -> Translation:
        RULES[name] = Rule(translate, options)
        return translate

    return register
