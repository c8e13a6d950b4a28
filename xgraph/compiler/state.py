"""Turns state into ports, and decides how each is updated.

By default a run reads a state from one buffer and writes its update to another. A *donated* state
has one buffer, which is both ports. One that is appended to is donated, and has spare capacity;
a scatter may follow the append. One whose update only scatters is donated, without spare capacity.
"""

from __future__ import annotations

from typing import NamedTuple

from xgraph.compiler.flow.schedule import may_be_repeated
from xgraph.compiler.rewrite.engine import use_counts
from xgraph.graph import Graph, Port, StatePort, in_order
from xgraph.ir import dims
from xgraph.ir.in_place import APPEND, DONATED
from xgraph.ops.control import CONTROL_OPS, MOST_FOUND_SIZES
from xgraph.ops.indexing import SLICE
from xgraph.ops.scatter import SCATTER
from xgraph.ops.shape import CONCATENATE, RESHAPE
from xgraph.value import Value


class Storage(NamedTuple):
    is_donated: bool = False
    #: The axis that has spare capacity.
    axis: int | None = None
    #: Whether a run writes over the state's elements, so that a failed one may spoil them.
    overwrites: bool = False


def capacity_name(graph: Graph, name: str) -> str:
    """The size that stands for the capacity along an axis with this name."""
    capacity = f"capacity of {name}"
    return capacity_name(graph, capacity) if capacity in graph.dynamic_dims else capacity


def choose_storage(graph: Graph, state: StatePort) -> Storage:
    storage = _best_storage(graph, state)
    is_unsafe = storage.is_donated and graph.has_control and not _suits_flow(graph, state, storage)
    return Storage() if is_unsafe else storage


def _suits_flow(graph: Graph, state: StatePort, storage: Storage) -> bool:
    """Whether one block makes the whole update, and no later block needs what that overwrites."""
    old, update = state.value, state.update
    if graph.is_open(update):
        return False
    if not storage.overwrites:
        return len(update.inputs) <= 2
    if storage.axis is not None:
        return False
    links = [update]
    while links[-1].inputs[0] is not old:
        links.append(links[-1].inputs[0])
    may_split = len(graph.found_sizes) > MOST_FOUND_SIZES
    readers = [node for node in graph.nodes if old in {*node.inputs} and node is not links[-1]]
    if (links[1:] and may_split) or not _are_read_once(graph, *links[1:]):
        return False
    if any(node.op in CONTROL_OPS for node in readers):
        return False  # They may pass the state's own memory on.
    barriers = [*graph.found_sizes.values(), *(x for x in graph.nodes if x.op in CONTROL_OPS)]
    if not may_split and update not in {*in_order([], barriers)}:
        return True  # It is in the last block.
    earlier = {node for node in in_order([], [update]) if not may_be_repeated(node)}
    return earlier.issuperset(readers) and use_counts(graph)[old] == len(readers) + 1


def _best_storage(graph: Graph, state: StatePort) -> Storage:
    update = state.update
    if update is state.value:
        return Storage(is_donated=True)
    joined = _before_scatter(update)
    if joined.op is CONCATENATE and joined.inputs[0] is state.value:
        size = state.value.dims[axis := joined.attrs["axis"]]
        grows = dims.name_of(size) in graph.state_dims and state.value.dims.count(size) == 1
        if grows and (joined is update or _are_read_once(graph, state.value, joined)):
            return Storage(is_donated=True, axis=axis, overwrites=joined is not update)
    is_scattered = False
    while update.op is SCATTER or update.op is RESHAPE:
        is_scattered, update = is_scattered or update.op is SCATTER, update.inputs[0]
    if is_scattered and update is state.value and state.update.dims == update.dims:
        return Storage(is_donated=True, overwrites=True)
    return Storage()


def _before_scatter(update: Value) -> Value:
    return update.inputs[0] if update.op is SCATTER else update


def _are_read_once(graph: Graph, *values: Value) -> bool:
    uses = use_counts(graph)
    return all(uses[value] == 1 for value in values)


def in_place(graph: Graph, storages: list[Storage], origins: dict[Value, Value]) -> Graph:
    """`graph.without_state()`, with these storages. `origins` is kept up to date."""
    plain = graph.without_state()
    if not any(storage.is_donated for storage in storages):
        return plain
    inputs, outputs = list(plain.inputs), list(plain.outputs)
    replaced: dict[Value, Value] = {}
    #: For each concatenation that appends: its output's position, and the whole buffer.
    appends: dict[Value, tuple[int, Value]] = {}
    for position, (state, storage) in enumerate(zip(graph.states, storages, strict=True)):
        if not storage.is_donated:
            continue
        old, shape = state.value, list(state.value.dims)
        if storage.axis is not None:
            shape[storage.axis] = dims.named(capacity_name(graph, str(shape[storage.axis])))
        source = Value.new_input(tuple(shape), old.dtype, old.quant, old.owner)
        port = inputs[len(graph.inputs) + position]
        inputs[len(graph.inputs) + position] = Port(port.name, source, port.external_id)
        output = len(graph.outputs) + position
        is_overwritten = storage.overwrites and storage.axis is None
        whole = Value.apply(DONATED, source, output=output, is_overwritten=is_overwritten)
        replaced[old] = _front(whole, old)
        if storage.axis is not None:
            appends[_before_scatter(state.update)] = output, whole
    stored: dict[int, Value] = {}
    for node in graph.nodes:
        operands = [replaced.get(operand, operand) for operand in node.inputs]
        if node in appends:
            (position, whole), axis = appends[node], node.attrs["axis"]
            start = operands[0].dims[axis]
            for part in operands[1:]:
                whole = Value.apply(APPEND, whole, part, axis=axis, start=(start,))
                start += part.dims[axis]
                if node in origins:
                    origins[whole] = origins[node]
            stored[position], replaced[node] = whole, _front(whole, node)
        elif not replaced.keys().isdisjoint(node.inputs):
            replaced[node] = node.with_inputs(*operands)
            if node in origins:
                origins[replaced[node]] = origins[node]
    for position, (state, storage) in enumerate(zip(graph.states, storages, strict=True)):
        if storage.axis is not None and storage.overwrites:
            # This places the scatter's result over its operand, so neither is copied.
            output, front = len(graph.outputs) + position, replaced[state.update]
            stored[output] = Value.apply(
                APPEND, stored[output], front, axis=storage.axis, start=(0,)
            )
    outputs = [
        Port(port.name, stored.get(i, replaced.get(port.value, port.value)), port.external_id)
        for i, port in enumerate(outputs)
    ]
    found = [replaced.get(size, size) for size in graph.found_sizes.values()]
    return Graph.unchecked(tuple(inputs), tuple(outputs), found=found or None)


def _front(whole: Value, like: Value) -> Value:
    """The part of a buffer that is in use."""
    if whole.dims == like.dims:
        return whole
    start, step = (0,) * whole.ndim, (1,) * whole.ndim
    return Value.apply(SLICE, whole, start=start, size=like.dims, step=step)
