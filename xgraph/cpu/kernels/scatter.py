"""The task that writes updates over parts of a tensor."""

from __future__ import annotations

from xgraph.compiler.lower.primitives import Scatter
from xgraph.compiler.records import RECORDS, Code
from xgraph.cpu import costs
from xgraph.cpu.records import COMBINES, ELEMENTS
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, as_images
from xgraph.ir.dtypes import BOOL, UINT8


def scatter_tasks(target: Target, scatter: Scatter) -> list[Task]:
    dtype, count = scatter.output.dtype, scatter.count
    output, update = as_images([scatter.output, scatter.first_update], keep_last=0)
    head = RECORDS["Scatter"](
        combine=COMBINES[scatter.combine],
        element=ELEMENTS[(UINT8 if dtype == BOOL else dtype).name],
        count=count,
        stride=scatter.updates.strides[0] * dtype.itemsize,
    )
    axes = [
        RECORDS["Indexed"](stride=axis.stride * dtype.itemsize, limit=axis.limit)
        for axis in scatter.axes
    ]
    operands = output, update, *(axis.indices for axis in scatter.axes)
    cycles = count * (output.size * costs.SCATTER_ELEMENT + costs.SCATTER_UPDATE)
    parameters = Code.join([head, *axes])
    task = Task("scatter", output.shape, operands, parameters, cycles, 64)
    return [task._replace(can_fill_window=False, overwrites=True)]
