"""Tasks for the matrix kernel: convolutions and matrix products."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from xgraph import _cpu
from xgraph.cpu import packing
from xgraph.cpu.elementwise import copy_task
from xgraph.cpu.finish import Finish
from xgraph.cpu.machine import Dot
from xgraph.cpu.packing import Layout, Work
from xgraph.cpu.records import RECORDS
from xgraph.cpu.target import Target
from xgraph.cpu.task import BYTES_PER_CYCLE, Reach, Task, nbytes, window_reach
from xgraph.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT32
from xgraph.lower.primitives import Conv
from xgraph.lower.view import View

#: With fewer rows than this, packing weights that change on every run does not pay.
_ROWS_WORTH_PACKING = 16
#: With fewer bytes in a row, moving sums out of the tile registers costs more than they save.
_FEWEST_GATHERED = {"float32": 0, "bfloat16": 64, "int8": 512}
#: With fewer steps, adding up the pairs costs more than they save.
_FEWEST_PAIRED_STEPS = 16


class _Packed(NamedTuple):
    layout: Layout
    weights: View
    column_sums: View | None


def gemm_task(target: Target, work: Work, conv: Conv, finish: Finish) -> Task:
    """Appends to `work` what must come before the task."""
    x, shape, integer = conv.x, conv.weights.shape, conv.integer
    height, width, depth = shape[-3:]
    reach = window_reach(conv, (height, width))
    bottom = (conv.output.shape[-3] - 1) * reach.step + reach.rows
    padded = any(conv.padding) or bottom > x.shape[-3] or reach.width > x.shape[-2]
    stride, pointwise = conv.stride, height == width == 1 and not padded
    if pointwise:
        for axis in -3, -2:
            x = x.slice(axis, 0, conv.output.shape[axis], stride[axis + 3])
        stride, reach = (1, 1), Reach()

    merged = width > 1 and conv.dilation[1] == conv.groups == 1
    dot = _choose_dot(target, conv, merged)
    layout, weights, column_sums = _pack(target, work, conv, dot, merged)
    source = None
    if dot.dtype == "bfloat16":
        source = copy_task(target.isa, x)
        x = source.operands[0] = View.temporary(BFLOAT16, x.shape)
        source.kernel = "to_bfloat16"
    size = x.dtype.itemsize
    run_bytes = layout.run(shape) * size
    # Runs are read in whole steps, which must not pass the end of a caller's array.
    required = padded or run_bytes % 4 > 0 or (merged and x.strides[-2] != depth)
    if required and source is None:
        source = copy_task(target.isa, x)
        x = source.output

    fields: dict[str, float] = {}
    extras: list[View | None] = []
    if integer is not None:
        assert conv.weight_quant is not None
        shift = 0 if dot.signed_input == (x.dtype == INT8) else 128 if x.dtype == INT8 else -128
        fields = {"integer": 1, "flip": 0x80808080 * bool(shift)}
        fields["input_zero"] = integer.zero_point + shift
        zeros = conv.weight_quant.zero_point + packing.signed_offset(conv.weights.dtype)
        spread = View.constant(np.full(shape[-4], zeros, INT32)) if zeros.any() else None
        scale = View.constant(np.ascontiguousarray(integer.scale, FLOAT32))
        extras = [scale, conv.bias, column_sums, spread, integer.row_parameters]
        reach = reach._replace(fill=(integer.zero_point & 255) * 0x01010101)
    start = conv.bias if integer is None else integer.bias
    vectors = conv.output.size // shape[-4] * weights.shape[-3] * layout.panel / dot.lanes
    per_vector = weights.shape[-2] * dot.lanes * (4 // size) / dot.products_per_cycle
    return Task(
        "gemm",
        conv.output.shape,
        [finish.output, x, weights, start, finish.residual, *extras],
        RECORDS["Gemm"](
            **finish.fields,
            **fields,
            dot=dot.number,
            panel=layout.panel,
            groups=conv.groups,
            group_bytes=depth * size,
            stride_y=stride[0],
            stride_x=stride[1],
            tap_rows=height,
            tap_columns=1 if merged else width,
            dilation_y=conv.dilation[0],
            dilation_x=conv.dilation[1],
            steps=layout.steps(shape),
            run_bytes=run_bytes,
        ),
        max(vectors * (per_vector + finish.cycles_per_vector), nbytes(weights) / BYTES_PER_CYCLE),
        layout.panel if conv.groups == 1 and dot.form != "pairs" else shape[-4] // conv.groups,
        reach,
        (0, 1, 4, 9) if pointwise and len(shape) == 4 else None,
        weight_bytes=4 * math.prod(weights.shape[-3:]),
        arithmetic=dot.dtype,
        label=f"gemm_{dot.dtype}_{dot.rows}x{layout.panel}",
        source=source,
    )


def _choose_dot(target: Target, conv: Conv, merged: bool) -> Dot:
    shape = conv.weights.shape
    if conv.integer is not None:
        dtype = "int8"
    elif target.bfloat16 and conv.weights.is_constant and shape[-1] % 2 == 0:
        dtype = "bfloat16"
    else:
        dtype = "float32"
    layout, columns = Layout(dtype, 1, merged=merged), shape[-4] // conv.groups
    steps, half = layout.shape(shape)[-2], target.isa.lanes // 2
    forms = []
    if columns > half and _FEWEST_GATHERED[dtype] <= 4 * steps <= _cpu.GATHERED_BYTES:
        forms.append("gathered")
    if columns <= 3 * half and layout.steps(shape) % 2 == 0 and steps >= _FEWEST_PAIRED_STEPS:
        forms += ["pairs"] * conv.weights.is_constant
    return target.isa.dot(dtype, *forms)


def _pack(target: Target, work: Work, conv: Conv, dot: Dot, merged: bool) -> _Packed:
    weights, quant = conv.weights, conv.weight_quant
    columns, batch = weights.shape[-4] // conv.groups, weights.shape[:-4]
    layout = Layout(dot.dtype, packing.panel_width(dot, columns), conv.groups, merged, dot.form)
    in_place = (
        dot.dtype == "float32"
        and not weights.is_constant
        and weights.shape[-3:-1] == (1, 1)
        and (weights.strides[-4], conv.groups, columns % layout.panel) == (1, 1, 0)
    )
    if in_place and (
        conv.output.shape[-3] < _ROWS_WORTH_PACKING or weights.strides[-1] == layout.panel
    ):
        strides = *weights.strides[:-4], layout.panel, weights.strides[-1], 1
        return _Packed(layout, weights.restrided(layout.shape(weights.shape), strides), None)

    for axis, stride in enumerate(weights.strides[:-4]):
        weights = weights if stride else weights.slice(axis, 0, 1)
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
