"""Does ahead of time what depends on constants alone, and merges steps that compose."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from xgraph import reference
from xgraph.compiler.rewrite.engine import Rule, Uses
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import Array
from xgraph.ir.node import OPS, Ints, Op
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.names import is_view, rearranged, step_of, undone
from xgraph.ops.convolution import CONV2D, CONV_TRANSPOSE2D
from xgraph.ops.matrix import FULLY_CONNECTED, MATMUL
from xgraph.ops.quantization import DEQUANTIZE
from xgraph.ops.shape import BROADCAST, PAD, RESHAPE, TRANSPOSE, inverse
from xgraph.value import Value

#: A folded constant may outgrow its operands up to this many elements.
_SMALL = 1 << 16
#: Constants may be joined up to this many, so that a few nodes cannot double one without end.
_JOINED = 1 << 24


def fold_node(node: Value, uses: Uses) -> Value | None:
    if node.owner is None and (folded := fold_constant(node)) is not None:
        return folded
    rule = _RULES.get(node.op)
    return None if rule is None else rule(node, uses)


def fold_node_but_weights(node: Value, uses: Uses) -> Value | None:
    """`fold_node`, except that quantized weights stay narrow."""
    return None if node.op is DEQUANTIZE else fold_node(node, uses)


def fold_constant(node: Value, small: int = _SMALL) -> Value | None:
    """The node as a constant, if its operands are constants and that wastes no memory."""
    arrays = [operand.data for operand in node.inputs if operand.data is not None]
    if len(arrays) < len(node.inputs) or node.quant is DYNAMIC or not dims.is_static(node.dims):
        return None
    if node.op.is_opaque:
        return None
    if any(type(item) is tuple and not dims.is_static(item) for item in node.attrs.values()):
        return None
    sizes = [array.size for array in arrays]
    if math.prod(map(int, node.dims)) > max(*sizes, min(sum(sizes), _JOINED), small):
        return None
    folded = Value.new_constant(np.asarray(reference.evaluate(node, arrays)), node.quant)
    if is_view(node):
        rearranged(folded, node.inputs[0], (undone(*step_of(node), node.inputs[0].dims),))
    return folded


def scalar(value: Value) -> float | None:
    """The number in a constant of one element."""
    if value.data is None or value.data.size != 1 or value.quant:
        return None
    return float(value.data.item())


def reshaped(x: Value, shape: Shape) -> Value:
    """`x.reshape(shape)`, merged with a reshape that made x."""
    # A dynamic reshape also checks the sizes, so it stays unless the check is sure to pass.
    if x.op is RESHAPE and dims.product(x.inputs[0].dims) == dims.product(x.dims):
        x = x.inputs[0]
    return x.reshape(shape)


def transposed(x: Value, axes: Sequence[int]) -> Value:
    """`x.transpose(axes)`, merged with a transpose that made x."""
    if x.op is TRANSPOSE:
        x, axes = x.inputs[0], [x.attrs["axes"][axis] for axis in axes]
    return x.transpose(axes)


def transposed_constant(constant: Value, axes: Ints) -> Value:
    """Unlike `transpose`, it takes scales for each channel along. It takes no scales per block."""
    assert constant.data is not None
    quant = constant.quant
    if quant and quant.axis is not None:
        quant = attrs.evolve(quant, axis=axes.index(quant.axis))
    moved = Value.new_constant(constant.data.transpose(axes), quant)
    return rearranged(moved, constant, (("transpose", inverse(axes)),))


def moves_elements(transpose: Value) -> bool:
    """False for a transpose that only moves axes of size 1."""
    pairs = zip(transpose.attrs["axes"], transpose.dims, strict=True)
    order = [axis for axis, size in pairs if size != 1]
    return order != sorted(order)


def _merge_reshapes(node: Value, uses: Uses) -> Value | None:
    x = node.inputs[0]
    return reshaped(x, node.dims) if x.op is RESHAPE or x.dims == node.dims else None


def _merge_transposes(node: Value, uses: Uses) -> Value | None:
    if node.inputs[0].op is TRANSPOSE:
        node = transposed(node.inputs[0], node.attrs["axes"])
    if node.op is TRANSPOSE and not moves_elements(node):
        return reshaped(node.inputs[0], node.dims)
    return node


def _matmul_by_constant(node: Value, uses: Uses) -> Value | None:
    x, y = node.inputs
    if y.data is None or y.ndim != 2:
        return _column_first(node)
    return x.fully_connected(transposed_constant(y, (1, 0)), quant=node.quant)


def _column_first(node: Value) -> Value | None:
    """x.T @ column as column.T @ x, which reads x where it lies."""
    x, y = node.inputs
    if x.op is not TRANSPOSE or y.dims[-1] != 1 or x.attrs["axes"][-2] != x.ndim - 1:
        return None
    if x.quant or y.quant:
        return None
    rows = transposed(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
    return (reshaped(y, (*y.dims[:-2], 1, y.dims[-2])) @ rows).reshape(node.dims)


def _absorb_padding(node: Value, uses: Uses) -> Value | None:
    padded, *weights = node.inputs
    if padded.op is not PAD or padded.quant != padded.inputs[0].quant:
        return None
    value, before, after = padded.inputs[1], padded.attrs["before"], padded.attrs["after"]
    if scalar(value) != 0 or before[::3] != (0, 0) or after[::3] != (0, 0):
        return None
    extra = before[1], after[1], before[2], after[2]
    padding = tuple(a + b for a, b in zip(node.attrs["padding"], extra, strict=True))
    return node.with_inputs(padded.inputs[0], *weights, padding=padding)


def per_channel(constant: Value, like: Value) -> Array | None:
    """The constant's value at each index of the last axis of `like`, if it varies on no other."""
    data, channels = constant.data, like.dims[-1]
    if (
        data is None
        or constant.dtype != dtypes.FLOAT32
        or data.ndim > like.ndim
        or not isinstance(channels, int)
    ):
        return None
    if any(size != 1 for size in data.shape[:-1]) or data.size not in (1, channels):
        return None
    return np.broadcast_to(data.reshape(-1), channels)


def same_numbers(array: Array, constant: Value, quant: Quant | None = None) -> Value:
    """`array` as a constant. If it is `constant` in another shape, it takes that one's names."""
    new = Value.new_constant(array, quant)
    is_same = (new.element_count, new.dtype) == (constant.element_count, constant.dtype)
    undoing = (("reshape", constant.dims),) * (new.dims != constant.dims)
    return rearranged(new, constant, undoing) if is_same else new


def _into_weights(node: Value, uses: Uses) -> Value | None:
    """Moves a per-channel scale or offset into the convolution or fully connected before it."""
    for layer, other in node.inputs, node.inputs[::-1]:
        if layer.op not in (CONV2D, CONV_TRANSPOSE2D, FULLY_CONNECTED) or uses(layer) > 1:
            continue
        x, *parameters = layer.inputs
        arrays = [
            p.data
            for p in parameters
            if p.data is not None and (p.dtype == dtypes.FLOAT32 or p is parameters[0])
        ]
        vector = per_channel(other, layer)
        if vector is None or len(arrays) < len(parameters) or layer.dtype != dtypes.FLOAT32:
            continue
        weights, bias = parameters[0], arrays[1] if len(arrays) > 1 else np.zeros_like(vector)
        if node.op is OPS["add"] and len(arrays) == 1:
            return layer.with_inputs(x, weights, same_numbers(vector.copy(), other))
        if node.op is OPS["add"]:
            with np.errstate(all="ignore"):
                return layer.with_inputs(x, weights, Value.new_constant(bias + vector))
        if weights.dtype != dtypes.FLOAT32 or not np.all(
            (abs(vector) < 1e6) & (abs(vector) > 1e-12)
        ):
            continue
        factors = vector.reshape(-1, *[1] * (weights.ndim - 1))
        scaled, offsets = _product_in_range(arrays[0], factors), _product_in_range(bias, vector)
        if scaled is not None and offsets is not None:
            return layer.with_inputs(x, Value.new_constant(scaled), Value.new_constant(offsets))
    return None


def _product_in_range(numbers: Array, factors: Array) -> Array | None:
    """None if a normal number would overflow, or vanish and so make NaN of an infinite input."""
    with np.errstate(over="raise", under="ignore"):
        try:
            product = numbers * factors
        except FloatingPointError:
            return None
    least = np.finfo(np.float32).tiny
    return None if (abs(numbers[abs(product) < least]) >= least).any() else product


_POWERS: dict[float | None, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x.square(),
    3: lambda x: x.square() * x,
}


def _power(node: Value, uses: Uses) -> Value | None:
    x, exponent = node.inputs
    if x.dims != node.dims or node.dtype not in dtypes.FLOATS:
        return None
    expand = _POWERS.get(scalar(exponent))
    return None if expand is None else expand(x)


_RULES: dict[Op, Rule] = {
    RESHAPE: _merge_reshapes,
    BROADCAST: lambda node, uses: node.inputs[0] if node.inputs[0].dims == node.dims else None,
    TRANSPOSE: _merge_transposes,
    MATMUL: _matmul_by_constant,
    CONV2D: _absorb_padding,
    OPS["add"]: _into_weights,
    OPS["multiply"]: _into_weights,
    OPS["power"]: _power,
}
