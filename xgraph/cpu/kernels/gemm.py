"""Tasks for the matrix kernel: convolutions and matrix products."""

from __future__ import annotations

import math
from typing import NamedTuple

from xgraph import _native
from xgraph.compiler.lower.primitives import Conv
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu.costs import BYTES_PER_CYCLE
from xgraph.cpu.kernels import packing
from xgraph.cpu.kernels.elementwise import copy_task
from xgraph.cpu.kernels.epilogue import Finish
from xgraph.cpu.kernels.packing import Layout, Work
from xgraph.cpu.machine import Dot
from xgraph.cpu.records import PLACES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Reach, Task, nbytes, window_reach
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import BFLOAT16, FLOAT32, INT32, UINT8

#: With fewer rows than this, packing weights that change on every run does not pay.
_ROWS_WORTH_PACKING = 16
#: With fewer bytes in a row, moving sums out of the tile registers costs more than they save.
_FEWEST_MATRIX_BYTES = {"float32": 0, "bfloat16": 16, "int8": 128}
#: With fewer steps, adding up the pairs costs more than they save.
_FEWEST_PAIRED_STEPS = 16
#: With fewer terms, padding an odd count of channels for bfloat16 costs more than it saves.
_FEWEST_PADDED_TERMS = 64
PIXELWISE = tuple(PLACES[name] for name in ("OUT", "INPUT", "RESIDUAL", "ROW_PARAMETERS"))


class _Packed(NamedTuple):
    layout: Layout
    weights: View
    column_sums: View | None


class _Input(NamedTuple):
    view: View
    stride: Shape
    reach: Reach
    #: The task that fills a window, if the kernel cannot read the input where it is.
    source: Task | None
    is_pointwise: bool


def gemm_task(target: Target, work: Work, conv: Conv, finish: Finish, **settings: Dim) -> Task:
    """Appends to `work` what must come before the task. `settings` are fields of its record."""
    shape = conv.weights.shape
    outputs, height, width, depth = shape[-4:]
    merged = width > 1 and conv.dilation[1] == conv.groups == 1
    dot = _choose_dot(target, conv, merged)
    layout, weights, column_sums = _pack(target, work, conv, dot, merged)
    x = _input(target, conv, layout)
    fields, vectors = _integer_terms(conv, dot, column_sums)
    size = x.view.dtype.itemsize
    columns = dims.product(conv.output.shape[:-1]) * weights.shape[-3] * layout.panel
    per_column = weights.shape[-2] * (4 // size) / dot.products_per_cycle
    per_vector = finish.cycles_per_vector + 2 * (conv.integer is not None)
    cycles = columns * (per_column + per_vector / dot.lanes)
    start = conv.bias if conv.integer is None else conv.integer.bias
    return Task(
        "gemm",
        conv.output.shape,
        [finish.output, x.view, weights, start, finish.residual, *vectors],
        RECORDS["Gemm"](
            **finish.fields,
            **fields,
            **settings,
            dot=dot.number,
            panel=layout.panel,
            groups=conv.groups,
            group_bytes=depth * size,
            stride_y=x.stride[0],
            stride_x=x.stride[1],
            tap_rows=height,
            tap_columns=1 if merged else width,
            dilation_y=conv.dilation[0],
            dilation_x=conv.dilation[1],
            words=layout.steps(shape),
            run_bytes=layout.run(shape) * size,
        ),
        dims.larger(cycles, nbytes(weights) / BYTES_PER_CYCLE),
        layout.panel if conv.groups == 1 else int(outputs) // conv.groups,
        x.reach,
        PIXELWISE if x.is_pointwise and len(shape) == 4 else None,
        has_panels=True,
        reuses_panels=True,
        weight_bytes=4 * math.prod(weights.shape[-3:]),
        arithmetic=dot.dtype,
        label=f"gemm_{dot.dtype}_{dot.rows}x{layout.panel}",
        source=x.source,
    )


def _input(target: Target, conv: Conv, layout: Layout) -> _Input:
    x, stride, shape = conv.x, conv.stride, conv.weights.shape
    reach = window_reach(conv, shape[-3:-1])
    bottom = (conv.output.shape[-3] - 1) * reach.step + reach.rows
    spare = x.shape[-3] - bottom, x.shape[-2] - reach.width
    padded = any(conv.padding) or (conv.pads_end and not all(map(dims.never_negative, spare)))
    pointwise = shape[-3:-1] == (1, 1) and not padded
    if pointwise:
        for axis in -3, -2:
            x = x.slice(axis, 0, conv.output.shape[axis], stride[axis + 3])
        stride, reach = (1, 1), Reach()
    # Runs are read in whole steps, which must not pass the end of a caller's array.
    ragged = layout.run(shape) * x.dtype.itemsize % 4 != 0
    scattered = layout.merged and x.strides[-2] != shape[-1]
    source = None
    converts = layout.dtype == "bfloat16" and x.dtype == FLOAT32
    if padded or ragged or scattered or converts:
        source = copy_task(target.isa, x)
        if converts:
            source.kernel, source.operands[0] = "to_bfloat16", View.temporary(BFLOAT16, x.shape)
        x = source.output
    return _Input(x, stride, reach._replace(alignment=layout.alignment), source, pointwise)


def _integer_terms(
    conv: Conv, dot: Dot, column_sums: View | None
) -> tuple[dict[str, float], list[View | None]]:
    """The fields, and the operands from the scale on, that an integer sum adds."""
    integer, quant = conv.integer, conv.weight_quant
    if integer is None or quant is None:
        return {}, []
    shift = dot.shift_for(conv.x.dtype)
    zeros = quant.zero_point + packing.signed_offset(conv.weights.dtype)
    spread = packing.per_column(zeros, conv.output.shape[-1], INT32) if zeros.any() else None
    scale = packing.per_column(integer.scale, conv.output.shape[-1], FLOAT32)
    return (
        {"integer": 1, "flip": 0x80808080 * bool(shift), "input_zero": integer.zero_point + shift},
        [scale, conv.bias, column_sums, spread, integer.row_parameters],
    )


def multiplies_bfloat16(target: Target, conv: Conv) -> bool:
    shape = conv.weights.shape
    if not (target.bfloat16 and conv.integer is None and conv.weights.is_constant):
        return False
    return shape[-1] % 2 == 0 or (
        conv.groups == 1 and math.prod(shape[-3:]) >= _FEWEST_PADDED_TERMS
    )


def _choose_dot(target: Target, conv: Conv, merged: bool) -> Dot:
    shape = conv.weights.shape
    real = "bfloat16" if multiplies_bfloat16(target, conv) else "float32"
    dtype = real if conv.integer is None else "int8"
    layout, columns = Layout(dtype, 1, merged=merged), shape[-4] // conv.groups
    steps, half = layout.shape(shape)[-2], target.isa.lanes // 2
    forms = []
    if target.isa.has_form(dtype, "matrix") and columns > half:
        forms += ["matrix"] * (_FEWEST_MATRIX_BYTES[dtype] <= 4 * steps <= _native.GATHERED_BYTES)
    if conv.weights.is_constant and columns <= 3 * half and layout.steps(shape) % 2 == 0:
        forms += ["pairs"] * (steps >= _FEWEST_PAIRED_STEPS)
    return target.isa.dot(dtype, *forms, signed=conv.x.dtype != UINT8)


def _pack(target: Target, work: Work, conv: Conv, dot: Dot, merged: bool) -> _Packed:
    weights, quant = conv.weights, conv.weight_quant
    columns, batch = weights.shape[-4] // conv.groups, conv.output.shape[: len(weights.shape) - 4]
    layout = Layout(dot.dtype, packing.panel_width(dot, columns), conv.groups, merged, dot.form)
    in_place = (
        dot.dtype == "float32"
        and not weights.is_constant
        and weights.shape[-3:-1] == (1, 1)
        and (weights.strides[-4], conv.groups, columns % layout.panel) == (1, 1, 0)
    )
    if in_place and (
        weights.strides[-1] == layout.panel or conv.output.shape[-3] < _ROWS_WORTH_PACKING
    ):
        strides = *weights.strides[:-4], layout.panel, weights.strides[-1], 1
        return _Packed(layout, weights.restrided(layout.shape(weights.shape), strides), None)

    shapes = [layout.shape(weights.shape)]
    if conv.integer is not None:
        shapes.append((*weights.shape[:-4], 1, 1, weights.shape[-4]))

    def describe(packed: View, sums: View | None = None) -> Work:
        if sums is None or quant is None:
            return packing.pack(packing.real_weights(weights, quant), layout, packed)
        return packing.pack(weights, layout, packed) + packing.sum_columns(weights, quant, sums)

    made = packing.made_by(target, work, weights, (layout, quant), shapes, describe)
    packed, *sums = (view.broadcast((*batch, *view.shape[-3:])) for view in made)
    return _Packed(layout, packed, sums[0] if sums else None)
