"""Turns a functional FX graph of ATen operators into values, through the ATen rules."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from xgraph.errors import Error
from xgraph.formats import aten
from xgraph.formats.float64 import Float64Values
from xgraph.formats.foreign import Refusals, require, stand_in
from xgraph.formats.narrow_floats import moved
from xgraph.formats.pytorch import higher_order
from xgraph.formats.pytorch.names import origin_of
from xgraph.formats.pytorch.sizes import SYMBOLIC, Sizes, expression_of
from xgraph.formats.pytorch.tensors import array_of, dtype_of, memory_order
from xgraph.ir import dims
from xgraph.ir.dtypes import Array
from xgraph.ir.origin import inheriting
from xgraph.value import Value

_ATEN = torch.ops.aten


def is_float64(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.dtype == torch.float64


class Translator:
    def __init__(self) -> None:
        self.sizes, self.refusals = Sizes(), Refusals()
        self._float64 = Float64Values()

    def constant(self, tensor: torch.Tensor) -> Value:
        """A snapshot of the tensor."""
        dtype_of(tensor)
        array = array_of(tensor)
        return self.adopted(array.copy()) if is_float64(tensor) else Value.lift(array)

    def adopted(self, array: Array) -> Value:
        """A constant that uses the array itself."""
        is_double = array.dtype == np.float64
        return self._float64.constant(array) if is_double else Value.new_constant(array)

    def run(self, module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
        """The module's outputs. They are void if anything was refused."""
        values = self.values(module, inputs)
        return tree_leaves(torch.fx.map_arg(module.graph.output_node().args, values.__getitem__))

    def values(self, module: GraphModule, inputs: Sequence[Any]) -> dict[Node, Any]:
        """The result of each node that the outputs need."""
        placeholders = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        known = {node: self.sizes.learn(node.meta.get("val"), x) for node, x in placeholders}
        for node in _needed(module.graph):
            if node.op == "get_attr":
                known[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                has_effects = str(node.target) == "with_effects"
                name = node.args[1] if has_effects else node.target
                with self.refusals.of(name, node.name), inheriting(origin_of(node)):
                    known[node] = self._call(node, known)
                if node not in known:
                    known[node] = self._stand_in(node.meta.get("val"))
        return known

    def _attribute(self, held: Any) -> Any:
        def subgraph(*inputs: Any) -> list[Any]:
            with self.sizes.scope():
                return self.run(held, inputs)

        return self.constant(held) if isinstance(held, torch.Tensor) else subgraph

    def _call(self, node: Node, known: dict[Node, Any]) -> Any:
        target, example = node.target, node.meta.get("val")
        args, keywords = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
        if target is operator.getitem:
            require(args[1] < len(args[0]), f"result {args[1]} of {node.args[0]} is not supported")
            return args[0][args[1]]
        if target is _ATEN._local_scalar_dense.default:
            return self.sizes.learn(example, args[0])
        if isinstance(example, (*SYMBOLIC, int, float)):
            return self.sizes.number(example)
        if isinstance(target, torch._ops.HigherOrderOperator) and str(target) in higher_order.RULES:
            results = higher_order.RULES[str(target)](*args)
        else:
            require(isinstance(target, torch._ops.OpOverload), "this operator is not supported")
            results = self._apply(node, _positional(target._schema, args, keywords), known)
        pairs = zip(tree_leaves(example), results, strict=False)
        results = [self.sizes.learn(each, _as_declared(result, each)) for each, result in pairs]
        return results if isinstance(example, tuple | list) else results[0]

    def _apply(self, node: Node, arguments: list[Any], known: dict[Node, Any]) -> list[Any]:
        target, examples = node.target, tree_leaves(node.meta["val"])
        require(
            torch.Tag.nondeterministic_seeded not in target.tags or aten.has_rule(str(target)),
            "random numbers are not supported; if this is dropout, call the module's eval() first",
        )
        if target is _ATEN.as_strided.default:
            arguments = self._in_memory(node, known, *arguments[1:3])
        if target is _ATEN.as_strided_scatter.default:
            base = node.args[0].meta["val"]
            require(
                base.is_contiguous() and not base.storage_offset(), "the input must be contiguous"
            )
        operands = [(known[n], is_float64(n.meta.get("val"))) for n in node.all_input_nodes]
        return aten.call(
            aten.rules_for(str(target)),
            arguments,
            dtype_of(examples[0]),
            self._float64,
            [(x, is_double) for x, is_double in operands if isinstance(x, Value)],
            list(map(is_float64, examples)),
        )

    def _in_memory(self, view: Node, known: dict[Node, Any], shape: Any, strides: Any) -> list[Any]:
        """The arguments of `as_strided`, which counts in the memory of the view's base."""
        base = view
        while _is_view(base):
            base = base.args[0]
        example = base.meta["val"]
        order = memory_order(example)
        require(example.permute(order).is_contiguous(), "the input's memory must have no gaps")
        offset = view.meta["val"].storage_offset() - example.storage_offset()
        stored = moved(known[base], lambda x: x.transpose(order))
        return [stored, shape, strides, self.sizes.number(offset)]

    def _stand_in(self, example: Any) -> Any:
        """Replaces the result of a refused operator, so that later ones can still be checked."""
        if isinstance(example, tuple | list):
            return list(map(self._stand_in, example))
        if not isinstance(example, torch.Tensor):
            return dims.named("unknown")
        for size in example.shape:
            for symbol in expression_of(size).free_symbols:
                self.sizes.symbols.setdefault(symbol, dims.named(str(symbol)))
        try:
            return stand_in(self.sizes.shape(example), dtype_of(example))
        except Error:
            return stand_in((), np.dtype(np.float32))


def _is_view(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return getattr(source.target, "is_view", False)


def _needed(graph: torch.fx.Graph) -> list[Node]:
    """The nodes that the outputs depend on, in order. Assertions are not among them."""
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed]


def _as_declared(result: Value, example: Any) -> Value:
    is_tensor = isinstance(example, torch.Tensor)
    return aten.as_declared(result, dtype_of(example)) if is_tensor else result


def _positional(schema: Any, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    """Every argument in the schema's order, as ExecuTorch's programs hold them."""
    rest = [keywords.get(each.name, each.default_value) for each in schema.arguments[len(args) :]]
    given = zip(schema.arguments, [*args, *rest], strict=True)
    return [
        tuple(item)
        if isinstance(item, list)
        else (item,) * each.N
        if _is_short(each, item)
        else item
        for each, item in given
    ]


def _is_short(parameter: Any, argument: Any) -> bool:
    """Whether one number stands for a list, as it may for `int[2]`."""
    return bool(parameter.N) and isinstance(argument, int)
