"""Tasks for the matrix kernel: convolutions and matrix products."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import attrs
import numpy as np

from xgraph import _native
from xgraph.compiler.choices import choose
from xgraph.compiler.lower.primitives import Conv
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu import costs
from xgraph.cpu.kernels import packing, padding
from xgraph.cpu.kernels.elementwise import copy_task
from xgraph.cpu.kernels.epilogue import Epilogue
from xgraph.cpu.kernels.packing import Layout
from xgraph.cpu.machine import Dot
from xgraph.cpu.primitives import CpuProduct
from xgraph.cpu.records import PLACES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, Window, nbytes, window_of
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import BFLOAT16, FLOAT32, INT32, UINT8

_PIXELWISE = tuple(PLACES[name] for name in ("OUT", "INPUT", "RESIDUAL"))


class _Packed(NamedTuple):
    layout: Layout
    weights: View
    column_sums: View | None
    #: What packs weights that change on every run.
    tasks: list[Task]


class _Input(NamedTuple):
    view: View
    #: Those of the record that say where the taps are.
    fields: dict[str, Dim]
    window: Window | None
    #: The task that fills a window, if the kernel cannot read the input where it is.
    source: Task | None
    #: As in `Task`.
    pixelwise: tuple[int, ...]
    #: What fills `view`, if it is stored whole.
    tasks: list[Task]


def gemm_tasks(target: Target, conv: CpuProduct, epilogue: Epilogue) -> list[Task]:
    if not conv.has_terms:
        conv = _as_product_of_zeros(conv)
    shape = conv.weights.shape
    outputs, depth, merged = shape[-4], shape[-1], merges_taps(conv)
    dot = _choose_dot(target, conv, merged)
    layout, weights, column_sums, packing_tasks = _pack(target, conv, dot, merged)
    x = read_input(target, conv, layout, skips_padding(target, conv, dot))
    if x.fields["images"] and column_sums:
        column_sums, summing = _sums_by_tap(target, conv)
        packing_tasks += summing
    fields, vectors = _integer_terms(conv, dot, column_sums)
    size = x.view.dtype.itemsize
    columns = dims.product(conv.output.shape[:-1]) * weights.shape[-3] * layout.panel
    per_column = weights.shape[-2] * (4 // size) / dot.products_per_cycle
    per_vector = epilogue.cycles_per_vector + costs.SCALING_VECTOR * (conv.integer is not None)
    cycles = columns * (per_column + per_vector / dot.lanes)
    start = conv.bias if conv.integer is None else conv.integer.bias
    task = Task(
        "gemm",
        conv.output.shape,
        (epilogue.output, x.view, weights, start, epilogue.residual, *vectors),
        RECORDS["Gemm"](
            **epilogue.fields,
            **fields,
            **x.fields,
            dot=dot.number,
            panel=layout.panel,
            groups=conv.groups,
            group_bytes=depth * size,
        ),
        dims.larger(cycles, nbytes(weights) / costs.BYTES_PER_CYCLE),
        layout.panel if conv.groups == 1 else int(outputs) // conv.groups,
        x.window,
        x.pixelwise,
        residual_position=PLACES["RESIDUAL"],
        has_panels=True,
        reuses_panels=True,
        weight_bytes=4 * math.prod(weights.shape[-3:]),
        arithmetic=dot.dtype,
        label=f"gemm_{dot.dtype}_{dot.rows}x{layout.panel}",
        source=x.source,
    )
    return [*packing_tasks, *x.tasks, padding.stacked(task, x.fields["images"])]


def _as_product_of_zeros(conv: CpuProduct) -> CpuProduct:
    """The kernel needs a term, which a sum over nothing lacks."""
    quant = conv.integer and conv.weight_quant
    zeros = np.zeros((conv.output.shape[-1], 1, 1, 1), conv.weights.dtype if quant else FLOAT32)
    if quant:
        zeros[:, 0, 0, 0] = quant.zero_point
    x = View.constant(np.zeros(1, conv.x.dtype)).broadcast((*conv.output.shape[:-1], 1))
    plain = {"stride": (1, 1), "padding": (0, 0), "groups": 1, "pads_end": False}
    return attrs.evolve(conv, x=x, weights=View.constant(zeros), weight_quant=quant, **plain)  # type: ignore[arg-type]


def merges_taps(conv: Conv) -> bool:
    return conv.weights.shape[-2] > 1 and conv.dilation[1] == conv.groups == 1


def skips_padding(target: Target, conv: Conv, dot: Dot) -> bool:
    """The sum must be able to start at any tap."""
    unit = 4 * {"plain": 1, "pairs": 2, "blocks": 8, "matrix": 16}[dot.form]
    size = 2 if dot.dtype == "bfloat16" else conv.x.dtype.itemsize
    fewest_pixels = int(dot.rows * costs.LEAST_SHARE_OF_TILE)
    pays = functools.partial(padding.fills_tiles, fewest_pixels=fewest_pixels)
    is_whole = conv.weights.shape[-1] * size % unit == 0
    return is_whole and padding.is_skipped(target, conv, pays)


def read_input(target: Target, conv: Conv, layout: Layout, skips: bool = False) -> _Input:
    x, stride, shape = conv.x, conv.stride, conv.weights.shape
    window = window_of(conv, shape[-3:-1])
    layout = layout._replace(merged=layout.merged and not skips)
    padded = padding.is_padded(conv) and not skips
    pointwise = shape[-3:-1] == (1, 1) and not padded
    if pointwise:
        for axis in -3, -2:
            x = x.slice(axis, 0, conv.output.shape[axis], stride[axis + 3])
        stride, window = (1, 1), Window()
    # Runs are read in whole words, which must not pass the end of a caller's array.
    ragged = layout.run(shape) * x.dtype.itemsize % 4 != 0
    scattered = layout.merged and x.strides[-2] != shape[-1]
    source = None
    converts = layout.dtype == "bfloat16" and x.dtype == FLOAT32
    if padded or ragged or scattered or converts:
        source = copy_task(target.isa, x)
        if converts:
            operands = View.temporary(BFLOAT16, x.shape), source.input
            source = source._replace(kernel="to_bfloat16", operands=operands, is_copy=False)
        x = source.output
    # An input that is quantized in blocks has more bytes than the weights have terms.
    run = x.shape[-1] if conv.integer and conv.integer.block else layout.run(shape)
    fields = {
        "images": 0,
        "stride_y": stride[0],
        "stride_x": stride[1],
        "tap_rows": shape[-3],
        "tap_columns": 1 if layout.merged else shape[-2],
        "dilation_y": conv.dilation[0],
        "dilation_x": conv.dilation[1],
        "words": dims.ceil_divide(run * x.dtype.itemsize, 4),
        "run_bytes": run * x.dtype.itemsize,
    }
    if skips:
        fields |= {"images": padding.stacked_images(conv), "top": window.top, "left": window.left}
        return _Input(x, fields, None, None, (), [source] if source else [])
    # Rows that have scales of their own must stay a column.
    is_column = conv.integer is not None and conv.integer.row_parameters is not None
    pixelwise = _PIXELWISE if pointwise and len(shape) == 4 and not is_column else ()
    return _Input(x, fields, window._replace(alignment=layout.alignment), source, pixelwise, [])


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
    if integer.zero_point + shift == 0 and integer.row_parameters is None:
        column_sums = None
    return (
        {"integer": 1, "flip": 0x80808080 * bool(shift), "input_zero": integer.zero_point + shift},
        [scale, conv.bias, column_sums, spread, integer.row_parameters],
    )


def _choose_dot(target: Target, conv: CpuProduct, merged: bool) -> Dot:
    shape, dtype = conv.weights.shape, conv.arithmetic
    layout, columns = Layout(dtype, 1, merged=merged), shape[-4] // conv.groups
    words, half = layout.shape(shape)[-2], target.isa.lanes // 2
    forms = []
    if target.isa.has_form(dtype, "matrix") and columns > half:
        forms += ["matrix"] * (
            costs.FEWEST_MATRIX_BYTES[dtype] <= 4 * words <= _native.GATHERED_BYTES
        )
    if (
        conv.weights.is_constant
        and columns <= costs.MOST_PAIRED_HALVES * half
        and layout.words(shape) % 2 == 0
    ):
        forms += ["pairs"] * (words >= costs.FEWEST_PAIRED_WORDS)
    usual, *others = (
        target.isa.dot(dtype, *forms[first:], signed=conv.x.dtype != UINT8)
        for first in range(len(forms) + 1)
    )
    return choose("dot", conv.nodes, usual, lambda: others, lambda dot: dot.form)


def choose_panel(conv: Conv, dot: Dot, columns: Dim) -> int:
    def widths() -> list[int]:
        most = dims.ceil_divide(columns, dot.lanes) if isinstance(columns, int) else dot.vectors
        return [n * dot.lanes for n in range(min(most, dot.vectors), 0, -1) if dot.form == "plain"]

    usual = packing.panel_width(dot, columns)
    return choose("tile", conv.nodes, usual, widths, lambda panel: f"{dot.rows}x{panel}")


def _sums_by_tap(target: Target, conv: Conv) -> tuple[View, list[Task]]:
    weights, quant = conv.weights, conv.weight_quant
    assert quant is not None
    shape = 1, math.prod(weights.shape[1:3]), weights.shape[0]
    summing = functools.partial(packing.sum_columns, target, weights, quant)
    (sums,), tasks = packing.packed_weights(target, weights, ("by tap", quant), [shape], summing)
    return sums, tasks


def _pack(target: Target, conv: Conv, dot: Dot, merged: bool) -> _Packed:
    weights, quant = conv.weights, conv.weight_quant
    columns, batch = weights.shape[-4] // conv.groups, conv.output.shape[: len(weights.shape) - 4]
    layout = Layout(dot.dtype, choose_panel(conv, dot, columns), conv.groups, merged, dot.form)
    in_place = (
        dot.dtype == "float32"
        and not weights.is_constant
        and weights.shape[-3:-1] == (1, 1)
        and (weights.strides[-4], conv.groups, columns % layout.panel) == (1, 1, 0)
    )
    if in_place and (
        weights.strides[-1] == layout.panel or conv.output.shape[-3] < costs.ROWS_WORTH_PACKING
    ):
        strides = *weights.strides[:-4], layout.panel, weights.strides[-1], 1
        return _Packed(layout, weights.restrided(layout.shape(weights.shape), strides), None, [])

    shapes = [layout.shape(weights.shape)]
    if conv.integer is not None:
        shapes.append((*weights.shape[:-4], 1, 1, weights.shape[-4]))

    def tasks_for(packed: View, sums: View | None = None) -> list[Task]:
        if sums is None or quant is None:
            return packing.pack(target, packing.real_weights(weights, quant), layout, packed)
        tasks = packing.pack(target, weights, layout, packed)
        return tasks + packing.sum_columns(target, weights, quant, sums)

    made, tasks = packing.packed_weights(target, weights, (layout, quant), shapes, tasks_for)
    packed, *sums = (view.broadcast((*batch, *view.shape[-3:])) for view in made)
    return _Packed(layout, packed, sums[0] if sums else None, tasks)
