"""Splits very long float products, since one running sum of so many terms loses accuracy."""

from __future__ import annotations

import math

from xgraph.graph import Graph
from xgraph.ops.matrix import FULLY_CONNECTED, MATMUL
from xgraph.rewrite.engine import Uses, rewrite
from xgraph.value import Value

#: Terms of one sign err by 3e-6 at this length, and by more than 1e-5 at four times it.
_LONGEST = 1 << 16


def split_long_sums(graph: Graph, origins: dict[Value, Value] | None = None) -> Graph:
    """Takes a widened graph with fixed shapes, and makes no new constants."""
    if not any(map(_is_long, graph.values)):
        return graph
    return rewrite(graph, {FULLY_CONNECTED: _split, MATMUL: _split}, origins)


def _is_long(node: Value) -> bool:
    if node.op is not FULLY_CONNECTED and node.op is not MATMUL:
        return False
    return int(node.inputs[0].shape[-1]) > _LONGEST and not any(x.quant for x in node.inputs)


def _split(node: Value, uses: Uses) -> Value | None:
    if not _is_long(node):
        return None
    x, y, *bias = (operand.widened() for operand in node.inputs)
    if node.op is FULLY_CONNECTED:
        x, y = x.reshape(x.size // x.shape[-1], x.shape[-1]), y.T
    length = int(x.shape[-1])
    part = math.isqrt(length)
    count = length // part
    whole = count * part
    left = x[..., :whole].split_dim(-1, (count, part)).swapaxes(-2, -3)
    right = y[..., :whole, :].split_dim(-2, (count, part))
    total = (left @ right).sum(-3) + x[..., whole:] @ y[..., whole:, :]
    return sum(bias, total).reshape(node.shape)
