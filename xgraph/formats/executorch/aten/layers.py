"""Matrix products, attention and normalization."""

from __future__ import annotations

from xgraph.formats.executorch.aten.arithmetic import scaled
from xgraph.formats.executorch.aten.table import Unused, Values, rule
from xgraph.formats.foreign import require
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import DType
from xgraph.value import Value


@rule("linear")
def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return x.fully_connected(weight, bias)


@rule("mm", "bmm")
def _matmul(x: Value, y: Value) -> Value:
    return x @ y


@rule("addmm")
def _addmm(bias: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    product = scaled(x @ y, alpha)
    return product + scaled(bias, beta) if beta else product


@rule("et_vk.sdpa")
def _attention(
    query: Value, key: Value, value: Value, mask: Value | None, scale: float | None
) -> Value:
    return query.attention(key, value, mask, scale=scale)


@rule("_softmax")
def _softmax(x: Value, axis: int, _half_to_float: Unused, *, dtype: DType) -> Value:
    return x.astype(dtype).softmax(axis)


@rule("_log_softmax")
def _log_softmax(x: Value, axis: int, _half_to_float: Unused, *, dtype: DType) -> Value:
    return x.astype(dtype).log_softmax(axis)


def _statistics(x: Value, first_axis: int, eps: float) -> Values:
    """The mean and the reciprocal of the deviation, from an axis on."""
    axes = range(first_axis, x.ndim)
    mean = x.mean(axes, keepdims=True)
    return mean, ((x - mean).mean_squared(axes, keepdims=True) + eps).rsqrt()


@rule("native_layer_norm")
def _layer_norm(
    x: Value, shape: Shape, weight: Value | None, bias: Value | None, eps: float
) -> Values:
    first = x.ndim - len(shape)
    require(0 <= first < x.ndim, f"the shape {shape} does not fit the input")
    return x.layer_norm(weight, bias, eps=eps, axis=first), *_statistics(x, first, eps)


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
    result = x.moveaxis(1, -1).group_norm(groups, weight, bias, eps=eps).moveaxis(-1, 1)
    grouped = x.reshape(x.shape[0], groups, dims.product(x.shape[1:]) // groups)
    return result, *(statistic.squeeze(2) for statistic in _statistics(grouped, 2, eps))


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
    factor = (variance + eps).rsqrt()
    factor = factor if weight is None else factor * weight
    offset = -mean * factor if bias is None else bias - mean * factor
    return (x.moveaxis(1, -1).astype(factor.dtype) * factor + offset).moveaxis(-1, 1)
