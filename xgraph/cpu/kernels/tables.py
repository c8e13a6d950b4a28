"""Turns a formula from one byte to another, such as a quantized activation, into a table."""

from __future__ import annotations

import numpy as np

from xgraph.compiler.lower.formula import Formula
from xgraph.compiler.lower.primitives import Map
from xgraph.compiler.lower.view import Buffer, View
from xgraph.compiler.records import Code
from xgraph.cpu.kernels.elementwise import map_task
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task
from xgraph.ir import dims
from xgraph.ir.dtypes import INT8, UINT8

#: Fewer elements do not repay computing the table.
_FEWEST_ELEMENTS = 4096


def table_or_map_task(target: Target, output: View, formula: Formula) -> Task:
    task, views = map_task(target.isa, output, formula), (output, *formula.operands)
    # Only AVX-512 looks up a whole vector at once.
    cycles = output.size / (12 if target.isa.lanes == 16 else 1)
    # An axis of one channel may be dropped later, and the next take its place.
    dense = all(v.is_dense or (v.has_dense_rows and v.shape[-1] > 1) for v in views)
    suits = len(views) == 2 and dense and all(v.dtype in (INT8, UINT8) for v in views)
    is_small = dims.is_below(output.size, _FEWEST_ELEMENTS)
    if task.kernel == "map" and suits and not is_small and cycles < task.cycles:
        every = View.constant(np.arange(256, dtype=UINT8).view(views[1].dtype))
        table = np.empty(256, output.dtype)
        result = View.dense(Buffer("output", table.nbytes), table.dtype, table.shape)
        target.execute(target, [Map(result, formula.with_views(lambda _: every))], [table])
        task.kernel, task.parameters, task.cycles = "look_up", Code(table.tobytes()), cycles
    return task
