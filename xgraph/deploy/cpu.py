"""What a program's file holds for the CPU."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from xgraph.compiler.records import RECORDS
from xgraph.cpu.backend import CpuBackend
from xgraph.cpu.records import KERNELS
from xgraph.deploy.file import Constant, Contents
from xgraph.ir.dtypes import UINT8

#: The parameters of the kernels that name a dot.
_WITH_DOTS = {
    KERNELS[name.lower()]: record for name, record in RECORDS.items() if "dot" in record.defaults
}


def contents_of(backend: CpuBackend) -> Contents:
    sets = backend.stored()[1 if backend.flow else 0 :]
    dots = {dot for programs in sets for code, _ in programs for dot in _dots_in(code) if dot >= 0}
    header = {
        "isa": backend.settings.isa.number,
        "threads": backend.settings.threads,
        "dots": sum(1 << dot for dot in dots),
    }
    return Contents(header, lambda array: Constant("bytes", np.ravel(array).view(UINT8).data))


def _dots_in(program: bytes) -> Iterator[int]:
    """The tasks lie one after the other, in the part of the code that is not fixed."""
    header = RECORDS["Header"].unpack(program)
    rest = memoryview(program)[int(len(program) - header["code"] + header["fixed_code"]) :]
    while rest:
        task = {
            name: int(x) for name, x in RECORDS["Task"].unpack(rest).items() if name != "cycles"
        }
        start = RECORDS["Task"].layout.size + task["operands"] * RECORDS["Operand"].layout.size
        if parameters := _WITH_DOTS.get(task["kernel"]):
            yield int(parameters.unpack(rest[start:])["dot"])
        rest = rest[start + task["parameter_bytes"] :]
