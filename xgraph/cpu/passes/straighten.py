"""Gives each chain that treats all pixels alike the longest rows that it can have."""

from __future__ import annotations

from xgraph.compiler.lower.view import coalesce
from xgraph.cpu.task import Task, as_rows, in_memory_order, with_pixels


def straighten(stages: list[Task]) -> list[Task]:
    return [
        in_memory_order(stage) if stage.is_elementwise and not stage.source else _as_column(stage)
        for stage in stages
    ]


def _as_column(stage: Task) -> Task:
    """The chain with its rows and width merged into one axis, if strides allow that."""
    chain = stage.chain()
    # Images of one pixel become rows too, and then share each pass over the weights.
    is_column = stage.shape[-2] == 1 and (stage.shape[-3] != 1 or len(stage.shape) == 3)
    if is_column or not all(task.pixelwise for task in chain):
        return stage
    views = [
        view
        for task in chain
        for position, view in enumerate(task.operands)
        if view and position in task.pixelwise
    ]
    pixels = as_rows(coalesce(views, keep_last=1)[0]).shape[:-1]
    if pixels[-2] < stage.shape[-3] * stage.shape[-2]:
        return stage
    return with_pixels(stage, pixels) or stage
