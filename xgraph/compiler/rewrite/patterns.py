"""Recognizes normalization, activations, rotary embedding and attention in exporters' small ops."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import numpy as np

from xgraph.compiler.rewrite.activations import activation
from xgraph.compiler.rewrite.attention import attention, grouped_heads
from xgraph.compiler.rewrite.engine import Rule, Uses, rewrite
from xgraph.compiler.rewrite.fold import per_channel, same_numbers, scalar
from xgraph.compiler.rewrite.match import (
    ADD,
    DIVIDE,
    MULTIPLY,
    SUBTRACT,
    either_way,
    is_plain,
    with_scalar,
)
from xgraph.compiler.rewrite.signals import phase
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ir.dtypes import DType
from xgraph.ir.node import MAX_RANK, OPS, Op
from xgraph.ops.matrix import ATTENTION, MATMUL
from xgraph.ops.normalization import LAYER_NORM, RMS_NORM
from xgraph.ops.reduction import MAX, MEAN, SUM
from xgraph.value import Value


def recognize_patterns(graph: Graph, stored: Collection[DType] = ()) -> Graph:
    def rule(node: Value, uses: Uses) -> Value | None:
        if node.dtype not in dtypes.FLOATS or any(operand.quant for operand in node.inputs):
            return None
        results = (
            activation(node, uses, stored) if match is activation else match(node, uses)
            for match in _MATCHERS[node.op]
        )
        return next((result for result in results if result is not None), None)

    return rewrite(graph, dict.fromkeys(_MATCHERS, rule))


def _under_root(node: Value, factor: Value) -> Value | None:
    """v, if the node scales its other operand by 1 / sqrt(v) through `factor`."""
    if node.op is MULTIPLY and is_plain(factor, OPS["rsqrt"]):
        return factor.inputs[0]
    if node.op is MULTIPLY:
        if not is_plain(factor, DIVIDE) or scalar(factor.inputs[0]) != 1:
            return None
        factor = factor.inputs[1]
    return factor.inputs[0] if is_plain(factor, OPS["sqrt"]) else None


def _row_mean(value: Value) -> tuple[Value, int] | None:
    """x and the first axis, if the value is the mean of x from that axis on."""
    if (
        not is_plain(value, MEAN)
        or not value.attrs["keepdims"]
        or not (axes := value.attrs["axes"])
    ):
        return None
    return (value.inputs[0], axes[0]) if axes == tuple(range(axes[0], value.ndim)) else None


def _norm(node: Value, uses: Uses) -> Value | None:
    for x, factor in either_way(node):
        if (shifted := _under_root(node, factor)) is None or x.dims != node.dims:
            continue
        variance, eps = with_scalar(shifted, ADD) or (shifted, 0.0)
        if not eps >= 0 or not (mean := _row_mean(variance)):
            continue
        squares, axis = mean
        if squares.op not in (OPS["square"], MULTIPLY) or any(v is not x for v in squares.inputs):
            continue
        center = _row_mean(x.inputs[1]) if is_plain(x, SUBTRACT) else None
        if center and center[0] is x.inputs[0] and center[1] == axis:
            return center[0].layer_norm(eps=eps, axis=axis)
        return x.rms_norm(eps=eps, axis=axis)
    return None


def _reduced_axis(value: Value, op: Op, x: Value) -> int | None:
    """The one axis, if the value is this reduction of x, shaped to broadcast against it."""
    if not is_plain(value, op) or value.inputs[0] is not x or not value.attrs["keepdims"]:
        return None
    return value.attrs["axes"][0] if len(value.attrs["axes"]) == 1 else None


def _softmax(node: Value, uses: Uses) -> Value | None:
    """exp(s) / sum(exp(s)) or s - log(sum(exp(s))), where s = x - max(x)."""
    top, total = node.inputs
    if node.op is SUBTRACT:
        if not is_plain(total, OPS["log"]):
            return None
        total = total.inputs[0]
    if total.op is not SUM or not is_plain(powers := total.inputs[0], OPS["exp"]):
        return None
    shifted = powers.inputs[0]
    if top is not (shifted if node.op is SUBTRACT else powers) or not is_plain(shifted, SUBTRACT):
        return None
    x, peak = shifted.inputs
    axis = _reduced_axis(total, SUM, powers)
    if axis is None or axis != _reduced_axis(peak, MAX, x):
        return None
    return x.log_softmax(axis) if node.op is SUBTRACT else x.softmax(axis)


def _affine(node: Value, uses: Uses) -> Value | None:
    """Makes a constant factor or offset the weight or bias of the normalization before it."""
    for norm, other in either_way(node):
        if norm.op not in (LAYER_NORM, RMS_NORM) or uses(norm) > 1:
            continue
        vector = per_channel(other, norm)
        if vector is not None and len(norm.inputs) == (1 if node.op is MULTIPLY else 2):
            return norm.with_inputs(*norm.inputs, same_numbers(vector, other))
    return None


def _half(value: Value, x: Value) -> int | None:
    """0 or 1, if the value is that half of each row of x."""
    if not is_plain(value, OPS["slice"]) or value.inputs[0] is not x:
        return None
    (*starts, first), size = value.attrs["start"], value.dims[-1]
    if (*value.dims[:-1], 2 * size) != x.dims or any(starts) or set(value.attrs["step"]) != {1}:
        return None
    return {0: 0, size: 1}.get(first)


def _is_half_turn(value: Value, x: Value) -> bool:
    """Whether the value is concatenate(-x2, x1), for the halves x1 and x2 of each row of x."""
    if not is_plain(value, OPS["concatenate"]) or len(value.inputs) != 2 or value.dims != x.dims:
        return False
    negated, first = value.inputs
    return (
        is_plain(negated, OPS["negative"])
        and _half(negated.inputs[0], x) == 1
        and _half(first, x) == 0
    )


def _rotary(node: Value, uses: Uses) -> Value | None:
    """x * cos + concatenate(-x2, x1) * sin, as one pass that reads the halves where they lie."""
    if not 0 < node.ndim < MAX_RANK or not isinstance(channels := node.dims[-1], int):
        return None
    if not all(is_plain(term, MULTIPLY) and uses(term) == 1 for term in node.inputs):
        return None
    for straight, crossed in either_way(node):
        for (x, cos), (turned, sin) in itertools.product(either_way(straight), either_way(crossed)):
            if _is_half_turn(turned, x) and all(v.dims[-1:] == (channels,) for v in (x, cos, sin)):
                x, cos, sin = (v.split_dim(-1, (2, channels // 2)) for v in (x, cos, sin))
                signed = sin * np.array([[-1], [1]], sin.dtype)
                return (x * cos + x.flip(-2) * signed).reshape(node.dims)
    return None


_MATCHERS: dict[Op, tuple[Rule, ...]] = {
    ADD: (_affine, _rotary),
    SUBTRACT: (_softmax,),
    MULTIPLY: (_norm, activation, _affine),
    DIVIDE: (_norm, activation, _softmax),
    OPS["where"]: (phase,),
    MATMUL: (attention,),
    ATTENTION: (grouped_heads,),
}
