"""Conversions between floats and integers. `simplify` makes integer ops of what lies between."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from xgraph.errors import Error
from xgraph.formats.composites import positions
from xgraph.formats.foreign import relabelled
from xgraph.formats.onnx.operands import Operand, constant, labelled, plain
from xgraph.formats.onnx.table import rule
from xgraph.formats.onnx.tensors import graph_dtype, stored_dtype
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import INT8, INT32, UINT8, Array
from xgraph.ir.quant import Quant
from xgraph.names import rearranged
from xgraph.ops.method import axis_of
from xgraph.value import Value

_UINT4 = np.dtype(ml_dtypes.uint4)


def _per_tensor(scale: Value, zero_point: Value | None) -> Quant | None:
    """The parameters, if they are one constant float32 pair that `Quant` can hold."""
    zero = np.array(0) if zero_point is None else zero_point.data
    if scale.data is None or zero is None or scale.dtype != dtypes.FLOAT32:
        return None
    usable = scale.data.size == zero.size == 1 and 0 < scale.data.item() < 1e30
    return Quant(scale.data, zero) if usable else None


def _spread(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or zero point, shaped to broadcast against x."""
    if block_size:
        return parameter.gather(positions(x.dims[axis]) // block_size, axis)
    if dims.product(parameter.dims) == 1:
        return parameter.reshape(())
    return parameter.reshape(x.dims[axis], *[1] * (x.ndim - 1 - axis_of(axis, x.ndim)))


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Value:
    """`saturate` concerns only 8-bit floats, which are refused."""
    implied = UINT8 if zero_point is None else zero_point.dtype
    dtype = stored_dtype(output_dtype) if output_dtype else implied
    if dtype not in (INT8, UINT8):
        raise Error(f"quantizing to {dtype} is not supported")
    scale = scale.astype(graph_dtype(stored_dtype(precision))) if precision else scale
    x = x.astype(scale.dtype)
    if quant := _per_tensor(scale, zero_point):
        return x.quantize(quant, dtype)
    steps = (x / _spread(scale, x, axis, block_size)).astype(dtypes.FLOAT32).rint()
    if zero_point is not None:
        steps += _spread(zero_point, x, axis, block_size).astype(dtypes.FLOAT32)
    return steps.astype(dtype)


def quantized_weights(
    stored: Array,
    scale: Array,
    zero_point: Array,
    axis: int | None = None,
    block: int | None = None,
) -> Value:
    """A constant with ONNX's parameters, whose scales may be 0 or less."""
    if stored.dtype == _UINT4:
        stored, zero_point = (
            (stored.astype(INT8) - 8).astype(dtypes.INT4),
            zero_point.astype(INT8) - 8,
        )
    if block:
        zero_point = zero_point.astype(INT8 if stored.dtype == dtypes.INT4 else stored.dtype)
        scale = scale if scale.dtype in dtypes.FLOATS else scale.astype(np.float32)
        return Value.new_constant(stored, Quant.adopting(scale, zero_point, None, block))
    scale, zero_point = scale.astype(np.float32), zero_point.astype(np.int32)
    zero_point = np.broadcast_to(
        zero_point.reshape(scale.shape if zero_point.size > 1 else ()), scale.shape
    )
    if np.any(scale <= 0):
        # Mirroring the integers within their range negates their distance from the zero point.
        mirror = sum(dtypes.integer_range(stored.dtype))
        zero_point = np.where(scale < 0, mirror - zero_point, zero_point)
        signs, zeros = Quant(np.sign(scale) + 2, zero_point, axis).spread(stored.shape)
        numbers = stored.astype(INT8 if stored.dtype == dtypes.INT4 else stored.dtype)
        numbers = np.where(signs == 2, zeros, np.where(signs < 2, ~numbers, numbers))
        stored, scale = numbers.astype(stored.dtype), np.where(scale == 0, 1, abs(scale))
    return Value.new_constant(stored, Quant(scale, zero_point, axis))


def _dequantize_weights(stored: Array, scale: Array, zero: Array, axis: int, block: int) -> Value:
    if block:  # xgraph's blocks lie along the last axis.
        zero = zero.swapaxes(axis, -1) if zero.ndim else zero
        moved = stored.swapaxes(axis, -1), scale.swapaxes(axis, -1), zero
        return quantized_weights(*moved, block=block).dequantize().swapaxes(axis, -1)
    scale, zero = np.broadcast_arrays(scale.reshape(-1), zero.reshape(-1))
    channel_axis = None if scale.size == 1 else axis_of(axis, stored.ndim)
    return quantized_weights(stored, scale, zero, channel_axis).dequantize()


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Operand,
    scale: Value,
    zero_point: Operand = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtypes.WIDE[graph_dtype(stored_dtype(output_dtype))] if output_dtype else scale.dtype
    fixed = [
        v is None or isinstance(v, np.ndarray) or labelled(v).data is not None
        for v in (x, scale, zero_point)
    ]
    if all(fixed) and (stored := constant(x)).dtype in dtypes.QUANTIZED | {_UINT4}:
        zeros = constant(0 if zero_point is None else zero_point)
        real = _dequantize_weights(stored, constant(scale), zeros, axis, block_size)
        if isinstance(x, Value) and not block_size and np.all(constant(scale) > 0):
            rearranged(real.inputs[0], x, ())  # Other scales have changed the numbers.
        return real.astype(dtype)
    x, zero = labelled(x), None if zero_point is None else plain(zero_point)
    if x.dtype in (INT8, UINT8) and (quant := _per_tensor(scale, zero)):
        return relabelled(x, quant).dequantize().astype(dtype)
    steps = plain(x).astype(INT32)
    if zero is not None:
        steps -= _spread(zero, x, axis, block_size).astype(INT32)
    factor = _spread(scale, x, axis, block_size).astype(dtypes.FLOAT32)
    return (steps.astype(dtypes.FLOAT32) * factor).astype(dtype)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    low, high = x.min().minimum(0), x.max().maximum(0)
    scale = (high == low).where(1, (high - low) / 255)
    zero_point = (-low / scale).rint().astype(UINT8)
    return quantize(x, scale, zero_point), scale, zero_point
