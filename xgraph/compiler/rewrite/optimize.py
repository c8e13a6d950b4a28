"""The rewrites that a session applies to its own copy of a graph, before it compiles that."""

from __future__ import annotations

import numpy as np

from xgraph.compiler.rewrite import resampling
from xgraph.compiler.rewrite.assignments import into_slice
from xgraph.compiler.rewrite.constant_rows import by_constant_rows
from xgraph.compiler.rewrite.engine import Uses, rewrite
from xgraph.compiler.rewrite.fold import fold_constant, fold_node
from xgraph.compiler.rewrite.layer_views import view_before_layer
from xgraph.compiler.rewrite.unread_rows import drop_unread_rows
from xgraph.graph import Graph
from xgraph.ops.matrix import ATTENTION, MATMUL
from xgraph.ops.scatter import SCATTER
from xgraph.ops.shape import BROADCAST, CONCATENATE
from xgraph.value import Value

#: Constants of up to this many elements are computed ahead, and up to this many in all.
_MOST_AHEAD, _MOST_AHEAD_IN_ALL = 1 << 20, 1 << 25
#: How many elementwise nodes in a row may lead to such a constant.
_DEEPEST = 6
#: Constants of up to this many elements are checked for holding only one number.
_UNIFORM = 1 << 13
_RULES = resampling.RULES | {MATMUL: by_constant_rows, SCATTER: into_slice}


def optimized(graph: Graph, origins: dict[Value, Value] | None = None) -> Graph:
    room = _MOST_AHEAD_IN_ALL
    joins: dict[tuple[int, ...], Value] = {}

    def rule(node: Value, uses: Uses) -> Value | None:
        nonlocal room
        cheapen = _RULES.get(node.op)
        if cheapen and (moved := cheapen(node, uses)) is not None:
            return moved
        folded = fold_node(node, uses)
        if (earlier := view_before_layer(node if folded is None else folded, uses)) is not None:
            return earlier
        if folded is not None:
            return folded
        is_costly = node.owner is None and not _costs_little(node)
        if is_costly and (constant := _computed_ahead(node, min(room, _MOST_AHEAD))) is not None:
            room -= int(constant.element_count)
            return constant
        if node.op is CONCATENATE:
            return _sharing_earlier(node, joins)
        if node.op.elementwise and (smaller := _before_repeating(node)) is not None:
            return smaller
        if (node.op.elementwise or node.op is ATTENTION) and any(map(_is_strided, node.inputs)):
            return node.with_inputs(*map(_with_dense_rows, node.inputs))
        return None

    return drop_unread_rows(rewrite(graph, rule, origins), origins)


def _costs_little(node: Value) -> bool:
    """Whether a formula can compute the node in passing, or it is only a view."""
    return node.op.elementwise or node.op is BROADCAST


def _computed_ahead(node: Value, most: int, depth: int = _DEEPEST) -> Value | None:
    """A constant that would swell a file, such as the biases of relative positions."""
    if node.data is not None:
        return node
    if not depth:
        return None
    operands = []
    for x in node.inputs:
        if x.data is None and not _costs_little(x):
            return None
        if (operand := _computed_ahead(x, most, depth - 1)) is None:
            return None
        operands.append(operand)
    return fold_constant(node.with_inputs(*operands), most)


def _before_repeating(node: Value) -> Value | None:
    """Computes once what is alike along an axis, as a padding mask is for all queries."""
    if any(x.quant for x in (node, *node.inputs)):
        return None
    operands = list(map(_unrepeated, node.inputs))
    if all(x is y for x, y in zip(operands, node.inputs, strict=True)):
        return None
    small = node.with_inputs(*operands)
    return None if small.dims == node.dims else small.broadcast_to(node.dims)


def _unrepeated(x: Value) -> Value:
    if x.data is None or not 1 < x.data.size <= _UNIFORM:
        return x.inputs[0] if x.op is BROADCAST else x
    first = x.data.reshape(-1)[:1]
    is_uniform = x.data.tobytes() == first.tobytes() * x.data.size
    return Value.new_constant(first.reshape(())) if is_uniform else x


def _is_strided(x: Value) -> bool:
    """Folding leaves a transposed constant as a view."""
    if x.data is None or not 1 < x.data.size <= _MOST_AHEAD or x.quant:
        return False
    return x.data.shape[-1] > 1 and x.data.strides[-1] not in (0, x.data.itemsize)


def _with_dense_rows(x: Value) -> Value:
    return Value.new_constant(np.ascontiguousarray(x.data)) if _is_strided(x) else x


def _sharing_earlier(node: Value, joins: dict[tuple[int, ...], Value]) -> Value:
    """A concatenation that adds one operand to an earlier one shares that one's memory."""
    if any(x.quant or x.dtype != node.dtype for x in (node, *node.inputs)):
        return node
    key = node.attrs["axis"], *map(id, node.inputs)
    if key[:-1] in joins:
        node = node.with_inputs(joins[key[:-1]], node.inputs[-1])
    joins[key] = node
    return node
