"""Joins tasks into chains, whose intermediate values exist only as a few rows in cache."""

from __future__ import annotations

import math
from collections import Counter

from xgraph import _native
from xgraph.compiler.choices import choose
from xgraph.compiler.guards import rounded
from xgraph.compiler.lower.view import Buffer
from xgraph.cpu import costs
from xgraph.cpu.task import Task, linked, nbytes, with_pixels
from xgraph.ir import dims
from xgraph.ir.dims import Shape


def join_chains(tasks: list[Task], threads: int, l2_size: int) -> list[Task]:
    """The last task of each chain, in an order that can run."""
    uses = Counter(view.buffer for task in tasks for view in task.stored_views())
    # A stage keeps the position of its last task.
    stages: dict[int, Task] = {}
    writers: dict[Buffer, int] = {}
    for position, task in enumerate(tasks):
        if task.overwrites:
            # Joining would delay a producer, which may need the old elements.
            writers.clear()
        chain = task.chain()
        read = chain[-1].input.buffer if chain[-1].window else None
        if read in writers and uses[read] == 2:
            joined = _joined(stages[writers[read]], chain, threads, l2_size)
            if joined:
                task = joined
                del stages[writers[read]]
        if task.can_fill_window and task.output.buffer.kind == "temporary":
            writers[task.output.buffer] = position
        stages[position] = task
    return list(stages.values())


def _joined(producer: Task, readers: list[Task], threads: int, l2_size: int) -> Task | None:
    producers = producer.chain()
    if len(readers) + len(producers) > _native.MAX_CHAIN:
        return None
    if len(readers) == 1 and producer.is_tiny and readers[0].is_tiny:
        return None
    pair = _lined_up(producer, linked(readers))
    if pair is None:
        return None
    nodes = [node for task in readers[::-1] for x in task.primitives for node in x.nodes]
    usual = "joined" if _pays(producers, readers, threads, l2_size) else "apart"
    if choose("chain", nodes, usual, lambda: ("joined", "apart") if nodes else ()) == "apart":
        return None
    producer, (*later, head) = pair[0], pair[1].chain()
    if later and head.is_copy:
        # The head only filled a window, which the producer can do itself.
        operands = head.output, *producer.operands[1:]
        primitives = producer.primitives + head.primitives
        return linked([*later, producer._replace(operands=operands, primitives=primitives)])
    return linked([*later, head, producer])


def _pays(producers: list[Task], readers: list[Task], threads: int, l2_size: int) -> bool:
    """A chain runs band by band, and reads all its weights again for each band."""
    weights = [task.weight_bytes for task in producers + readers if task.weight_bytes]
    room = l2_size // costs.CHAIN_PARTS_OF_L2
    if all(task.window and task.window.channelwise for task in readers):
        return sum(task.reuses_panels for task in producers) <= 1 or sum(weights) < room
    written, large = producers[0].output, max(threads, 2) * room
    per_item = math.prod(written.shape[-3:]) * written.dtype.itemsize
    if all(task.is_elementwise for task in producers):
        # Threads that share out the channels would each compute all of the producer.
        if not weights or producers[0].cycles * threads < sum(task.cycles for task in readers):
            return True
        return rounded(per_item) > dims.maximum(large, rounded(sum(weights)))
    if threads >= costs.FEWEST_THREADS_FOR_PROJECTIONS and _projects(readers[0], producers[0]):
        return sum(weights) < room
    return sum(weights) < room and rounded(per_item) > large


def _projects(reader: Task, producer: Task) -> bool:
    """Whether it takes the result of a depthwise layer or a pool down to fewer channels."""
    if not (producer.window and producer.window.channelwise and producer.window.rows > 1):
        return False
    return rounded(reader.output.shape[-1]) < rounded(producer.output.shape[-1])


def _lined_up(producer: Task, reader: Task) -> tuple[Task, Task] | None:
    """The two, if need be reshaped, such that the reader takes just what the producer writes."""
    written, read = producer.output, reader.chain()[-1].input
    if written.same_elements(read):
        return (producer, reader) if nbytes(written) == written.buffer.size else None
    if not (written.is_dense and read.is_dense and written.size == read.size):
        return None
    if reshaped := _reshaped(producer, written.shape, read.shape):
        return reshaped, reader
    reshaped = _reshaped(reader, read.shape, written.shape)
    return reshaped and (producer, reshaped)


def _reshaped(task: Task, old: Shape, new: Shape) -> Task | None:
    """The task, such that an operand of one shape has the other."""
    if not task.is_elementwise or task.source:
        return with_pixels(task, new[:-1]) if old[-1] == new[-1] else None
    views = tuple(view and view.reshape(new) for view in task.operands)
    return None if None in views else task._replace(shape=new, operands=views)
