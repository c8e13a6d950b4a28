"""Finds the fields in a program's file, and changes them so that its checksum stays right."""

import struct

from program_bytes import Field

from xgraph.compiler.records import RECORDS
from xgraph.deploy.file import with_checksum


def fields_of(file):
    """Those of the index. Each word of the state's layout and of the code counts as one."""
    fields, header = [], RECORDS["FileHeader"].unpack(file)
    for record, count in [
        ("FileHeader", 1),
        ("Range", header["ranges"]),
        ("PortInfo", header["inputs"] + header["outputs"] + header["states"]),
        ("StoredProgram", header["programs"]),
        ("StoredConstant", header["constants"]),
        ("Use", header["uses"]),
        ("GpuNeeds", header["is_for_gpu"]),
        ("Layout", header["layout"] // 8),
        ("Code", header["code"] // 8),
        ("Text", header["text"] // 8),
    ]:
        known = RECORDS.get(record)
        names = list(zip(known.defaults, known.layout.format, strict=True)) if known else ["-q"]
        for name, format in names * count:
            fields.append(Field(record, name, 8 * len(fields), format))
    assert 8 * len(fields) == header["index"]
    return fields


def changed(file, values):
    body = bytearray(file[:-8])
    for field, value in values.items():
        struct.pack_into(field.format, body, field.offset, value)
    return b"".join(with_checksum([body]))
