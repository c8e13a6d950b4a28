"""Rounds weights, symmetrically about zero."""

from __future__ import annotations

import numpy as np

from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.quant import Quant
from xgraph.value import Value

BLOCK = 32
#: For numbers that are all zero, or nearly. The product of two such scales is still normal.
SMALLEST_SCALE = np.float32(2.0**-60)
#: What a block's scale is tried at, in parts of the scale that clips nothing.
_TRIALS = np.array([1, 1.07, 0.96, 0.92, 0.88, 0.84, 0.8], np.float32)
#: Elements rounded at once: the search over scales then stays in cache.
_CHUNK = 1 << 16


def by_channel(weights: Array, least_scale: Array | float = 0) -> Value:
    """int8 from -127 to 127, with a scale for each index of the first axis."""
    rows = weights.astype(np.float32, copy=False).reshape(len(weights), -1)
    scale = np.maximum(abs(rows).max(1) / 127, np.maximum(least_scale, SMALLEST_SCALE))
    scale = scale.astype(np.float32)
    stored = np.rint(rows / scale[:, None]).astype(dtypes.INT8, order="C")
    return Value.new_constant(stored.reshape(weights.shape), Quant(scale, axis=0))


def by_block(weights: Array) -> Value:
    """int4 [out, in], with the scale that errs least for each block of a row."""
    outputs, inputs = weights.shape
    padded = np.pad(weights.astype(np.float32, order="C"), ((0, 0), (0, -inputs % BLOCK)))
    chunks = np.array_split(padded.reshape(-1, BLOCK), dims.ceil_divide(padded.size, _CHUNK))
    stored, scale = map(np.concatenate, zip(*map(_round_blocks, chunks), strict=True))
    return Value.new_constant(
        stored.reshape(outputs, -1)[:, :inputs].astype(dtypes.INT4),
        Quant(scale.reshape(outputs, -1), block=BLOCK),
    )


def _round_blocks(blocks: Array) -> tuple[Array, Array]:
    whole = np.maximum(np.maximum(blocks.max(1) / 7, blocks.min(1) / -8), SMALLEST_SCALE)
    # ExecuTorch keeps block scales in bfloat16; with these, an export changes no number.
    scales = (whole * _TRIALS[:, None]).astype(dtypes.BFLOAT16).astype(np.float32)

    def rounded(scale: Array) -> tuple[Array, Array]:
        units = blocks / scale[:, None]
        stored = np.clip(np.rint(units), -8, 7)
        return stored, np.square(stored - units).sum(1) * np.square(scale / whole)

    choices = np.argmin([rounded(scale)[1] for scale in scales], axis=0)
    best = scales[choices, np.arange(len(blocks))]
    return rounded(best)[0].astype(dtypes.INT8), best
