"""Makes a graph of each block."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import attrs

from xgraph.compiler.flow.schedule import names_of
from xgraph.compiler.flow.statements import Call, Slot
from xgraph.errors import Error
from xgraph.graph import Graph, Port, missing_values
from xgraph.ir import dims
from xgraph.ir.attributes import exact_key, settings
from xgraph.ir.in_place import DONATED
from xgraph.ir.node import ANY_BUILDER, INPUT, resized
from xgraph.ops.control import CONTROL_OPS, MOST_FOUND_SIZES
from xgraph.ops.indexing import ARANGE
from xgraph.ops.scatter import SCATTER
from xgraph.ops.shape import CONCATENATE, RESHAPE
from xgraph.value import Value

#: Constants of up to this many elements are compared by content.
_COMPARED = 16


class Block(NamedTuple):
    """A graph whose inputs' shapes may be any arithmetic over its sizes."""

    graph: Graph
    #: Its name for each of its sizes. Blocks that differ only in theirs can then share programs.
    sizes: dict[str, str]
    #: The nodes of the whole graph that its own stand for.
    origins: dict[Value, Value]
    #: Whether it only joins tensors of many found sizes. One program then serves empty ones too.
    keeps_empty: bool

    def structure(self) -> Hashable:
        """Equal for blocks that compile alike."""
        positions = {value: position for position, value in enumerate(self.graph.values)}

        def identity(value: Value) -> Hashable:
            if value.data is not None:
                return value.data.tobytes() if value.data.size <= _COMPARED else id(value.data)
            attributes = (exact_key(kind, setting) for _, kind, setting in settings(value))
            return value.op, *attributes, *map(positions.get, value.inputs)

        nodes = tuple((identity(x), x.dims, x.dtype, x.quant) for x in positions)
        return nodes, tuple(map(positions.get, self.graph.results)), tuple(self.sizes.values())

    def size_error(
        self, sizes: Sequence[int], whole: Graph, node_error: Callable[..., Error]
    ) -> Error:
        """Why it does not take these sizes. `node_error` takes a node of the whole graph."""
        named = dict(zip(self.sizes, sizes, strict=True))
        size_of = dims.evaluator(named)
        for node in self.origins.values():
            try:
                if node.data is None:
                    operands = (
                        attrs.evolve(x, dims=tuple(map(size_of, x.dims))) for x in node.inputs
                    )
                    node.with_inputs(*operands, **resized(node.attrs, size_of))
            except Error as error:
                # Users have no names for found sizes, and the error shows the operands' shapes.
                used = names_of([node, *node.inputs], [node])
                shown = ", ".join(f"{x!r} = {named[x]}" for x in whole.dynamic_dims if x in used)
                return node_error(node, shown and f" with {shown}", error, named)
        return Error(f"the graph does not take the sizes {list(sizes)} that the run has found")


def overwritten_inputs(call: Call) -> dict[int, Value]:
    """For each output that only scatters into an input, that input. They can be one buffer."""
    overwritten: dict[int, Value] = {}
    for position, (value, target) in enumerate(call.outputs):
        is_scattered = False
        while value in call.nodes and (value.op is SCATTER or value.op is RESHAPE):
            is_scattered, value = is_scattered or value.op is SCATTER, value.inputs[0]
        is_free = value in call.inputs and not any(value is x for x in overwritten.values())
        if is_scattered and is_free and isinstance(target, Slot):
            overwritten[position] = value
    return overwritten


def make_block(
    whole: Graph,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    overwritten: Mapping[int, Value],
) -> Block:
    nodes = missing_values(outputs, {*inputs}, lambda value: value.inputs)
    # Such a block would be a flow that calls itself.
    assert not any(node.op in CONTROL_OPS for node in nodes)
    used = names_of([*inputs, *nodes], nodes)
    found = sorted(used & whole.found_sizes.keys(), key=lambda name: (len(name), name))
    sizes = {name: name for name in whole.dynamic_dims if name in used}
    sizes |= zip(found, whole.found_sizes, strict=False)
    size_of = dims.evaluator({old: dims.named(new) for old, new in sizes.items()})

    positions = {value: position for position, value in overwritten.items()}
    made: dict[Value, Value] = {}
    sources = []
    for value in inputs:
        model = outputs[positions[value]] if value in positions else value
        shape = tuple(map(size_of, model.dims))
        source = attrs.evolve(value, op=INPUT, inputs=(), attrs={}, dims=shape, owner=ANY_BUILDER)
        sources.append(made.setdefault(value, source))
        if value in positions:
            buffer = Value.apply(DONATED, source, output=positions[value], is_overwritten=True)
            made[value] = buffer.reshape(tuple(map(size_of, value.dims)))
    for node in nodes:
        made[node] = node
        if node.data is None:
            made[node] = attrs.evolve(
                node,
                inputs=tuple(made[operand] for operand in node.inputs),
                attrs=resized(node.attrs, size_of),
                dims=tuple(map(size_of, node.dims)),
                owner=node.owner and ANY_BUILDER,
            )
    ins, outs = (
        tuple(Port(str(i), value, i) for i, value in enumerate(ports))
        for ports in (sources, [made[value] for value in outputs])
    )
    only_joins = all(
        node.op in (ARANGE, CONCATENATE, RESHAPE) for node in nodes if node.data is None
    )
    keeps_empty = only_joins and len(found) > MOST_FOUND_SIZES
    return Block(Graph.unchecked(ins, outs), sizes, {made[x]: x for x in nodes}, keeps_empty)
