"""Moves the views after a fully connected layer to its input, so that it can have an epilogue.

PyTorch's multi-head attention puts the tokens before the batch for its last layer, and then
turns them back.
"""

from __future__ import annotations

from xgraph.compiler.rewrite.engine import Uses
from xgraph.compiler.rewrite.fold import reshaped
from xgraph.compiler.rewrite.regrouping import as_one_transpose
from xgraph.ir import dims
from xgraph.ops.matrix import FULLY_CONNECTED
from xgraph.ops.shape import RESHAPE, TRANSPOSE
from xgraph.value import Value


def view_before_layer(node: Value, uses: Uses) -> Value | None:
    """For a reshape that only adds axes of size 1, or a transpose of any reshape of the rows."""
    rows = node.inputs[0] if node.op is TRANSPOSE else node
    if rows.op is not RESHAPE or (rows is not node and uses(rows) > 1):
        return None
    layer = rows.inputs[0]
    if layer.op is not FULLY_CONNECTED or uses(layer) > 1 or rows.dims[-1:] != layer.dims[-1:]:
        return None
    flat, *parameters = layer.inputs
    is_whole = dims.product(rows.dims) == dims.product(layer.dims) and 0 not in layer.dims
    if flat.op is not RESHAPE or flat.quant or uses(flat) > 1 or not is_whole:
        return None
    x = reshaped(flat, (*rows.dims[:-1], flat.dims[-1]))
    if rows is node:
        adds_ones = [n for n in node.dims if n != 1] == [n for n in layer.dims if n != 1]
        return layer.with_inputs(x, *parameters) if adds_ones else None
    if node.attrs["axes"][-1] != node.ndim - 1:
        return None
    # The input is moved once already, so this moves no more.
    moved = as_one_transpose(node.with_inputs(x), uses)
    return None if moved is None else layer.with_inputs(moved, *parameters)
