"""ONNX Runtime's products with weights of a few bits, in blocks that have their own scales."""

from __future__ import annotations

import numpy as np

from xgraph.formats.foreign import require
from xgraph.formats.onnx.rules.quantization import quantized_weights
from xgraph.formats.onnx.table import choose, rule
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.packed_int4 import from_pairs
from xgraph.value import Value


def _packed_rows(packed: Array, rows: int, length: int, bits: int) -> Array:
    """The first numbers of each row: uint8, or int4 from which half their range is taken."""
    require(packed.dtype == np.uint8, "the weights must be packed in uint8")
    in_rows = packed.reshape(rows, -1)[:, : dims.ceil_divide(length * bits, 8)]
    if bits == 2:
        numbers = in_rows[..., None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3
        return (numbers.reshape(rows, -1)[:, :length].view(np.int8) - 2).astype(dtypes.INT4)
    return from_pairs(in_rows, (rows, length), is_offset=True) if bits == 4 else in_rows


@rule("com.microsoft.MatMulNBits")
def matmul_nbits(
    x: Value,
    packed: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: int = 4,
    block_size: int,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` is the least precision that x may be rounded to; 4 allows int8."""
    require(not weight_prepacked, "weights that are packed for a GPU are not supported")
    taken = choose({2: 2, 4: 8, 8: 0}, bits, "bits")
    blocks = dims.ceil_divide(K, block_size)
    stored, scales = _packed_rows(packed, N, K, bits), scales.reshape(N, blocks)
    if zero_points is None:
        zeros = np.array(2 ** (bits - 1) - taken)
    elif zero_points.dtype == np.uint8:
        zeros = _packed_rows(zero_points, N, blocks, bits)
    else:
        zeros = zero_points.reshape(N, blocks).astype(np.float32) - taken
    in_order = np.arange(K) // block_size
    block_of = in_order if g_idx is None else g_idx.ravel()[:K]
    if zeros.dtype == np.float32 or not np.array_equal(block_of, in_order):
        # No quantized constant has such blocks.
        require(len(block_of) == K and block_of.min() >= 0, "g_idx must give each column a block")
        zeros, scales = (
            np.broadcast_to(a.astype(np.float32), (N, blocks))[:, block_of] for a in (zeros, scales)
        )
        return x.fully_connected((stored.astype(np.float32) - zeros) * scales, bias)
    weights = quantized_weights(stored, scales, zeros, block=block_size)
    rounds = accuracy_level == 4 and K % block_size == 0
    rows = x.quantize_dynamic(block=block_size) if rounds else x
    return rows.fully_connected(weights, bias)
