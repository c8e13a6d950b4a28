"""A graph that `torch.compile` has captured, whose inputs include its weights and its sizes."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from xgraph.builder import Builder
from xgraph.compiler.rewrite.simplify import simplify
from xgraph.formats.foreign import require
from xgraph.formats.narrow_floats import moved
from xgraph.formats.pytorch.sizes import Sizes, expression_of
from xgraph.formats.pytorch.tensors import array_of, dtype_of, memory_order, tensor_of
from xgraph.formats.pytorch.translator import Translator, is_float64
from xgraph.graph import Graph
from xgraph.ir.dtypes import Array
from xgraph.ir.node import Ints
from xgraph.ops.shape import inverse
from xgraph.value import Value

_HEADING = "xgraph cannot compile this PyTorch graph"


class Captured:
    """Tensors cross in memory order, so inputs need no copy and outputs have eager's strides."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self._module = module
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._examples = [node.meta.get("val") for node in self._inputs]
        self._orders = list(map(_order_of, self._examples))
        self._results = [
            node.meta.get("val") if isinstance(node, torch.fx.Node) else node
            for node in module.graph.output_node().args[0]
        ]
        self._converters = list(map(_converter, self._results))

    def fed(self, constant: Container[int]) -> list[int]:
        """The positions of the graph's inputs: integers that are no tensor's size, then tensors."""
        examples = {i: x for i, x in enumerate(self._examples) if i not in constant}
        tensors = [i for i, x in examples.items() if isinstance(x, torch.Tensor)]
        sizes = {expression_of(size) for i in tensors for size in examples[i].shape}
        numbers = {expression_of(x): i for i, x in examples.items() if isinstance(x, torch.SymInt)}
        return [i for n, i in numbers.items() if n.is_Symbol and n not in sizes] + tensors

    def graph(self, constants: Mapping[int, Array]) -> Graph:
        """It uses the arrays, which are those of the inputs at these positions, without a copy."""
        builder, translator = Builder(), Translator()
        values = {position: translator.adopted(array) for position, array in constants.items()}
        fed = self.fed(constants)
        # A tensor's size may be any function of those of later ones.
        for size in (n for i in fed for n in getattr(self._examples[i], "shape", ())):
            if expression_of(size).is_Symbol:
                translator.sizes.declare(size, str(size))
        for position in fed:
            with translator.refusals.of("input", self._inputs[position].name):
                values[position] = self._input(builder, translator.sizes, position)
        translator.refusals.check(_HEADING)
        inputs = [
            translator.sizes.number(x) if isinstance(x, torch.SymInt) else values.get(position, x)
            for position, x in enumerate(self._examples)
        ]
        results = translator.run(self._module, inputs)
        for position, (result, example) in enumerate(zip(results, self._results, strict=True)):
            with translator.refusals.of("output", f"output {position}"):
                require(not is_float64(example), "tensors of type float64 are not supported")
                if example is not None and not translator.refusals:
                    builder.output(f"output{position}", _transposed(result, _order_of(example)))
        translator.refusals.check(_HEADING)
        return simplify(builder.build())

    def _input(self, builder: Builder, sizes: Sizes, position: int) -> Value:
        name, example = self._inputs[position].name, self._examples[position]
        if isinstance(example, torch.SymInt):
            carrier = builder.input(name, (0, f"{name}_above", f"{name}_below"), np.bool_)
            sizes.symbols[expression_of(example)] = carrier.dims[1] - carrier.dims[2]
            return carrier
        # Dynamo passes Python's floats as scalars of that type.
        require(
            not (is_float64(example) and example.ndim), "tensors of type float64 are not supported"
        )
        order = self._orders[position]
        shape = [
            sizes.declare(example.shape[axis], f"{name}_dim{axis}")
            for axis in order or range(example.ndim)
        ]
        return _transposed(builder.input(name, shape, dtype_of(example)), order and inverse(order))

    def run(self, session: Callable[..., Any], fed: Sequence[int], inputs: list[Any]) -> list[Any]:
        results = session(*[_as_fed(inputs[position], self._orders[position]) for position in fed])
        arrays = iter(results if isinstance(results, tuple) else [results])
        return [convert and convert(next(arrays)) for convert in self._converters]


def _order_of(example: Any) -> Ints | None:
    """None unless it is a tensor whose axes lie in another order."""
    order = memory_order(example) if isinstance(example, torch.Tensor) else ()
    return None if list(order) == sorted(order) else order


def _transposed(x: Value, axes: Ints | None) -> Value:
    return x if axes is None else moved(x, lambda x: x.transpose(axes))


def _as_fed(given: Any, order: Ints | None) -> Array:
    if not isinstance(given, torch.Tensor):
        # An empty array carries an integer in its shape, so that it can be a size.
        return np.empty((0, max(given, 0), max(-given, 0)), np.bool_)
    array = array_of(given.float() if is_float64(given) else given)
    return array if order is None else array.transpose(order)


def _converter(example: Any) -> Callable[[Array], Any] | None:
    if example is None:
        return None
    if not isinstance(example, torch.Tensor):
        kind = bool if isinstance(example, bool | torch.SymBool) else lambda number: number
        return lambda array: kind(array.item())
    if (order := _order_of(example)) is None:
        return tensor_of
    return lambda array: tensor_of(array.transpose(inverse(order)))
