"""Puts the weights into the model, or into a file beside it."""

from __future__ import annotations

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path

import onnx
import xxhash

from xgraph.errors import Error
from xgraph.formats import storage
from xgraph.formats.onnx.export.writer import Writer, raw_data
from xgraph.graph import Graph
from xgraph.ir.dtypes import INT4, Array

#: Protobuf holds no larger message.
_LARGEST_MODEL = (1 << 31) - 1
#: Weights of more bytes are saved beside the model. Protobuf would hold them three times over.
_MOST_INLINE = 1 << 30
#: Runtimes read shapes and axes only from the model itself.
_SMALL_TENSOR = 1024
#: So that a runtime can map each tensor.
_ALIGNMENT = 4096
#: More than the bytes that a tensor's data adds around itself.
_FRAMING = 16


def _size_of(array: Array) -> int:
    return (array.size + 1) // 2 if array.dtype == INT4 else array.nbytes


def to_bytes(graph: Graph) -> bytes:
    return _in_one_piece(Writer(graph))


def _in_one_piece(writer: Writer) -> bytes:
    size = writer.model.ByteSize() + sum(_size_of(array) + _FRAMING for array in writer.arrays)
    if size > _LARGEST_MODEL:
        raise Error(
            f"the model takes {size:,} bytes, but one ONNX file holds only 2 GB;"
            " use graph.save(), which puts the weights in a file beside it"
        )
    for tensor, array in zip(writer.model.graph.initializer, writer.arrays, strict=True):
        tensor.raw_data = bytes(raw_data(array))
    return writer.model.SerializeToString()


def save(graph: Graph, path: Path) -> None:
    """A file of weights is named by its contents, so it never replaces the old model's."""
    writer, stale = Writer(graph), _data_files(path)
    if sum(map(_size_of, writer.arrays)) <= _MOST_INLINE:
        storage.write_file(path, [_in_one_piece(writer)])
    else:
        stale.discard(_save_apart(writer, path))
    for file in stale:
        with contextlib.suppress(OSError):
            file.unlink()


def _save_apart(writer: Writer, path: Path) -> Path:
    """Returns the path of the weights."""
    digest = xxhash.xxh3_64()
    for chunk in _external_data(writer, ""):
        digest.update(chunk)
    data = path.with_name(f"{path.name}.{digest.hexdigest()}.data")
    is_new = not data.exists()
    storage.write_file(data, _external_data(writer, data.name))
    try:
        storage.write_file(path, [writer.model.SerializeToString()])
    except Error:
        if is_new:
            data.unlink(missing_ok=True)
        raise
    return data


def _external_data(writer: Writer, location: str) -> Iterator[bytes | memoryview]:
    """The file's contents. Meanwhile each tensor of the model learns where its data is."""
    offset = 0
    for tensor, array in zip(writer.model.graph.initializer, writer.arrays, strict=True):
        data = raw_data(array)
        if len(data) < _SMALL_TENSOR:
            tensor.raw_data = bytes(data)
            continue
        tensor.data_location = onnx.TensorProto.EXTERNAL
        del tensor.external_data[:]
        for key, value in ("location", location), ("offset", offset), ("length", len(data)):
            tensor.external_data.add(key=key, value=str(value))
        padding = bytes(-len(data) % _ALIGNMENT)
        yield from (data, padding)
        offset += len(data) + len(padding)


def _data_files(path: Path) -> set[Path]:
    """The weights that an earlier save wrote for the model that is at this path now."""
    with contextlib.suppress(OSError, ValueError):
        files = list(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 16}.data"))
        model = path.read_bytes() if files and path.is_file() else b""
        return {file for file in files if file.name.encode() in model}
    return set()
