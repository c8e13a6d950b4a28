"""Recognizes normalization, activations and attention that exporters spell out in small ops."""

from __future__ import annotations

import math
from typing import NamedTuple

from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ir.node import OPS, Op
from xgraph.ops.elementwise import WHERE
from xgraph.ops.matrix import MATMUL
from xgraph.ops.normalization import LAYER_NORM, RMS_NORM, SOFTMAX
from xgraph.ops.reduction import MEAN
from xgraph.ops.shape import BROADCAST, RESHAPE, TRANSPOSE
from xgraph.rewrite.activations import activation
from xgraph.rewrite.engine import Uses, rewrite
from xgraph.rewrite.fold import per_channel, scalar, transposed
from xgraph.value import Value

ADD, MULTIPLY, DIVIDE = OPS["add"], OPS["multiply"], OPS["divide"]

#: A score this low absorbs any real one, so adding it is the same as putting it in its place.
_MASKED = -1e20


def recognize_patterns(graph: Graph) -> Graph:
    def rule(node: Value, uses: Uses) -> Value | None:
        if node.dtype not in dtypes.FLOATS or any(operand.quant for operand in node.inputs):
            return None
        if node.op is MATMUL:
            return _attention(node, uses)
        if node.op is not ADD and (result := _norm(node)) is not None:
            return result
        if node.op is not ADD and (result := activation(node)) is not None:
            return result
        return None if node.op is DIVIDE else _affine(node, uses)

    return rewrite(graph, dict.fromkeys((ADD, MULTIPLY, DIVIDE, MATMUL), rule))


def _is(value: Value, op: Op) -> bool:
    return value.op is op and not any(v.quant for v in (value, *value.inputs))


def _either_way(node: Value) -> tuple[tuple[Value, ...], ...]:
    return (node.inputs,) if node.op is DIVIDE else (node.inputs, node.inputs[::-1])


def _with_scalar(value: Value, op: Op) -> tuple[Value, float] | None:
    """x and c, if the value is op(x, c) for a number c."""
    if _is(value, op):
        for x, other in _either_way(value):
            if (number := scalar(other)) is not None and x.shape == value.shape:
                return x, number
    return None


def _under_root(node: Value, factor: Value) -> Value | None:
    """v, if the node scales its other operand by 1 / sqrt(v) through `factor`."""
    if node.op is MULTIPLY and _is(factor, OPS["rsqrt"]):
        return factor.inputs[0]
    if node.op is MULTIPLY:
        if not _is(factor, DIVIDE) or scalar(factor.inputs[0]) != 1:
            return None
        factor = factor.inputs[1]
    return factor.inputs[0] if _is(factor, OPS["sqrt"]) else None


def _row_mean(value: Value) -> tuple[Value, int] | None:
    """x and the first axis, if the value is the mean of x from that axis on."""
    if not _is(value, MEAN) or not value.attrs["keepdims"] or not (axes := value.attrs["axes"]):
        return None
    return (value.inputs[0], axes[0]) if axes == tuple(range(axes[0], value.ndim)) else None


def _norm(node: Value) -> Value | None:
    for x, factor in _either_way(node):
        if (shifted := _under_root(node, factor)) is None or x.shape != node.shape:
            continue
        variance, eps = _with_scalar(shifted, ADD) or (shifted, 0.0)
        if not eps >= 0 or not (mean := _row_mean(variance)):
            continue
        squares, axis = mean
        if squares.op not in (OPS["square"], MULTIPLY) or any(v is not x for v in squares.inputs):
            continue
        if _is(x, OPS["subtract"]) and (center := _row_mean(x.inputs[1])):
            if center[0] is x.inputs[0] and center[1] == axis:
                return center[0].layer_norm(eps=eps, axis=axis)
        return x.rms_norm(eps=eps, axis=axis)
    return None


def _affine(node: Value, uses: Uses) -> Value | None:
    """Makes a constant factor or offset the weight or bias of the normalization before it."""
    for norm, other in _either_way(node):
        if norm.op not in (LAYER_NORM, RMS_NORM) or uses(norm) > 1:
            continue
        vector = per_channel(other, norm)
        if vector is not None and len(norm.inputs) == (1 if node.op is MULTIPLY else 2):
            return norm.with_inputs(*norm.inputs, Value.new_constant(vector))
    return None


class _Scores(NamedTuple):
    """product * scale + mask."""

    product: Value
    scale: float = 1.0
    mask: Value | None = None

    def masked(self, mask: Value) -> _Scores:
        mask = _unbroadcast(mask)
        return self._replace(mask=mask if self.mask is None else self.mask + mask)


def _unbroadcast(value: Value) -> Value:
    return value.inputs[0] if value.op is BROADCAST else value


def _scaled(value: Value) -> tuple[Value, float] | None:
    """x and c, if the value is x * c for a positive number c."""
    for op, power in (MULTIPLY, 1), (DIVIDE, -1):
        if (found := _with_scalar(value, op)) and 0 < found[1] < math.inf:
            return found[0], found[1] ** power
    return None


def _scores(value: Value, uses: Uses, steps: int = 4) -> _Scores | None:
    if uses(value) > 1 or not steps:
        return None
    if _is(value, MATMUL):
        return _Scores(value)
    if scaled := _scaled(value):
        x, factor = scaled
        if inner := _scores(x, uses, steps - 1):
            mask = None if inner.mask is None else inner.mask * factor
            return _Scores(inner.product, inner.scale * factor, mask)
    elif _is(value, ADD):
        for x, mask in _either_way(value):
            if inner := _scores(x, uses, steps - 1):
                return inner.masked(mask)
    elif _is(value, WHERE):
        condition, *choices = value.inputs
        for x, fill in choices, choices[::-1]:
            low = scalar(_unbroadcast(fill))
            if low is not None and low <= _MASKED and (inner := _scores(x, uses, steps - 1)):
                numbers = (x.operand(0 if choice is x else low) for choice in choices)
                return inner.masked(_unbroadcast(condition).where(*numbers))
    return None


def _unscaled(value: Value) -> tuple[Value, float]:
    """The query or key without the share of the scale that some exporters give it."""
    if value.op is TRANSPOSE and (scaled := _scaled(value.inputs[0])):
        return transposed(scaled[0], value.attrs["axes"]), scaled[1]
    return _scaled(value) or (value, 1.0)


def _shared_heads(value: Value) -> Value:
    """The key or value before each of its heads was repeated for a group of queries."""
    stored, axes = value, (0, 1, 2, 3)
    if value.op is TRANSPOSE and value.ndim == 4:
        stored, axes = value.inputs[0], value.attrs["axes"]
    if stored.op is not RESHAPE or stored.ndim != 4 or stored.inputs[0].op is not BROADCAST:
        return value
    heads, repeated = axes[1], stored.inputs[0]
    source = repeated.inputs[0]
    front, back = stored.shape[:heads], stored.shape[heads + 1 :]
    if (
        repeated.ndim != 5
        or (repeated.shape[:heads], repeated.shape[heads + 2 :]) != (front, back)
        or source.shape != (*front, repeated.shape[heads], 1, *back)
    ):
        return value
    return source.squeeze(heads + 1).transpose(axes)


def _attention(node: Value, uses: Uses) -> Value | None:
    weights, value = node.inputs
    readers = 1
    if _is(weights, WHERE):
        # PyTorch gives a query that sees no key zeros in this way, as the attention op does.
        test, zero, weights = weights.inputs
        is_nan = test.op is OPS["not_equal"] and all(x is weights for x in test.inputs)
        if not is_nan or scalar(_unbroadcast(zero)) != 0:
            return None
        readers = 3
    if not _is(weights, SOFTMAX) or uses(weights) > readers:
        return None
    scores = _scores(weights.inputs[0], uses)
    if scores is None or not 2 <= node.ndim <= 4:
        return None
    (query, query_scale), (key, key_scale) = map(_unscaled, scores.product.inputs)
    if any(operand.shape[:-2] != node.shape[:-2] for operand in (query, key, value)):
        return None
    key = transposed(key, (*range(key.ndim - 2), key.ndim - 1, key.ndim - 2))
    shared_key, shared_value = _shared_heads(key), _shared_heads(value)
    if shared_key.shape[:-1] == shared_value.shape[:-1]:
        key, value = shared_key, shared_value
    scale = scores.scale * query_scale * key_scale
    try:
        result = query.attention(key, value, scores.mask, scale=scale)
    except Error:  # The mask is larger than the scores, or the dtypes differ.
        return None
    return result if result.dtype == node.dtype else None
