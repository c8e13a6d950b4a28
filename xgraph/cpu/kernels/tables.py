"""Turns a formula from one byte to another, such as a quantized activation, into a table."""

from __future__ import annotations

import numpy as np

from xgraph.compiler.lower.primitives import Map
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import Code
from xgraph.cpu import costs
from xgraph.cpu.kernels.elementwise import map_task
from xgraph.cpu.precompute import precompute
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task
from xgraph.ir import dims
from xgraph.ir.dtypes import INT8, UINT8


def table_or_map_task(target: Target, primitive: Map) -> Task:
    output, formula, isa = primitive.output, primitive.formula, target.isa
    task = map_task(isa, output, formula)._replace(primitives=(primitive,))
    views = output, *formula.operands
    if task.is_copy or len(views) != 2 or any(view.dtype not in (INT8, UINT8) for view in views):
        return task
    # An axis of one channel may be dropped later, and the next take its place.
    dense = all(v.is_dense or (v.has_dense_rows and v.shape[-1] > 1) for v in views)
    is_small = dims.is_below(output.size, costs.FEWEST_TABLE_ELEMENTS)
    cycles = output.size / costs.LOOKUPS_PER_CYCLE.get(isa.lanes, 1)
    if not (dense and not is_small and cycles < task.cycles):
        return task
    every = View.constant(np.arange(256, dtype=UINT8).view(views[1].dtype))
    table, of_every = np.empty(256, output.dtype), formula.with_views(lambda _: every)
    precompute(target, [table], lambda view: [map_task(isa, view, of_every)])
    return task._replace(kernel="look_up", parameters=Code(table.tobytes()), cycles=cycles)
