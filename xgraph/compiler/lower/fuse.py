"""Chooses which nodes run together, and where results are written."""

from __future__ import annotations

from typing import Any

import attrs

from xgraph.compiler.lower.formula import MAX_NODES, MAX_OPERANDS
from xgraph.compiler.lower.view import Buffer, View
from xgraph.graph import Graph
from xgraph.ir.in_place import APPEND
from xgraph.ops.indexing import ARANGE
from xgraph.ops.scatter import SCATTER
from xgraph.ops.shape import CONCATENATE, PAD, RESHAPE, TRANSPOSE, inverse
from xgraph.value import Value


@attrs.define(eq=False)
class Group:
    """Elementwise nodes that one formula computes, and the product whose epilogue that is."""

    #: Consumers come before their operands; the first is the one that is stored.
    nodes: list[Value]
    loads: set[Any]
    product: Value | None = None


def group_nodes(graph: Graph, fuse: bool) -> dict[Value, Group]:
    """The group of every elementwise node and product."""
    groups: dict[Value, Group] = {}
    # The one group that reads each value, or None if anything else reads it too.
    reader: dict[Value, Group | None] = dict.fromkeys(port.value for port in graph.outputs)
    pending: list[Value] = []
    for node in reversed(graph.values):
        if node.op is SCATTER:
            # A group runs at its last node's position, and may need what the scatter writes over.
            reader.update(dict.fromkeys(pending))
            pending.clear()
        group = None
        if node.op.elementwise or node.op.is_product:
            loads = _loads(node)
            group = reader[node] if fuse else None
            if group is None or not _has_room(group, node, loads):
                group = Group([], set())
            groups[node] = group
            group.loads.discard(node)
            if node.op.elementwise:
                group.nodes.append(node)
                group.loads.update(loads)
            else:
                group.product, group = node, None
        pending += node.inputs
        for operand in node.inputs:
            if reader.setdefault(operand, group) is not group:
                reader[operand] = None
    return groups


def _loads(node: Value) -> list[Any]:
    loads: list[Any] = [x for x in node.inputs if x.data is None or x.data.size != 1]
    if node.op.quantized == "converts":
        quant = node.quant or node.inputs[0].quant
        if quant is not None and not quant.per_tensor:
            loads += (node, "scale"), (node, "zero point")
    return loads


def _has_room(group: Group, node: Value, loads: list[Any]) -> bool:
    if node.dims != group.nodes[0].dims:
        return False
    if not node.op.elementwise:
        return group.product is None
    return len(group.nodes) < MAX_NODES and len(group.loads) - 1 + len(loads) <= MAX_OPERANDS


def output_views(graph: Graph) -> list[View]:
    views = []
    for index, port in enumerate(graph.outputs):
        view = View.temporary(port.dtype, port.value.dims)
        views.append(view._replace(buffer=Buffer("output", view.buffer.size, index)))
    return views


def place(graph: Graph, outputs: list[View], last: dict[Value, int]) -> dict[Value, View]:
    """Where values had best be written: inside an output, a concatenated or padded tensor, or the
    result of a scatter. `last` is from `overwrites.last_reads`.
    """
    places: dict[Value, View] = {}
    # The position of the scatter that will write over a place.
    deadlines: dict[Value, int] = {}

    def offer(value: Value, view: View | None, deadline: int | None) -> None:
        if view is None or value in places or not (value.inputs and view.has_dense_rows):
            return
        if deadline is None:
            places[value] = view
        elif last[value] <= deadline:
            places[value], deadlines[value] = view, deadline

    for port, view in zip(graph.outputs, outputs, strict=True):
        offer(port.value, view, None)
    for position, node in reversed(list(enumerate(graph.values))):
        op, x = node.op, node.inputs[0] if node.inputs else node
        deadline = deadlines.get(node)
        if op is CONCATENATE or op is PAD or op is SCATTER:
            whole = places.get(node) or View.temporary(node.dtype, node.dims)
            places[node] = whole
            if op is SCATTER:
                offer(x, whole, position)
            else:
                for operand, part in zip(node.inputs, parts(node, whole), strict=False):
                    offer(operand, part, deadline)
        elif op is APPEND:
            offer(node.inputs[1], appended_part(node, outputs), None)
        elif op is RESHAPE and node in places:
            offer(x, places[node].reshape(x.dims), deadline)
        elif op is TRANSPOSE and not x.op.only_moves_data and x.op is not ARANGE:
            # Written in the new order, the result can be reshaped without a copy.
            whole = places.get(node) or View.temporary(node.dtype, node.dims)
            offer(x, whole.transpose(inverse(node.attrs["axes"])), deadline)
    return places


def appended_part(node: Value, outputs: list[View]) -> View:
    """Where in a donated buffer an append writes."""
    donated, axis = node, node.attrs["axis"]
    while donated.op is APPEND:
        donated = donated.inputs[0]
    whole = outputs[donated.attrs["output"]]
    return whole.slice(axis, node.attrs["start"][0], node.inputs[1].dims[axis])


def parts(node: Value, whole: View) -> list[View]:
    """Where a concatenation puts each operand, or a pad its first."""
    if node.op is PAD:
        shape = node.inputs[0].dims
        for axis, start in enumerate(node.attrs["before"]):
            whole = whole.slice(axis, start, shape[axis])
        return [whole]
    axis, start, views = node.attrs["axis"], 0, []
    for operand in node.inputs:
        views.append(whole.slice(axis, start, operand.dims[axis]))
        start += views[-1].shape[axis]
    return views
