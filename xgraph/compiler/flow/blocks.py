"""Makes a graph of each block."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import attrs

from xgraph.compiler.flow.schedule import names_of
from xgraph.compiler.flow.statements import Call, Output, Slot
from xgraph.errors import Error
from xgraph.graph import Graph, Port, missing_values
from xgraph.ir import dims
from xgraph.ir.attributes import exact_key, settings
from xgraph.ir.in_place import APPEND, DONATED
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
                shown = ", ".join(f"{x!r} = {named[x]}" for x in given_sizes(whole) if x in used)
                return node_error(node, shown and f" with {shown}", error, named)
        return Error(f"the graph does not take the sizes {list(sizes)} that the run has found")


def given_sizes(graph: Graph) -> list[str]:
    """The sizes that a run starts with. An input shows a state's capacity, but not its length."""
    lengths = names_of((), (node for node in graph.nodes if node.op is APPEND))
    return [*graph.dynamic_dims, *sorted(lengths.difference(graph.dynamic_dims))]


def overwritten_inputs(call: Call) -> dict[int, Value]:
    """For each output that only scatters or appends to an input, that input. They can be one
    buffer, and a donated state and its update already are.
    """
    overwritten: dict[int, Value] = {}
    outputs = sorted(enumerate(call.outputs), key=lambda item: isinstance(item[1][1], Slot))
    for position, (value, target) in outputs:
        is_written = False
        while value in call.nodes and value.op in (SCATTER, APPEND, RESHAPE):
            is_written, value = is_written or value.op is not RESHAPE, value.inputs[0]
        is_free = value in call.inputs and not any(value is x for x in overwritten.values())
        is_update = value.op is DONATED and target == Output(value.attrs["output"])
        if is_written and is_free and (is_update or isinstance(target, Slot)):
            overwritten[position] = value
    return overwritten


def make_block(
    whole: Graph,
    given: Sequence[str],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    overwritten: Mapping[int, Value],
) -> Block:
    nodes = missing_values(outputs, {*inputs}, lambda value: value.inputs)
    # Such a block would be a flow that calls itself.
    assert not any(node.op in CONTROL_OPS for node in nodes)
    used = names_of([*inputs, *nodes], nodes)
    found = sorted(used & whole.found_sizes.keys(), key=lambda name: (len(name), name))
    sizes = {name: name for name in given if name in used}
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
            appends = model.op is APPEND
            buffer = Value.apply(
                DONATED, source, output=positions[value], is_overwritten=not appends
            )
            made[value] = buffer if appends else buffer.reshape(tuple(map(size_of, value.dims)))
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
