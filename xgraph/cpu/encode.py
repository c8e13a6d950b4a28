"""Writes stages as a program for the native library."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Sequence
from typing import Any

from xgraph import _native
from xgraph.compiler.lower.view import Buffer, View, memory_of
from xgraph.compiler.program import ProgramWriter, Signature
from xgraph.compiler.records import RECORDS, Code
from xgraph.cpu import costs
from xgraph.cpu.records import KERNELS, STORAGES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, Window
from xgraph.formats import storage
from xgraph.ir.dims import Number
from xgraph.ir.dtypes import Array

_TARGET, _STAGE, _TASK, _OPERAND = (RECORDS[n] for n in ("Target", "Stage", "Task", "Operand"))
_NO_ITEMS = (0,) * _native.ITEM_RANK
_ONE_ITEM = (1,) * _native.ITEM_RANK
_NO_FIELDS = (0,) * len(_OPERAND.defaults)
_NO_WINDOW = Window(stride=0, rows=0)
_LINE = 64

_Fields = tuple[Number, ...]
#: A task's kernel, whether it has a source, its other fields, its operands and its parameters.
_TaskRecord = tuple[int, bool, _Fields, tuple[_Fields, ...], Code]


@dataclasses.dataclass
class _Stage:
    number: int
    first_turn: int
    turns: int = 0


def encode(
    target: Target, stages: Sequence[Task], signature: Signature, functions: Sequence[object] = ()
) -> tuple[bytes, list[Any]]:
    """The program, and its constants. It must be loaded with the functions' addresses after those,
    which keeps addresses out of cache files.
    """
    return _Encoder(stages, signature).finish(target, functions)


class _Encoder:
    def __init__(self, stages: Sequence[Task], signature: Signature) -> None:
        #: For each constant array, by id: the bytes that it spans, and where in them it starts.
        self._spans: dict[int, tuple[Array, int]] = {}
        levels = [[view.buffer for view in stage.stored_views()] for stage in stages]
        self._writer = ProgramWriter(signature, levels, _LINE, self._constant)
        self._stages: dict[tuple[tuple[_TaskRecord, ...], tuple[Any, ...]], _Stage] = {}
        self._schedule: list[int] = []
        for stage in stages:
            self._add_turn(stage)

    def _constant(self, buffer: Buffer) -> tuple[Array, int]:
        assert buffer.data is not None
        if id(buffer.data) not in self._spans:
            self._spans[id(buffer.data)] = memory_of(storage.detached(buffer.data))
        memory, _ = self._spans[id(buffer.data)]
        return memory, memory.size

    def _add_turn(self, stage: Task) -> None:
        slots: dict[Buffer, int] = {}
        tasks = [*stage.chain(), *stage.siblings]
        records = tuple(
            self._task(task, slots, into_window=task is not stage and not stage.siblings)
            for task in tasks
        )
        sizes = tuple([(self._writer.sizes[b], b.kind in ("temporary", "output")) for b in slots])
        new = _Stage(len(self._stages), len(self._schedule))
        shared = self._stages.setdefault((records, sizes), new)
        shared.turns += 1
        self._schedule += [shared.number, *map(self._writer.numbers.__getitem__, slots)]

    def _task(self, task: Task, slots: dict[Buffer, int], into_window: bool) -> _TaskRecord:
        shape, window = task.shape, task.window or _NO_WINDOW
        fields = (
            *shape[-3:],
            *(*shape[-4::-1], *_ONE_ITEM)[: _native.ITEM_RANK],
            window.stride,
            window.rows,
            window.top,
            window.left,
            window.fill,
            window.channelwise,
            window.width,
            window.alignment,
            task.cycles,
            task.weight_bytes,
            task.channel_unit,
            task.has_panels,
            task.reuses_panels,
            task.most_rows,
            task.prefers_tall_bands,
            task.shared_cycles,
        )
        windows = into_window, task.source is not None
        operands = tuple(
            [
                _window(view) if view and i < 2 and windows[i] else self._operand(view, slots)
                for i, view in enumerate(task.operands)
            ]
        )
        return KERNELS[task.kernel], windows[1], fields, operands, task.parameters

    def _operand(self, view: View | None, slots: dict[Buffer, int]) -> _Fields:
        if view is None:
            return _NO_FIELDS
        buffer, dtype, offset, shape, strides = view
        size = dtype.itemsize
        start = 0 if buffer.data is None else self._spans[id(buffer.data)][1]
        byte_strides = [0, 0, 0, *[stride * size for stride in strides]]
        return (
            STORAGES["buffer"],
            slots.setdefault(buffer, len(slots)),
            offset * size + start,
            size,
            *(1, 1, 1, *shape)[-3:],
            *byte_strides[-3:],
            *(*byte_strides[-4::-1], *_NO_ITEMS)[: _native.ITEM_RANK],
        )

    def finish(self, target: Target, functions: Sequence[object]) -> tuple[bytes, list[Any]]:
        header = _TARGET(
            isa=target.isa.number,
            threads=target.threads,
            stages=len(self._stages),
            schedule=len(self._schedule),
            l2_size=target.l2_size,
            **costs.TILING | (costs.UNEVEN_TILING if target.has_uneven_cores else {}),
        )
        fixed = [header.data]
        end = len(header.data) + len(self._stages) * _STAGE.layout.size + 8 * len(self._schedule)
        pieces: list[Code] = []
        for (records, sizes), stage in self._stages.items():
            link = 0
            for kernel, has_source, fields, operands, parameters in reversed(records):
                links = (link, 0) if has_source else (0, link)
                counts = kernel, len(operands), len(parameters.data)
                parts = _TASK.pack((*counts, *links, *fields)), *map(_OPERAND.pack, operands)
                pieces.append(Code.join([*parts, parameters]))
                link, end = end, end + len(pieces[-1].data)
            place = {"first_turn": stage.first_turn, "turns": stage.turns}
            fixed.append(_STAGE(task=link, slots=len(sizes), **place).data)
        fixed.append(struct.pack(f"{len(self._schedule)}q", *self._schedule))
        constants = self._writer.constants.copy()
        self._writer.constants += functions
        return self._writer.finish(b"".join(fixed), Code.join(pieces)), constants


def _window(view: View) -> _Fields:
    """Tiling gives it a place and a shape."""
    return STORAGES["window"], 0, 0, view.dtype.itemsize, *_NO_FIELDS[4:]
