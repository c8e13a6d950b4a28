"""Brings a node's dtypes and quantization to a combination that XNNPACK has kernels for."""

from __future__ import annotations

import numpy as np

from xgraph.formats.foreign import conformed, permuted, ranges_each_pixel, require
from xgraph.ir import dtypes
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.ops.bias import accumulator_bias
from xgraph.ops.quantization import dynamic_block
from xgraph.value import Value

_RESCALING = {"add", "subtract", "multiply", "mean", "sigmoid", "tanh", "hardswish"}
_SCALE_KEEPING = {"clamp", "concatenate", "max_pool2d", "pad", "resize"}
_MOVING = {"reshape", "transpose", "slice"}
_LAYERS = {"conv2d", "conv_transpose2d", "fully_connected"}
_BLOCK_MULTIPLE = 32


def lowered(node: Value) -> Value | None:
    """The node with other types, or None if it can be written as it is."""
    name = node.op.name
    if dynamic_block(node):  # XNNPACK has no such inputs, so they stay floats.
        return node.inputs[0]
    if node.op.is_product and dynamic_block(x := node.inputs[0]):
        floats = x.inputs[0].astype(dtypes.FLOAT32)
        product = Value.apply(node.op, floats, *node.inputs[1:], **node.attrs)
        return conformed(product, node.dtype, node.quant)
    if name in _MOVING or node.op.quantized == "converts":
        return None
    require(
        all(
            x.real_dtype in dtypes.FLOATS
            for x in (node, *node.inputs[: 2 if name in _LAYERS else None])
        ),
        "XNNPACK computes on floats and quantized numbers only",
    )
    if name == "cast":
        return None
    if name in _LAYERS:
        return _layer(node)
    if name == "matmul" and node.inputs[1].ndim == 2 and node.inputs[1].data is not None:
        return node.inputs[0].fully_connected(permuted(node.inputs[1], (1, 0)), quant=node.quant)
    require(node.inputs[0].quant is not DYNAMIC, "the weights must be a constant matrix")
    values = [node, *node.inputs]
    if all(x.dtype == node.dtype != dtypes.BFLOAT16 and not x.quant for x in values):
        return None
    return None if _has_integer_kernel(node) else _in_float(node)


def _has_integer_kernel(node: Value) -> bool:
    name, result = node.op.name, node.quant
    operands = node.inputs[:1] if name == "pad" else node.inputs
    quants = [x.quant for x in operands if x.quant and x.quant.per_tensor and x.dtype == node.dtype]
    if result is None or len(quants) < len(operands):
        return False
    if name in _SCALE_KEEPING:
        return all(quant == result for quant in quants)
    # XNNPACK's fixed-point multipliers cover only these ratios.
    scales = [float(quant.scale) for quant in quants]
    scales = [scales[0] * scales[1]] if name == "multiply" else scales
    least = 2.0**-16 if name == "multiply" else 2.0**-8
    return name in _RESCALING and all(least <= scale / result.scale < 256 for scale in scales)


def _in_float(node: Value, *operands: Value) -> Value:
    """Quantized and bfloat16 ops are defined by their float32 results, so this loses nothing."""
    floats = [x.dequantize().astype(dtypes.FLOAT32) for x in operands or node.inputs]
    return conformed(Value.apply(node.op, *floats, **node.attrs), node.dtype, node.quant)


def _layer(node: Value) -> Value | None:
    x, weights, *bias = node.inputs
    fixed = all(operand.data is not None for operand in node.inputs[1:])
    require(
        fixed or (node.op.name == "fully_connected" and not x.quant),
        "the weights and bias must be constants",
    )
    if x.quant is DYNAMIC:
        return _dynamic_layer(node)
    if x.quant and weights.quant and not weights.quant.block:
        unit = x.quant.scale * weights.quant.scale
        if bias and bias[0].data is not None and (node.quant or bias[0].dtype == dtypes.INT32):
            steps = accumulator_bias(bias[0], bias[0].data, unit).astype(np.int32)
            bias = [Value.new_constant(steps, Quant(unit, axis=weights.quant.axis))]
        symmetric = x.dtype == dtypes.INT8 and not weights.quant.zero_point.any()
        if (
            node.quant
            and weights.dtype == x.dtype
            and (symmetric or (x.dtype == dtypes.UINT8 and weights.quant.per_tensor))
            and np.all(unit / node.quant.scale < 256)
        ):
            settled = not bias or bias[0].quant == node.inputs[2].quant
            return None if settled else node.with_inputs(x, weights, *bias)
    if x.quant or x.dtype == dtypes.BFLOAT16:
        return _in_float(node, x, weights, *bias)
    # A float16 convolution takes float32 parameters.
    dtype = x.dtype if node.op.name == "fully_connected" else dtypes.FLOAT32
    if all(p.dtype == dtype for p in node.inputs[1:]):
        return None
    if dtype == dtypes.FLOAT16:
        return _in_float(node)
    return node.with_inputs(x, *(p.dequantize().astype(dtype) for p in node.inputs[1:]))


def _dynamic_layer(node: Value) -> Value | None:
    x, weights, *bias = node.inputs
    quant, dense = weights.quant, node.op.name == "fully_connected"
    require(
        quant
        and not quant.zero_point.any()
        and (
            (weights.dtype == dtypes.INT4 and dense)
            or (weights.dtype == dtypes.INT8 and not quant.block)
        ),
        "a dynamically quantized input needs int8 or, in fully_connected, int4 weights"
        " without zero points",
    )
    assert quant is not None and weights.data is not None
    require(
        not quant.block or quant.block % _BLOCK_MULTIPLE == 0 == weights.dims[1] % quant.block,
        f"blocks must be a multiple of {_BLOCK_MULTIPLE} and divide the input's size",
    )
    a = node.attrs
    if node.op.name == "conv2d" and ranges_each_pixel(
        weights, a["stride"], a["padding"], a["groups"]
    ):
        if x.attrs["axes"] == 3:  # A column of padding keeps one range for each image.
            return node.with_inputs(*node.inputs, padding=(0, 0, 0, 1))[:, :, :-1]
        dense = True
    require(
        x.attrs["axes"] == (1 if dense else 3),
        "the input must be quantized row by row or, for a convolution, image by image",
    )
    if weights.dtype == dtypes.INT4 and weights.dims[1] % 2:  # The runtime misreads half a byte.
        return node.with_inputs(x, Value.new_constant(weights.data.astype(np.int8), quant), *bias)
    if not (node.quant or quant.per_tensor or any(b.dtype != dtypes.FLOAT32 for b in bias)):
        return None
    if quant.per_tensor:
        scales = np.full(weights.data.shape[0], quant.scale)
        weights = Value.new_constant(weights.data, Quant(scales, axis=0))
    bias = [b.dequantize().astype(dtypes.FLOAT32) for b in bias]
    return conformed(Value.apply(node.op, x, weights, *bias, **node.attrs), node.dtype, node.quant)
