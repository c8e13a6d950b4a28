"""Ops that a payload lacks, in terms of ops that it has."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from xgraph.compiler.rewrite.fold import scalar
from xgraph.formats.foreign import require
from xgraph.ir.dtypes import Array
from xgraph.ops.matrix import causal_band
from xgraph.value import Value


def scalar_operand(node: Value) -> float | None:
    """A node's second operand, if that is one constant number."""
    x, y = node.inputs
    return scalar(y) if y.ndim <= x.ndim else None


def silu(node: Value) -> Value:
    return node.inputs[0] * node.inputs[0].sigmoid()


def hardsigmoid(node: Value) -> Value:
    return (node.inputs[0] / 6 + 0.5).clip(0, 1)


def approx_gelu(node: Value) -> Value:
    x = node.inputs[0]
    return x * ((x.square() * 0.044715 + 1) * x * (2 * math.sqrt(2 / math.pi))).sigmoid()


def _norm(center: Callable[[Value], Value]) -> Callable[[Value], Value]:
    def rule(node: Value) -> Value:
        # Squares overflow float16 long before the result would.
        x, *affine = (operand.astype(np.float32) for operand in node.inputs)
        x = center(x)
        x = x * (x.mean_squared(-1, keepdims=True) + node.attrs["eps"]).rsqrt()
        for op, operand in zip((Value.multiply, Value.add), affine, strict=False):
            x = op(x, operand)
        return x.astype(node.dtype)

    return rule


layer_norm = _norm(lambda x: x - x.mean(-1, keepdims=True))
rms_norm = _norm(lambda x: x)


def causal_mask(node: Value) -> Array:
    queries, keys = (int(x.dims[2]) for x in node.inputs[:2])
    seen = causal_band(node.attrs["causal"], node.attrs["window"], queries, keys)
    require(bool(seen.any(1).all()), "attention in which a query sees no key has no equivalent")
    return np.where(seen, 0, -np.inf).astype(node.dtype)


def attention_operands(node: Value) -> list[Value]:
    """With the key and the value as wide as the query."""
    query, key, value, *masks = node.inputs
    return [query, *(x if x.quant else x.astype(query.real_dtype) for x in (key, value)), *masks]


def attention(node: Value) -> Value:
    """With a mask only if the softmax is plain, which makes NaN of a query that sees no key."""
    query, key, value, *masks = attention_operands(node)
    plain = node.attrs["softmax"] == "plain"
    require(plain or not masks, "attention with a mask has no equivalent")
    grouped = query.split_dim(1, (key.dims[1], -1)).fuse_dims(2, 2)
    scores = (grouped @ key.swapaxes(2, 3)) * node.attrs["scale"]
    if masks:
        (mask, *keep), by_head = masks, scores.reshape(*query.dims[:3], key.dims[2])
        scores = ((keep[0].where(by_head, 0) if keep else by_head) + mask).reshape(scores.dims)
    if node.attrs["causal"] != "none":
        scores += np.tile(causal_mask(node), (int(query.dims[1] // key.dims[1]), 1))
    return (scores.softmax() @ value).reshape(node.dims)


def padded_image(x: Value, sides: tuple[int, ...], fill: float = 0) -> Value:
    """`sides` is (top, bottom, left, right)."""
    return x.pad(((0, 0), sides[:2], sides[2:], (0, 0)), fill) if any(sides) else x


def scales_follow_sizes(resize: Value) -> bool:
    sizes = zip(resize.attrs["scale"], resize.inputs[0].dims[1:3], resize.dims[1:3], strict=True)
    return all(scale == 0 or scale * old == new for scale, old, new in sizes)
