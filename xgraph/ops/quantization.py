"""Conversions between real and quantized values, and the arithmetic that defines them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import FLOATS, Array, DType
from xgraph.ir.node import Node, Op, Typed
from xgraph.ir.quant import Quant
from xgraph.ops.method import common_dtype, integer, method

if TYPE_CHECKING:
    import numpy.typing as npt

    from xgraph.value import Value


class Stored(NamedTuple):
    """Quantized numbers, with parameters that broadcast against them."""

    values: Array
    scale: Array
    zero_point: Array

    def centered(self) -> Array:
        return self.values.astype(np.int64) - self.zero_point

    def real(self) -> Array:
        with np.errstate(over="ignore"):
            return self.centered().astype(np.float32) * self.scale


#: A value's contents: only `quantize_dynamic` has parameters to carry along.
Contents = Array | Stored


def stored(node: Node, contents: Contents) -> Stored:
    if isinstance(contents, Stored):
        return contents
    assert node.quant is not None
    return Stored(contents, *node.quant.spread(contents.shape))


def real_values(node: Node, contents: Contents) -> Array:
    """The numbers that the contents stand for; floats as float64."""
    array = stored(node, contents).real() if node.quant else np.asarray(contents)
    return array.astype(np.float64) if array.dtype in dtypes.FLOATS else array


def saturate(scaled: Array, zero_point: Array, dtype: DType) -> Array:
    """Rounds once, ties to even, then shifts and saturates. NaN becomes the zero point."""
    shifted = np.rint(np.where(np.isnan(scaled), 0, scaled)).astype(np.float64) + zero_point
    return np.asarray(np.clip(shifted, *dtypes.integer_range(dtype))).astype(np.int64).astype(dtype)


def quantize_array(x: Array, quant: Quant, dtype: DType) -> Array:
    scale, zero_point = quant.spread(x.shape)
    with np.errstate(over="ignore"):
        return saturate(x.astype(np.float32) / scale, zero_point, dtype)


def _quantize_rule(x: Node, *, dtype: str) -> Typed:
    common_dtype(FLOATS, x)
    if dtype not in ("int8", "uint8"):
        raise Error(f"the dtype must be int8 or uint8, not {dtype!r:.40}")
    return x.dims, dtypes.BY_NAME[dtype]


def _dequantize_rule(x: Node) -> Typed:
    if not x.quant:
        raise Error("the operand is not quantized")
    return x.dims, dtypes.FLOAT32


def _dynamic_rule(x: Node, *, axes: int, block: int) -> Typed:
    """A `block` of 0 stands for all of the last `axes` axes."""
    common_dtype(FLOATS, x)
    if x.quant or not 1 <= axes <= x.ndim:
        raise Error(f"the operand must be a float with at least axes={axes} axes")
    if block and axes != 1:
        raise Error("blocks lie along the last axis; give axes= or block=, not both")
    if block < 0 or (block and dims.differ(x.dims[-1] % block, 0)):
        raise Error(f"block={block} must be positive and divide the last size, {x.dims[-1]}")
    return x.dims, dtypes.INT8


def dynamic_block(x: Node) -> int:
    """How many elements share a scale, if x is `quantize_dynamic(block=...)`. Otherwise 0."""
    return int(x.attrs["block"]) if x.op is QUANTIZE_DYNAMIC else 0


def _normal_or_one(scale: Array) -> Array:
    return np.where(scale < np.finfo(np.float32).tiny, np.float32(1), scale)


def _quantize_blocks(x: Array, block: int) -> Stored:
    largest = abs(x).reshape(*x.shape[:-1], x.shape[-1] // block, block).max(-1)
    scale = _normal_or_one(largest / np.float32(127)).repeat(block, -1)
    zero_point = np.zeros((), np.int32)
    return Stored(saturate(x / scale, zero_point, dtypes.INT8), scale, zero_point)


def _quantize_dynamic(x: Array, *, axes: int, block: int) -> Stored:
    x, last = x.astype(np.float32), tuple(range(-axes, 0))
    if block:
        return _quantize_blocks(x, block)
    low, high = x.min(last, keepdims=True, initial=0), x.max(last, keepdims=True, initial=0)
    scale = _normal_or_one((high - low) / np.float32(255))
    zero_point = saturate(-low / scale, np.array(-128), dtypes.INT8).astype(np.int32)
    return Stored(saturate(x / scale, zero_point, dtypes.INT8), scale, zero_point)


# The reference dequantizes operands and quantizes results for every op, so these two add nothing.
QUANTIZE = Op("quantize", _quantize_rule, lambda x, *, dtype: x, "converts", elementwise=True)
DEQUANTIZE = Op("dequantize", _dequantize_rule, lambda x: x, "converts", elementwise=True)
QUANTIZE_DYNAMIC = Op("quantize_dynamic", _dynamic_rule, _quantize_dynamic, "converts")


class QuantizationOps:
    __slots__ = ()

    @method
    def quantize(x: Value, quant: Quant, dtype: npt.DTypeLike = np.int8) -> Value:
        """round(x / scale) + zero_point, ties to even, saturated to int8 or uint8."""
        return x.apply(QUANTIZE, x, dtype=dtypes.as_dtype(dtype).name, quant=quant)

    @method
    def dequantize(x: Value) -> Value:
        """The float32 numbers that x stands for; x itself if it is not quantized."""
        return x.apply(DEQUANTIZE, x) if x.quant else x

    @method
    def quantize_dynamic(x: Value, axes: int = 1, *, block: int | None = None) -> Value:
        """int8 with parameters found at run time, to feed a convolution or matrix product.

        The last `axes` axes share a scale and a zero point, and must cover what the product sums
        over. With `block`, every `block` elements of the last axis have a scale of their own
        instead, so that one large number costs only its neighbours their precision.
        """
        size = 0 if block is None else integer(block, "block")
        if block is not None and size < 1:
            raise Error(f"block must be positive, not {size}")
        return x.apply(QUANTIZE_DYNAMIC, x, axes=integer(axes, "axes"), block=size)
