"""`Cache`: a session's packed weights and first plan, in a file."""

from __future__ import annotations

import functools
import json
import mmap
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import xgraph
from xgraph import _cpu
from xgraph.cache_file import CacheFile, digest
from xgraph.cpu.weights import memory_of
from xgraph.formats import arrays, storage
from xgraph.formats.attributes import exact_key, settings
from xgraph.graph import Graph
from xgraph.ir.dtypes import UINT8, Array
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.lower.view import View

#: The packages whose code decides what a graph compiles to.
_COMPILER = "cpu", "lower", "ops", "ir"
_INDEX_SIZE_BYTES = 8
#: A mapped constant of this many bytes leaves the resident size once it is hashed.
_WORTH_RELEASING = 1 << 20


class Cache:
    """The file's body holds arrays, then an index of the entries in JSON, then the index's size.

    An entry is made of tuples, dicts, numbers, strings, bytes, dtypes, arrays and constant views.
    Lists and named tuples come back as plain tuples.
    """

    def __init__(self, path: Path, graph: Graph, target: tuple[Any, ...]) -> None:
        """`target` is everything but the graph and the build that the entries depend on."""
        self.file = CacheFile(path, _build() + _spelled(target) + digest(_graph_chunks(graph)))
        self._index: dict[str, Any] = {}
        body = self.file.read()
        #: Whether the file needs no writing.
        self.is_filled = body is not None
        if body is not None:
            size = int.from_bytes(body[-_INDEX_SIZE_BYTES:], "little")
            self._index = json.loads(bytes(body[:-_INDEX_SIZE_BYTES][-size:]))
            self._body = np.frombuffer(body, UINT8)

    def get(self, key: tuple[Any, ...]) -> Any:
        """The entry, or None."""
        return self._decode(self._index.get(_name(key)))

    def fill(self, entries: Mapping[tuple[Any, ...], Any]) -> None:
        encoder = _Encoder()
        index = json.dumps({_name(key): encoder.encode(item) for key, item in entries.items()})
        size = len(index).to_bytes(_INDEX_SIZE_BYTES, "little")
        self.file.write([*encoder.chunks, index.encode(), size])
        self.is_filled = True

    def _decode(self, item: Any) -> Any:
        match item:
            case list():
                return tuple(map(self._decode, item))
            case {"array": [shape, dtype, offset, strides]}:
                return np.ndarray(shape, dtype, self._body, offset, strides)
            case {"view": fields}:
                data, *rest = self._decode(fields)
                return View(View.constant(data).buffer, *rest)
            case {"bytes": array}:
                return self._decode(array).tobytes()
            case {"dtype": name}:
                return np.dtype(name)
            case {"dict": pairs}:
                return dict(self._decode(pairs))
        return item


class _Encoder:
    def __init__(self) -> None:
        self.chunks: list[bytes | memoryview] = []
        self._size = 0
        #: By id. Holding the array keeps any other from getting that id.
        self._placed: dict[int, tuple[Array, int]] = {}

    def encode(self, item: Any) -> Any:
        match item:
            case View():
                return {"view": self.encode((item.buffer.data, *item[1:]))}
            case tuple() | list():
                return list(map(self.encode, item))
            case np.ndarray():
                return {"array": [item.shape, item.dtype.name, self._place(item), item.strides]}
            case np.generic():
                return item.item()
            case bytes():
                return {"bytes": self.encode(np.frombuffer(item, UINT8))}
            case np.dtype():
                return {"dtype": item.name}
            case dict():
                return {"dict": self.encode(list(item.items()))}
        return item

    def _place(self, array: Array) -> int:
        """The offset of the array's first element. Each is stored once, and keeps its layout."""
        if id(array) not in self._placed:
            memory, start = memory_of(array)
            padding = bytes(-self._size % storage.ALIGNMENT)
            self._placed[id(array)] = array, self._size + len(padding) + start
            self.chunks += [padding, memory.data]
            self._size += len(padding) + memory.size
        return self._placed[id(array)][1]


def _name(key: tuple[Any, ...]) -> str:
    return digest([_spelled(key)]).hex()


def _spelled(item: Any) -> bytes:
    """Equal in every process for equal items, and only for those."""
    if isinstance(item, tuple):
        return b"(%b)" % b",".join(map(_spelled, item))
    if isinstance(item, Quant) and item is not DYNAMIC:
        numbers = digest([item.scale.tobytes(), item.zero_point.tobytes()])
        item = numbers, item.scale.shape, item.axis, item.block
    return repr(item).encode()


def _graph_chunks(graph: Graph) -> Iterator[bytes | memoryview]:
    """Everything in the graph but its ports' names. Unlike a graph file, it copies no constant."""
    positions = {value: position for position, value in enumerate(graph.values)}
    for value in graph.values:
        operands = [positions[operand] for operand in value.inputs]
        attributes = [exact_key(kind, setting) for _, kind, setting in settings(value)]
        shape = exact_key("Shape", value.shape)
        yield repr((value.op.name, operands, attributes, value.dtype.type, shape)).encode()
        yield _spelled(value.quant)
        if (data := value.data) is not None:
            yield repr(data.strides).encode()
            in_memory_order = sorted(range(data.ndim), key=lambda axis: -data.strides[axis])
            yield from arrays.stored_chunks(data.transpose(in_memory_order))
            if data.nbytes >= _WORTH_RELEASING:
                storage.release_pages(data)
    yield repr([positions[port.value] for port in graph.outputs]).encode()


@functools.cache
def _build() -> bytes:
    """Tells apart any two versions of the code, released or not."""
    return digest(_code_chunks()) + f"{xgraph.__version__} {np.__version__}".encode()


def _code_chunks() -> Iterator[bytes | memoryview]:
    with open(_cpu.__file__, "rb") as file:
        yield memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    for package in _COMPILER:
        folder = os.path.join(os.path.dirname(xgraph.__file__), package)
        for name in sorted(name for name in os.listdir(folder) if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                yield file.read()
