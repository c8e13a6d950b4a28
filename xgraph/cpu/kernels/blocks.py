"""Tasks for matrix products whose weights stay 4 bits; see native/cpu/kernels/block_tile.h."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from xgraph.compiler.lower.primitives import Conv
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu import costs
from xgraph.cpu.kernels import packing
from xgraph.cpu.kernels.elementwise import map_task
from xgraph.cpu.kernels.epilogue import Epilogue
from xgraph.cpu.kernels.gemm import PIXELWISE
from xgraph.cpu.records import PLACES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, Window, nbytes
from xgraph.ir import dims
from xgraph.ir.dtypes import BFLOAT16, FLOAT32, INT4, UINT8, Array
from xgraph.ir.quant import Quant

#: The weights that are packed in 4 bytes.
_OCTET = 8
#: The block for weights that have one scale for each channel.
_LONGEST_BLOCK = 256


def _block_size(quant: Quant, depth: int) -> int:
    return math.gcd(quant.block or _LONGEST_BLOCK, depth)


def takes_blocks(weights: View, quant: Quant) -> bool:
    """Whether these weights [out, in] can stay 4 bits."""
    return (
        weights.dtype == INT4
        and _block_size(quant, weights.fixed_shape[-1]) % _OCTET == 0 < weights.size
    )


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


def blocks_tasks(target: Target, conv: Conv, epilogue: Epilogue) -> list[Task]:
    quant, integer, (outputs, depth) = (
        conv.weight_quant,
        conv.integer,
        conv.weights.fixed_shape[::3],
    )
    assert quant is not None
    dot = target.isa.dot("float32" if integer is None else "int8", "blocks")
    panel, block, size = (
        packing.panel_width(dot, outputs),
        _block_size(quant, depth),
        conv.x.dtype.itemsize,
    )
    *arrays, layout = target.weights.derived(
        conv.weights, ("blocks", quant, dot), lambda: _pack(target, conv, quant, panel, block)
    )
    (weights, sums, ones), (scale_size, has_zeros) = map(View.constant, arrays), layout.tolist()
    x, source = conv.x, None
    if not dot.signed_input:
        source = map_task(target.isa, View.temporary(UINT8, x.shape), packing.shifted(x, 128))
        x = source.output
    multiplying = costs.BLOCKS_SLOWDOWN * conv.output.size * depth / dot.products_per_cycle
    by_row = [] if integer is None else [sums, None, integer.row_parameters]
    task = Task(
        "gemm",
        conv.output.shape,
        (epilogue.output, x, weights, None, epilogue.residual, ones, conv.bias, *by_row),
        RECORDS["Gemm"](
            **epilogue.fields,
            dot=dot.number,
            panel=panel,
            groups=1,
            stride_y=1,
            stride_x=1,
            tap_rows=1,
            tap_columns=1,
            words=depth * size // 4,
            run_bytes=depth * size,
            block_bytes=block * size,
            scale_size=scale_size,
            has_zeros=has_zeros,
        ),
        multiplying + nbytes(weights) / costs.BYTES_PER_CYCLE,
        panel,
        Window(),
        PIXELWISE,
        residual_position=PLACES["RESIDUAL"],
        has_panels=True,
        reuses_panels=True,
        weight_bytes=nbytes(weights),
        arithmetic=dot.dtype,
        label=f"gemm_{dot.dtype}_int4_{dot.rows}x{panel}",
        source=source,
    )
    return [task]


class _Packed(NamedTuple):
    panels: Array
    #: For each output, the sum of its real weights, and a scale of 1.
    sums: Array
    ones: Array
    #: The bytes in a scale, and whether blocks have zero points.
    layout: Array


def _pack(target: Target, conv: Conv, quant: Quant, panel: int, block: int) -> _Packed:
    outputs, depth = conv.weights.fixed_shape[::3]
    panels, blocks = dims.ceil_divide(outputs, panel), depth // block
    stored = conv.weights.array().view(UINT8).reshape(outputs, blocks, block) & 15
    starts = np.arange(0, depth, block) // (quant.block or depth)
    scales, zeros = (
        np.broadcast_to(
            numbers.reshape(outputs if numbers.ndim else 1, -1)[:, starts], (outputs, blocks)
        )
        for numbers in (quant.scale, quant.zero_point)
    )
    # Flipping the sign bit adds 8, which makes the stored numbers unsigned.
    totals = (stored ^ 8).sum(2, dtype=np.int32) - (zeros + 8) * block
    sums = (totals * scales.astype(np.float64)).sum(1).astype(FLOAT32)
    has_zeros = conv.integer is None or not np.all((zeros >= -1) & (zeros <= 0) & (scales > 1e-30))
    if has_zeros:
        stored, tail = stored ^ 8, [(zeros + 8).astype(UINT8)]
    else:
        # A zero point of -1 is a negative scale on inverted bits.
        stored, tail = stored ^ (zeros & 15).astype(UINT8)[..., None], []
        scales = np.where(zeros, -scales, scales) / 16
    narrow = scales.astype(BFLOAT16)
    scales = narrow.view(np.uint16) if np.array_equal(narrow, scales) else scales
    halves = np.ascontiguousarray(stored).view(np.uint32)
    pieces = [halves[..., ::2] | halves[..., 1::2] << 4, scales, *tail]
    sizes = [panel * piece.nbytes // (outputs * blocks) for piece in pieces]
    packed = target.weights.allocate((panels, blocks, sum(sizes)), UINT8)
    for piece, part in zip(pieces, np.split(packed, np.cumsum(sizes), 2), strict=False):
        padded = np.pad(piece.reshape(outputs, blocks, -1), ((0, -outputs % panel), (0, 0), (0, 0)))
        lanes = padded.reshape(panels, panel, blocks, -1).transpose(0, 2, 3, 1)
        part[...] = np.ascontiguousarray(lanes).view(UINT8).reshape(part.shape)
    return _Packed(packed, sums, np.ones(outputs, FLOAT32), np.array([scales.itemsize, has_zeros]))
