"""In ONNX and TFLite the maximum of no elements is the lowest number, where our op raises.

ONNX leaves the mean of none open, and ONNX Runtime gives 0.
"""

from __future__ import annotations

import math
from collections.abc import Container

import numpy as np

from xgraph.compiler.rewrite.engine import Uses, rewrite
from xgraph.compiler.rewrite.sizes import from_sizes
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import DType
from xgraph.ops.reduction import MAX, MEAN, MIN
from xgraph.value import Value


def worst(dtype: DType, largest: bool) -> float:
    """The number that loses to every other, in a search for the largest or the smallest."""
    limits = (-math.inf, math.inf) if dtype in dtypes.FLOATS else dtypes.integer_range(dtype)
    return limits[not largest]


def never_empty(x: Value, axes: Container[int], fill: float | np.floating) -> Value:
    """x, with one element of `fill` along each of these axes in the runs where it has none."""
    added = [(0, 1 - dims.is_positive(n) if axis in axes else 0) for axis, n in enumerate(x.dims)]
    return x.pad(added, fill) if any(after != 0 for _, after in added) else x


def allow_empty_extremes(graph: Graph) -> Graph:
    """Lets every maximum and minimum be of no elements, and then be the `worst` number.
    Such a mean becomes 0.

    This comes after patterns are recognized, since it would hide a softmax that is spelled out.
    """

    def rule(node: Value, uses: Uses) -> Value | None:
        (x,) = node.inputs
        padded = never_empty(x, node.attrs["axes"], worst(x.real_dtype, node.op is MAX))
        return None if padded is x else node.with_inputs(padded)

    def mean(node: Value, uses: Uses) -> Value | None:
        count = dims.product(node.inputs[0].dims[axis] for axis in node.attrs["axes"])
        if dims.never_negative(count - 1) or node.quant:
            return None
        return from_sizes(dims.is_positive(count), dtypes.BOOL).where(node, 0)

    return rewrite(graph, {MAX: rule, MIN: rule, MEAN: mean})
