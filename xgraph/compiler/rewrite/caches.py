"""Keeps a decoder's cache in the narrow float that its ports have."""

from __future__ import annotations

from xgraph.compiler.rewrite.engine import Uses, rewrite
from xgraph.compiler.rewrite.lineage import Lineage
from xgraph.graph import Graph
from xgraph.ir.dtypes import FLOAT32, FLOATS
from xgraph.ir.node import INPUT
from xgraph.ops.elementwise import CAST
from xgraph.ops.matrix import ATTENTION
from xgraph.ops.shape import CONCATENATE
from xgraph.value import Value


def _narrow_past(joined: Value) -> Value | None:
    """The narrow input, if the value is concatenate(cast(input), ...) in float32."""
    if joined.op is not CONCATENATE or joined.dtype != FLOAT32 or joined.inputs[0].op is not CAST:
        return None
    past = joined.inputs[0].inputs[0]
    return past if past.op is INPUT and past.dtype in FLOATS else None


def narrow_caches(graph: Graph) -> Graph:
    """An output cast(concatenate(cast(past), new)) becomes concatenate(past, cast(new)), and
    attention reads that. As a state, it is then appended to.
    """
    pasts = {
        past
        for x in graph.results
        if x.op is CAST and (past := _narrow_past(x.inputs[0])) is not None
        if past.dtype == x.dtype
    }
    made: dict[Value, Value] = {}

    def narrowed(x: Value) -> Value:
        if x not in made and (past := _narrow_past(x)) is not None and past in pasts:
            made[x] = x.with_inputs(past, *(new.astype(past.dtype) for new in x.inputs[1:]))
        return made.get(x, x)

    def cast(node: Value, uses: Uses) -> Value | None:
        cache = narrowed(node.inputs[0])
        return cache if cache.dtype == node.dtype else None

    def attention(node: Value, uses: Uses) -> Value:
        query, key, value, *masks = node.inputs
        return node.with_inputs(query, narrowed(key), narrowed(value), *masks)

    if not pasts:
        return graph
    return Lineage.of(graph).settled(rewrite(graph, {CAST: cast, ATTENTION: attention}))
