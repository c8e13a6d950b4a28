"""The header and the checksum that frame the FlatBuffer and the data section."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from itertools import chain

from xgraph.errors import Error
from xgraph.formats import checksum
from xgraph.formats.storage import ALIGNMENT, GRAPH_IDENTIFIER, Chunks
from xgraph.ir import dims

VERSION = 2
_HEADER = struct.Struct("<I4sIIQI4x")
# Every FlatBuffer starts with its root offset and identifier. The header goes on from there.
_START = struct.Struct("<I4s")


def aligned(size: int) -> int:
    return dims.round_up(size, ALIGNMENT)


def frame(flatbuffer: bytes, data_size: int, data: Chunks) -> Iterator[bytes | memoryview]:
    """The whole file, piece by piece."""
    root, identifier = _START.unpack_from(flatbuffer)
    body, growth = flatbuffer[_START.size :], _HEADER.size - _START.size
    size = len(flatbuffer) + growth
    header = _HEADER.pack(root + growth, identifier, VERSION, size, data_size, 0)
    return checksum.appended(chain([(header + body).ljust(aligned(size), b"\0")], data))


def has_earlier_version(file: bytes) -> bool:
    """Whether this is a graph file in a version that is read but no longer written."""
    return file[4:8] == GRAPH_IDENTIFIER and int.from_bytes(file[8:12], "little") < VERSION


def sections(file: memoryview) -> tuple[memoryview, memoryview]:
    """The FlatBuffer and the data section."""
    if len(file) < _HEADER.size:
        raise Error(f"the file is truncated: {len(file)} bytes do not hold its header")
    _, _, version, size, data_size, crc = _HEADER.unpack_from(file)
    if not 1 <= version <= VERSION:
        raise Error(f"the file has format version {version}, and this xgraph reads 1 to {VERSION}")
    end = aligned(size) + data_size
    if len(file) != (expected := end if version == 1 else end + checksum.SIZE):
        fault = "truncated" if len(file) < expected else "damaged"
        raise Error(f"the file is {fault}: it has {len(file)} bytes, its header says {expected}")
    if version == 1:
        is_sound = zlib.crc32(file[_HEADER.size : size]) == crc
    else:
        is_sound = checksum.matches(file)
    if not is_sound:
        raise Error("the file is damaged: it does not match its checksum")
    return file[:size], file[aligned(size) : end]
