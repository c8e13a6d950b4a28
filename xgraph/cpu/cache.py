"""`Cache`: a session's packed weights and first plan, in a file."""

from __future__ import annotations

import contextlib
import functools
import marshal
import mmap
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import xgraph
from xgraph import _cpu
from xgraph.compiler.lower.view import View
from xgraph.cpu.weights import memory_of
from xgraph.formats import arrays, storage
from xgraph.formats.attributes import exact_key, settings
from xgraph.graph import Graph
from xgraph.ir import dim_text, dims
from xgraph.ir.dtypes import UINT8, Array
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.runtime.cache_file import CacheFile, digest

#: The packages whose code decides what a graph compiles to.
_COMPILER = "cpu", "compiler", "ops", "ir"
_TRAILER = struct.Struct("<Q16s")
#: The last whose output does not depend on which objects are shared.
_MARSHAL_VERSION = 2
#: A mapped constant of this many bytes leaves the resident size once it is hashed.
_WORTH_RELEASING = 1 << 20
#: Hashing this many bytes takes several times as long as starting a thread.
_WORTH_A_THREAD = 16 << 20


class Cache:
    """The file's body holds arrays, an index of the entries, the index's size, and a digest of
    the graph and the build. That is not in the key, so that the file is checked meanwhile.

    An entry is made of tuples, dicts, numbers, strings, bytes, dtypes, arrays and constant views.
    Lists and named tuples come back as plain tuples.
    """

    def __init__(self, path: Path, graph: Graph, target: tuple[Any, ...], threads: int) -> None:
        """`target` is everything but the graph and the build that the entries depend on."""
        self.file = CacheFile(path, _spelled(target))
        constants = [value.data for value in graph.values if value.data is not None]
        jobs: list[Callable[[], Any]]
        jobs = [self.file.read, _build, lambda: digest(_structure_chunks(graph))]
        jobs += [functools.partial(_constant_digest, data) for data in constants]
        useful = sum(data.nbytes for data in constants) // _WORTH_A_THREAD
        body, *digests = _results(jobs, min(threads - 1, useful))
        self._source = digest(digests)
        #: Whether the file needs no writing.
        self.is_filled = body is not None and body[-len(self._source) :] == self._source
        self._index: dict[bytes, Any] = {}
        if self.is_filled:
            size, _ = _TRAILER.unpack(body[-_TRAILER.size :])
            self._index = marshal.loads(body[: -_TRAILER.size][-size:])
            self._body = np.frombuffer(body, UINT8)

    def get(self, key: tuple[Any, ...]) -> Any:
        """The entry, or None."""
        return self._decode(self._index.get(_name(key)))

    def fill(self, entries: Mapping[tuple[Any, ...], Any]) -> None:
        encoder = _Encoder()
        encoded = {_name(key): encoder.encode(item) for key, item in entries.items()}
        index = marshal.dumps(encoded, _MARSHAL_VERSION)
        self.file.write([*encoder.chunks, index, _TRAILER.pack(len(index), self._source)])
        self.is_filled = True

    def _decode(self, item: Any) -> Any:
        match item:
            case tuple():
                return tuple(map(self._decode, item))
            case ["array", shape, dtype, offset, strides]:
                return np.ndarray(shape, dtype, self._body, offset, strides)
            case ["view", fields]:
                data, *rest = self._decode(fields)
                return View(View.constant(data).buffer, *rest)
            case ["dtype", name]:
                return np.dtype(name)
            case ["dict", pairs]:
                return dict(self._decode(pairs))
        return item


def _results(jobs: list[Callable[[], Any]], helpers: int) -> list[Any]:
    """Shares the jobs with that many new threads. Hashing releases the GIL."""
    waiting, done = enumerate(jobs), {}

    def work() -> None:
        with contextlib.suppress(Exception):  # The job is tried again below, where it may raise.
            for number, job in waiting:
                done[number] = job()

    threads = []
    with contextlib.suppress(RuntimeError):  # The process may have no more threads.
        for _ in range(helpers):
            (thread := threading.Thread(target=work, daemon=True)).start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    return [done[number] if number in done else job() for number, job in enumerate(jobs)]


class _Encoder:
    def __init__(self) -> None:
        self.chunks: list[bytes | memoryview] = []
        self._size = 0
        #: By id. Holding the array keeps any other from getting that id.
        self._placed: dict[int, tuple[Array, int]] = {}

    def encode(self, item: Any) -> Any:
        """What `marshal` cannot hold becomes a list that starts with its kind."""
        match item:
            case View():
                return ["view", self.encode((item.buffer.data, *item[1:]))]
            case tuple() | list():
                return tuple(map(self.encode, item))
            case np.ndarray():
                return ["array", item.shape, item.dtype.name, self._place(item), item.strides]
            case np.generic():
                return item.item()
            case np.dtype():
                return ["dtype", item.name]
            case dict():
                return ["dict", self.encode(list(item.items()))]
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


def _name(key: tuple[Any, ...]) -> bytes:
    return digest([_spelled(key)])


def _spelled(item: Any) -> bytes:
    """Equal in every process for equal items, and only for those."""
    if isinstance(item, tuple):
        return b"(%b)" % b",".join(map(_spelled, item))
    if isinstance(item, Quant) and item is not DYNAMIC:
        numbers = digest([item.scale.tobytes(), item.zero_point.tobytes()])
        item = numbers, item.scale.shape, item.axis, item.block
    return repr(item).encode()


def _structure_chunks(graph: Graph) -> Iterator[bytes]:
    """Everything in the graph but its ports' names and its constants' data."""
    positions = {value: position for position, value in enumerate(graph.values)}
    for value in graph.values:
        operands = [positions[operand] for operand in value.inputs]
        attributes = [_exact(kind, setting) for _, kind, setting in settings(value)]
        shape = _exact("Shape", value.dims)
        yield repr((value.op.name, operands, attributes, value.dtype.type, shape)).encode()
        yield _spelled(value.quant)
    yield repr([positions[port.value] for port in graph.outputs]).encode()


def _exact(kind: str, setting: Any) -> object:
    """A dimension that is named "n + 1" would print as that sum does."""
    if kind == "Shape" and not dims.is_static(setting):
        return tuple(map(dim_text.expression, setting))
    return exact_key(kind, setting)


def _constant_digest(data: Array) -> bytes:
    """Follows the array's own layout, which saves a copy."""
    in_memory_order = sorted(range(data.ndim), key=lambda axis: -data.strides[axis])
    contents = digest(arrays.stored_chunks(data.transpose(in_memory_order)))
    if data.nbytes >= _WORTH_RELEASING:
        storage.release_pages(data)
    return contents + repr(data.strides).encode()


@functools.cache
def _build() -> bytes:
    """Tells apart any two versions of the code, released or not."""
    return digest(_code_chunks()) + f"{xgraph.__version__} {np.__version__}".encode()


def _code_chunks() -> Iterator[bytes | memoryview]:
    with open(_cpu.__file__, "rb") as file:
        yield memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    for package in _COMPILER:
        for path in sorted((Path(xgraph.__file__).parent / package).rglob("*.py")):
            yield path.read_bytes()
