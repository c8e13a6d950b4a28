"""Reading and writing graph files. Each format's module loads on first use."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import re
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias, TypeVar

from xgraph.errors import Error
from xgraph.formats import storage
from xgraph.formats.collector import collector_paused
from xgraph.formats.unreadable import advice_for

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

    from xgraph.formats.text.digests import Digests
    from xgraph.graph import Graph

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview
_SOURCES = str, os.PathLike, bytes, bytearray, memoryview
_Read = TypeVar("_Read")

#: The module that reads each file identifier, which is in bytes 4 to 7.
_READERS = {
    storage.GRAPH_IDENTIFIER: "formats.binary.reader",
    b"TFL3": "formats.tflite",
    **dict.fromkeys([b"ET12", b"XH00", b"XN00", b"XN01", b"VH00", b"VK00"], "formats.executorch"),
}

#: The module that reads each class of model, by the library and the name of that class.
_MODEL_READERS = {
    ("onnx", "ModelProto"): "formats.onnx.importer",
    ("torch.export", "ExportedProgram"): "formats.pytorch.exported",
}

#: The module and function that write each format, as bytes or as an iterable of pieces.
WRITERS = {
    "xgraph": ("formats.binary.writer", "chunks"),
    "text": ("formats.text", "chunks"),
    "digest": ("formats.text", "digest_chunks"),
    "dot": ("formats", "_write_dot"),
    "onnx": ("formats.onnx.export", "to_bytes"),
    "executorch-xnnpack": ("formats.executorch", "write_xnnpack"),
    "executorch-vulkan": ("formats.executorch", "write_vulkan"),
    "torch-jit-xnnpack": ("formats.torch_jit", "write"),
}

#: The format that each suffix names. Some of them are read but not written.
SUFFIXES = {
    ".xg": "xgraph",
    ".xgt": "text",
    ".txt": "text",
    ".xgd": "digest",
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


def load(source: Source | IO[bytes] | ModelProto | ExportedProgram) -> Graph:
    """The graph in a path, bytes, a binary file object, or a string from `Graph.to_text`.

    The content tells the formats apart: .xg, its text form, ONNX, TFLite, ExecuTorch programs,
    and bare delegate payloads. It also takes an `onnx.ModelProto`, and what `torch.export` gives.
    """
    for (library, kind), reader in _MODEL_READERS.items():
        # Whoever has such a model has imported its library.
        if isinstance(source, getattr(sys.modules.get(library), kind, ())):
            return importlib.import_module(f"xgraph.{reader}").read_model(source)
    return _opened(source, _read)


def load_outline(source: Any) -> tuple[Graph, Digests]:
    """As `load`, but it also takes a text that has only digests of its large arrays.

    Placeholders stand for those, so the graph is fit only to be compared.
    """
    from xgraph.formats.text.reader import read_outline

    def read(data: memoryview, path: Path | None) -> tuple[Graph, Digests]:
        return read_outline(data, path) if _TEXT_START.match(data) else (_read(data, path), {})

    return _opened(source, read) if isinstance(source, _SOURCES) else (load(source), {})


def _opened(source: Any, read: Callable[[memoryview, Path | None], _Read]) -> _Read:
    if isinstance(source, str) and re.search("[\r\n]", source):
        source = source.encode(errors="surrogatepass")
    if not isinstance(source, str | os.PathLike):
        return read(*_contents(source))
    path = storage.user_path(source)
    data = storage.read_file(path)
    try:
        return read(data, path)
    except Error as error:
        if type(error) is not Error:  # Callers may tell these apart.
            raise
        raise Error(f"{str(path)!r}: {error}") from None


def _contents(source: Any) -> tuple[memoryview, Path | None]:
    """The bytes of a buffer or a file object, and the path beside which any weights lie."""
    with contextlib.suppress(TypeError):
        return storage.snapshot(source), None
    if isinstance(source, getattr(sys.modules.get("torch.nn"), "Module", ())):
        raise Error("export a PyTorch module first: load(torch.export.export(module, inputs))")
    if not hasattr(source, "read"):
        raise Error(
            "load takes a path, bytes, a binary file object, an onnx.ModelProto or a"
            f" torch.export.ExportedProgram, not {type(source).__name__}"
        )
    if isinstance(source, io.TextIOBase):
        raise Error("load needs a file that is open in binary mode, with 'rb'")
    try:
        data = storage.snapshot(source.read())
    except (OSError, TypeError, ValueError) as error:
        raise Error(f"cannot read this {type(source).__name__}: {error}") from None
    is_on_disk = isinstance(getattr(source, "raw", source), io.FileIO)
    return data, Path(source.name) if is_on_disk and isinstance(source.name, str) else None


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


def save(graph: Graph, path: Path, format: str) -> None:
    if format == "onnx":  # Its weights may need a file of their own.
        importlib.import_module("xgraph.formats.onnx.export").save(graph, path)
    else:
        storage.write_file(path, encode(graph, format))


def _write_dot(graph: Graph) -> bytes:
    return graph.to_dot().encode(errors="backslashreplace")


@collector_paused()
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
