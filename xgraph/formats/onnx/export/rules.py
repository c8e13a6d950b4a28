"""Picks the rule for a node."""

from __future__ import annotations

import numpy as np

from xgraph.errors import Error
from xgraph.formats.onnx.export import boxes, elementwise, products, quantization, tensors
from xgraph.formats.onnx.export.calls import call_for, folded, vector
from xgraph.formats.onnx.export.widening import widened
from xgraph.ir import dims
from xgraph.value import Value

_RULES = boxes.RULES | elementwise.RULES | products.RULES | quantization.RULES | tensors.RULES


def spelled(node: Value) -> Value:
    """An equal value, which is one step closer to ONNX's operators."""
    if 0 in node.dims:
        # Runtimes fail on many empty operands.
        empty = np.empty([size if isinstance(size, int) else 0 for size in node.dims], node.dtype)
        if dims.is_static(node.dims):
            return Value.new_constant(empty)
        return call_for(node, "Reshape", empty, vector(node.dims), allowzero=1)
    if (constant := folded(node)) is not node:
        return constant
    if node.op.name not in _RULES:
        raise Error("ONNX has no such operator")
    wide = widened(node)
    return _RULES[node.op.name](node) if wide is None else wide
