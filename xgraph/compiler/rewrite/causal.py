"""Recognizes the causal part of a mask that a model builds from ranges."""

from __future__ import annotations

import math

from xgraph.compiler.rewrite.bands import Band, Bands
from xgraph.compiler.rewrite.engine import Uses
from xgraph.compiler.rewrite.fold import scalar
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.ops.matrix import for_each_head
from xgraph.value import Value

#: A mask this low leaves a key no weight beside an unmasked one, and absorbs its score.
_ABSORBING = -1e30


def causal_mask(node: Value, uses: Uses) -> Value | None:
    """The attention with `causal`, and with a mask only for what else its own mask did."""
    query, key, _, *masks = node.inputs
    queries, keys = query.dims[2], key.dims[2]
    if node.attrs["causal"] != "none" or not masks or any(x.quant for x in node.inputs):
        return None
    if queries == 1 or masks[0].ndim < 2 or masks[0].dims[-2] != queries:
        return None
    bands = Bands(queries, keys)
    found = (
        _with_diagonal(node, bands, diagonal) for diagonal in dict.fromkeys([keys - queries, 0])
    )
    options = [option for option in found if option is not None]
    return min(options, key=lambda option: option[0])[1] if options else None


def _with_diagonal(node: Value, bands: Bands, diagonal: Dim) -> tuple[bool, Value] | None:
    """Whether a mask with a row for each query remains, and the node's replacement."""
    query, key, value, mask, *keep = node.inputs
    keys, earlier, later = key.dims[2], Band(diagonal, False), Band(diagonal, True)
    fills = bands.numbers(mask, later)
    if fills is None or len(fills) != 1 or not (fill := float(fills[0])) <= _ABSORBING:
        return None
    for given in keep:
        kept = bands.numbers(given, later)
        if given.dims[-2:] != mask.dims[-2:] or kept is None or kept.any():
            return None
    rest, *keep = (bands.simplest(x, earlier) for x in (mask, *keep))
    has_rows = any(x.dims[-2:-1] not in ((), (1,)) for x in (rest, *keep))
    if mask.dims[-1] != keys:  # The reshape fails a run in which they differ.
        rest = rest.broadcast_to((*rest.dims[:-1], mask.dims[-1])).reshape(*rest.dims[:-1], keys)
    levels = bands.numbers(mask, earlier)
    is_finite = fill != -math.inf
    if is_finite and (
        has_rows or node.dtype != FLOAT32 or levels is None or not levels.min() >= fill
    ):
        return None
    softmax = node.attrs["softmax"]
    result = node.with_inputs(
        query,
        key,
        value,
        *([] if scalar(rest) == 0 and not keep else [rest, *keep]),
        causal="start" if diagonal == 0 else "end",
        softmax="safe" if is_finite and softmax == "hiding" else softmax,
    )
    if is_finite and levels is not None and levels.min() == fill:
        result = _with_ties(result, rest, fill, diagonal)
    return has_rows, result


def _with_ties(result: Value, mask: Value, fill: float, diagonal: Dim) -> Value:
    """A query that sees only padding scores all keys alike, so it averages all the values."""
    value, (batch, heads, queries, channels) = result.inputs[2], result.dims
    keys = value.dims[2]
    # A last query that sees every key is right already, so decoding has nothing to do here.
    rows = dims.maximum(queries - 1, 0) if diagonal == keys - queries else queries
    mean = for_each_head((value.astype(FLOAT32) / keys).sum(2, keepdims=True), heads)
    unmasked = (mask > fill).broadcast_to((*mask.dims[:-1], keys)).astype(INT32)
    padding = (unmasked.cumsum(-1) == 0).astype(INT32).sum(-1, keepdims=True)
    is_blind = padding > Value.new_range(diagonal, rows, 1).astype(padding.dtype).expand_dims(1)
    first = result.slice((0,) * 4, (batch, heads, rows, channels))
    last = result.slice((0, 0, rows, 0), (batch, heads, queries - rows, channels))
    return (is_blind & ~first.isnan()).where(mean, first).concatenate(last, axis=2)
