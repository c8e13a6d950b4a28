"""Real CPU programs, and the place of each field in their bytes."""

import contextlib
import struct
from typing import NamedTuple
from unittest import mock

from xgraph import _native
from xgraph.compiler.records import RECORDS

KERNELS = _native.KERNELS.split()
#: The record of each kernel's parameters, if it has one.
_PARAMETERS = {name: name.title().replace("_", "") for name in KERNELS}
_PARAMETERS |= {"map": "Instruction", "inner_products": "Epilogue", "small_products": "Epilogue"}
_PARAMETERS |= {"permuted_products": "Gemm", "few_outputs": "Gemm"}


class Field(NamedTuple):
    record: str
    name: str
    offset: int
    #: "q" or "d".
    format: str
    #: For the parts of a task.
    kernel: str = ""
    #: Which of a task's operands or instructions it is in.
    place: int = 0


class ProgramBytes(NamedTuple):
    code: bytes
    constants: tuple
    dtypes: tuple

    def load(self):
        return _native.Program(*self, _native.Workspace())

    def read(self, field):
        return struct.unpack_from(field.format, self.code, field.offset)[0]

    def changed(self, field, value):
        code = bytearray(self.code)
        struct.pack_into(field.format, code, field.offset, value)
        return self._replace(code=bytes(code))

    def fields(self):
        fields = []

        def position():
            return 8 * len(fields)

        def take(record, count=1, kernel=""):
            """Returns the values in the last of them."""
            values = {}
            for place in range(count):
                known = RECORDS.get(record)
                names = zip(known.defaults, known.layout.format, strict=True) if known else ["-q"]
                for name, format in names:
                    fields.append(Field(record, name, position(), format, kernel, place))
                    values[name] = self.read(fields[-1])
            return values

        header = take("Header")
        header["ports"] = header["inputs"] + header["outputs"]
        for record in "Number", "Operation", "Guard", "Port", "Buffer", "Table":
            take(record, header[f"{record.lower()}s"])
        take("Patch", header["patches"])
        target = take("Target")
        take("Stage", target["stages"])
        take("Schedule", target["schedule"])
        while position() < len(self.code):
            kernel = KERNELS[struct.unpack_from("q", self.code, position())[0]]
            task, record = take("Task", 1, kernel), _PARAMETERS[kernel]
            take("Operand", task["operands"], kernel)
            end = position() + task["parameter_bytes"]
            if kernel == "scatter":
                take(record, 1, kernel)
                record = "Indexed"
            size = RECORDS[record].layout.size if record in RECORDS else 8
            take(record, (end - position()) // size, kernel)
        return fields


@contextlib.contextmanager
def recorded_programs():
    """Gives a list of the programs that are loaded meanwhile, those that pack weights included."""
    programs, load = [], _native.Program

    def record(code, constants, dtypes, *rest):
        programs.append(ProgramBytes(code, constants, dtypes))
        return load(code, constants, dtypes, *rest)

    with mock.patch.object(_native, "Program", record):
        yield programs
