"""The native library's records and enumerations, as native/cpu/records.h lists them."""

from __future__ import annotations

import struct

from xgraph import _cpu


class Record:
    def __init__(self, fields: list[str]) -> None:
        self.layout = struct.Struct("".join(field[0] for field in fields))
        self.defaults: dict[str, float] = {field[1:]: 0 for field in fields}

    def __call__(self, **fields: float) -> bytes:
        """Packs the fields; those left out are 0. An unknown name raises."""
        return self.layout.pack(*(self.defaults | fields).values())

    def unpack(self, packed: bytes) -> dict[str, float]:
        return dict(zip(self.defaults, self.layout.unpack_from(packed), strict=True))


def _numbered(names: str) -> dict[str, int]:
    return {name: number for number, name in enumerate(names.split())}


RECORDS = {name: Record(fields) for name, *fields in map(str.split, _cpu.RECORDS.splitlines())}
SPACES, KERNELS, ACTIVATIONS, REDUCTIONS, NORMS, TRIANGLES = map(
    _numbered,
    (_cpu.SPACES, _cpu.KERNELS, _cpu.ACTIVATIONS, _cpu.REDUCTIONS, _cpu.NORMS, _cpu.TRIANGLES),
)
PLACES = _numbered(_cpu.PLACES)
#: By "width,stride".
STRIP_SHAPES = _numbered(_cpu.STRIP_SHAPES)
