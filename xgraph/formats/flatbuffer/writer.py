"""Encodes plain Python objects as a FlatBuffer. The same objects give the same bytes."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import flatbuffers  # type: ignore[import-untyped]

from xgraph.errors import Error
from xgraph.formats.flatbuffer.reader import Table
from xgraph.formats.flatbuffer.schema import (
    BYTE,
    Scalar,
    Schema,
    String,
    Struct,
    TableType,
    Type,
    Union,
    Vector,
)


def write(
    schema: Schema,
    table: Mapping[str, Any] | Table,
    root: str | None = None,
    identifier: bytes | None = None,
) -> bytes:
    """Takes what `read` gives, or dicts for tables and (name, table) pairs for unions.

    None leaves a field out. Equal strings, and a table that is given twice, are stored once.
    """
    writer = _Writer()
    try:
        offset = writer.table(schema.types[root] if root else schema.root, table)
        writer.builder.Finish(offset, identifier or schema.identifier)
    except flatbuffers.builder.BuilderSizeError:
        raise Error("the graph is too large for this format: a FlatBuffer holds 2 GiB") from None
    return bytes(memoryview(writer.builder.Bytes)[writer.builder.Head() :])


class _Writer:
    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()
        self.strings: dict[str, int] = {}
        # Holds each table too, so that its id cannot pass to another object.
        self.tables: dict[tuple[TableType, int], tuple[int, Any]] = {}

    def child(self, kind: Type, value: Any) -> int:
        if type(kind) is TableType:
            return self.table(kind, value)
        if type(kind) is Vector:
            return self.vector(kind, value)
        if value not in self.strings:
            self.strings[value] = self.builder.CreateString(value)
        return self.strings[value]

    def table(self, kind: TableType, table: Any) -> int:
        if known := self.tables.get((kind, id(table))):
            return known[0]
        # A table's children must be complete before the table starts.
        offsets: list[tuple[int, int]] = []
        inline: list[tuple[int, int, bytes]] = []
        slots = 0
        for name, value in _fields(table).items():
            if value is None:
                continue
            field = kind.fields[name]
            item, slot = field.type, field.slot
            slots = max(slots, slot + 1)
            try:
                if type(item) is Scalar or type(item) is Struct:
                    packed, default = _pack(item, value), kind.defaults[name]
                    # Bytes are compared, since -0.0 == 0.0.
                    if default is None or packed != _pack(item, default):
                        inline.append((item.alignment, slot, packed))
                elif type(item) is Union:
                    tag = item.tags[value[0]]
                    inline.append((1, slot - 1, bytes([tag])))
                    offsets.append((slot, self.table(item.members[tag][1], value[1])))
                else:
                    offsets.append((slot, self.child(item, value)))
            except (struct.error, OverflowError, UnicodeEncodeError):
                raise Error(f"{kind.name}.{name} cannot hold {value!r:.60}") from None

        builder = self.builder
        builder.StartObject(slots)
        for slot, offset in offsets:
            builder.PrependUOffsetTRelative(offset)
            builder.Slot(slot)
        for alignment, slot, packed in sorted(inline, reverse=True):
            builder.Prep(alignment, len(packed))
            self.place(packed)
            builder.Slot(slot)
        offset = builder.EndObject()
        self.tables[kind, id(table)] = offset, table
        return offset

    def vector(self, kind: Vector, values: Any) -> int:
        item, builder = kind.item, self.builder
        if isinstance(item, String | TableType):
            offsets = [self.child(item, value) for value in values]
            end = builder.StartVector(4, len(offsets), 4) + 4 * len(offsets)
            relative = [end - 4 * index - offset for index, offset in enumerate(offsets)]
            self.place(struct.pack(f"<{len(offsets)}I", *relative))
            return builder.EndVector()
        packed: bytes | memoryview
        if item is BYTE:
            packed = bytes(values) if isinstance(values, list | tuple) else memoryview(values)
            packed = memoryview(packed).cast("B") if len(packed) else b""
        elif type(item) is Scalar and not item.numbers:
            packed = struct.pack(f"<{len(values)}{item.layout.format[1]}", *values)
        else:
            packed = b"".join([_pack(item, value) for value in values])
        size = item.layout.size
        builder.StartVector(size, len(packed) // size, max(item.alignment, kind.force_align))
        self.place(packed)
        return builder.EndVector()

    def place(self, packed: bytes | memoryview) -> None:
        """Fills room that the builder has made. Its own methods take one number at a time."""
        builder = self.builder
        builder.Bytes[builder.head - len(packed) : builder.head] = packed
        builder.head -= len(packed)


def _fields(table: Any) -> Mapping[str, Any]:
    return vars(table) if type(table) is Table else table


def _pack(kind: Scalar | Struct, value: Any) -> bytes:
    if isinstance(kind, Struct):
        return kind.layout.pack(*map(_fields(value).__getitem__, kind.fields))
    return kind.layout.pack(kind.numbers[value] if isinstance(value, str) else value)
