"""The frame around a delegate payload: a header, a FlatBuffer and a data section."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.ir import dims

XNNPACK, VULKAN = b"XH00", b"VH00"
_LAYOUT = struct.Struct("<4x4sHIIIQ")
_ALIGNMENT = 16

#: Finds a constant that a payload names but does not hold.
NamedData: TypeAlias = Callable[[str], memoryview]
Blob: TypeAlias = bytes | memoryview


@attrs.frozen
class Header:
    """The first 30 bytes of a payload. Offsets count from the payload's start."""

    magic: bytes
    flatbuffer_offset: int
    flatbuffer_size: int
    data_offset: int
    data_size: int

    def __attrs_post_init__(self) -> None:
        if self.magic not in (XNNPACK, VULKAN):
            raise Error(f"a payload's magic is {XNNPACK!r} or {VULKAN!r}, not {self.magic!r}")
        end = self.flatbuffer_offset + self.flatbuffer_size
        if not _LAYOUT.size <= self.flatbuffer_offset < end <= self.data_offset < 1 << 32:
            raise Error(f"the header, FlatBuffer and data must follow one another: {self}")
        if not 0 <= self.data_size < 1 << 64:
            raise Error(f"a data section cannot have {self.data_size} bytes")

    @classmethod
    def from_bytes(cls, data: Blob) -> Header:
        """The header at the start of `data`."""
        raw = fb.span(memoryview(data), 0, _LAYOUT.size, "the payload's header")
        magic, length, *fields = _LAYOUT.unpack(raw)
        header = cls(magic, *fields)
        if not _LAYOUT.size <= length <= header.flatbuffer_offset:
            raise Error(f"a payload's header cannot have {length} bytes")
        return header

    def to_bytes(self) -> bytes:
        return _LAYOUT.pack(self.magic, _LAYOUT.size, *attrs.astuple(self)[1:])


def split(payload: memoryview) -> tuple[memoryview, memoryview]:
    """A payload's FlatBuffer and data section."""
    header = Header.from_bytes(payload)
    size = header.data_size
    if size == 0 and header.magic == VULKAN:
        size = max(len(payload) - header.data_offset, 0)
    return (
        fb.span(payload, header.flatbuffer_offset, header.flatbuffer_size, "the FlatBuffer"),
        fb.span(payload, header.data_offset, size, "the data section"),
    )


def _padded(size: int) -> int:
    return dims.round_up(size, _ALIGNMENT)


def places(constants: Sequence[Blob]) -> list[tuple[int, int]]:
    """The offset and size that `join` gives each constant in the data section."""
    result, offset = [], 0
    for constant in constants:
        size = memoryview(constant).nbytes
        result.append((offset, size))
        offset += _padded(size)
    return result


def join(magic: bytes, flatbuffer: bytes, constants: Sequence[Blob]) -> bytes:
    start = _padded(_LAYOUT.size)
    size = sum(_padded(size) for _, size in places(constants))
    header = Header(magic, start, len(flatbuffer), start + _padded(len(flatbuffer)), size)
    parts = [header.to_bytes(), flatbuffer, *constants]
    return b"".join(
        p for part in parts for p in (part, bytes(-memoryview(part).nbytes % _ALIGNMENT))
    )
