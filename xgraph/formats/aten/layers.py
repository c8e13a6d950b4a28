"""Matrix products, attention and normalization."""

from __future__ import annotations

from xgraph.formats import composites
from xgraph.formats.aten.arithmetic import scaled
from xgraph.formats.aten.table import Unused, Values, rule, scalar_as_vector
from xgraph.formats.binding import Weights
from xgraph.formats.foreign import require
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import DType
from xgraph.value import Value


@rule("linear")
def _linear(x: Value, weight: Weights, bias: Value | None = None) -> Value:
    return x.fully_connected(weight, bias)


@rule("mm", "bmm")
def _matmul(x: Value, y: Weights) -> Value:
    return x @ y


@rule("addmm")
def _addmm(bias: Value, x: Value, y: Weights, beta: float, alpha: float) -> Value:
    product = scaled(x @ y, alpha)
    return product + scaled(bias, beta) if beta else product


@rule("et_vk.sdpa")
def _attention(
    query: Value, key: Value, value: Value, mask: Value | None, scale: float | None
) -> Value:
    return query.attention(key, value, mask, scale=scale)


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
