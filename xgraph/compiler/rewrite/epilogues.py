"""Moves elementwise nodes back to the products that can absorb them."""

from __future__ import annotations

from xgraph.compiler.rewrite.engine import Uses
from xgraph.compiler.rewrite.fold import fold_node_but_weights, reshaped
from xgraph.compiler.rewrite.regrouping import regrouped_shape
from xgraph.ir import dims
from xgraph.ops.shape import CONCATENATE, RESHAPE
from xgraph.value import Value


def toward_products(node: Value, uses: Uses) -> Value | None:
    if any(x.quant and not x.quant.per_tensor for x in (node, *node.inputs)):
        return None
    for x in node.inputs:
        if x.op in _MOVES and x.dims == node.dims and uses(x) == 1:
            return _MOVES[x.op](node, x, uses)
    return None


def _folded(node: Value, uses: Uses) -> Value:
    folded = fold_node_but_weights(node, uses)
    return node if folded is None else folded


def _absorbs(x: Value, uses: Uses) -> bool:
    return (x.op.is_product or x.op.elementwise) and uses(x) == 1


def _before_reshape(node: Value, reshape: Value, uses: Uses) -> Value | None:
    source, operands = reshape.inputs[0], []
    if not _absorbs(source, uses) or any(x.op.is_product for x in node.inputs):
        return None
    only_drops_ones = [n for n in source.dims if n != 1] == [n for n in node.dims if n != 1]
    for x in node.inputs:
        if x is reshape:
            operands.append(source)
        elif not x.ndim:
            operands.append(x)
        elif (shape := regrouped_shape(x.dims, node.dims, source.dims)) is None:
            return None
        elif x.op.only_moves_data and x.op is not RESHAPE and not only_drops_ones:
            return None  # Reshaping a view may copy it.
        else:
            operands.append(_folded(reshaped(x, shape), uses))
    return _folded(node.with_inputs(*operands), uses).reshape(node.dims)


def _before_concatenation(node: Value, joined: Value, uses: Uses) -> Value | None:
    """Such as a batch norm of the channels that several convolutions give."""
    parts = joined.inputs
    if joined.attrs["axis"] != node.ndim - 1 or joined.quant or node.quant:
        return None
    if not all(_absorbs(x, uses) and dims.is_static(x.dims[-1:]) for x in parts):
        return None
    if any(x is not joined and x.data is None for x in node.inputs):
        return None
    results, end = [], 0
    for part in parts:
        span = slice(end, end := end + int(part.dims[-1]))
        operands = (
            part if x is joined else _folded(x[..., span], uses) if x.dims[-1:] > (1,) else x
            for x in node.inputs
        )
        results.append(_folded(node.with_inputs(*operands), uses))
    return joined.with_inputs(*results)


_MOVES = {RESHAPE: _before_reshape, CONCATENATE: _before_concatenation}
