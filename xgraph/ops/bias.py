"""How the bias of a product of integers joins its 32-bit sum, on every device."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.node import Node
from xgraph.ir.quant import Quant
from xgraph.ops.matrix import may_overflow
from xgraph.ops.quantization import real_values, saturate, stored

AnyNode = TypeVar("AnyNode", bound=Node)

#: A sum of this many products of bytes is below 2^29.
_SHORT_SUM = 1 << 13


def accumulator_bias(bias: Node, contents: Array, unit: Array) -> Array:
    """A bias as integers in the accumulator's `unit`, the input's scale times the weights'."""
    if bias.dtype == dtypes.INT32 and (
        bias.quant is None or np.allclose(bias.quant.scale, unit, 1e-5, 0)
    ):
        return contents.astype(np.int64) - (bias.quant.zero_point if bias.quant else 0)
    return saturate(real_values(bias, contents) / unit, np.array(0), dtypes.INT32).astype(np.int64)


def oversized_bias(node: Node) -> Array | None:
    """For a product of integers with fixed scales: its constant bias as float32, if 32 bits have
    no room for it beside the sum. That befalls a channel whose weights are all near zero.
    """
    x, weights, *rest = node.inputs
    if not rest or (data := rest[0].data) is None or not x.quant or not weights.quant:
        return None
    plain = rest[0].dtype == dtypes.INT32 and rest[0].quant is None
    with np.errstate(all="ignore"):
        unit = (x.quant.scale * weights.quant.scale.reshape(-1)).astype(np.float64)
        bias = data * unit if plain else real_values(rest[0], data)
        steps = np.ceil(abs(bias / unit) * 1.0001)
        return bias.astype(np.float32) if may_overflow(x, weights, bias=steps) else None


def with_room_for_bias(node: AnyNode) -> AnyNode:
    """A quantized product with an oversized bias, with those channels in coarser units.

    Their weights lose low bits, which add up to less than a 2^-9 part of the bias.
    """
    bias = oversized_bias(node) if node.quant else None
    x, weights, *_ = node.inputs
    if bias is None or weights.data is None or weights.data.size > len(bias) * _SHORT_SUM:
        return node
    assert x.quant is not None and weights.quant is not None
    old = stored(weights, weights.data)
    with np.errstate(all="ignore"):
        unit = (x.quant.scale * old.scale.reshape(-1)).astype(np.float64)
        steps = bias / unit
        factor = np.where(abs(steps) > 1 << 30, 2 ** np.ceil(np.log2(abs(steps)) - 30), 1)
        scale = (old.scale.reshape(-1) * factor).astype(np.float32)
    if not np.isfinite(scale).all() or not np.isfinite(steps).all():
        return node
    rounded = np.rint(old.centered() / factor.reshape(-1, *[1] * (weights.ndim - 1)))
    data = (rounded.astype(np.int32) + old.zero_point).astype(weights.dtype)
    given = node.inputs[2]
    assert given.data is not None
    unchanged = accumulator_bias(given, given.data, unit.astype(np.float32))
    whole = np.where(factor > 1, np.rint(steps / factor), unchanged)
    coarser = node.new_constant(data, Quant(scale, weights.quant.zero_point, axis=0))
    return node.with_inputs(x, coarser, node.new_constant(whole.astype(np.int32)))  # type: ignore[arg-type]
