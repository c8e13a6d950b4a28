"""Keeps what follows a convolution of a signal in the convolution's own shape.

A signal is convolved as an image of one row, and then reshaped. That reshape would part the
convolution from the scales, residuals and activations that it can absorb.
"""

from __future__ import annotations

from xgraph.compiler.rewrite.engine import Uses
from xgraph.compiler.rewrite.fold import fold_node_but_weights, reshaped
from xgraph.ops.shape import RESHAPE
from xgraph.value import Value


def on_one_row(node: Value, uses: Uses) -> Value | None:
    """An elementwise node, moved before the reshape that dropped its operand's row axis."""
    if node.ndim != 3 or not any(_dropped_row(x, node, uses) for x in node.inputs):
        return None
    if any(x.op.is_product or (x.quant and not x.quant.per_tensor) for x in (node, *node.inputs)):
        return None
    moved = node.with_inputs(*(_with_row(x, uses) for x in node.inputs))
    folded = fold_node_but_weights(moved, uses)
    return (moved if folded is None else folded).reshape(node.dims)


def _dropped_row(x: Value, reader: Value, uses: Uses) -> bool:
    if x.op is not RESHAPE or x.dims != reader.dims or uses(x) > 1:
        return False
    image = x.inputs[0]
    fuses = image.op.is_product or image.op.elementwise
    return fuses and uses(image) == 1 and image.dims == (x.dims[0], 1, *x.dims[1:])


def _with_row(x: Value, uses: Uses) -> Value:
    if x.ndim < 3:
        return x
    image = reshaped(x, (x.dims[0], 1, *x.dims[1:]))
    folded = fold_node_but_weights(image, uses)
    return image if folded is None else folded
