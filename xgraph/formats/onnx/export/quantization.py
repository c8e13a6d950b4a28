"""Quantized values as ONNX has them: plain integers between QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xgraph.formats.foreign import permuted
from xgraph.formats.onnx.export.calls import call, folded
from xgraph.ir import dtypes
from xgraph.ir.dtypes import FLOAT32, INT4, INT8, INT32
from xgraph.ir.node import Ints
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.value import Value


def _linear(name: str, x: Value, quant: Quant, stored: dtypes.DType, **options: Any) -> Value:
    if quant.block:
        options |= {"axis": x.ndim - 1, "block_size": quant.block}
    elif quant.axis is not None:
        options["axis"] = quant.axis
    # Only a constant with parameters may be int4.
    zeros = Value.new_constant(quant.zero_point.astype(stored), Quant(1))
    return call(name, x, quant.scale, zeros, **options)


def _quantize(node: Value) -> Value:
    assert node.quant is not None
    return _linear("QuantizeLinear", real(node.inputs[0]), node.quant, node.dtype, dtype=node.dtype)


def real(x: Value, axes: Ints | None = None) -> Value:
    """The float32 numbers that x stands for, with these axes.

    Where it can, the conversion comes last, since runtimes look for it right before an operator.
    """
    x = folded(x)
    quant = x.quant
    if axes is not None:
        if quant is None or quant.per_tensor or (x.data is not None and not quant.block):
            return real(permuted(x, axes))
        return real(x).transpose(axes)
    if quant is None:
        return x.astype(FLOAT32)
    if quant is DYNAMIC:
        steps, scale, zero_point = dynamic_parts(x)
        return ((steps - zero_point) * scale).reshape(x.dims)
    if x.dtype == INT32 and quant.zero_point.any():
        # ONNX gives int32 no zero point.
        scales, zeros = quant.spread(x.dims)  # type: ignore[arg-type]
        return (call("Identity", x) - zeros).astype(FLOAT32) * scales
    return _linear("DequantizeLinear", x, quant, x.dtype, dtype=FLOAT32)


class DynamicParts(NamedTuple):
    """Float32 values that broadcast together. Blocks have an axis of their own."""

    steps: Value
    scale: Value
    zero_point: Value


def dynamic_parts(node: Value) -> DynamicParts:
    """`quantize_dynamic` in steps from 0 to 255. DynamicQuantizeLinear has only one scale."""
    x, block = real(node.inputs[0]), node.attrs["block"]
    axes = range(-node.attrs["axes"], 0)
    if block:
        x = x.split_dim(-1, (x.dims[-1] // block, block))
        low, scale = None, abs(x).max(-1, keepdims=True) / 127
    else:
        low = x.min(axes, keepdims=True).minimum(0)
        scale = (x.max(axes, keepdims=True).maximum(0) - low) / 255
    scale = (scale < np.finfo(FLOAT32).tiny).where(1, scale)
    zero_point = x.operand(128) if low is None else (-low / scale).rint().clip(0, 255)
    return DynamicParts(((x / scale).rint() + zero_point).clip(0, 255), scale, zero_point)


def looked_up(weights: Value, indices: Value) -> Value:
    """Rows of a quantized table, so that a run does not convert all of it."""
    quant, data, (rows, columns) = weights.quant, weights.data, weights.dims
    assert quant is not None and data is not None
    stored = Value.new_constant(data.astype(INT8) if data.dtype == INT4 else data)

    def of_rows(parameters: dtypes.Array) -> Value:
        if not quant.block and quant.axis != 0:
            return stored.lift(parameters)
        chosen = Value.new_constant(parameters.reshape(int(rows), -1)).gather(indices)
        return chosen.gather(np.arange(int(columns)) // quant.block, -1) if quant.block else chosen

    steps = stored.gather(indices).astype(FLOAT32)
    if quant.zero_point.any():
        steps -= of_rows(quant.zero_point.astype(FLOAT32))
    return steps * of_rows(quant.scale)


RULES: dict[str, Callable[[Value], Value]] = {
    "quantize": _quantize,
    "dequantize": lambda node: real(node.inputs[0]),
}
