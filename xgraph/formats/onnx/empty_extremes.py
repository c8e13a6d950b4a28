"""ONNX's maximum of no elements is the lowest number, where the op raises an error."""

from __future__ import annotations

import math

from xgraph.compiler.rewrite.engine import Uses, rewrite
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import DType
from xgraph.ops.reduction import MAX, MIN
from xgraph.value import Value


def worst(dtype: DType, largest: bool) -> float:
    """The number that loses to every other, in a search for the largest or the smallest."""
    limits = (-math.inf, math.inf) if dtype in dtypes.FLOATS else dtypes.integer_range(dtype)
    return limits[not largest]


def allow_empty_extremes(graph: Graph) -> Graph:
    """Gives each reduced axis one element in the runs where it has none.

    This comes after patterns are recognized, since it would hide a softmax that is spelled out.
    """

    def rule(node: Value, uses: Uses) -> Value | None:
        (x,) = node.inputs
        added = [
            (0, 1 - dims.is_positive(size) if axis in node.attrs["axes"] else 0)
            for axis, size in enumerate(x.dims)
        ]
        if not any(after != 0 for _, after in added):
            return None
        return node.with_inputs(x.pad(added, worst(x.real_dtype, node.op is MAX)))

    return rewrite(graph, {MAX: rule, MIN: rule})
