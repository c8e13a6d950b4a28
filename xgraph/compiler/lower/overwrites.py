"""Lets a scatter be the last reader of its operand, so that it can write over it."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from xgraph.graph import Graph, in_order
from xgraph.ops.fourier import FRAMES
from xgraph.ops.indexing import SLICE
from xgraph.ops.scatter import SCATTER
from xgraph.ops.shape import BROADCAST, RESHAPE, TRANSPOSE
from xgraph.value import Value


def may_be_view(node: Value) -> bool:
    """Whether lowering may give it the memory of its operand."""
    reduces_nothing = node.op is not SCATTER and node.attrs.get("axes") == ()
    return node.op in (RESHAPE, TRANSPOSE, BROADCAST, SLICE, FRAMES) or reduces_nothing


def hoist_readers(graph: Graph) -> Graph:
    """Moves the readers of a scatter's operand before it, unless they need a later scatter."""
    if not any(node.op is SCATTER for node in graph.nodes):
        return graph
    readers: dict[Value, list[Value]] = collections.defaultdict(list)
    # The position of the last scatter that each value depends on.
    needs: dict[Value, int] = {}
    for position, node in enumerate(graph.values):
        inherited = max((needs[operand] for operand in node.inputs), default=-1)
        needs[node] = position if node.op is SCATTER else inherited
        for operand in node.inputs:
            readers[operand].append(node)

    def readers_through_views(x: Value) -> Iterator[Value]:
        pending = [x]
        while pending:
            for reader in readers[pending.pop()]:
                yield reader
                pending += [reader] * may_be_view(reader)

    wanted: list[Value] = []
    for position, node in enumerate(graph.values):
        if node.op is SCATTER:
            wanted += (r for r in readers_through_views(node.inputs[0]) if needs[r] < position)
        wanted.append(node)
    return Graph(graph.inputs, graph.outputs, in_order(graph.sources, wanted), graph.states)


def last_reads(graph: Graph) -> tuple[dict[Value, int], set[Value]]:
    """The position in `graph.values` of the last node that reads each value, or a view of it.

    Also the slices to copy, because they are read after a scatter into their operand.
    """
    scatters = {node.inputs[0]: i for i, node in enumerate(graph.values) if node.op is SCATTER}
    last = dict.fromkeys((port.value for port in graph.outputs), len(graph.values))
    saved: set[Value] = set()
    for position, node in reversed(list(enumerate(graph.values))) if scatters else ():
        if node.op is SLICE and position < scatters.get(node.inputs[0], 0) < last[node]:
            saved.add(node)
        read = last[node] if may_be_view(node) and node not in saved else position
        for operand in node.inputs:
            last[operand] = max(read, last.get(operand, 0))
    return last, saved
