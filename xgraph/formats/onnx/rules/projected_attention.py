"""ONNX Runtime's Attention and QAttention, which include the product that projects the input."""

from __future__ import annotations

from typing import Any

from xgraph.formats.binding import Labelled, Weights
from xgraph.formats.composites import split_sizes
from xgraph.formats.foreign import require
from xgraph.formats.onnx.operands import Operand
from xgraph.formats.onnx.rules.attention import attend_by_heads, split_heads
from xgraph.formats.onnx.rules.quantized_ops import (
    dynamic_quantize_matmul,
    matmul_integer_to_float,
)
from xgraph.formats.onnx.table import rule
from xgraph.ir.node import Ints
from xgraph.ops.method import check_rank, check_size
from xgraph.value import Value


def _self_attention(
    projected: Value,
    padding: Value | None,
    past: Value | None,
    bias: Value | None = None,
    *,
    do_rotary: bool = False,
    past_present_share_buffer: bool = False,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    num_heads: int,
    outputs: int,
    **options: Any,
) -> tuple[Value, ...]:
    """ONNX Runtime's CPU has neither `do_rotary` nor `past_present_share_buffer`."""
    require(not do_rotary, "do_rotary is not supported")
    require(not past_present_share_buffer, "past_present_share_buffer is not supported")
    require(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes must hold three sizes")
    require(num_heads > 0, "num_heads must be positive")
    check_rank(projected, 3, "the input")
    widths = qkv_hidden_sizes or (projected.dims[2] // 3,) * 3
    q, k, v = (split_heads(part, num_heads) for part in split_sizes(projected, widths, 2))
    pasts = None
    if past is not None:
        check_rank(past, 5, "the past")
        check_size(past.dims[0], 2, "the past's first size")
        pasts = past[0], past[1]
    if padding is not None and padding.dims[1:] == (1,):  # It treats all keys alike.
        padding = None
    result, k, v = attend_by_heads(q, k, v, padding, bias, pasts, **options)
    return (result, k.stack(v)) if outputs > 1 else (result,)


_OPTIONS = _self_attention, attend_by_heads


@rule("com.microsoft.Attention", also=_OPTIONS)
def attention(
    x: Value,
    weights: Weights,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Operand = None,
    **options: Any,
) -> tuple[Value, ...]:
    """`past_sequence_length` concerns only `past_present_share_buffer`."""
    check_rank(weights, 2, "the weights")
    projected = x.fully_connected(weights.T, bias)
    return _self_attention(projected, mask_index, past, attention_bias, **options)


@rule("com.microsoft.QAttention", also=_OPTIONS)
def quantized_attention(
    x: Labelled,
    weights: Labelled,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask_index: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    **options: Any,
) -> tuple[Value, ...]:
    parameters = x_scale, weights_scale, x_zero, weights_zero
    projected = matmul_integer_to_float(x, weights, *parameters, bias)
    return _self_attention(projected, mask_index, past, **options)


@rule("xgraph.DynamicQuantizeAttention", also=_OPTIONS)
def dynamic_quantize_attention(
    x: Value,
    weights: Labelled,
    bias: Value,
    weights_scale: Value,
    mask_index: Value | None = None,
    zero_point: Value | None = None,
    past: Value | None = None,
    **options: Any,
) -> tuple[Value, ...]:
    projected = dynamic_quantize_matmul(x, weights, weights_scale, zero_point, bias)
    return _self_attention(projected, mask_index, past, **options)
