"""Writes a program: what native/runtime/records.h describes, around a device's code."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from xgraph import _native
from xgraph.compiler.guards import Guards
from xgraph.compiler.lower.arena import plan_arena
from xgraph.compiler.lower.view import Buffer
from xgraph.compiler.records import RECORDS, Code, numbered
from xgraph.compiler.registers import Register, Registers
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Number, Shape
from xgraph.ir.dtypes import DType
from xgraph.ir.node import MAX_RANK
from xgraph.value import Value

_SPACES, _ENTRY_TYPES = numbered(_native.SPACES), numbered(_native.ENTRY_TYPES)


class Signature(NamedTuple):
    """The dtype and shape of each port, and the sizes that a program is for."""

    inputs: Sequence[tuple[DType, Shape]]
    outputs: Sequence[tuple[DType, Shape]]
    guards: Guards = Guards({})

    @classmethod
    def of(cls, graph: Graph, guarded: Graph, guards: Guards) -> Signature:
        """The inputs keep every name, even one whose size the guards fix."""
        inputs = [
            (
                old.dtype,
                tuple(a if dims.name_of(a) else b for a, b in zip(old.dims, new.dims, strict=True)),
            )
            for old, new in zip(graph.sources, guarded.sources, strict=True)
        ]
        return cls(inputs, [(port.dtype, port.value.dims) for port in guarded.outputs], guards)

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return tuple(dtype for dtype, _ in (*self.inputs, *self.outputs))


class ProgramWriter:
    """Numbers the buffers that a device's code uses, and then wraps that code."""

    def __init__(
        self,
        signature: Signature,
        levels: Sequence[Sequence[Buffer]],
        alignment: int,
        constant_of: Callable[[Buffer], tuple[Any, int]],
    ) -> None:
        """Buffers that no level shares, nor any between them, may share memory.

        `constant_of` gives what the loader will get for a constant buffer, and its size.
        """
        self._offsets, self._arena_size = plan_arena(levels, alignment)
        self._signature, self._alignment = signature, alignment
        self._input_count = len(signature.inputs)
        self._records: dict[tuple[int, int, Dim, Dim], int] = {}
        self._table_offsets: dict[Hashable, Dim] = {}
        self._tables: list[tuple[int, Dim, Dim, Number]] = []
        self._table_bytes: Dim = 0
        self.constants: list[Any] = []
        self._constant_numbers: dict[int, int] = {}
        #: The position of each buffer in the program's list, and its size there.
        self.numbers: dict[Buffer, int] = {}
        self.sizes: dict[Buffer, Dim] = {}
        buffers = dict.fromkeys(itertools.chain.from_iterable(levels))
        for buffer in sorted(buffers, key=lambda buffer: buffer.kind == "constant"):
            if buffer.kind == "constant":
                constant, size = constant_of(buffer)
                record = _SPACES["constant"], self.constant(constant), 0, size
                self._add(buffer, record)
            else:
                self._add(buffer, (*self._place(buffer), buffer.size))

    def constant(self, item: Any) -> int:
        """Adds to what the loader gets beside the program, and returns its position."""
        if id(item) not in self._constant_numbers:
            self._constant_numbers[id(item)] = len(self.constants)
            self.constants.append(item)
        return self._constant_numbers[id(item)]

    def _add(self, buffer: Buffer, record: tuple[int, int, Dim, Dim]) -> None:
        self.numbers[buffer] = self._records.setdefault(record, len(self._records))
        self.sizes[buffer] = record[-1]

    def _place(self, buffer: Buffer) -> tuple[int, int, Dim]:
        if buffer.kind == "temporary":
            return _SPACES["arena"], 0, self._offsets[buffer]
        if buffer.kind != "table":
            return _SPACES["port"], buffer.index + self._input_count * (buffer.kind == "output"), 0
        if buffer.entries not in self._table_offsets:
            offset = self._table_offsets[buffer.entries] = self._table_bytes
            for entry, count, dtype, varying in buffer.entries:
                self._tables.append((_ENTRY_TYPES[varying or dtype.name], offset, count, entry))
                offset += count * dtype.itemsize
            self._table_bytes += dims.round_up(buffer.size, self._alignment)
        return _SPACES["table"], 0, self._table_offsets[buffer.entries]

    def finish(self, fixed: bytes, rest: Code) -> bytes:
        """The program, whose code is `fixed` and then `rest`. No guard may be added afterwards."""
        inputs, outputs, guards = self._signature
        names, ports = list(guards.sizes), [*inputs, *outputs]
        registers = Registers(names)
        of = registers.of
        guard_rows = [(register,) for register in dict.fromkeys(map(of, guards.conditions))]
        guard_end = len(registers.operations)
        port_rows = [
            (dtype.itemsize, len(shape), *map(of, shape), *[0] * (MAX_RANK - len(shape)))
            for dtype, shape in ports
        ]
        buffer_rows = [(*place, of(offset), of(size)) for *place, offset, size in self._records]
        patch_rows = [(len(fixed) + offset, of(value)) for offset, value in rest.patches]  # type: ignore[arg-type]
        totals = of(self._arena_size), of(self._table_bytes)
        places = [(kind, of(offset), of(count)) for kind, offset, count, _ in self._tables]
        for *_, entry in self._tables:
            registers.hoist(entry)
        size_end, table_rows = len(registers.operations), []
        for place, (*_, entry) in zip(places, self._tables, strict=True):
            first, result = len(registers.operations), registers.of_entry(entry)
            table_rows.append((*place, first, len(registers.operations), result))
        header = RECORDS["Header"](
            magic=_native.PROGRAM_MAGIC,
            sizes=len(names),
            numbers=len(registers.numbers),
            operations=len(registers.operations),
            guard_end=guard_end,
            size_end=size_end,
            guards=len(guard_rows),
            inputs=self._input_count,
            outputs=len(outputs),
            buffers=len(buffer_rows),
            constants=len(self.constants),
            tables=len(table_rows),
            patches=len(patch_rows),
            code=len(fixed) + len(rest.data),
            fixed_code=len(fixed),
            arena=registers.number_of(totals[0]),
            table_bytes=registers.number_of(totals[1]),
        )
        rows: list[Iterable[Any]] = [registers.numbers, *registers.operations, *guard_rows]
        rows += [*port_rows, *buffer_rows, *table_rows, *patch_rows]
        fields = [
            registers.number_of(field) if type(field) is Register else field
            for field in itertools.chain.from_iterable(rows)
        ]
        return b"".join([header.data, struct.pack(f"{len(fields)}q", *fields), fixed, rest.data])


def plain_program(signature: Signature, code: bytes) -> bytes:
    """A program whose code has no buffers and no patches."""
    return ProgramWriter(signature, [], 1, lambda _: (None, 0)).finish(code, Code())


def shape_or_open(graph: Graph, value: Value) -> Shape:
    """For a port: -1 on every axis if only a run finds its size. Code that computes the value will
    refuse the sizes that make a dimension negative.
    """
    if graph.is_open(value):
        return (-1,) * value.ndim
    size_of = dims.evaluator({name: dims.named(name) for name in dims.names_in(*value.dims)})
    return tuple(dims.maximum(size_of(dim), 0) for dim in value.dims)
