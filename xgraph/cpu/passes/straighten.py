"""Gives each chain that treats all pixels alike the longest rows that it can have."""

from __future__ import annotations

from xgraph.compiler.lower.view import coalesce
from xgraph.cpu.task import Task, as_rows, in_memory_order, linked


def straighten(stages: list[Task]) -> list[Task]:
    return [
        in_memory_order(stage) if stage.is_elementwise and not stage.source else _as_column(stage)
        for stage in stages
    ]


def _as_column(stage: Task) -> Task:
    """The chain with its rows and width merged into one axis, if strides allow that."""
    chain = stage.chain()
    if stage.shape[-2] == 1 or not all(task.pixelwise for task in chain):
        return stage
    views = [
        view
        for task in chain
        for position, view in enumerate(task.operands)
        if view and position in task.pixelwise
    ]
    merged = dict(zip(views, map(as_rows, coalesce(views, keep_last=1)), strict=True))
    pixels = merged[stage.output].shape[:-1]
    if pixels[-2] < stage.shape[-3] * stage.shape[-2]:
        return stage

    def straightened(task: Task) -> Task:
        operands = [
            merged[view] if view and position in task.pixelwise else view
            for position, view in enumerate(task.operands)
        ]
        return task._replace(shape=(*pixels, task.shape[-1]), operands=tuple(operands))

    return linked([straightened(task) for task in chain])
