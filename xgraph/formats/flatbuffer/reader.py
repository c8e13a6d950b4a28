"""Decodes a whole FlatBuffer into plain Python objects, trusting none of its bytes."""

from __future__ import annotations

import struct
from types import SimpleNamespace
from typing import Any, NamedTuple

from xgraph.errors import Error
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
from xgraph.ir.node import check_count

MAX_DEPTH = 64
# Offsets may be shared, so a small buffer can describe a huge tree. Every object and element
# counts each time that it is reached, which also bounds the work of whoever walks the result.
_ITEMS_PER_BYTE = 4
_FREE_ITEMS = 1 << 16

_U32, _I32, _U16 = (struct.Struct(layout).unpack_from for layout in ("<I", "<i", "<H"))


class Table(SimpleNamespace):
    """A table or struct, with each field as an attribute. Shared ones are one object."""


class Member(NamedTuple):
    """A union's content. For a member that the schema lacks: its tag, and None."""

    kind: str | int
    value: Any


def identifier(data: memoryview | bytes) -> bytes:
    return bytes(data[4:8])


def span(data: memoryview, offset: int, size: int, what: str) -> memoryview:
    """`size` bytes at `offset`, without a copy. They must lie inside `data`."""
    if offset < 0 or size < 0 or offset + size > len(data):
        raise Error(
            f"{what} ({size} bytes at offset {offset}) lies past the end, at {len(data)} bytes; "
            "the file is truncated or damaged"
        )
    return data[offset : offset + size]


def read(
    schema: Schema, data: memoryview | bytes, root: str | None = None, *, strict: bool = False
) -> Table:
    """The root table. The caller checks the file identifier, since some formats have several.

    A field from a later schema is passed over or, if `strict`, refused.
    """
    kind = schema.types[root] if root else schema.root
    reader = _Reader(memoryview(data), strict)
    try:
        return reader.follow(kind, 0)
    except (struct.error, _Damaged, UnicodeDecodeError) as error:
        cause = "an offset leads past the end" if isinstance(error, struct.error) else error
        where = ".".join([kind.name, *reversed(reader.path)])
        raise Error(f"truncated or damaged FlatBuffer, at {where}: {cause}") from None


class _Damaged(Exception):
    pass


class _Reader:
    def __init__(self, data: memoryview, strict: bool) -> None:
        self.data, self.strict = data, strict
        self.budget = _FREE_ITEMS + _ITEMS_PER_BYTE * len(data)
        self.text_budget = len(data)
        self.depth = 0
        #: The fields that lead to an error, innermost first.
        self.path: list[str] = []
        #: The table or string at each position: its type, itself, and what it cost.
        self.seen: dict[int, tuple[Type, Any, int]] = {}
        self.layouts: dict[tuple[TableType, int], list[tuple[str, Type, int, int]]] = {}

    def spend(self, items: int) -> None:
        self.budget -= items
        if self.budget < 0:
            raise _Damaged("shared offsets describe far more than the buffer holds")

    def follow(self, kind: Type, at: int) -> Any:
        """The object that the offset stored at `at` points to."""
        at += _U32(self.data, at)[0]
        if type(kind) is Vector:
            return self.vector(kind.item, at)
        known = self.seen.get(at)
        if known and known[0] is kind:
            self.spend(known[2])
            return known[1]
        before = self.budget
        value = self.table(kind, at) if type(kind) is TableType else self.string(at)
        self.seen[at] = kind, value, before - self.budget
        return value

    def string(self, at: int) -> str:
        # A string is decoded once however often it is shared, so only overlaps can run this out.
        text = self.vector(BYTE, at)
        self.text_budget -= len(text)
        if self.text_budget < 0:
            raise _Damaged("strings overlap")
        return str(text, "utf-8")

    def table(self, kind: TableType, at: int) -> Table:
        self.spend(1)
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _Damaged(f"tables nest deeper than {MAX_DEPTH}")
        table = Table()
        data, fields = self.data, table.__dict__
        fields.update(kind.defaults)
        vtable = at - _I32(data, at)[0]
        layout = self.layouts.get((kind, vtable))
        if layout is None:
            layout = self.layouts[kind, vtable] = self.layout(kind, vtable)
        for name, field, offset, tag_offset in layout:
            try:
                if type(field) is Scalar:
                    (number,) = field.layout.unpack_from(data, at + offset)
                    fields[name] = field.names.get(number, number)
                elif type(field) is Struct:
                    fields[name] = _record(field, field.layout.unpack_from(data, at + offset))
                elif type(field) is not Union:
                    fields[name] = self.follow(field, at + offset)
                elif tag_offset and (tag := BYTE.layout.unpack_from(data, at + tag_offset)[0]):
                    fields[name] = self.member(field, tag, at + offset)
            except Exception:
                self.path.append(name)
                raise
        self.depth -= 1
        return table

    def member(self, union: Union, tag: int, at: int) -> Member:
        if tag not in union.members:
            return Member(tag, None)
        name, table = union.members[tag]
        return Member(name, self.follow(table, at))

    def layout(self, kind: TableType, vtable: int) -> list[tuple[str, Type, int, int]]:
        """Each present field's name, type, offset and, for a union, the offset of its tag."""
        if vtable < 0:
            raise _Damaged("a vtable lies before the start")
        (size,) = _U16(self.data, vtable)
        if size < 4 or size % 2 or vtable + size > len(self.data):
            raise _Damaged(f"a vtable cannot have {size} bytes")

        def offset_of(slot: int) -> int:
            return _U16(self.data, vtable + 4 + 2 * slot)[0] if 4 + 2 * slot < size else 0

        if self.strict:
            last = max((field.slot for field in kind.fields.values()), default=-1)
            # Writers end a vtable at the last field that is present.
            if (slot := size // 2 - 3) > last:
                raise Error(
                    f"the file uses a feature that this xgraph lacks (field {slot} of the table "
                    f"{kind.name}); a later release wrote it"
                )
        self.spend(len(kind.fields) // 8)
        layout = []
        for field in kind.fields.values():
            if offset := offset_of(field.slot):
                tag_offset = offset_of(field.slot - 1) if type(field.type) is Union else 0
                layout.append((field.name, field.type, offset, tag_offset))
            elif field.required:
                raise _Damaged(f"the required field {field.name} is missing")
        return layout

    def vector(self, item: Scalar | Struct | String | TableType, at: int) -> Any:
        (count,) = _U32(self.data, at)
        start = at + 4
        end = start + count * (item.layout.size if isinstance(item, (Scalar, Struct)) else 4)
        if end > len(self.data):
            raise _Damaged(f"a vector of {count} items runs past the end")
        if item is BYTE:
            return self.data[start:end]
        if type(item) is TableType:
            check_count(count, f"{item.name} tables")
        self.spend(count)
        if type(item) is Scalar:
            numbers = struct.unpack_from(f"<{count}{item.layout.format[1]}", self.data, start)
            return tuple(item.names.get(n, n) for n in numbers) if item.names else numbers
        if type(item) is Struct:
            return tuple(
                _record(item, row) for row in item.layout.iter_unpack(self.data[start:end])
            )
        return tuple([self.follow(item, position) for position in range(start, end, 4)])


def _record(kind: Struct, numbers: tuple[Any, ...]) -> Table:
    record = Table()
    record.__dict__.update(zip(kind.fields, numbers, strict=True))
    return record
