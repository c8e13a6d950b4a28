"""Lets a product write over the residual that it adds, which halves their lines of cache."""

from __future__ import annotations

from collections import Counter

from xgraph.compiler.lower.view import Buffer, View
from xgraph.cpu.task import Task, nbytes


def overwrite_residuals(stages: list[Task]) -> list[Task]:
    buffers = [[view.buffer for view in stage.stored_views()] for stage in stages]
    left = Counter(buffer for used in buffers for buffer in used)
    started: set[Buffer] = set()
    homes: dict[Buffer, Buffer] = {}
    for stage, used in zip(stages, buffers, strict=True):
        output, position = stage.output, stage.residual_position
        residual = None if position is None else stage.operands[position]
        if (
            residual
            and left[residual.buffer] == 1
            and output.buffer not in started
            and _fits(output, residual)
        ):
            homes[output.buffer] = homes.get(residual.buffer, residual.buffer)
        left.subtract(used)
        started.update(used)

    def moved(task: Task) -> Task:
        operands = [
            view._replace(buffer=homes[view.buffer]) if view and view.buffer in homes else view
            for view in task.operands
        ]
        source, siblings = task.source and moved(task.source), tuple(map(moved, task.siblings))
        return task._replace(operands=tuple(operands), source=source, siblings=siblings)

    return [
        stage if homes.keys().isdisjoint(used) else moved(stage)
        for stage, used in zip(stages, buffers, strict=True)
    ]


def _fits(output: View, residual: View) -> bool:
    """Whether each fills a temporary of its own, in the same way."""
    views = output, residual
    return (
        all(view.buffer.kind == "temporary" and nbytes(view) == view.buffer.size for view in views)
        and output.dtype.itemsize == residual.dtype.itemsize
        and output.same_elements(residual._replace(buffer=output.buffer))
    )
