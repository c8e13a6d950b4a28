"""Tasks for products whose weights stay narrow; see native/cpu/kernels/block_tile.h."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from xgraph.compiler.lower.primitives import Conv, QuantizeBlocks
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu import costs
from xgraph.cpu.kernels import padding
from xgraph.cpu.kernels.epilogue import Epilogue
from xgraph.cpu.kernels.gemm import merges_taps, read_input, skips_padding
from xgraph.cpu.kernels.packing import Layout
from xgraph.cpu.machine import Dot, block_size
from xgraph.cpu.records import FORMATS, PLACES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, Window, as_images, nbytes
from xgraph.formats import storage
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import FLOAT32, INT4, INT8, UINT8, Array, DType
from xgraph.ir.packed_int4 import PackedInt4, to_pairs
from xgraph.ir.quant import Quant
from xgraph.parallel import run_jobs
from xgraph.runtime.weights import Derived

_BYTES_WORTH_A_THREAD = 256 << 10


def is_required(conv: Conv) -> bool:
    """Whether no other kernel can compute it."""
    return conv.picks is not None or bool(conv.integer and conv.integer.block)


def takes(conv: Conv) -> bool:
    weights = conv.weights
    return (
        conv.integer is None
        and weights.dtype != FLOAT32
        and (conv.groups, len(weights.shape)) == (1, 4)
        and block_size(int(weights.shape[-1]), conv.weight_quant) > 0
    )


def suits(target: Target, conv: Conv) -> bool:
    weights = conv.weights
    return is_required(conv) or (
        takes(conv)
        and (
            weights.dtype == INT4
            or not (target.bfloat16 or weights.size < costs.FEWEST_NARROW_WEIGHTS)
        )
    )


def _format(dtype: DType) -> int:
    return FORMATS["int8" if dtype == UINT8 else dtype.name]


def quantize_blocks_tasks(target: Target, blocks: QuantizeBlocks) -> list[Task]:
    output, x = as_images([blocks.output, blocks.x], keep_last=1)
    fields = RECORDS["QuantizeBlocks"](block=blocks.block, weight_format=_format(blocks.weights))
    cycles = x.size / target.isa.lanes * costs.QUANTIZE_BLOCKS_VECTOR
    task = Task("quantize_blocks", output.shape, (output, x), fields, cycles, 0, Window(), (0, 1))
    return [task._replace(can_fill_window=False)]


def _dot(target: Target, conv: Conv) -> Dot:
    return target.isa.dot("float32" if conv.integer is None else "int8", "blocks")


def packed(target: Target, conv: Conv) -> tuple[int, int, Derived]:
    """The columns in a panel, the terms in a block, and the arrays of `_Packed`."""
    integer, quant, dot = conv.integer, conv.weight_quant, _dot(target, conv)
    block = block_size(int(conv.weights.shape[-1]), quant) if integer is None else integer.block
    by_row = integer is not None and integer.row_parameters is not None
    form = quant, dot.vectors * dot.lanes, block, by_row
    make = functools.partial(_pack, target, conv.weights, *form)
    return form[1], block, target.weights.derived(conv.weights, ("blocks", *form), make)


def blocks_tasks(target: Target, conv: Conv, epilogue: Epilogue) -> list[Task]:
    dot, picks, depth = _dot(target, conv), conv.picks, math.prod(conv.weights.fixed_shape[-3:])
    by_row = None if conv.integer is None else conv.integer.row_parameters
    panel, block, (*arrays, layout) = packed(target, conv)
    weights, scales, sums = (View.constant(array) if array.size else None for array in arrays)
    assert weights is not None
    start, bias = (None, conv.bias) if scales else (conv.bias, None)
    experts = math.prod(conv.weights.fixed_shape[:-4])
    merged, weight_bytes = merges_taps(conv), nbytes(weights) // experts
    skips = skips_padding(target, conv, dot)
    x = read_input(target, conv, Layout(dot.dtype, panel, merged=merged), skips)
    operands = epilogue.output, x.view, weights, start, epilogue.residual, scales, bias, sums
    multiplying = costs.BLOCKS_SLOWDOWN * conv.output.size * depth / dot.products_per_cycle
    reading = weight_bytes * (picks.size if picks else 1) / costs.BYTES_PER_CYCLE
    task = Task(
        "gemm",
        conv.output.shape,
        (*operands, picks, by_row),
        RECORDS["Gemm"](
            **epilogue.fields,
            **x.fields,
            dot=dot.number,
            panel=panel,
            groups=1,
            block=block,
            weight_format=_format(conv.weights.dtype),
            scale_format=int(layout[0]),
            has_zeros=int(layout[1]),
            experts=experts if picks else 0,
        ),
        multiplying + reading,
        panel,
        x.window,
        () if picks else x.pixelwise,
        residual_position=PLACES["RESIDUAL"],
        has_panels=True,
        reuses_panels=True,
        weight_bytes=weight_bytes,
        arithmetic=dot.dtype,
        label=f"gemm_{dot.dtype}_{conv.weights.dtype}_{panel}",
        source=x.source,
    )
    return [padding.stacked(task, x.fields["images"])]


class _Packed(NamedTuple):
    #: Bytes, as [experts * panels, blocks, a block].
    panels: Array
    #: For each output, or empty: the scale that follows its sum, and the sum of its weights.
    scales: Array
    sums: Array
    #: The format of the blocks' scales, and whether they have zero points.
    layout: Array


def _pack(
    target: Target, weights: View, quant: Quant | None, panel: int, block: int, by_row: bool
) -> _Packed:
    """`by_row` is for an input with a zero point in each row, which multiplies the sums."""
    *batch, outputs, height, width, depth = weights.fixed_shape
    grid = math.prod(batch), outputs, height * width * depth // block
    terms, flip = _terms(weights), flipped_bits(weights)
    pieces = [terms.reshape(*grid, -1)]
    scales = sums = np.empty(0, FLOAT32)
    scale_format, has_zeros = FORMATS["none"], False
    if quant is not None:
        scale, zero = (_by_block(a, quant, grid, block) for a in quant.stored_parameters)
        if quant.block:
            scale = dtypes.narrowest_floats(scale)
            pieces.append(scale.view(f"u{scale.itemsize}")[..., None])
            scale_format, scales = (
                _format(scale.dtype),
                np.ones(grid[0] * outputs * by_row, FLOAT32),
            )
        else:
            scale, scales = np.ones((), FLOAT32), scale[..., 0].astype(FLOAT32).ravel()
        lowest, highest = dtypes.integer_range(weights.dtype)
        if has_zeros := bool(np.any(quant.stored_parameters[1] != (lowest + highest + 1) // 2)):
            pieces.append((zero.astype(np.int16) - lowest).astype(UINT8)[..., None])
        if by_row:
            stored = weights.array().astype(np.int16).reshape(*grid, block)
            totals = stored.sum(3, dtype=np.int32) - zero.astype(np.int32) * block
            sums = (totals * scale.astype(np.float64)).sum(2).astype(FLOAT32).ravel()
    ends = np.cumsum([panel * piece.shape[-1] * piece.itemsize for piece in pieces]).tolist()
    shape = grid[0], dims.ceil_divide(outputs, panel), grid[2], ends[-1]
    memory = target.weights.allocate(shape, UINT8)

    def fill(first: int, end: int) -> None:
        panels = memory[:, first:end]
        for piece, part in zip(pieces, np.split(panels, ends, 3), strict=False):
            _fill_panels(part.view(piece.dtype), piece[:, first * panel : end * panel], panel)
        if flip:
            panels[..., : ends[0]].view(np.uint32)[...] ^= flip * 0x01010101

    ways = max(min(target.threads, shape[1], memory.size // _BYTES_WORTH_A_THREAD), 1)
    bounds = itertools.pairwise(shape[1] * way // ways for way in range(ways + 1))
    run_jobs([functools.partial(fill, *pair) for pair in bounds], ways - 1)
    for array in quant.stored_parameters if quant else ():
        storage.release_pages(array)
    return _Packed(
        memory.reshape(-1, *shape[2:]), scales, sums, np.array([scale_format, has_zeros])
    )


def whole_pairs(weights: View) -> PackedInt4 | None:
    """The packed array, if the view is all of one."""
    data = weights.buffer.data
    is_whole = isinstance(data, PackedInt4) and weights.is_dense and weights.size == data.size
    return data if is_whole else None  # type: ignore[return-value]


def flipped_bits(weights: View) -> int:
    """What packing flips in each byte, to make the weights unsigned."""
    if (packed := whole_pairs(weights)) is not None and packed.is_offset:
        return 0
    return {INT4: 0x88, INT8: 0x80}.get(weights.dtype, 0)


def _terms(weights: View) -> Array:
    """The weights as the units that panels interleave."""
    if (packed := whole_pairs(weights)) is not None:
        stored = packed.pairs
    elif weights.dtype in dtypes.FLOATS:
        return weights.array().view(f"u{weights.dtype.itemsize}")
    else:
        stored = to_pairs(weights.array()) if weights.dtype == INT4 else weights.array()
    return np.ascontiguousarray(stored).view(np.uint32)


def _by_block(numbers: Array, quant: Quant, grid: tuple[int, int, int], block: int) -> Array:
    """Scales or zero points, as [experts, outputs, blocks]."""
    if numbers.ndim and quant.block:
        numbers = numbers.reshape(*grid[:2], -1)
        return (
            numbers
            if quant.block == block
            else numbers[..., np.arange(grid[2]) * block // quant.block]
        )
    is_by_expert = quant.axis == 0 and grid[0] > 1
    return np.broadcast_to(numbers.reshape((-1, 1, 1) if is_by_expert else (-1, 1)), grid)


def _fill_panels(panels: Array, source: Array, width: int) -> None:
    """From [experts, outputs, blocks, units] to [experts, panels, blocks, units * width]."""
    experts, outputs, *rest = source.shape
    lanes, whole = panels.reshape(*panels.shape[:3], -1, width), outputs // width
    by_panel = source[:, : whole * width].reshape(experts, whole, width, *rest)
    lanes[:, :whole] = np.moveaxis(by_panel, 2, -1)
    if outputs % width:
        lanes[:, whole, ..., : outputs % width] = np.moveaxis(source[:, whole * width :], 1, -1)
