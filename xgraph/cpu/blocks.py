"""Tasks for matrix products whose weights stay 4 bits; see native/cpu/kernels/block_tile.h."""

from __future__ import annotations

import math

import numpy as np

from xgraph.cpu import packing
from xgraph.cpu.finish import Finish
from xgraph.cpu.records import RECORDS
from xgraph.cpu.target import Target
from xgraph.cpu.task import Reach, Task, nbytes
from xgraph.ir.dtypes import FLOAT32, INT4, UINT8
from xgraph.ir.quant import Quant
from xgraph.lower.primitives import Conv
from xgraph.lower.view import View

#: The weights in a packed word.
_WORD = 8
#: The block for weights that have one scale for each channel.
_LONGEST_BLOCK = 256


def _block_size(quant: Quant, depth: int) -> int:
    return math.gcd(quant.block or _LONGEST_BLOCK, depth)


def takes_blocks(weights: View, quant: Quant) -> bool:
    """Whether these weights [out, in] can stay 4 bits."""
    return weights.dtype == INT4 and _block_size(quant, weights.shape[-1]) % _WORD == 0 < weights.size


def suits(conv: Conv) -> bool:
    quant, weights = conv.weight_quant, conv.weights
    return (
        quant is not None
        and weights.shape[1:-1] == (1, 1)
        and (conv.groups, conv.x.shape[:-1]) == (1, conv.output.shape[:-1])
        and (*conv.stride, *conv.padding) == (1, 1, 0, 0)
        and (conv.integer is None or quant.block is not None)
        and takes_blocks(weights, quant)
    )


def blocks_task(target: Target, conv: Conv, finish: Finish) -> Task:
    quant, integer, (outputs, depth) = conv.weight_quant, conv.integer, conv.weights.shape[::3]
    assert quant is not None
    dot = target.isa.dot("float32" if integer is None else "int8", blocks=True)
    panel, block, size = packing.panel_width(dot, outputs), _block_size(quant, depth), conv.x.dtype.itemsize
    weights, sums, ones = target.weights.derived(
        conv.weights, ("blocks", quant, panel), lambda: _pack(target, conv.weights, quant, panel, block)
    )
    by_row = [] if integer is None else [sums, None, integer.row_parameters]
    return Task(
        "gemm",
        conv.output.shape,
        [finish.output, conv.x, weights, None, finish.residual, ones, conv.bias, *by_row],
        RECORDS["Gemm"](
            **finish.fields,
            dot=dot.number,
            panel=panel,
            groups=1,
            stride_y=1,
            stride_x=1,
            run_bytes=depth * size,
            block_bytes=block * size,
        ),
        1.2 * conv.output.size * depth / dot.products_per_cycle + nbytes(weights) / 32,
        panel,
        Reach(),
        (0, 1, 4, 9),
        weight_bytes=nbytes(weights),
        arithmetic=dot.dtype,
        label=f"gemm_{dot.dtype}_int4_{dot.rows}x{panel}",
    )


def _pack(target: Target, weights: View, quant: Quant, panel: int, block: int) -> tuple[View, View, View]:
    """The panels, each output's sum of real weights, and a scale of 1 for each output."""
    outputs, depth = weights.shape[::3]
    panels, blocks = -(-outputs // panel), depth // block
    # Flipping the sign bit adds 8, which makes the stored numbers unsigned.
    stored = (weights.array().view(UINT8).reshape(outputs, blocks, block) & 15) ^ 8
    scales, zeros = (
        np.broadcast_to(
            numbers[:, np.arange(0, depth, block) // quant.block] if quant.block else numbers.reshape(-1, 1),
            (outputs, blocks),
        )
        for numbers in (quant.scale, quant.zero_point + 8)
    )
    sums = ((stored.sum(2, dtype=np.int32) - zeros * block) * scales.astype(np.float64)).sum(1)
    halves = np.ascontiguousarray(stored).view(np.uint32)
    words = halves[..., ::2] | halves[..., 1::2] << 4
    packed = target.weights.allocate((panels, blocks, panel * (5 + block // 2)), UINT8)
    start = 0
    for part in scales[..., None], zeros[..., None].astype(UINT8), words:
        padded = np.pad(part, ((0, -outputs % panel), (0, 0), (0, 0)))
        lanes = np.ascontiguousarray(padded.reshape(panels, panel, blocks, -1).transpose(0, 2, 3, 1))
        piece = lanes.view(UINT8).reshape(panels, blocks, -1)
        packed[..., start : start + piece.shape[2]] = piece
        start += piece.shape[2]
    return View.constant(packed), View.constant(sums.astype(FLOAT32)), View.constant(np.ones(outputs, FLOAT32))
