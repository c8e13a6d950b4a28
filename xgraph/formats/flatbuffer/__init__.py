"""One bounds-checked FlatBuffer reader and one writer, driven by the schemas in fbs/."""

from xgraph.formats.flatbuffer.reader import Member, Table, identifier, read, span
from xgraph.formats.flatbuffer.schema import Schema, load_schema
from xgraph.formats.flatbuffer.writer import write

__all__ = ["Member", "Schema", "Table", "identifier", "load_schema", "read", "span", "write"]
