"""ONNX Runtime's GroupQueryAttention.

Each sequence of a batch has a length of its own, and its new keys go right after its old ones. So
the cache grows by zeros, and the keys are then scattered into it. A state does both in place.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from xgraph.compiler.rewrite.sizes import from_sizes, sizes_in
from xgraph.formats.binding import Labelled, Weights
from xgraph.formats.composites import positions
from xgraph.formats.foreign import present, require
from xgraph.formats.onnx.operands import Alike, FixedSizes, Operand
from xgraph.formats.onnx.rules.attention import cache_for, join_heads, refuse_inputs
from xgraph.formats.onnx.rules.rotary import rotate
from xgraph.formats.onnx.table import rule
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim
from xgraph.ops.method import check_choice, check_rank
from xgraph.value import Value

#: The positions of past_key among the inputs, and of present_key among the outputs.
_PAST_AND_PRESENT = 3, 1
_BAD_WINDOW = "local_window_size must be -1, or positive in causal attention"


class _Sequences(NamedTuple):
    """Where a run's tokens lie in the cache."""

    tokens: Dim
    #: How many keys attention reads, and how many the cache holds afterwards.
    keys: Dim
    capacity: Dim
    #: [batch, 1]: each sequence's count of keys after this run, and before it.
    ends: Value
    starts: Value
    #: Whether this is a first prompt, which may be padded on the right.
    is_first: Value

    @classmethod
    def of(
        cls, query: Value, past: Dim, seqlens_k: Value, total: Value, keeps_size: bool
    ) -> _Sequences:
        batch, tokens = query.dims[:2]
        total = total.reshape(())
        ends = seqlens_k.reshape(batch, 1).astype(dtypes.INT64) + 1
        is_first = total == from_sizes(tokens, total.dtype)
        starts = is_first.where(0, ends - tokens)
        if (known := sizes_in(total)) is not None:
            keys = known.item()
            return cls(tokens, keys, dims.maximum(keys, past), ends, starts, is_first)
        # No shape can depend on data, so a total that the declared shapes rule out fails the run.
        size = past if keeps_size else past + tokens
        misfit = total > size if keeps_size else total != size
        starts += Value.lift([0]).gather(misfit.astype(dtypes.INT64))
        return cls(tokens, size, size, ends, starts, is_first)

    @property
    def places(self) -> Value:
        """[batch, tokens]. A sequence shorter than its new tokens fails the run."""
        return (self.starts < 0).where(self.capacity, self.starts) + positions(self.tokens)

    def stored(self, new: Value, past: Value) -> Value:
        """The cache with the new keys or values, which are [batch, tokens, heads, channels]."""
        batch, heads, held, channels = past.dims
        if self.capacity != held:
            zero = Value.new_constant(np.zeros((), past.dtype))
            room = zero.broadcast_to((batch, heads, self.capacity - held, channels))
            past = past.concatenate(room, axis=2)
        return past.at[positions(batch, 1), :, self.places].set(new.astype(past.dtype))

    def seen(self, queries: Dim, causal: bool, window: int) -> Value:
        """[batch, 1, queries, keys]: what each of the last queries sees."""
        keys, ends = positions(self.keys), self.ends.expand_dims((2, 3))
        if not causal:
            return keys < ends
        own = Value.new_range(self.tokens - queries, queries, 1).expand_dims(1)
        own += self.starts.expand_dims((2, 3))
        seen = keys < (own + 1).minimum(ends)
        return seen & (keys > own - window) if window > 0 else seen


def _by_heads(
    query: Value, key: Value | None, value: Value | None, heads: int, shared: int
) -> tuple[list[Value], Value]:
    """The query and key, still as one if they are packed, and the value. Heads are on axis 2."""
    require(0 < shared <= heads and heads % shared == 0, "kv_num_heads must divide num_heads")
    require((key is None) == (value is None), "key and value go together")
    check_rank(query, 3, "the query")
    if key is None or value is None:
        packed = query.split_dim(2, (heads + 2 * shared, -1))
        return [packed[:, :, :-shared]], packed[:, :, -shared:]
    query = query.split_dim(2, (heads, -1))
    key, value = (x.reshape(*query.dims[:2], shared, query.dims[3]) for x in (key, value))
    return [query, key], value


def _spelled_out(
    q: Value, k: Value, v: Value, mask: Value, scale: float, softcap: float, sink: Value | None
) -> Value:
    """Attention with a cap on its scores, or with a sink: one more score, which has no value."""
    grouped = q.dims[0], k.dims[1], q.dims[1] // k.dims[1] * q.dims[2]
    k, v = k.astype(dtypes.FLOAT32), v.astype(dtypes.FLOAT32)
    scores = q.reshape(*grouped, q.dims[3]) @ k.swapaxes(2, 3) * scale
    scores = scores.reshape(*q.dims[:3], k.dims[2])
    scores = (scores / softcap).tanh() * softcap if softcap > 0 else scores
    scores = (mask == -math.inf).where(mask, scores + mask)
    if sink is not None:
        scores = scores.concatenate(sink.reshape(-1, 1, 1).broadcast_to((*q.dims[:3], 1)), axis=3)
    weights = scores.softmax().slice((0,) * 4, (*q.dims[:3], k.dims[2]))
    return (weights.reshape(*grouped, k.dims[2]) @ v).reshape(q.dims)


@rule("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Labelled | None = None,
    past_value: Labelled | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Value | None = None,
    cos_cache: Weights | None = None,
    sin_cache: Weights | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Operand = None,
    v_scale: Operand = None,
    q_norm_weight: Operand = None,
    k_norm_weight: Operand = None,
    query_seqlens: Operand = None,
    *,
    causal: bool = True,
    do_rotary: bool = False,
    k_quant_type: str = "NONE",
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    qk_output: int = 0,
    rotary_interleaved: bool = False,
    scale: float = 0,
    sliding_window_cache: bool = False,
    smooth_softmax: int = 0,
    softcap: float = 0,
    v_quant_type: str = "NONE",
    alike: Alike,
    fixed: FixedSizes,
) -> tuple[Value, ...]:
    refuse_inputs(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    refuse_inputs(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    check_choice(k_quant_type, ("NONE",), "k_quant_type")
    check_choice(v_quant_type, ("NONE",), "v_quant_type")
    require(not qk_output, "qk_output is not supported")
    require(not sliding_window_cache, "sliding_window_cache is not supported")
    require(local_window_size == -1 or (causal and local_window_size > 0), _BAD_WINDOW)
    require((past_key is None) == (past_value is None), "past_key and past_value go together")

    turning, v = _by_heads(query, key, value, num_heads, kv_num_heads)
    like = v.swapaxes(1, 2)
    empty = Value.lift(0.0).broadcast_to((*like.dims[:2], 0, like.dims[3]))
    pasts = [empty if x is None else cache_for(like, x, fixed) for x in (past_key, past_value)]
    require(all(past.dtype in dtypes.FLOATS for past in pasts), "the past must hold floats")
    sequences = _Sequences.of(
        query,
        pasts[0].dims[2],
        present(seqlens_k, "seqlens_k"),
        present(total_sequence_length, "total_sequence_length"),
        _PAST_AND_PRESENT in alike,
    )
    batch, tokens, keys = query.dims[0], sequences.tokens, sequences.keys
    if do_rotary:
        tables = present(cos_cache, "cos_cache"), present(sin_cache, "sin_cache")
        places = sequences.places
        if position_ids is not None:
            given = position_ids.slice((0, 0), (batch, tokens))
            places = sequences.is_first.where(given[:1, :1] + positions(tokens), given)
        turning = [rotate(x, places, *tables, rotary_interleaved) for x in turning]
    q, k = turning[0][:, :, :num_heads].swapaxes(1, 2), turning[-1][:, :, -kv_num_heads:]
    caches = sequences.stored(k, pasts[0]), sequences.stored(v, pasts[1])
    k, v = (x.slice((0,) * 4, (*x.dims[:2], keys, x.dims[3])) for x in caches)

    sink = Value.lift(0.0) if head_sink is None and smooth_softmax == 1 else head_sink
    is_plain = sink is None and not softcap > 0
    # With no earlier keys, `causal="end"` is exact, and one row of the mask hides the padding.
    has_one_row = is_plain and local_window_size < 0
    rows = 1 + (tokens - 1) * dims.is_positive(keys - tokens) if has_one_row else tokens
    bias = Value.lift(0.0)
    if attention_bias is not None:
        check_rank(attention_bias, 4, "attention_bias")
        bias = attention_bias.slice((0,) * 4, (*attention_bias.dims[:2], tokens, keys))
    mask = sequences.seen(rows, causal, local_window_size).where(bias, -math.inf)
    scale = scale or 1 / math.sqrt(q.dims[3])
    if is_plain:
        result = q.attention(k, v, mask, causal=causal and "end", scale=scale)
    else:
        result = _spelled_out(q, k, v, mask, scale, softcap, sink)
    return join_heads(result), *caches
