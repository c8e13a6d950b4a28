"""The standard's Attention, and ONNX Runtime's MultiHeadAttention."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from xgraph.compiler.rewrite.size_arithmetic import equal
from xgraph.errors import Error
from xgraph.formats.binding import Labelled
from xgraph.formats.composites import positions, slice_axis
from xgraph.formats.foreign import require
from xgraph.formats.onnx.operands import FixedSizes, Operand, plain
from xgraph.formats.onnx.table import rule
from xgraph.formats.onnx.tensors import graph_dtype, stored_dtype
from xgraph.ir import dims, dtypes
from xgraph.ops.method import check_rank, check_size, integer
from xgraph.value import Value

_WIDEST_WINDOW = 1 << 24
_LOWEST = float(np.finfo(np.float32).min)


def split_heads(x: Value, heads: int | None) -> Value:
    """[batch, heads, tokens, channels], which a tensor of rank 4 is already."""
    if x.ndim != 3:
        return x
    if not heads:
        raise Error("inputs of rank 3 need q_num_heads and kv_num_heads")
    return x.split_dim(2, (heads, -1)).swapaxes(1, 2)


def join_heads(x: Value) -> Value:
    return x.swapaxes(1, 2).fuse_dims(2, 2)


def refuse_inputs(**inputs: Operand) -> None:
    for name, operand in inputs.items():
        require(operand is None, f"the input {name} is not supported")


def cache_for(new: Value, past: Value, fixed: FixedSizes) -> Value:
    """The past keys or values. Exporters may name their head count and size, which `new` fixes."""
    check_rank(past, 4, "the past")
    for axis, what in (0, "batch size"), (1, "head count"), (3, "head size"):
        check_size(past.dims[axis], new.dims[axis], f"the past's {what}")
        if axis and (name := dims.name_of(past.dims[axis])) and isinstance(new.dims[axis], int):
            fixed[name] = int(new.dims[axis])
    return past.reshape(past.dims[0], new.dims[1], past.dims[2], new.dims[3])


def _alignment(offset: Any, query: Value, key: Value) -> Literal["start", "end", False]:
    """What `causal` must be for the first query to see the keys up to this one, if any fits."""
    if isinstance(offset, Value):
        return False
    return "start" if offset == 0 else "end" if offset == key.dims[2] - query.dims[2] else False


@rule("Attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: bool,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float,
    softmax_precision: int = 1,
    outputs: int,
) -> Any:
    """`softmax_precision` is met by float32, unless it asks for more."""
    graph_dtype(stored_dtype(softmax_precision))
    if softcap or outputs > 3:
        return NotImplemented
    q, k, v = map(split_heads, (query, key, value), (q_num_heads, kv_num_heads, kv_num_heads))
    # The position among the keys of the first query.
    offset: Any = 0
    if (past_key is None) != (past_value is None):
        raise Error("past_key and past_value go together")
    if past_key is not None and past_value is not None:
        offset = past_key.dims[2]
        k, v = past_key.concatenate(k, axis=2), past_value.concatenate(v, axis=2)
    keys, seen = positions(k.dims[2]), []
    if nonpad_kv_seqlen is not None:
        lengths = nonpad_kv_seqlen.reshape(-1, 1, 1, 1)
        offset = lengths - q.dims[2] if past_key is None else offset
        seen.append(keys < lengths)
    causal = is_causal and _alignment(offset, q, k)
    window = left_window_size + 1 if causal and 0 <= left_window_size < _WIDEST_WINDOW else None
    ahead = keys - positions(q.dims[2], 1) - offset
    seen += [ahead <= 0] * (is_causal and not causal)
    seen += [ahead >= -left_window_size] * (left_window_size >= 0 and not window)
    seen += [ahead <= right_window_size] * (right_window_size >= 0 and not is_causal)
    if mask is not None:
        mask = mask.where(0.0, -math.inf) if mask.dtype == dtypes.BOOL else mask
        if (missing := k.dims[2] - mask.dims[-1]) != 0:
            mask = mask.pad([(0, 0)] * (mask.ndim - 1) + [(0, missing)], -math.inf)
    for allowed in seen:
        mask = allowed.where(0.0 if mask is None else mask, -math.inf)
    result = q.attention(k, v, mask, causal=causal, window=window, scale=scale)
    return join_heads(result) if query.ndim == 3 else result, k, v


def _projections(query: Value, key: Value | None, value: Value | None, heads: int) -> list[Value]:
    """The query, key and value by heads, from whichever way they are packed."""
    if key is None:
        require(query.ndim == 5 and query.dims[3] == 3, "without a key, the query must pack all 3")
        parts = [query[:, :, :, i].swapaxes(1, 2) for i in range(3)]
    elif value is None:
        require(key.ndim == 5 and key.dims[3] == 2, "without a value, the key must pack both")
        parts = [query, *(key[:, :, :, i].swapaxes(1, 2) for i in range(2))]
    else:
        parts = [query, key, value]
    parts = [split_heads(part, heads) for part in parts]
    for part in parts:
        check_rank(part, 4, "a query, key or value by heads")
        check_size(part.dims[1], heads, "the head count")
    return parts


def _unpadded(mask: Value, batch: dims.Dim, keys: dims.Dim) -> Value:
    """Which keys each query sees, by any form of padding mask."""
    if mask.ndim in (2, 3):
        return (mask > 0).expand_dims((1, 2) if mask.ndim == 2 else 1)
    check_rank(mask, 1, "a padding mask that is not of rank 2 or 3")
    if mask.dims[0] == batch:
        return positions(keys) < mask.astype(dtypes.INT64).reshape(batch, 1, 1, 1)
    # It starts with each sequence's end. Their starts may follow, or else offsets for a GPU.
    has_starts, has_offsets = (equal(mask.dims[0], n) for n in (2 * batch, 3 * batch + 2))
    count = batch * (1 + has_starts) + (2 * batch + 2) * has_offsets
    check_size(mask.dims[0], count, "the count of lengths in the padding mask")
    bounds = mask.astype(dtypes.INT64).reshape(count, 1, 1, 1)
    starts = slice_axis(bounds, 0, batch * has_starts, batch) * has_starts
    return (positions(keys) >= starts) & (positions(keys) < slice_axis(bounds, 0, 0, batch))


def attend_by_heads(
    q: Value,
    k: Value,
    v: Value,
    padding: Value | None,
    mask: Value | None,
    pasts: tuple[Value, Value] | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0,
    unidirectional: bool = False,
    fixed: FixedSizes,
) -> tuple[Value, Value, Value]:
    """What ONNX Runtime's attention operators share. It gives the result, keys and values."""
    offset: dims.Dim = 0
    if pasts is not None:
        offset = pasts[0].dims[2]
        k = cache_for(k, pasts[0], fixed).concatenate(k, axis=2)
        v = cache_for(v, pasts[1], fixed).concatenate(v, axis=2)
    if padding is not None:
        padding = _unpadded(padding, q.dims[0], k.dims[2]).where(0.0, mask_filter_value)
        mask = padding if mask is None else mask + padding
    # Later keys get the lowest float, so a query that sees only padding of that value sees them.
    ties = padding is not None and mask_filter_value <= _LOWEST
    causal = unidirectional and not ties and _alignment(offset, q, k)
    if unidirectional and not causal:
        seen = positions(k.dims[2]) <= positions(q.dims[2], 1) + offset
        mask = seen.where(0.0 if mask is None else mask, _LOWEST if ties else -math.inf)
    return join_heads(q.attention(k, v, mask, causal=causal, scale=scale or None)), k, v


@rule("com.microsoft.MultiHeadAttention", also=[attend_by_heads])
def multi_head_attention(
    query: Value,
    key: Labelled | None = None,
    value: Labelled | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Operand = None,
    cache_indirection: Operand = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Value, ...]:
    refuse_inputs(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    require(num_heads > 0, "num_heads must be positive")
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    parts = list(map(plain, _projections(query, key, value, num_heads)))
    if bias is not None:
        widths = [num_heads * integer(part.dims[3], "the head size") for part in parts]
        check_size(bias.dims[0], sum(widths), "the bias's size")
        # Keys and values that come by heads are from a cache, and have their bias already.
        for i in range(1 if key is not None and key.ndim == 4 else 3):
            start = sum(widths[:i])
            parts[i] += bias[start : start + widths[i]].reshape(num_heads, 1, -1)
    q, k, v = parts
    pasts = None if past_key is None or past_value is None else (past_key, past_value)
    return attend_by_heads(q, k, v, key_padding_mask, attention_bias, pasts, **options)
