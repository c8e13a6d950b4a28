"""ONNX Runtime's GatherBlockQuantized. Only what is picked from the table is unpacked."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from xgraph.formats.binding import Weights
from xgraph.formats.composites import positions
from xgraph.formats.foreign import require
from xgraph.formats.onnx.table import rule
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32, INT32, Array
from xgraph.ops.method import axis_of
from xgraph.value import Value

#: What makes the numbers of each 4-bit type unsigned.
_NIBBLE_OFFSETS = {np.dtype(ml_dtypes.int4): 8, np.dtype(ml_dtypes.uint4): 0}


def _as_bytes(nibbles: Array, bits: int) -> Array:
    """4-bit numbers as unsigned fields of this many bits, packed along the last axis."""
    numbers = (nibbles.astype(np.int8) + _NIBBLE_OFFSETS[nibbles.dtype]).view(np.uint8)
    return numbers if bits == 8 else numbers[..., ::2] | numbers[..., 1::2] << 4


def _unpacked(packed: Value, bits: int) -> Value:
    """The fields of each byte along the last axis, the lowest first."""
    if bits == 8:
        return packed.astype(FLOAT32)
    shifts = np.arange(0, 8, bits, dtype=INT32)
    fields = (packed.astype(INT32).expand_dims(-1) >> shifts) & (1 << bits) - 1
    return fields.astype(FLOAT32).fuse_dims(packed.ndim - 1, 2)


@rule("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Array,
    indices: Value,
    scales: Weights,
    zero_points: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    axis, blocked = axis_of(gather_axis, data.ndim), axis_of(quantize_axis, data.ndim)
    require(block_size >= 16 and block_size.bit_count() == 1, "block_size must be 16, 32, 64...")
    require(zero_points is None or zero_points.dtype == data.dtype, "zero_points has another type")
    if data.dtype in _NIBBLE_OFFSETS:
        middle, zero_bits = _NIBBLE_OFFSETS[data.dtype], 8
        bits = 8 if axis == data.ndim - 1 or data.shape[-1] % 2 else 4
        data = _as_bytes(data, bits)
        zero_points = None if zero_points is None else _as_bytes(zero_points, zero_bits)
    else:
        require(data.dtype == np.uint8, f"a table of {data.dtype} is not supported")
        require(bits in (2, 4, 8), f"bits must be 2, 4 or 8, not {bits}")
        require(axis == 0 and blocked == data.ndim - 1 > 0, "uint8 needs blocks in picked rows")
        middle, zero_bits = 1 << bits - 1, bits
    shape = [*data.shape[:-1], data.shape[-1] * 8 // bits]
    blocks = [dims.ceil_divide(n, block_size) if i == blocked else n for i, n in enumerate(shape)]
    require(list(scales.dims) == blocks, f"scales must have shape {blocks}, not {scales.dims}")

    # An index out of range gives zeros.
    count = shape[axis]
    is_inside = (indices >= -count) & (indices < count)
    places = is_inside.where((indices < 0).where(indices + count, indices), 0)

    def for_each_element(picked: Value) -> Value:
        if axis == blocked:
            return picked
        along = blocked + (places.ndim - 1) * (blocked > axis)
        return picked.gather(positions(shape[blocked]) // block_size, along)

    rows = places // block_size if axis == blocked else places
    zeros: Value | int = middle
    if zero_points is not None:
        zeros = _unpacked(Value.new_constant(zero_points).gather(rows, axis), zero_bits)
        zeros = for_each_element(zeros)
    numbers = _unpacked(Value.new_constant(data).gather(places, axis), bits) - zeros
    real = numbers * for_each_element(scales.gather(rows, axis).astype(FLOAT32))
    return is_inside.reshape(*indices.dims, *[1] * (data.ndim - 1 - axis)).where(real, 0)
