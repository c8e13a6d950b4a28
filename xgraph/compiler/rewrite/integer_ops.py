"""Turns float ops between dequantize and quantize into ops on the stored integers."""

from __future__ import annotations

import numpy as np

from xgraph.compiler.rewrite.engine import Uses, rewrite
from xgraph.compiler.rewrite.fold import same_numbers, scalar, transposed_constant
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.quant import DYNAMIC
from xgraph.ops.elementwise import CLAMP
from xgraph.ops.matrix import FULLY_CONNECTED, MATMUL, sums_integers
from xgraph.ops.pooling import MAX_POOL2D
from xgraph.ops.quantization import DEQUANTIZE, QUANTIZE, quantize_array
from xgraph.ops.shape import PAD, RESHAPE, TRANSPOSE
from xgraph.value import Value


def use_integer_ops(graph: Graph) -> Graph:
    def rule(node: Value, uses: Uses) -> Value | None:
        try:
            if node.op is QUANTIZE:
                return _absorb_quantize(node, uses)
            if node.op.is_product:
                return _product(node)
            if node.inputs and node.inputs[0].op is DEQUANTIZE:
                return _defer_dequantize(node)
        except Error:  # The op has no integer form for these operands, so it stays in floats.
            pass
        return None

    return rewrite(graph, rule)


def _stored(value: Value) -> Value | None:
    """The 8-bit value with one scale that `value` dequantizes."""
    if value.op is not DEQUANTIZE:
        return None
    source = value.inputs[0]
    plain = source.quant and source.quant.per_tensor
    return source if plain and source.dtype in (dtypes.INT8, dtypes.UINT8) else None


def only_chooses(node: Value) -> bool:
    """Whether each result is zero or an element of the first operand."""
    pads_zeros = node.op is PAD and scalar(node.inputs[1]) == 0
    return node.op.only_moves_data or node.op is MAX_POOL2D or pads_zeros


def clamps_nothing(clamp: Value, stored: Value) -> bool:
    """Whether the quantized value saturates within the clamp's bounds anyway."""
    assert stored.quant is not None
    bounds = np.array([clamp.attrs["min"], clamp.attrs["max"]])
    limits = quantize_array(bounds, stored.quant, stored.dtype)
    return tuple(limits) == dtypes.integer_range(stored.dtype)


def _defer_dequantize(node: Value) -> Value | None:
    """Ops that only choose among elements can choose among the stored ones."""
    source = node.inputs[0].inputs[0]
    if source.data is not None and node.op in (TRANSPOSE, RESHAPE):
        weights = _rearranged(source, node)
        return None if weights is None else weights.dequantize()
    if not only_chooses(node) or _stored(node.inputs[0]) is None or _may_pool_nothing(node):
        return None
    return node.with_inputs(source, *node.inputs[1:]).dequantize()


def _may_pool_nothing(node: Value) -> bool:
    """Whether a window may hold only padding, which gives a -inf that no stored number can."""
    if node.op is not MAX_POOL2D:
        return False
    kernel, dilation = node.attrs["kernel"], node.attrs["dilation"]
    return any(
        size != 0 and (dilation[side // 2] > 1 or not dims.less(size, kernel[side // 2]))
        for side, size in enumerate(node.attrs["padding"])
    )


def _lifts_zero(node: Value) -> bool:
    """Whether it clamps what may be NaN away from 0, which is what NaN is quantized as."""
    if node.op is not CLAMP or node.attrs["min"] <= 0 <= node.attrs["max"]:
        return False
    source = node.inputs[0].op
    return source is not DEQUANTIZE and not source.is_product


def _rearranged(weights: Value, node: Value) -> Value | None:
    """Quantized weights after a transpose or a reshape, if their scales can follow."""
    quant = weights.quant
    assert quant is not None and weights.data is not None
    if quant.block or not dims.is_static(node.dims):
        return None
    if node.op is TRANSPOSE:
        return transposed_constant(weights, node.attrs["axes"])
    if (axis := quant.axis) is not None and node.dims[: axis + 1] != weights.dims[: axis + 1]:
        return None
    return same_numbers(node.op.reference(weights.data, **node.attrs), weights, quant)


def _product(node: Value) -> Value | None:
    x, weights, *bias = node.inputs
    op, attributes = node.op, node.attrs
    if op is MATMUL and weights.ndim == 2 and weights.op is TRANSPOSE and weights.owner is None:
        op, weights = FULLY_CONNECTED, weights.inputs[0]
    if weights.op is not DEQUANTIZE or node.quant:
        return None
    weights, stored = weights.inputs[0], _stored(x)
    if stored is not None and sums_integers(stored, weights):
        x = stored
        bias = [b.inputs[0] if b.op is DEQUANTIZE else b for b in bias]
    elif weights.data is None:
        return None
    return node.apply(op, x, weights, *bias, **attributes)


def _absorb_quantize(node: Value, uses: Uses, steps: int = 4) -> Value | None:
    """The op before this quantize, made to store its result itself."""
    result, quant = node.inputs[0], node.quant
    assert quant is not None
    if not quant.per_tensor:
        return None
    commutes = result.op in (CLAMP, RESHAPE, TRANSPOSE) and not _lifts_zero(result)
    if commutes and uses(result) == 1 and steps:
        # Quantizing keeps the order of numbers, so it can come before these.
        inner = _absorb_quantize(node.with_inputs(result.inputs[0]), uses, steps - 1)
        if inner is not None:
            idle = result.op is CLAMP and clamps_nothing(result, inner)
            return inner if idle else result.with_inputs(inner)
    if result.op is DEQUANTIZE:
        source = result.inputs[0]
        return source if (source.quant, source.dtype) == (quant, node.dtype) else None
    if result.dtype != dtypes.FLOAT32 or uses(result) > 1 or not result.inputs:
        return None
    operands = list(result.inputs)
    if result.op.is_product:
        if not sums_integers(*operands[:2]) or operands[0].quant is DYNAMIC:
            return None
    elif result.op.quantized in ("real", "keeps"):
        for position, operand in enumerate(result.inputs):
            if (stored := _stored(operand)) is not None:
                operands[position] = stored
            elif operand.owner is not None:
                return None
    else:
        return None
    fused = node.apply(result.op, *operands, quant=quant, **result.attrs)
    return fused if fused.dtype == node.dtype else None
