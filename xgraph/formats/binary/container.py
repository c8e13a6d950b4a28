"""The header that frames the FlatBuffer and the data section."""

from __future__ import annotations

import struct
import zlib

from xgraph.errors import Error
from xgraph.formats.storage import ALIGNMENT

VERSION = 1
_HEADER = struct.Struct("<I4sIIQI4x")
# Every FlatBuffer starts with its root offset and identifier. The header goes on from there.
_START = struct.Struct("<I4s")


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def frame(flatbuffer: bytes, data_size: int) -> bytes:
    """Everything that comes before the data section."""
    root, identifier = _START.unpack_from(flatbuffer)
    body, growth = flatbuffer[_START.size :], _HEADER.size - _START.size
    size = len(flatbuffer) + growth
    header = _HEADER.pack(root + growth, identifier, VERSION, size, data_size, zlib.crc32(body))
    return (header + body).ljust(aligned(size), b"\0")


def sections(file: memoryview) -> tuple[memoryview, memoryview]:
    """The FlatBuffer and the data section."""
    if len(file) < _HEADER.size:
        raise Error(f"the file is truncated: {len(file)} bytes do not hold its header")
    _, _, version, size, data_size, checksum = _HEADER.unpack_from(file)
    if version != VERSION:
        raise Error(f"the file has format version {version}, and this xgraph reads {VERSION}")
    if len(file) != (expected := aligned(size) + data_size):
        fault = "truncated" if len(file) < expected else "damaged"
        raise Error(f"the file is {fault}: it has {len(file)} bytes, its header says {expected}")
    if zlib.crc32(file[_HEADER.size : size]) != checksum:
        raise Error("the file is damaged: the graph does not match its checksum")
    return file[:size], file[aligned(size) :]
