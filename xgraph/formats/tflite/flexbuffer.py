"""Reads a FlexBuffer that is a map of numbers, as the options of many custom operators are."""

from __future__ import annotations

import struct

from xgraph.errors import Error
from xgraph.formats.foreign import require

_MAP = 9
#: By type, the `struct` codes for widths of 1, 2, 4 and 8 bytes.
_CODES = {1: "bhiq", 2: "BHIQ", 3: "xxfd", 26: "BHIQ"}
_UNSIGNED = 2


def read_numbers(data: memoryview) -> dict[str, float]:
    """Entries of other types are left out."""
    raw = bytes(data)

    def number(at: int, width: int, kind: int = _UNSIGNED) -> int:
        require(at >= 0, "the options are damaged")
        code = _CODES[kind][(1, 2, 4, 8).index(width)]
        result: int = struct.unpack_from(f"<{code}", raw, at)[0]
        return result

    def follow(at: int, width: int) -> int:
        return at - number(at, width)

    try:
        require(raw[-2] >> 2 == _MAP, "the options must be a FlexBuffer map")
        values, width = follow(len(raw) - 2 - raw[-1], raw[-1]), 1 << (raw[-2] & 3)
        keys, key_width = follow(values - 3 * width, width), number(values - 2 * width, width)
        count, numbers = number(values - width, width), {}
        for i in range(count):
            start, kind = follow(keys + i * key_width, key_width), raw[values + count * width + i]
            if kind >> 2 in _CODES:
                name = raw[start : raw.index(0, start)].decode()
                numbers[name] = float(number(values + i * width, width, kind >> 2))
    except (IndexError, ValueError, OverflowError, struct.error):
        raise Error("the options are damaged") from None
    return numbers
