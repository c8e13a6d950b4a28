"""Writes stages as a plan for the native library."""

from __future__ import annotations

from collections.abc import Sequence

from xgraph import _cpu
from xgraph.compiler.lower.arena import plan_arena
from xgraph.compiler.lower.view import Buffer, View
from xgraph.cpu.passes.chain import stored_views
from xgraph.cpu.passes.tiling import Window, choose_tiling, windows
from xgraph.cpu.records import KERNELS, RECORDS, SPACES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Reach, Task
from xgraph.errors import Error
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints

_OPERAND, _STEP, _STAGE = (RECORDS[name].layout for name in ("Operand", "Step", "Stage"))
_ABSENT = RECORDS["Operand"]()
_NO_ITEMS = (0,) * _cpu.ITEM_RANK
_ONE_ITEM = (1,) * _cpu.ITEM_RANK
_LINE = 64
#: A shorter run is over before a sleeping thread wakes.
_CYCLES_WORTH_THREADS = 40_000
#: A shorter run keeps the GIL.
_BRIEF_CYCLES = 5000
_LARGEST_WORKSPACE = 1 << 44


class PlanWriter:
    def __init__(self, target: Target, stages: list[Task], input_count: int) -> None:
        self.target, self.stages, self.input_count = target, stages, input_count
        levels = ([view.buffer for view in stored_views(stage)] for stage in stages)
        self.offsets, self.arena_size = plan_arena(levels, _LINE)
        self.constants: dict[Buffer, int] = {}
        self.code: list[bytes] = []
        self.size = len(stages) * _STAGE.size
        self.scratch_size = _cpu.KERNEL_SCRATCH

    def plan(self, ports: Sequence[tuple[DType, Ints]]) -> _cpu.Plan:
        cycles = sum(task.cycles for stage in self.stages for task in stage.chain())
        threads = self.target.threads if cycles > _CYCLES_WORTH_THREADS else 1
        headers = [self._stage(stage, threads) for stage in self.stages]
        constants: list[Array] = [b.data for b in self.constants if b.data is not None]
        return _cpu.Plan(
            self.target.isa.number,
            threads,
            b"".join(headers + self.code),
            len(headers),
            tuple(constants),
            tuple(ports),
            self.input_count,
            self.arena_size,
            self.scratch_size,
            self.target.workspace,
            cycles < _BRIEF_CYCLES,
        )

    def _stage(self, stage: Task, threads: int) -> bytes:
        chain, tiling = stage.chain(), choose_tiling(stage, threads)
        shapes = windows(chain, -(-stage.shape[-3] // tiling.row_parts), tiling.channel_tile)
        offset, operands = _cpu.KERNEL_SCRATCH, []
        for task, window in zip(chain, shapes, strict=False):
            if offset + window.size + self.arena_size > _LARGEST_WORKSPACE:
                raise Error("out of memory: a window, with its padding, is too large to hold")
            operands.append(_window_operand(window, offset, task.input.dtype.itemsize))
            offset += -(-(window.size + _cpu.WINDOW_SLACK) // _LINE) * _LINE
        self.scratch_size = max(self.scratch_size, offset)
        source = sibling = 0
        for task in reversed(stage.siblings):
            sibling = self._step(task, {}, 0, sibling)
        for depth in reversed(range(len(chain))):
            given = {0: operands[depth - 1]} if depth else {}
            given |= {1: operands[depth]} if source else {}
            source = self._step(chain[depth], given, source, sibling)
        return _STAGE.pack(source, stage.items, *tiling)

    def _step(self, task: Task, given: dict[int, bytes], source: int, sibling: int) -> int:
        """Returns the step's offset."""
        shape, reach = task.shape, task.reach or Reach()
        items = (*shape[-4::-1], *_ONE_ITEM)[: _cpu.ITEM_RANK]
        header = _STEP.pack(
            KERNELS[task.kernel],
            len(task.operands),
            len(task.parameters),
            *shape[-3:],
            *items,
            source,
            reach.step,
            reach.rows,
            reach.top,
            reach.left,
            reach.fill,
            reach.channelwise,
            sibling,
        )
        operands = [given.get(i) or self._operand(view) for i, view in enumerate(task.operands)]
        self.code.append(b"".join([header, *operands, task.parameters]))
        self.size += len(self.code[-1])
        return self.size - len(self.code[-1])

    def _operand(self, view: View | None) -> bytes:
        if view is None:
            return _ABSENT
        buffer, dtype, offset, shape, strides = view
        size, index = dtype.itemsize, 0
        offset *= size
        if buffer.kind == "temporary":
            space, offset = "arena", offset + self.offsets[buffer]
        elif buffer.kind == "constant":
            space, index = "constant", self.constants.setdefault(buffer, len(self.constants))
        else:
            space, index = "external", buffer.index + self.input_count * (buffer.kind == "output")
        steps = [0, 0, 0, *[stride * size for stride in strides]]
        items = (*steps[-4::-1], *_NO_ITEMS)[: _cpu.ITEM_RANK]
        return _OPERAND.pack(
            SPACES[space], index, offset, size, *(1, 1, 1, *shape)[-3:], *steps[-3:], *items
        )


def _window_operand(window: Window, offset: int, size: int) -> bytes:
    strides = window.width * window.pixel * size, window.pixel * size, size
    return _OPERAND.pack(SPACES["window"], 0, offset, size, *window[:3], *strides, *_NO_ITEMS)
