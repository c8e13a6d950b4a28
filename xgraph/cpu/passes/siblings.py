"""Runs the parts of a concatenation together, so that it passes through the cache only once."""

from __future__ import annotations

from xgraph import _native
from xgraph.cpu import costs
from xgraph.cpu.task import Task
from xgraph.ir import dims


def join_siblings(stages: list[Task]) -> list[Task]:
    """Tasks that write neighbouring channels of the same pixels become one stage."""
    joined: list[Task] = []
    for stage in stages:
        if joined and _is_next_part(joined[-1], stage):
            joined[-1] = joined[-1]._replace(siblings=(*joined[-1].siblings, stage))
        else:
            joined.append(stage)
    return joined


def _is_next_part(first: Task, task: Task) -> bool:
    start, part = (first, *first.siblings)[-1].output, task.output
    if part.buffer is not start.buffer or len(first.siblings) + 2 > _native.MAX_CHAIN:
        return False
    if not all(t.is_elementwise and t.can_fill_window and t.source is None for t in (first, task)):
        return False
    if any(view and view.buffer is part.buffer for t in (first, task) for view in t.operands[1:]):
        return False
    # Within the shortest stride, parts cannot overlap.
    strides = [
        stride for stride, size in zip(part.strides[:-1], part.shape, strict=False) if size != 1
    ]
    return (
        (part.shape[:-1], part.strides, part.dtype)
        == (start.shape[:-1], start.strides, start.dtype)
        and part.strides[-1] == 1
        and dims.is_static((start.shape[-1], part.shape[-1], part.offset - first.output.offset))
        and start.offset + start.shape[-1] <= part.offset
        and part.offset + part.shape[-1] - first.output.offset <= dims.common_divisor(*strides)
    )


def join_copies(stages: list[Task]) -> list[Task]:
    """Siblings that only copy become one copy, whose operands are each part's two."""
    return [_as_one_copy(stage) if stage.siblings else stage for stage in stages]


def _as_one_copy(stage: Task) -> Task:
    parts = stage, *stage.siblings
    if 2 * len(parts) > _native.MAX_OPERANDS or not all(map(_is_wide_copy, parts)):
        return stage
    return stage._replace(
        operands=tuple(view for part in parts for view in part.operands),
        primitives=tuple(primitive for part in parts for primitive in part.primitives),
        siblings=(),
        channel_unit=0,
    )


def _is_wide_copy(task: Task) -> bool:
    pixel_bytes = task.shape[-1] * task.output.dtype.itemsize
    return task.is_copy and task.input.has_dense_rows and pixel_bytes >= costs.FEWEST_JOINED_BYTES
