"""The native library's records and enumerations, as the files named records.h list them."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xgraph import _native
from xgraph.ir import dims
from xgraph.ir.dims import Expression, Number


class Code(NamedTuple):
    """Bytes in which some 8-byte fields wait for the sizes of a run."""

    data: bytes = b""
    #: The offset of each such field, and its value.
    patches: tuple[tuple[int, Expression], ...] = ()

    @classmethod
    def join(cls, pieces: Iterable[Code]) -> Code:
        data, patches = bytearray(), list[tuple[int, Expression]]()
        for piece in pieces:
            patches += [(len(data) + offset, value) for offset, value in piece.patches]
            data += piece.data
        return cls(bytes(data), tuple(patches))


class Record:
    def __init__(self, fields: list[str]) -> None:
        self.layout = struct.Struct("".join(field[0] for field in fields))
        self.defaults: dict[str, Number] = {field[1:]: 0 for field in fields}

    def __call__(self, **fields: Number) -> Code:
        """Packs the fields; those left out are 0. An unknown name raises."""
        return self.pack(list((self.defaults | fields).values()))

    def pack(self, values: Sequence[Number]) -> Code:
        return pack(self.layout, values)

    def unpack(self, packed: bytes | memoryview) -> dict[str, float]:
        return dict(zip(self.defaults, self.layout.unpack_from(packed), strict=True))


class Text:
    """Strings that end with a zero, which records name by their offsets."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def add(self, text: str) -> int:
        offset = len(self._bytes)
        self._bytes += text.encode(errors="replace") + b"\0"
        return offset

    @property
    def data(self) -> bytes:
        """Padded to whole words."""
        return bytes(self._bytes) + bytes(-len(self._bytes) % 8)


def pack(layout: struct.Struct, values: Sequence[Number]) -> Code:
    """`layout` has a "q" or a "d" for each value."""
    known, patches = list(values), []
    for position, value in enumerate(values):
        if isinstance(value, Expression):
            is_float = layout.format[position] == "d" and not isinstance(value, dims.Real)
            patches.append((8 * position, value * 1.0 if is_float else value))
            known[position] = 0
    return Code(layout.pack(*known), tuple(patches))


def words(values: Sequence[Number]) -> Code:
    return pack(struct.Struct("q" * len(values)), values)


def parse_records(text: str) -> dict[str, Record]:
    return {name: Record(fields) for name, *fields in map(str.split, text.splitlines())}


def numbered(names: str) -> dict[str, int]:
    return {name: number for number, name in enumerate(names.split())}


RECORDS = parse_records(_native.RECORDS)
