"""The part of the FlatBuffers schema language that the files in fbs/ use."""

from __future__ import annotations

import functools
import re
import struct
from pathlib import Path
from typing import Any, TypeAlias

_PACKAGE = Path(__file__).parents[2]
# A wheel holds the schemas inside the package, and a checkout beside it.
SCHEMAS = _PACKAGE / "fbs" if (_PACKAGE / "fbs").is_dir() else _PACKAGE.parent / "fbs"

_SCALAR_NAMES = {
    "?": "bool",
    "b": "byte int8",
    "B": "ubyte uint8",
    "h": "short int16",
    "H": "ushort uint16",
    "i": "int int32",
    "I": "uint uint32",
    "q": "long int64",
    "Q": "ulong uint64",
    "f": "float float32",
    "d": "double float64",
}
_DEFINITION = re.compile(r"\b(table|struct|enum|union)\s+(\w+)\s*(?::\s*(\w+))?[^{]*\{([^}]*)\}")
_FIELD = re.compile(r"\s*(\w+)\s*:\s*(\[)?\s*(\w+)\s*\]?\s*(?:=\s*([\w.+-]+))?\s*(?:\((.*)\))?\s*")


# These are plain classes, since generated ones are slow to define, and every load waits.
class Scalar:
    """A number, or an enum if it has `names`."""

    def __init__(self, layout: struct.Struct, numbers: dict[str, int] | None = None) -> None:
        self.layout, self.alignment, self.numbers = layout, layout.size, numbers or {}
        self.names = {number: name for name, number in self.numbers.items()}


class Struct:
    """A struct of numbers."""

    def __init__(self, fields: dict[str, Scalar]) -> None:
        layout = "<"
        for field in fields.values():
            layout += "x" * (-struct.calcsize(layout) % field.alignment) + field.layout.format[1:]
        self.alignment = max(field.alignment for field in fields.values())
        self.layout = struct.Struct(layout + "x" * (-struct.calcsize(layout) % self.alignment))
        self.fields = tuple(fields)


class String:
    pass


class Vector:
    def __init__(self, item: Scalar | Struct | String | TableType, force_align: int) -> None:
        self.item, self.force_align = item, force_align


class Union:
    def __init__(self) -> None:
        self.members: dict[int, tuple[str, TableType]] = {}
        self.tags: dict[str, int] = {}


class Field:
    def __init__(self, name: str, type: Type, slot: int, required: bool) -> None:
        """A union's tag is in the slot before."""
        self.name, self.type, self.slot, self.required = name, type, slot, required


class TableType:
    def __init__(self, name: str) -> None:
        self.name = name
        self.fields: dict[str, Field] = {}
        #: What each field reads as when it is absent.
        self.defaults: dict[str, Any] = {}


Type: TypeAlias = Scalar | Struct | String | Vector | Union | TableType

BYTE = Scalar(struct.Struct("<B"))
_BUILT_IN: dict[str, Any] = {
    name: BYTE if code == "B" else Scalar(struct.Struct("<" + code))
    for code, names in _SCALAR_NAMES.items()
    for name in names.split()
} | {"string": String()}


class Schema:
    def __init__(self, types: dict[str, Any], root: TableType, identifier: bytes | None) -> None:
        self.types, self.root, self.identifier = types, root, identifier


@functools.cache
def load_schema(name: str) -> Schema:
    """The schema in fbs/`name`.fbs."""
    return parse_schema(_source(f"{name}.fbs"))


def parse_schema(text: str) -> Schema:
    """Trusts `text`: flatc checks every schema in the tests."""
    definitions = _DEFINITION.findall(text)
    types = dict(_BUILT_IN)
    for keyword, name, base, body in definitions:
        if keyword == "enum":
            types[name] = Scalar(types[base].layout, _numbered(body, first=0))
        elif keyword == "struct":
            types[name] = Struct({field[0]: types[field[2]] for field in _fields(body)})
        else:
            types[name] = TableType(name) if keyword == "table" else Union()
    for keyword, name, _, body in definitions:
        if keyword == "table":
            _fill_table(types[name], body, types)
        elif keyword == "union":
            for member, tag in _numbered(body, first=1).items():
                alias, _, table = member.partition(":")
                types[name].members[tag] = alias, types[table or alias]
                types[name].tags[alias] = tag
    identifiers = re.findall(r'\bfile_identifier\s+"(.{4})"', text)
    root = re.findall(r"\broot_type\s+(\w+)", text)[-1]
    return Schema(types, types[root], identifiers[-1].encode() if identifiers else None)


def _source(file: str) -> str:
    text = re.sub(r"//.*", "", (SCHEMAS / file).read_text("utf-8"))
    return re.sub(r'\binclude\s+"(.+?)"\s*;', lambda match: _source(match[1]), text)


def _numbered(body: str, first: int) -> dict[str, int]:
    numbers, following = {}, first
    for entry in filter(None, re.sub(r"\s|\(.*?\)", "", body).split(",")):
        name, _, given = entry.partition("=")
        numbers[name] = int(given, 0) if given else following
        following = numbers[name] + 1
    return numbers


def _fields(body: str) -> list[tuple[str, ...]]:
    fields = []
    for line in body.split(";")[:-1]:
        if not (match := _FIELD.fullmatch(line)):
            raise ValueError(f"cannot parse the schema field {line.strip()!r}")
        fields.append(match.groups(""))
    return fields


def _fill_table(table: TableType, body: str, types: dict[str, Any]) -> None:
    slot = -1
    for name, bracket, type_name, default, metadata in _fields(body):
        options = dict(re.findall(r"(\w+)\s*(?::\s*(\w+))?", metadata))
        kind = types[type_name]
        if bracket:
            kind = Vector(kind, int(options.get("force_align", 1)))
        slot = int(options["id"]) if "id" in options else slot + 1 + isinstance(kind, Union)
        if "deprecated" not in options:
            table.fields[name] = Field(name, kind, slot, "required" in options)
            table.defaults[name] = _default(kind, default)


def _default(kind: Type, text: str) -> Any:
    if isinstance(kind, Vector):
        return memoryview(b"") if kind.item is BYTE else ()
    if not isinstance(kind, Scalar) or text == "null":
        return None
    if text in kind.numbers:
        return text
    code = kind.layout.format[1]
    if code == "?":
        return text in ("true", "1")
    if code in "fd":
        return kind.layout.unpack(kind.layout.pack(float(text or 0)))[0]
    number = int(text or "0", 0)
    return kind.names.get(number, number)
