"""Merges equal constants and nodes, so that a back end packs or computes each of them once."""

from __future__ import annotations

from collections.abc import Hashable

from xgraph.compiler.rewrite.engine import Uses, replace_values, rewrite
from xgraph.graph import Graph
from xgraph.ir.array_pool import ArrayPool
from xgraph.ops.indexing import ARANGE, TAKE
from xgraph.ops.quantization import QUANTIZE_DYNAMIC
from xgraph.ops.searching import FLATNONZERO
from xgraph.ops.shape import RESHAPE
from xgraph.value import Value


def share_constants(graph: Graph, origins: dict[Value, Value]) -> Graph:
    """It goes after the rewrites that derive a constant for each use of one."""
    pool = ArrayPool()
    firsts: dict[Hashable, Value] = {}
    replaced: dict[Value, Value] = {}
    for value in graph.values:
        new = value
        if value.data is not None:
            # Hashing quantization parameters would read them all, so that comes second.
            new = firsts.setdefault(id(pool.shared(value.data)), value)
            if new.quant != value.quant:
                new = firsts.setdefault((id(new.data), value.quant), value)
        elif replaced and not replaced.keys().isdisjoint(value.inputs):
            new = value.with_inputs(*[replaced.get(operand, operand) for operand in value.inputs])
        if new is not value:
            replaced[value] = new
            if value in origins:
                origins.setdefault(new, origins[value])
    return replace_values(graph, replaced)


def share_nodes(graph: Graph, origins: dict[Value, Value]) -> Graph:
    """Merges what each layer of a model computes alike: lookups, and the rounding of one input."""
    firsts: dict[Hashable, Value] = {}

    def first(node: Value, uses: Uses) -> Value:
        return firsts.setdefault((node.op, *map(id, node.inputs), *node.attrs.items()), node)

    shared = ARANGE, RESHAPE, TAKE, QUANTIZE_DYNAMIC, FLATNONZERO
    return rewrite(graph, dict.fromkeys(shared, first), origins)
