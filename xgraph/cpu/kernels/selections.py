"""Tasks that sort, find nonzero elements, suppress boxes and pool inside boxes."""

from __future__ import annotations

import math

from xgraph import _native
from xgraph.compiler.lower.primitives import Nonzero, RoiAlign, Sort, Suppress
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS, Code
from xgraph.cpu import costs
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, as_rows
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Number, Shape
from xgraph.ir.dtypes import FLOAT32, INT64, DType


def work_room(rows: Shape, length: Dim, dtype: DType) -> View | None:
    """Room for each row to work in, unless a thread's scratch is enough."""
    if length * dtype.itemsize <= _native.KERNEL_SCRATCH:
        return None
    return View.temporary(dtype, (*rows, length))


def row_task(kernel: str, operands: list[View | None], parameters: Code, cycles: Number) -> Task:
    """A kernel that takes one whole row at a time."""
    rows = tuple(view and as_rows(view) for view in operands)
    assert rows[0] is not None
    return Task(kernel, rows[0].shape, rows, parameters, cycles, can_fill_window=False)


def sort_tasks(target: Target, sort: Sort) -> list[Task]:
    (rows, length), count = sort.x.shape, sort.output.shape[1]
    held = dims.minimum(length, 2 * count + costs.SPARE_SORT_KEYS)
    work = None if count == length else work_room((rows,), held, INT64)
    parameters = RECORDS["Sort"](
        is_float=sort.x.dtype == FLOAT32, descending=sort.descending, held=held
    )
    per_key = costs.SORT_KEY * (2 if sort.output.dtype == INT64 else 1)
    cycles = rows * (length // 4 + held * per_key + costs.SORT_ROW)
    return [row_task("sort", [sort.output, sort.x, work], parameters, cycles)]


def nonzero_tasks(target: Target, nonzero: Nonzero) -> list[Task]:
    cycles = nonzero.x.size // 4 + nonzero.output.size
    return [row_task("nonzero", [nonzero.output, nonzero.x], Code(), cycles)]


def suppress_tasks(target: Target, suppress: Suppress) -> list[Task]:
    scores = suppress.x
    room = _native.CANDIDATE_FIELDS * (scores.shape[2] + _native.CANDIDATE_SLACK)
    # Each row of scores sees all the boxes of its image, as pixels.
    boxes = suppress.boxes.restrided(
        (*scores.shape, 4), (suppress.boxes.strides[0], 0, *suppress.boxes.strides[1:])
    )
    operands = [
        suppress.output,
        scores,
        suppress.settings,
        work_room(scores.shape[:2], room, FLOAT32),
    ]
    task = row_task("suppress", operands, Code(), scores.size * costs.SUPPRESS_BOX)
    return [task._replace(operands=(*task.operands, boxes))]


def roi_align_tasks(target: Target, align: RoiAlign) -> list[Task]:
    x, output = align.x, align.output

    def for_each_box(view: View, shape: Shape, strides: Shape) -> View:
        return view.restrided((output.shape[0], *shape), (view.strides[0], *strides))

    bins = align.rows, align.columns
    runs = (for_each_box(v, (1, *v.shape[1:]), (0, *v.strides[1:])) for v in bins)
    image = x.restrided(x.shape[1:], x.strides[1:])
    operands = output, image, for_each_box(align.images, (1, 1, 1), (0, 0, 0)), *runs
    parameters = RECORDS["RoiAlign"](
        stride=x.strides[0] * x.dtype.itemsize,
        limit=x.shape[0],
        most_rows=align.most_samples[0],
        most_columns=align.most_samples[1],
        takes_max=align.takes_max,
    )
    vectors = math.prod(output.shape[:3]) * dims.ceil_divide(output.shape[3], target.isa.lanes)
    cycles = vectors * costs.ROI_ALIGN_VECTOR
    return [Task("roi_align", output.shape, operands, parameters, cycles, can_fill_window=False)]
