"""Matrix products, attention and normalization."""

from __future__ import annotations

import math

from xgraph.formats import composites
from xgraph.formats.aten.arithmetic import scaled, typed
from xgraph.formats.aten.table import Unused, Values, rule, scalar_as_vector
from xgraph.formats.binding import Weights
from xgraph.formats.foreign import require
from xgraph.formats.narrow_floats import widened
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import INT64, DType
from xgraph.ops.method import check_rank
from xgraph.value import Value


@rule("linear")
def _linear(x: Value, weight: Weights, bias: Value | None = None) -> Value:
    if weight.ndim == 2 and (bias is None or bias.dims == weight.dims[:1]):
        return x.fully_connected(weight, bias)
    product = x @ widened(weight).T
    return product if bias is None else product + bias


@rule("mm", "bmm")
def _matmul(x: Value, y: Weights) -> Value:
    return x @ y


@rule("addmm")
def _addmm(bias: Value, x: Value, y: Weights, beta: float, alpha: float) -> Value:
    product = scaled(x @ y, alpha)
    return product + scaled(bias, beta) if beta else product


@rule("addbmm")
def _addbmm(bias: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    return _addmm(bias, x.swapaxes(0, 1).fuse_dims(1, 2), y.fuse_dims(0, 2), beta, alpha)


@rule("_grouped_mm", "transformers.grouped_mm_fallback")
def _grouped_mm(
    x: Value, weights: Weights, ends: Value, _bias: None = None, _dtype: Unused = None
) -> Value:
    """A mixture of experts: the rows up to each end are multiplied by one of the matrices."""
    check_rank(x, 2, "the input")
    check_rank(weights, 3, "the weights")
    expert = (composites.positions(x.dims[0], 1) >= ends[:-1].astype(INT64)).sum(-1)
    return (x.expand_dims(1) @ weights.take(expert, 0)).squeeze(1)


@rule("_cdist_forward")
def _distances(x: Value, y: Value, p: float, _compute_mode: Unused) -> Value:
    gaps = abs(x.expand_dims(-2) - y.expand_dims(-3))
    if p == 0:
        return (gaps != 0).sum(-1)
    return (
        gaps.pad([(0, 0)] * (gaps.ndim - 1) + [(0, 1)]).max(-1)
        if p == math.inf
        else (gaps**p).sum(-1) ** (1 / p)
    )


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    table: Weights,
    indices: Value,
    offsets: Value,
    _scale_grad_by_freq: Unused,
    mode: int,
    _sparse: Unused,
    factors: Value | None,
    has_last_offset: bool,
    padding_index: int,
) -> Value:
    """The sum, mean or maximum of the rows from each offset to the next."""
    require(mode in (0, 1, 2), f"the mode {mode} is unknown")
    count, rows = offsets.dims[0], widened(table.take(indices, 0))
    rows = rows if factors is None else rows * factors.expand_dims(-1)
    starts = Value.lift(0).broadcast_to((indices.dims[0] + 1,)).at[offsets].add(1)
    # Padding goes to one bag more, which is dropped.
    bags = (indices != padding_index).where(starts[:-1].cumsum() - 1, count)
    sizes = Value.lift(0.0).broadcast_to((count + 1, 1)).at[bags].add(1)
    empty = Value.lift(-math.inf if mode == 2 else 0.0).broadcast_to((count + 1, rows.dims[1]))
    if mode == 2:
        result = (sizes > 0).where(empty.at[bags].max(rows), 0)
    else:
        result = empty.at[bags].add(rows) / (sizes.maximum(1) if mode else 1)
    return result[: count - has_last_offset]


@rule("et_vk.sdpa")
def _attention(
    query: Value, key: Value, value: Value, mask: Value | None, scale: float | None
) -> Value:
    return query.attention(key, value, mask, scale=scale)


@rule("scaled_dot_product_attention")
def _scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: Value | float | None,
    grouped_queries: bool,
) -> Value:
    """The axes before the last two broadcast. Our op takes exactly two of them."""
    require(not dropout, "dropout is not supported; call the module's eval() first")
    require(min(query.ndim, key.ndim, value.ndim) >= 2, "the operands need two axes or more")
    if scale is None and not isinstance(query.dims[-1], int):
        scale = typed(query.dims[-1], query.dtype).rsqrt()
    if isinstance(scale, Value):
        query, scale = query * scale, 1
    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = (x.expand_dims(range(max(rank, 4) - x.ndim)) for x in (query, key, value))
    batch = dims.broadcast_shapes(query.dims[:-3], key.dims[:-3], value.dims[:-3])
    shared = dims.broadcast(key.dims[-3], value.dims[-3])
    heads = query.dims[-3] if grouped_queries else dims.broadcast(query.dims[-3], shared)

    def batched(x: Value, count: Dim) -> Value:
        return x.broadcast_to((*batch, count, *x.dims[-2:])).fuse_dims(0, len(batch))

    if mask is not None and rank > 4:
        mask = mask.expand_dims(range(rank - mask.ndim))
        mask = batched(mask, mask.dims[-3])
    result = batched(query, heads).attention(
        batched(key, shared),
        batched(value, shared),
        mask,
        causal="start" if is_causal else False,
        scale=scale,
    )
    return result.reshape((*batch, *result.dims[1:])[-rank:])


@rule("_softmax")
@scalar_as_vector
def _softmax(x: Value, axis: int, _half_to_float: Unused, *, dtype: DType) -> Value:
    return x.astype(dtype).softmax(axis)


@rule("_log_softmax")
@scalar_as_vector
def _log_softmax(x: Value, axis: int, _half_to_float: Unused, *, dtype: DType) -> Value:
    return x.astype(dtype).log_softmax(axis)


@rule("native_layer_norm")
def _layer_norm(
    x: Value, shape: Shape, weight: Value | None, bias: Value | None, eps: float
) -> Values:
    first = x.ndim - len(shape)
    require(0 <= first < x.ndim, f"the shape {shape} does not fit the input")
    return x.layer_norm(weight, bias, eps=eps, axis=first), *composites.statistics(x, first, eps)


@rule("et_vk.rms_norm")
def _rms_norm(x: Value, weight: Value, eps: float) -> Value:
    return x.rms_norm(weight, eps=eps)


@rule("rms_norm")
def _rms_norm_over(x: Value, shape: Shape, weight: Value | None, eps: float | None) -> Value:
    """By default `eps` is that of float32, in which the narrow floats are computed too."""
    require(0 < len(shape) <= x.ndim, f"the shape {shape} does not fit the input")
    return x.rms_norm(weight, eps=2.0**-23 if eps is None else eps, axis=-len(shape))


@rule("native_group_norm")
def _group_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    _batch: Unused,
    _channels: Unused,
    _pixels: Unused,
    groups: int,
    eps: float,
) -> Values:
    result = composites.group_norm(x, groups, weight, bias, eps)
    grouped = x.reshape(x.dims[0], groups, dims.product(x.dims[1:]) // groups)
    return result, *(statistic.squeeze(2) for statistic in composites.statistics(grouped, 2, eps))


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    _momentum: Unused,
    eps: float,
) -> Value:
    return composites.batch_norm(x, weight, bias, mean, variance, eps)
