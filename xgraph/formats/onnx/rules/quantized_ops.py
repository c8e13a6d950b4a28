"""Operators on quantized tensors, from the standard and from ONNX Runtime's quantizers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xgraph.errors import Error
from xgraph.formats.binding import Labelled
from xgraph.formats.composites import along
from xgraph.formats.onnx.operands import Operand, constant, labelled, plain
from xgraph.formats.onnx.rules import pooling
from xgraph.formats.onnx.rules.convolution import conv_axes
from xgraph.formats.onnx.rules.matrix import gemm
from xgraph.formats.onnx.rules.normalization import along_axis
from xgraph.formats.onnx.rules.quantization import (
    dequantize,
    dynamic_quantize,
    quantize,
)
from xgraph.formats.onnx.table import rule
from xgraph.formats.windows import convolve
from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.value import Value

#: float32 holds a sum of this many products of 8-bit differences exactly.
_EXACT_TERMS = (1 << 24) // 255**2


def _fixed(operand: Operand) -> Value | None:
    return None if operand is None else Value.new_constant(constant(operand))


def _real(x: Operand, scale: Operand, zero_point: Operand, axis: int = 0) -> Value:
    """Integer kernels need their parameters as constants."""
    if zero_point is not None and labelled(zero_point).ndim > 1:
        raise Error("scales and zero points must be scalars or vectors")
    return dequantize(x, plain(_fixed(scale)), _fixed(zero_point), axis=axis, output_dtype=1)


def _stored(y: Value, scale: Operand, zero_point: Operand, like: Operand) -> Value:
    zero = Value.lift(0, labelled(like).dtype) if zero_point is None else _fixed(zero_point)
    return quantize(y, plain(_fixed(scale)).astype(FLOAT32), zero, axis=-2)


def _bias(bias: Value | None, x_scale: Operand, weights_scale: Operand) -> Value | None:
    if bias is None:
        return None
    unit = Value.new_constant(constant(x_scale).reshape(()) * constant(weights_scale))
    return dequantize(bias, unit, axis=0)


@rule("QLinearConv", "com.microsoft.QLinearConv", also=[conv_axes])
def qlinear_conv(
    x: Labelled,
    x_scale: Value,
    x_zero: Value,
    filter: Labelled,
    filter_scale: Value,
    filter_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    channels_last: bool = False,
    group: int = 1,
    **window: Any,
) -> Value:
    weights, offsets = _real(filter, filter_scale, filter_zero), _bias(bias, x_scale, filter_scale)

    def convolution(x: Value) -> Value:
        return convolve(x, weights, offsets, conv_axes(x, weights, **window), group)

    y = _in_layout(convolution, _real(x, x_scale, x_zero), channels_last)
    return _stored(y, y_scale, y_zero, x)


@rule("QLinearMatMul")
def qlinear_matmul(
    a: Labelled,
    a_scale: Value,
    a_zero: Value,
    b: Labelled,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = _real(a, a_scale, a_zero, -2) @ _real(b, b_scale, b_zero, -1)
    return _stored(y, y_scale, y_zero, a)


@rule("com.microsoft.QGemm")
def qgemm(
    a: Labelled,
    a_scale: Value,
    a_zero: Value,
    b: Labelled,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    weights = _real(b, b_scale, b_zero, 0 if transB else 1)
    columns = weights.dims[0 if transB else 1]
    if c is None or c.dims in ((columns,), (1, columns)):
        bias = _bias(None if c is None else c.flatten(), a_scale, b_scale)
    else:
        bias = c.astype(FLOAT32) * (a_scale.reshape(()) * b_scale)
    y = gemm(_real(a, a_scale, a_zero), weights, bias, transA=transA, transB=transB)
    y = y if alpha == 1 else y * alpha
    return y if y_scale is None else _stored(y, y_scale, y_zero, a)


def _binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @rule(f"com.microsoft.QLinear{name}")
    def apply(
        a: Labelled,
        a_scale: Value,
        a_zero: Operand,
        b: Labelled,
        b_scale: Value,
        b_zero: Operand,
        y_scale: Value,
        y_zero: Operand,
    ) -> Value:
        y = function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
        return _stored(y, y_scale, y_zero, a)


def _unary(name: str, function: Callable[..., Value], *also: Callable[..., Any]) -> None:
    """`function` takes the real input, and the operator's attributes."""

    @rule(f"com.microsoft.QLinear{name}", also=[function, *also])
    def apply(
        x: Labelled,
        x_scale: Value,
        x_zero: Operand,
        y_scale: Value,
        y_zero: Operand,
        **attributes: Any,
    ) -> Value:
        return _stored(function(_real(x, x_scale, x_zero), **attributes), y_scale, y_zero, x)


def _in_layout(function: Callable[[Value], Value], x: Value, channels_last: bool) -> Value:
    return function(x.moveaxis(-1, 1)).moveaxis(1, -1) if channels_last else function(x)


def _average_pool(
    x: Value,
    *,
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    **window: Any,
) -> Value:
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad, **window}
    return _in_layout(lambda x: pooling.average_pool(x, **options), x, channels_last)


def _global_average_pool(x: Value, *, channels_last: bool = False) -> Value:
    return _in_layout(pooling.global_average_pool, x, channels_last)


def _leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return x.leaky_relu(alpha)


def _softmax(x: Value, *, axis: int = -1, opset: int) -> Value:
    """Here `opset` is an attribute, which names the version of Softmax."""
    return along_axis(Value.softmax, x, axis, opset)


_binary("Add", Value.add)
_binary("Mul", Value.multiply)
_unary("AveragePool", _average_pool, pooling.pool_axes)
_unary("GlobalAveragePool", _global_average_pool)
_unary("LeakyRelu", _leaky_relu)
_unary("Sigmoid", lambda x: x.sigmoid())
_unary("Softmax", _softmax)


@rule("com.microsoft.QLinearConcat")
def qlinear_concat(y_scale: Value, y_zero: Value, *triples: Labelled, axis: int) -> Value:
    first, *others = map(_real, triples[::3], triples[1::3], triples[2::3])
    return _stored(first.concatenate(*others, axis=axis), y_scale, y_zero, y_zero)


@rule("com.microsoft.QLinearWhere")
def qlinear_where(
    condition: Value,
    x: Labelled,
    x_scale: Value,
    x_zero: Value,
    y: Labelled,
    y_scale: Value,
    y_zero: Value,
    z_scale: Value,
    z_zero: Value,
) -> Value:
    z = condition.where(_real(x, x_scale, x_zero), _real(y, y_scale, y_zero))
    return _stored(z, z_scale, z_zero, x)


@rule("com.microsoft.NhwcMaxPool", also=[pooling.pool_axes])
def nhwc_max_pool(x: Labelled, *, ceil_mode: bool = False, **window: Any) -> Value:
    (maxima,) = pooling.max_pool(x.moveaxis(-1, 1), ceil_mode=ceil_mode, outputs=1, **window)
    return maxima.moveaxis(1, -1)


def _centered(x: Value, zero_point: Value | None, axis: int) -> Value:
    """x minus its zero point, as floats that `simplify` can trace back to the integers."""
    if zero_point is None or zero_point.ndim < 2:
        ones = np.ones(() if zero_point is None else int(zero_point.element_count), np.float32)
        return dequantize(x, Value.new_constant(ones), zero_point, axis=axis)
    return plain(x).astype(FLOAT32) - zero_point.astype(FLOAT32)


def _exact_sum(product: Callable[[slice], Value], length: Any, terms_each: int = 1) -> Value:
    """Products give floats, so a long sum is taken in pieces that they hold exactly."""
    step = _EXACT_TERMS // terms_each
    if not isinstance(length, int) or not step or length > step * 4096:
        raise Error(f"cannot sum {length} x {terms_each} integer products exactly")
    starts = range(0, length or 1, step)
    first, *others = (product(slice(i, i + step)).astype(INT32) for i in starts)
    return sum(others, first)


@rule("MatMulInteger")
def matmul_integer(
    a: Labelled, b: Labelled, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    x, y = _centered(a, a_zero, -2), _centered(b, b_zero, -1)
    return _exact_sum(lambda k: along(x, -1, k) @ along(y, max(y.ndim - 2, 0), k), x.dims[-1])


@rule("ConvInteger", also=[conv_axes])
def conv_integer(
    x: Labelled,
    filter: Labelled,
    x_zero: Value | None = None,
    filter_zero: Value | None = None,
    *,
    group: int,
    **window: Any,
) -> Value:
    axes = conv_axes(x, filter, **window)
    channels, taps = filter.dims[1], math.prod(axis.kernel for axis in axes)

    def product(k: slice) -> Value:
        part = along(x.split_dim(1, (group, channels)), 2, k).fuse_dims(1, 2)
        operands = _centered(part, x_zero, 1), _centered(along(filter, 1, k), filter_zero, 0)
        # Fast float convolutions round, but by far less than a half.
        return convolve(*operands, None, axes, group).rint()

    return _exact_sum(product, channels, taps)


def _are_constant_vectors(weights: Value, *parameters: Value | None) -> bool:
    vectors = all(v is None or (v.data is not None and v.ndim < 2) for v in parameters)
    return vectors and weights.data is not None and weights.ndim > 1


@rule("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Labelled,
    b: Labelled,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    is_fixed = all(
        v is None or (v.data is not None and v.data.size == 1) for v in (a_scale, a_zero)
    )
    if is_fixed and _are_constant_vectors(b, b_scale, b_zero):
        y = _real(a, a_scale, a_zero) @ _real(b, b_scale, b_zero, -1)
    else:
        y = matmul_integer(a, b, a_zero, b_zero).astype(FLOAT32) * (a_scale * b_scale)
    return y if bias is None else y + bias


@rule("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    x: Value,
    weights: Labelled,
    scale: Value,
    zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    if x.ndim > 1 and _are_constant_vectors(weights, scale, zero_point):
        y = x.quantize_dynamic(x.ndim) @ _real(weights, scale, zero_point, -1)
    else:
        stored, step, zero = dynamic_quantize(x)
        y = matmul_integer_to_float(stored, weights, step, scale, zero, zero_point)
    return y if bias is None else y + bias


@rule("xgraph.DynamicQuantizeConv", also=[conv_axes])
def dynamic_quantize_conv(
    x: Value,
    filter: Labelled,
    scale: Value,
    zero_point: Value | None = None,
    *,
    group: int = 1,
    **window: Any,
) -> Value:
    """`scale` is what multiplies the result, so it broadcasts against that."""
    single = all(v is None or v.dims in ((), (1,)) for v in (scale, zero_point))
    weights = _real(filter, scale, zero_point) if single else _centered(filter, zero_point, 0)
    axes = conv_axes(x, filter, **window)
    if len(axes) > 2:  # `conv3d` takes no dynamically quantized input.
        stored, unit, zero = dynamic_quantize(x)
        y = convolve(_centered(plain(stored), zero, 1) * unit, weights, None, axes, group)
    else:
        y = convolve(x, weights, None, axes, group, lambda image: image.quantize_dynamic(4))
    return y if single else y * scale
