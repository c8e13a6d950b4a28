"""Encodes plain Python objects as a FlatBuffer. The same objects give the same bytes."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from xgraph.errors import Error
from xgraph.formats.flatbuffer.reader import Table
from xgraph.formats.flatbuffer.schema import (
    BYTE,
    Field,
    Scalar,
    Schema,
    String,
    Struct,
    TableType,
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
    import flatbuffers  # type: ignore[import-untyped]  # Loading a graph need not wait for it.

    writer = _Writer(flatbuffers.Builder())
    try:
        offset = writer.table(schema.types[root] if root else schema.root, table)
        writer.builder.Finish(offset, identifier or schema.identifier)
    except flatbuffers.builder.BuilderSizeError:
        raise Error("the graph is too large for this format: a FlatBuffer holds 2 GiB") from None
    return bytes(memoryview(writer.builder.Bytes)[writer.builder.Head() :])


class _Layout(NamedTuple):
    """What all the tables of one type that have the same fields share."""

    packing: struct.Struct
    alignment: int
    vtable: int
    #: For each offset among the fields: its index, and its position in the table.
    links: list[tuple[int, int]]


class _Writer:
    """Places each table and vector whole. The builder's own methods take one number at a time,
    which is several times slower, and lay tables out differently from release to release.
    """

    def __init__(self, builder: Any) -> None:
        self.builder = builder
        self.strings: dict[str, int] = {}
        self.layouts: dict[tuple[Field, ...], _Layout] = {}
        # Holds each table too, so that its id cannot pass to another object.
        self.tables: dict[int, tuple[TableType, int, Any]] = {}

    def string(self, text: str) -> int:
        offset = self.strings.get(text)
        if offset is None:
            offset = self.strings[text] = self.builder.CreateString(text)
        return offset

    def table(self, kind: TableType, table: Any) -> int:
        known = self.tables.get(id(table))
        if known and known[0] is kind:
            return known[1]
        present: list[Field] = []
        contents: list[Any] = []
        for name, value in _fields(table).items():
            if value is None:
                continue
            field = kind.fields[name]
            item = field.type
            try:
                if type(item) is TableType:
                    contents.append(self.table(item, value))
                elif type(item) is String:
                    contents.append(self.string(value))
                elif type(item) is Vector:
                    contents.append(self.vector(item, value))
                elif type(item) is Union:
                    tag = item.tags[value[0]]
                    contents += self.table(item.members[tag][1], value[1]), tag
                elif isinstance(item, (Scalar, Struct)):
                    packed, default = _pack(item, value), kind.defaults[name]
                    # Bytes are compared, since -0.0 == 0.0.
                    if default is not None and packed == _pack(item, default):
                        continue
                    contents.append(packed)
            except (struct.error, OverflowError, UnicodeEncodeError):
                raise Error(f"{kind.name}.{name} cannot hold {value!r:.60}") from None
            present.append(field)

        key = tuple(present)
        packing, alignment, vtable, links = self.layouts.get(key) or self.layout(key)
        offset = self.reserve(packing.size, alignment)
        for index, position in links:
            contents[index] = offset - position - contents[index]
        packing.pack_into(self.builder.Bytes, -offset, vtable - offset, *contents)
        self.tables[id(table)] = kind, offset, table
        return offset

    def layout(self, fields: tuple[Field, ...]) -> _Layout:
        """Lays the fields out in the order given, and writes the vtable that says so."""
        cells: list[tuple[int, str, int]] = []
        for field in fields:
            if isinstance(field.type, Scalar | Struct):
                cells.append((field.slot, f"{field.type.layout.size}s", field.type.alignment))
            else:
                cells.append((field.slot, "I", 4))
            if isinstance(field.type, Union):
                cells.append((field.slot - 1, "B", 1))
        codes, positions = "<i", {}
        for slot, code, alignment in cells:
            codes += "x" * (-struct.calcsize(codes) % alignment)
            positions[slot] = struct.calcsize(codes)
            codes += code
        packing = struct.Struct(codes)
        entries = [positions.get(slot, 0) for slot in range(max(positions, default=-1) + 1)]
        size = 4 + 2 * len(entries)
        vtable = self.reserve(size, 2)
        struct.pack_into(
            f"<{size // 2}H", self.builder.Bytes, -vtable, size, packing.size, *entries
        )
        links = [(i, positions[slot]) for i, (slot, code, _) in enumerate(cells) if code == "I"]
        alignment = max([4, *(cell[2] for cell in cells)])
        return self.layouts.setdefault(fields, _Layout(packing, alignment, vtable, links))

    def vector(self, kind: Vector, values: Any) -> int:
        item, count = kind.item, len(values)
        if isinstance(item, (String, TableType)):
            targets = [
                self.table(item, v) if type(item) is TableType else self.string(v) for v in values
            ]
            offset = self.reserve(4 + 4 * count, 4)
            links = [offset - 4 * index - target for index, target in enumerate(targets, 1)]
            struct.pack_into(f"<I{count}I", self.builder.Bytes, -offset, count, *links)
            return offset
        packed: bytes | memoryview
        if item is BYTE:
            packed = bytes(values) if isinstance(values, list | tuple) else memoryview(values)
            packed = memoryview(packed).cast("B") if count else b""
            count = len(packed)
        elif type(item) is Scalar and not item.numbers:
            packed = struct.pack(f"<{count}{item.layout.format[1]}", *values)
        else:
            packed = b"".join([_pack(item, value) for value in values])
        offset = self.reserve(4 + len(packed), max(4, item.alignment, kind.force_align), lead=4)
        buffer, start = self.builder.Bytes, self.builder.head + 4
        struct.pack_into("<I", buffer, -offset, count)
        buffer[start : start + len(packed)] = packed
        return offset

    def reserve(self, size: int, alignment: int, lead: int = 0) -> int:
        """Room that is aligned after `lead` bytes, as its distance from the buffer's end."""
        builder = self.builder
        builder.Prep(alignment, size - lead)
        builder.head -= size
        return len(builder.Bytes) - builder.head


def _fields(table: Any) -> Mapping[str, Any]:
    return vars(table) if type(table) is Table else table


def _pack(kind: Scalar | Struct, value: Any) -> bytes:
    if isinstance(kind, Struct):
        return kind.layout.pack(*map(_fields(value).__getitem__, kind.fields))
    return kind.layout.pack(kind.numbers[value] if isinstance(value, str) else value)
