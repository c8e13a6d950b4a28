"""Reading and writing graph files. Each format's module loads on first use."""

from __future__ import annotations

import importlib
import os
import re
import struct
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from xgraph.errors import Error
from xgraph.formats import storage
from xgraph.formats.unreadable import advice_for

if TYPE_CHECKING:
    from xgraph.graph import Graph

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

#: The module that reads each file identifier, which is in bytes 4 to 7.
_READERS = {
    storage.GRAPH_IDENTIFIER: "formats.binary.reader",
    b"TFL3": "formats.tflite",
    **dict.fromkeys([b"ET12", b"XH00", b"XN00", b"XN01", b"VH00", b"VK00"], "formats.executorch"),
}

#: The module and function that write each format, as bytes or as an iterable of pieces.
WRITERS = {
    "xgraph": ("formats.binary.writer", "chunks"),
    "text": ("formats.text", "chunks"),
    "dot": ("formats", "_write_dot"),
    "executorch-xnnpack": ("formats.executorch", "write_xnnpack"),
    "executorch-vulkan": ("formats.executorch", "write_vulkan"),
    "torch-jit-xnnpack": ("formats.torch_jit", "write"),
}

#: The format that each suffix names. Some of them are read but not written.
SUFFIXES = {
    ".xg": "xgraph",
    ".xgt": "text",
    ".txt": "text",
    ".dot": "dot",
    ".gv": "dot",
    ".onnx": "onnx",
    ".ort": "onnxruntime",
    ".tflite": "tflite",
    ".lite": "tflite",
    ".litert": "tflite",
    ".pte": "executorch",
    ".ptd": "executorch",
    **dict.fromkeys([".pt", ".pth", ".pt2", ".ptl"], "pytorch"),
    ".pb": "protobuf",
    ".h5": "keras",
    ".keras": "keras",
    ".mlmodel": "coreml",
    ".mlpackage": "coreml",
    ".gguf": "gguf",
    ".safetensors": "safetensors",
    ".npy": "numpy",
    ".npz": "numpy",
    ".json": "json",
}

_TEXT_START = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\r\n]*+)*+xgraph\s")


def load(source: Source) -> Graph:
    """The graph in a file, in bytes, or in a string from `Graph.to_text`.

    The content tells the formats apart: .xg, its text form, ONNX, TFLite, ExecuTorch programs,
    and bare delegate payloads.
    """
    if isinstance(source, str) and re.search("[\r\n]", source):
        source = source.encode(errors="surrogatepass")
    if not isinstance(source, str | os.PathLike):
        try:
            data = storage.snapshot(source)
        except TypeError:
            raise Error(f"load takes a path or bytes, not {type(source).__name__}") from None
        return _read(data, None)
    path = storage.user_path(source)
    data = storage.read_file(path)
    try:
        return _read(data, path)
    except Error as error:
        if type(error) is not Error:  # Callers may tell these apart.
            raise
        raise Error(f"{str(path)!r}: {error}") from None


def format_of(path: Path) -> str | None:
    """The one of `WRITERS` that the path's suffix names, or None if it names no format."""
    format = SUFFIXES.get(path.suffix.lower())
    if format is not None and format not in WRITERS:
        raise Error(
            f"cannot save {path.name!r}: xgraph does not write {path.suffix} files; "
            "end the name in .xg for a graph file, or in .xgt for its text form"
        )
    return format


def encode(graph: Graph, format: str) -> storage.Chunks:
    """The graph in one of `WRITERS`, in pieces."""
    if format not in WRITERS:
        raise Error(f"unknown format {format!r:.60}; use one of {', '.join(WRITERS)}")
    module, function = WRITERS[format]
    written = getattr(importlib.import_module(f"xgraph.{module}"), function)(graph)
    return [written] if isinstance(written, bytes) else written


def _write_dot(graph: Graph) -> bytes:
    return graph.to_dot().encode(errors="backslashreplace")


def _read(data: memoryview, path: Path | None) -> Graph:
    return importlib.import_module(f"xgraph.{_reader_of(data)}").read(data, path)


def _reader_of(data: memoryview) -> str:
    identifier = bytes(data[4:8])
    if not data:
        raise Error("the file is empty")
    if _TEXT_START.match(data):
        return "formats.text"
    if identifier in _READERS:
        return _READERS[identifier]
    if advice := advice_for(data):
        raise Error(advice)
    # A ModelProto starts with field 1, its IR version, which is small and not 0.
    if len(data) > 8 and data[0] == 0x08 and 0 < data[1] < 0x80:
        return "formats.onnx.importer"
    if _starts_with_table(data):
        return "formats.torch_jit"
    raise Error(
        f"the file is truncated, or in no format that xgraph reads: it starts with "
        f"{bytes(data[:40])!r}. The text form is UTF-8 and starts with the line 'xgraph 2'"
    )


def _starts_with_table(data: memoryview) -> bool:
    """Whether `data` could be a FlatBuffer that has no identifier."""
    try:
        (root,) = struct.unpack_from("<I", data)
        vtable = root - struct.unpack_from("<i", data, root)[0]
        return root > 0 and vtable > 0 and 4 <= struct.unpack_from("<H", data, vtable)[0] < 64
    except struct.error:
        return False
