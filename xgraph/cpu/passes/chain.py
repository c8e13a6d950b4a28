"""Joins tasks into chains, whose intermediate values exist only as a few rows in cache."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from xgraph import _native
from xgraph.compiler.guards import example, typical
from xgraph.compiler.lower.view import Buffer, View, coalesce
from xgraph.cpu.machine import l2_size
from xgraph.cpu.task import Task, as_images, as_rows, nbytes
from xgraph.ir import dims
from xgraph.ir.dims import Shape


def stored_views(stage: Task) -> list[View]:
    """The operands of a chain that are not windows."""
    return [
        view
        for task in (*stage.chain(), *stage.siblings)
        for position, view in enumerate(task.operands)
        if view is not None
        and (position or task is stage or stage.siblings)
        and (position != 1 or task.source is None)
    ]


def join_chains(tasks: list[Task], threads: int) -> list[Task]:
    """The last task of each chain, in an order that can run."""
    uses = Counter(view.buffer for task in tasks for view in stored_views(task))
    writers: dict[Buffer, Task] = {}
    stages: dict[Task, None] = {}
    for task in tasks:
        head = task.chain()[-1]
        producer = writers.get(head.input.buffer) if head.reach is not None else None
        if producer and uses[head.input.buffer] == 2 and _join(producer, task, threads):
            del stages[producer]
        if task.feeds and task.output.buffer.kind == "temporary":
            writers[task.output.buffer] = task
        stages[task] = None
    return list(stages)


def _join(producer: Task, consumer: Task, threads: int) -> bool:
    chain = consumer.chain()
    head = chain[-1]
    if len(chain) + len(producer.chain()) > _native.MAX_CHAIN or not _pays(
        producer, chain, threads
    ):
        return False
    if not _line_up(producer, head, alone=head is consumer):
        return False
    head.source = producer
    if len(chain) > 1 and head.kernel == "copy":
        # The head only filled a window, which the producer can do itself.
        producer.operands[0], chain[-2].source = head.output, producer
        producer.primitives += head.primitives
    return True


def _pays(producer: Task, readers: list[Task], threads: int) -> bool:
    """A chain runs band by band, and reads all its weights again for each band."""
    weights = [t.weight_bytes for t in producer.chain() + readers if t.weight_bytes]
    if all(task.reach is not None and task.reach.channelwise for task in readers):
        fresh = sum(t.kernel == "gemm" for t in producer.chain()) <= 1
        return fresh or sum(weights) < l2_size() // 4
    per_item = math.prod(producer.output.shape[-3:]) * producer.output.dtype.itemsize
    large = max(threads, 2) * l2_size() // 4
    if all(task.is_elementwise for task in producer.chain()):
        # Threads that share out the channels would each compute all of the producer.
        if not weights or producer.cycles * threads < sum(task.cycles for task in readers):
            return True
        return typical(per_item) > max(large, typical(sum(weights)))
    return sum(weights) < l2_size() // 4 and typical(per_item) > large


def _line_up(producer: Task, reader: Task, alone: bool) -> bool:
    """Whether the reader takes just what the producer writes, if need be after a reshape."""
    written, read = producer.output, reader.input
    if written.same_elements(read):
        return nbytes(written) == written.buffer.size
    if not (written.is_dense and read.is_dense and written.size == read.size):
        return False
    if producer.is_elementwise and producer.source is None:
        return _reshape(producer, read.shape)
    return alone and reader.is_elementwise and _reshape(reader, written.shape)


def _reshape(task: Task, shape: Shape) -> bool:
    views = [view and view.reshape(shape) for view in task.operands]
    if None in views:
        return False
    task.shape, task.operands = shape, views
    return True


def straighten(stage: Task) -> None:
    """Gives a chain that treats all pixels alike the longest rows that it can have."""
    chain = stage.chain()
    if stage.is_elementwise and len(chain) == 1:
        views: Any = stage.operands
        stage.operands = [*as_images(_in_memory_order(views), keep_last=0)]
        stage.shape = stage.output.shape
        return
    if stage.shape[-2] == 1 or any(task.pixelwise is None for task in chain):
        return
    places = [
        (task, position, view)
        for task in chain
        for position, view in enumerate(task.operands)
        if view is not None and position in (task.pixelwise or ())
    ]
    merged = [as_rows(view) for view in coalesce([view for *_, view in places], keep_last=1)]
    if merged[0].shape[-3] >= stage.shape[-3] * stage.shape[-2]:
        for (task, position, _), view in zip(places, merged, strict=True):
            task.operands[position], task.shape = view, (*view.shape[:-1], task.shape[-1])


def join_siblings(stages: list[Task]) -> list[Task]:
    """Parts of a concatenation run together, band by band, so that it passes through cache once."""
    joined: list[Task] = []
    for stage in stages:
        if joined and _is_next_part(joined[-1], stage):
            joined[-1].siblings += (stage,)
            joined[-1].primitives += stage.primitives
        else:
            joined.append(stage)
    return joined


def _is_next_part(first: Task, task: Task) -> bool:
    start, part = (first, *first.siblings)[-1].output, task.output
    if part.buffer is not start.buffer or len(first.siblings) + 2 > _native.MAX_CHAIN:
        return False
    if not all(t.is_elementwise and t.feeds and t.source is None for t in (first, task)):
        return False
    if any(view and view.buffer is part.buffer for t in (first, task) for view in t.operands[1:]):
        return False
    # Within the shortest stride, parts cannot overlap.
    steps = [step for step, size in zip(part.strides[:-1], part.shape, strict=False) if size != 1]
    return (
        (part.shape[:-1], part.strides, part.dtype)
        == (start.shape[:-1], start.strides, start.dtype)
        and part.strides[-1] == 1
        and dims.is_static((start.shape[-1], part.shape[-1], part.offset - first.output.offset))
        and start.offset + start.shape[-1] <= part.offset
        and part.offset + part.shape[-1] - first.output.offset <= dims.common_divisor(*steps)
    )


def _in_memory_order(views: list[View]) -> list[View]:
    """The output's densest axis last, and before it the input's if that is another."""
    views = coalesce(views)
    output, source = views[0], views[min(1, len(views) - 1)]
    order = sorted(range(len(output.shape)), key=lambda axis: -abs(example(output.strides[axis])))
    if len(order) > 1:
        views = coalesce([view.transpose(order) for view in views])
        source, order = views[min(1, len(views) - 1)], list(range(len(views[0].shape)))
    if len(order) > 2 and source.strides[-1] not in (0, 1) and 1 in source.strides:
        order.insert(-1, order.pop(source.strides.index(1)))
        views = [view.transpose(order) for view in views]
    return views
