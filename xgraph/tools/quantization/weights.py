"""Rounds weights, symmetrically about zero."""

from __future__ import annotations

import numpy as np

from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.packed_int4 import from_pairs, to_pairs
from xgraph.ir.quant import Quant
from xgraph.value import Value

BLOCK = 32
#: For numbers that are all zero, or nearly. The product of two such scales is still normal.
SMALLEST_SCALE = np.float32(2.0**-60)
#: Where a block's largest weight is tried, on the side of zero that has the most numbers.
_TRIALS = np.array([-8, -7, -7.4, -7.7, -8.35, -8.7, -9.1], np.float32)
#: Elements rounded at once: the search over scales then stays in cache.
_CHUNK = 1 << 16


def by_channel(weights: Array, least_scale: Array | float = 0) -> Value:
    """int8 from -127 to 127, with a scale for each index of the first axis."""
    rows = weights.astype(np.float32, copy=False).reshape(len(weights), -1)
    scale = np.maximum(abs(rows).max(1) / 127, np.maximum(least_scale, SMALLEST_SCALE))
    scale = scale.astype(np.float32)
    stored = np.rint(rows / scale[:, None]).astype(dtypes.INT8, order="C")
    return Value.new_constant(stored.reshape(weights.shape), Quant(scale, axis=0))


def by_block(weights: Array, importance: Array | float = 1, factors: Array | float = 1) -> Value:
    """`weights * factors` as int4 [..., out, in], with the scale that errs least for each block of
    a row. `importance` is how much the square of an error counts in each column.
    """
    *lead, inputs = weights.shape
    rows = weights.reshape(-1, inputs)
    step = dims.ceil_divide(_CHUNK, inputs)
    counts = _as_blocks(np.broadcast_to(importance, (step, inputs)))
    chunks = (
        _round_rows(rows[first : first + step].astype(np.float32) * factors, counts)
        for first in range(0, len(rows), step)
    )
    pairs, scale = (np.concatenate(parts).reshape(*lead, -1) for parts in zip(*chunks, strict=True))
    quant = Quant.adopting(scale, np.array(0), None, BLOCK)
    return Value.new_constant(from_pairs(pairs, weights.shape), quant)


def block_error(rows: Array, importance: Array, factors: Array | float = 1) -> float:
    """The sum of squares that `by_block` leaves, each times its column's importance."""
    rounded = by_block(rows, importance, factors)
    assert rounded.quant is not None
    real = np.asarray(rounded.data).astype(np.float64) * rounded.quant.spread(rows.shape)[0]
    return float((np.square(real - rows.astype(np.float64) * factors) * importance).sum())


def _as_blocks(rows: Array) -> Array:
    """With a block in each column, NumPy's loops are long."""
    padded = np.pad(rows.astype(np.float32, copy=False), ((0, 0), (0, -rows.shape[1] % BLOCK)))
    return padded.reshape(-1, BLOCK).T.copy()


def _round_rows(rows: Array, importance: Array) -> tuple[Array, Array]:
    """The numbers in pairs, and the scales as bfloat16, which makes 4.5 bits for each weight."""
    count, inputs = rows.shape
    blocks = _as_blocks(rows)
    importance = importance[:, : blocks.shape[1]]
    low, high = blocks.min(0), blocks.max(0)
    largest = np.where(high > -low, high, low)
    largest = np.where(abs(largest) < SMALLEST_SCALE, SMALLEST_SCALE, largest)
    units = blocks / largest
    targets = importance * units

    def rounded(numbers: Array) -> Array:
        return np.clip(np.rint(numbers, out=numbers), -8, 7, out=numbers)

    def fitted(stored: Array) -> tuple[Array, Array]:
        """The scale that errs least for these numbers, and how much of the block it explains."""
        overlap = np.einsum("ij,ij->j", stored, targets)
        scale = overlap / np.maximum(np.einsum("ij,ij,ij->j", stored, stored, importance), 1e-9)
        return scale, scale * overlap

    scales, gains = np.stack([fitted(rounded(units * trial)) for trial in _TRIALS], 1)
    best = scales[gains.argmax(0), np.arange(len(largest))]
    scale = (np.where(best == 0, 1, best) * largest).astype(dtypes.BFLOAT16)
    stored = rounded(blocks / scale.astype(np.float32)).astype(dtypes.INT8).T.reshape(count, -1)
    return to_pairs(stored[:, :inputs]), scale
