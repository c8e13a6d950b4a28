"""ONNX Runtime's rotary embedding."""

from __future__ import annotations

import numpy as np

from xgraph.formats.binding import Weights
from xgraph.formats.composites import positions
from xgraph.formats.foreign import require
from xgraph.formats.onnx.rules.attention import join_heads
from xgraph.formats.onnx.table import rule
from xgraph.ir import dims, dtypes
from xgraph.ops.method import check_rank, check_size, integer
from xgraph.value import Value


def rotate(x: Value, places: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turns the first channels of [batch, tokens, heads, channels], a pair for each column of the
    tables, by their rows at `places`, which is [batch or 1, tokens].
    """
    for table in cos, sin:
        check_rank(table, 2, "cos_cache or sin_cache")
    pairs = integer(cos.dims[1], "the width of cos_cache")
    check_size(sin.dims[1], pairs, "the width of sin_cache")
    require(not dims.less(x.dims[3], 2 * pairs), "cos_cache is wider than half of a head")
    within, split = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    cos, sin = (
        table.gather(places).astype(dtypes.FLOAT32).expand_dims(2).expand_dims(within)
        for table in (cos, sin)
    )
    signs = np.array([-1, 1], np.float32).reshape(2, *[1] * (-1 - within))
    paired = x[..., : 2 * pairs].split_dim(-1, split)
    turned = (paired * cos + paired.flip(within) * (sin * signs)).fuse_dims(3, 2)
    return turned if turned.dims == x.dims else turned.concatenate(x[..., 2 * pairs :], axis=-1)


@rule("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Weights,
    sin_cache: Weights,
    *,
    interleaved: bool = False,
    is_packed_batching: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Value:
    require(not is_packed_batching, "is_packed_batching is not supported")
    require(scale == 1, "a scale other than 1 is not supported")
    require(x.ndim in (3, 4), f"the input must have rank 3 or 4, not {x.ndim}")
    check_rank(cos_cache, 2, "cos_cache")
    if rotary_embedding_dim:
        require(num_heads > 0, "rotary_embedding_dim needs num_heads")
        require(rotary_embedding_dim % 2 == 0, "rotary_embedding_dim must be even")
        cos_cache, sin_cache = (t[:, : rotary_embedding_dim // 2] for t in (cos_cache, sin_cache))
    width = rotary_embedding_dim or 2 * cos_cache.dims[1]
    check_size(2 * cos_cache.dims[1], width, "twice the width of cos_cache")
    if x.ndim == 4:
        heads = x.swapaxes(1, 2)
    else:
        heads = x.split_dim(2, (num_heads, -1) if rotary_embedding_dim else (-1, width))
    if not rotary_embedding_dim:
        check_size(heads.dims[3], width, "the head size")
    batch, tokens = heads.dims[:2]
    if position_ids.ndim < 2:  # The position of the first token.
        places = position_ids.reshape(1, 1) + positions(tokens)
    else:
        places = position_ids.reshape(batch, tokens)
    turned = rotate(heads, places, cos_cache, sin_cache, interleaved).swapaxes(1, 2)
    return turned if x.ndim == 4 else join_heads(turned)
