"""Rules for matrix products and attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from xgraph.formats.foreign import permuted
from xgraph.formats.onnx.export.calls import call, call_for, cast, folded
from xgraph.formats.onnx.export.quantization import dynamic_parts, real
from xgraph.formats.onnx.export.widening import stored_like
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32, INT4, INT8, INT32, UINT8, Array
from xgraph.ir.packed_int4 import to_pairs
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.ops.bias import accumulator_bias, oversized_bias
from xgraph.ops.matrix import causal_diagonal, for_each_head, sums_integers
from xgraph.ops.quantization import dynamic_block
from xgraph.value import Value

#: MatMulNBits takes the powers of two between these.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128
#: The `accuracy_level` that lets MatMulNBits round its input to int8.
_INT8_ACCURACY = 4


def real_bias(node: Value) -> Value | None:
    """A product's bias. One that joins a sum of integers is stored in that sum's unit."""
    if len(node.inputs) < 3:
        return None
    x, weights, bias = operands = [folded(operand) for operand in node.inputs]
    if (
        not sums_integers(x, weights)
        or x.quant is DYNAMIC
        or not (node.quant or bias.dtype == INT32)
    ):
        return real(bias)
    assert x.quant is not None and weights.quant is not None
    unit = x.quant.scale * weights.quant.scale
    if bias.data is None:
        return real(bias) * unit if bias.dtype == INT32 and not bias.quant else real(bias)
    if (oversized := oversized_bias(node.with_inputs(*operands))) is not None:
        return Value.new_constant(oversized)
    steps = accumulator_bias(bias, bias.data, unit).astype(INT32)
    return real(Value.new_constant(steps, Quant(unit, axis=weights.quant.axis)))


def _fully_connected(node: Value) -> Value:
    x, weights, bias = node.inputs[0], folded(node.inputs[1]), real_bias(node)
    if 0 in x.dims:
        result = Value.lift(0.0) if bias is None else bias
        return stored_like(node, result.broadcast_to(node.dims))
    product = _in_blocks(node, x, weights)
    if product is None:
        product = _with_dynamic_scales(node, x, weights)
    if product is None and (x.ndim == 2 or weights.quant or weights.data is None):
        flat = dims.product(x.dims[:-1]), x.dims[-1]
        rows = (
            real(x.reshape(flat)) if x.quant and x.quant is not DYNAMIC else real(x).reshape(flat)
        )
        result = call("Gemm", rows, real(weights), bias, dims=(flat[0], node.dims[-1]), transB=1)
        return stored_like(node, result).reshape(node.dims)
    if product is None:
        product = call("MatMul", real(x), real(weights, (1, 0)), dims=node.dims)
    return stored_like(node, product if bias is None else product + bias)


def _packed(numbers: Array, length: int) -> Array:
    """Rows of int4 or bytes, as unsigned numbers that fill whole bytes and at least this length."""
    if numbers.dtype == INT4:
        raw, length = to_pairs(numbers) ^ 0x88, dims.ceil_divide(length, 2)
    else:
        raw = numbers.view(UINT8) ^ (0x80 if numbers.dtype == INT8 else 0)
    return np.pad(raw, ((0, 0), (0, length - raw.shape[1])))


def _in_blocks(node: Value, x: Value, weights: Value) -> Value | None:
    quant, data = weights.quant, weights.data
    if quant is None or data is None or not (quant.block or data.dtype == INT4):
        return None
    block = math.gcd(quant.block or 0, _LARGEST_BLOCK)
    if block < _SMALLEST_BLOCK or (x.quant is not DYNAMIC and sums_integers(x, weights)):
        return None
    rows, length = data.shape
    count = dims.ceil_divide(length, block)
    own_blocks = np.arange(count) * block // (quant.block or length)
    scales, zeros = (
        np.broadcast_to(a, (rows, a.shape[1]))[:, own_blocks]
        for a in (b if quant.block else b.reshape(-1, 1) for b in (quant.scale, quant.zero_point))
    )
    is_centered = data.dtype != UINT8 and not zeros.any()
    rounds = dynamic_block(x) == block
    return call(
        "com.microsoft.MatMulNBits",
        real(x.inputs[0] if rounds else x),
        _packed(data, count * block).reshape(rows, count, -1),
        scales,
        None if is_centered else _packed(zeros.astype(data.dtype), count),
        dims=node.dims,
        K=length,
        N=rows,
        bits=4 if data.dtype == INT4 else 8,
        block_size=block,
        accuracy_level=_INT8_ACCURACY * rounds,
    )


def _with_dynamic_scales(node: Value, x: Value, weights: Value) -> Value | None:
    """MatMulInteger takes one zero point for its input, so several are taken off afterwards."""
    quant, data = weights.quant, weights.data
    if (
        x.quant is not DYNAMIC
        or not sums_integers(x, weights)
        or data is None
        or data.dtype != INT8
    ):
        return None
    assert quant is not None
    if quant.zero_point.any():
        return None
    if all(size == 1 for size in x.dims[: -x.attrs["axes"]]):
        quantize = functools.partial(call, "DynamicQuantizeLinear", real(x.inputs[0]), results=3)
        scale, zero_point = quantize(index=1, dims=()), quantize(index=2, dims=(), dtype=UINT8)
        operands = quantize(dtype=UINT8), data.T, zero_point
        total = call("MatMulInteger", *operands, dims=node.dims, dtype=INT32)
        return total.astype(FLOAT32) * (scale * quant.scale)
    steps, scale, zero_point = dynamic_parts(x)
    stored = cast(steps, UINT8)
    total = call("MatMulInteger", stored, data.T, dims=node.dims, dtype=INT32)
    total -= cast(zero_point, INT32) * data.sum(1, INT32)
    return total.astype(FLOAT32) * scale * quant.scale


def _matmul(node: Value) -> Value:
    x, weights = node.inputs[0], folded(node.inputs[1])
    if weights.quant and weights.data is not None and weights.ndim == 2:
        # Before a MatMul of such weights, ONNX Runtime would round a float input to 8 bits.
        return x.fully_connected(permuted(weights, (1, 0)), quant=node.quant)
    if 0 in x.dims:
        return stored_like(node, Value.lift(0.0).broadcast_to(node.dims))
    return stored_like(node, call("MatMul", *map(real, node.inputs), dims=node.dims))


def _attention(node: Value) -> Value:
    (query, key, _, *masks), scale = node.inputs, node.attrs["scale"]
    diagonal = causal_diagonal(node.attrs["causal"], query.dims[2], key.dims[2])
    # ONNX Runtime's Attention takes no empty operand, which a dynamic one may be.
    may_be_empty = 0 in key.dims or not dims.is_static(query.dims + key.dims)
    if masks or diagonal or node.attrs["window"] or not scale > 0 or may_be_empty:
        return attention_in_steps(node)
    return call_for(node, "Attention", *node.inputs, scale=scale, is_causal=diagonal == 0)


def attention_in_steps(node: Value) -> Value:
    query, key, value, *masks = node.inputs
    softmax, window = node.attrs["softmax"], node.attrs["window"]
    queries, keys = query.dims[2], key.dims[2]
    diagonal = causal_diagonal(node.attrs["causal"], queries, keys)
    if key.dims[1] != query.dims[1]:
        key, value = (for_each_head(x, query.dims[1]) for x in (key, value))
    scores = query @ key.swapaxes(2, 3) * node.attrs["scale"]
    if masks:
        mask, *keep = masks
        scores = (keep[0].where(scores, 0) if keep else scores) + mask
        if softmax == "hiding":
            scores = (mask == -math.inf).where(-math.inf, scores)
    if diagonal is not None:
        behind = node.new_range(diagonal, queries, 1)[:, None] - node.new_range(0, keys, 1)
        scores = ((behind >= 0) & (behind < window) if window else behind >= 0).where(
            scores, -math.inf
        )
    weights = scores.softmax()
    if softmax == "nan_to_zero":
        weights = weights.isnan().where(0, weights)
    elif softmax == "safe" or (softmax == "hiding" and (masks or diagonal or window)):
        weights = (scores == -math.inf).where(0, weights)
    return weights @ value


RULES: dict[str, Callable[[Value], Value]] = {
    "fully_connected": _fully_connected,
    "matmul": _matmul,
    "attention": _attention,
}
