"""Gives an imported causal attention the NaN that later keys and values bring into it.

A model that spells out its mask adds -inf to a later key's score and multiplies its value by 0,
which hides no NaN. Kernels skip those keys, so their effect is found here, in linear time.
"""

from __future__ import annotations

import math

import numpy as np

from xgraph.compiler.rewrite.engine import Uses
from xgraph.graph import in_order
from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.ops.matrix import ATTENTION, causal_diagonal, for_each_head
from xgraph.ops.shape import CONCATENATE
from xgraph.value import Value

_LARGEST = float(np.finfo(np.float32).max)


class LaterKeys:
    """Rewrites attention for one program, since a decoding step has no later keys."""

    def __init__(self) -> None:
        self._sources: dict[Value, Value] = {}

    def shown(self, node: Value, uses: Uses | None = None) -> Value:
        if node.op is CONCATENATE and len(node.inputs) == 2 and 0 in node.inputs[0].dims:
            # `causal_mask` mends all of a result's rows but the last, which may be the only one.
            last = node.inputs[1]
            if last.dims == node.dims and any(x.op is ATTENTION for x in last.inputs):
                return last if last.dtype == node.dtype and not node.quant else node
        result = _with_later_keys(node) if node.op is ATTENTION else None
        if result is not None:
            self._sources[result] = node
        return node if result is None else result

    def trace(self, origins: dict[Value, Value] | None) -> None:
        """Gives the added nodes the origin of the attention that they belong to."""
        for result, node in self._sources.items():
            if origins and result in origins:
                for added in in_order(node.inputs, [result])[len(set(node.inputs)) :]:
                    origins[added] = origins[result]


def _with_later_keys(node: Value) -> Value | None:
    query, key, value, *masks = node.inputs
    (heads, queries), keys, softmax = query.dims[1:3], key.dims[2], node.attrs["softmax"]
    diagonal = causal_diagonal(node.attrs["causal"], queries, keys)
    if diagonal is None or softmax == "hiding" or 0 in (*node.dims, *key.dims):
        return None
    first = diagonal + 1 if diagonal >= 0 else 0
    if first >= keys:
        return None
    key, value = (
        x.slice((0, 0, first, 0), (*x.dims[:2], keys - first, x.dims[3])).astype(FLOAT32)
        for x in (key, value)
    )
    result = node
    if len(masks) < 2:
        # Finite numbers become 0. A score of NaN or +inf spoils its row, whichever key has it.
        unbounded = (key - key.clamp(-_LARGEST, _LARGEST)).sum(2, keepdims=True)
        scores = (query * for_each_head(unbounded, heads)).sum(3, keepdims=True)
        spoiled = result * 0 if softmax == "nan_to_zero" else math.nan
        result = (scores * node.attrs["scale"] <= 0).where(result, spoiled)
    # Counted from 1 for the first key, so that 0 stands for none.
    places = Value.new_range(first + 1, keys - first, 1).astype(INT32).expand_dims(1)
    last_unbounded = (value * 0).isnan().where(places, 0).max(2, keepdims=True)
    seen = Value.new_range(diagonal + 1, queries, 1).astype(INT32).maximum(0).expand_dims(1)
    return (for_each_head(last_unbounded, heads) > seen).where(math.nan, result)
