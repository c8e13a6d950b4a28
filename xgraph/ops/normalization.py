"""Softmax and normalization. The core ops work along the last axis."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from xgraph.errors import Error
from xgraph.ir.dtypes import FLOATS, Array
from xgraph.ir.node import Node, Op, Typed
from xgraph.ir.quant import Quant
from xgraph.ops.method import (
    Operand,
    axis_of,
    check_rank,
    check_size,
    common_dtype,
    integer,
    method,
    partial_method,
    real,
)

if TYPE_CHECKING:
    from xgraph.value import Value


def _row_rule(x: Node) -> Typed:
    if not x.dims:
        raise Error("a scalar has no axis to normalize; reshape it")
    return x.dims, common_dtype(FLOATS, x)


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _norm_rule(
    x: Node, weight: Node | None = None, bias: Node | None = None, *, eps: float
) -> Typed:
    typed = _row_rule(x)
    if not eps >= 0:
        raise Error(f"eps must not be negative, but is {eps}")
    for name, operand in ("the weight", weight), ("the bias", bias):
        if operand is not None:
            check_rank(operand, 1, name)
            check_size(operand.dims[0], x.dims[-1], f"the size of {name}")
            common_dtype(FLOATS, operand)
    return typed


def _row_mean(x: Array) -> Array:
    return x.sum(-1, keepdims=True) / x.shape[-1]


def _rms_norm(x: Array, weight: Any = 1, bias: Any = 0, *, eps: float) -> Array:
    return x / np.sqrt(_row_mean(x * x) + eps) * weight + bias


def _layer_norm(x: Array, *affine: Array, eps: float) -> Array:
    return _rms_norm(x - _row_mean(x), *affine, eps=eps)


SOFTMAX = Op("softmax", _row_rule, lambda x: np.exp(_log_softmax(x)))
LOG_SOFTMAX = Op("log_softmax", _row_rule, _log_softmax)
LAYER_NORM = Op("layer_norm", _norm_rule, _layer_norm)
RMS_NORM = Op("rms_norm", _norm_rule, _rms_norm)


def _softmax(op: Op, x: Value, axis: int = -1, *, quant: Quant | None = None) -> Value:
    _row_rule(x)
    return x.apply(op, x.swapaxes(axis, -1), quant=quant).swapaxes(axis, -1)


def _norm(
    op: Op,
    x: Value,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-5,
    axis: int = -1,
    quant: Quant | None = None,
) -> Value:
    _row_rule(x)
    first = axis_of(axis, x.ndim)
    if weight is None and bias is not None:
        weight = x.operand(1).broadcast_to(x.dims[first:])
    affine = [x.operand(operand) for operand in (weight, bias) if operand is not None]
    rows = [operand.broadcast_to(x.dims[first:]).flatten() for operand in affine]
    flat = x.fuse_dims(first, x.ndim - first)
    return x.apply(op, flat, *rows, eps=real(eps, "eps"), quant=quant).reshape(x.dims)


class NormalizationOps:
    __slots__ = ()

    softmax = partial_method(_softmax, SOFTMAX, "softmax", "exp(x) / sum(exp(x)) along an axis.")
    log_softmax = partial_method(_softmax, LOG_SOFTMAX, "log_softmax", "The logarithm of softmax.")
    layer_norm = partial_method(
        _norm,
        LAYER_NORM,
        "layer_norm",
        "(x - mean) / sqrt(variance + eps) * weight + bias, from `axis` on.",
    )
    rms_norm = partial_method(
        _norm, RMS_NORM, "rms_norm", "x / sqrt(mean(x * x) + eps) * weight + bias, from `axis` on."
    )

    @method
    def group_norm(
        x: Value,
        groups: int,
        weight: Operand | None = None,
        bias: Operand | None = None,
        *,
        eps: float = 1e-5,
        quant: Quant | None = None,
    ) -> Value:
        """Normalizes [batch, ..., channels] within each sample and each group of channels."""
        channels = integer(x.dims[-1], "the channel count") if x.ndim >= 2 else None
        if channels is None or integer(groups, "groups") < 1 or channels % groups:
            raise Error(f"the input must be [batch, ..., channels], in {groups} equal groups")
        common_dtype(FLOATS, x)
        size = channels // groups
        pixels = x.widened().expand_dims(1).fuse_dims(1, x.ndim - 1)

        def group_mean(values: Value) -> Value:
            means = values.mean(1).reshape(x.dims[0], 1, groups, size).mean(3, keepdims=True)
            return means.broadcast_to((x.dims[0], 1, groups, size)).fuse_dims(2, 2)

        # The second mean takes up the rounding error of the first, when it dwarfs the spread.
        rough = group_mean(pixels)
        drift = group_mean(pixels - rough)
        mean = rough + drift
        rest = rough - mean + drift
        # With its sign turned, this difference is not shared with the one below, nor stored.
        variance = group_mean((mean - pixels).square()) - rest.square()
        factor = (variance.abs() + eps).rsqrt()
        if weight is not None:
            factor *= x.operand(weight).astype(np.float32)
        shift = -rest * factor
        if bias is not None:
            shift += x.operand(bias).astype(np.float32)
        result = (pixels - mean) * factor + shift
        return result.reshape(x.dims).astype(x.real_dtype).quantized_like(x, quant)
