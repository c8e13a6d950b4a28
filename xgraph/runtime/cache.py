"""`Cache`: a session's programs and packed weights, in a file."""

from __future__ import annotations

import functools
import json
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import xgraph
from xgraph import _native
from xgraph.custom.op import CustomOp, definition
from xgraph.formats import arrays, storage
from xgraph.formats.checksum import digest
from xgraph.graph import Graph
from xgraph.ir import dim_text, dims
from xgraph.ir.attributes import exact_key, settings
from xgraph.ir.dtypes import UINT8, Array
from xgraph.ir.packed_int4 import PackedInt4
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.parallel import run_jobs
from xgraph.runtime.cache_file import CacheFile
from xgraph.runtime.weights import Derived, Key
from xgraph.value import Value

#: The packages whose code decides what a graph compiles to.
_COMPILER = "cpu", "vulkan", "compiler", "custom", "ops", "ir"
_TRAILER = struct.Struct("<Q16s")
#: A mapped constant of this many bytes leaves the resident size once it is hashed.
_WORTH_RELEASING = 1 << 20
#: Hashing this many bytes takes several times as long as starting a thread.
_WORTH_A_THREAD = 16 << 20


#: A program's code, and its constants.
Stored = tuple[bytes, Sequence[Any]]


class Cache:
    """The file's body holds arrays, an index in JSON, the index's size, and a digest of the graph
    and the build. That is not in the key, so that the file is checked meanwhile.
    """

    def __init__(
        self,
        path: Path,
        graph: Graph,
        target: tuple[Any, ...],
        threads: int,
        restore: Callable[[list[Array]], list[Any]],
        budget: float | None = None,
    ) -> None:
        """`target` is everything but the graph and the build that the contents depend on.

        `restore` turns the stored arrays into what they were before `write` exported them.
        With a `budget` for tuning, a file that was tuned with less, or not at all, counts as empty.
        """
        self._file = CacheFile(path, _spelled(target))
        constants = [value.data for value in graph.values if value.data is not None]
        jobs: list[Callable[[], Any]]
        jobs = [self._file.read, _build, lambda: digest(_structure_chunks(graph))]
        jobs += [functools.partial(_constant_digest, data) for data in constants]
        useful = sum(data.nbytes for data in constants) // _WORTH_A_THREAD
        body, *digests = run_jobs(jobs, min(threads - 1, useful))
        self._source = digest(digests)
        #: For the graph, and then for each of its blocks.
        self.programs: list[list[Stored]] = []
        self._weights: dict[str, Derived] = {}
        #: A `Tuning.record`, if the programs are tuned.
        self.tuning: dict[str, Any] | None = None
        self._budget = budget
        if body is not None and body[-len(self._source) :] == self._source:
            size, _ = _TRAILER.unpack(body[-_TRAILER.size :])
            index = json.loads(bytes(body[: -_TRAILER.size][-size:]))
            if budget is not None and (index["tuning"] is None or index["budget"] < budget):
                return
            self.tuning, self._budget = index["tuning"], index["budget"]
            items = restore(
                [np.ndarray(shape, dtype, body, at) for shape, dtype, at in index["arrays"]]
            )
            self._weights = {name: [items[i] for i in used] for name, used in index["weights"]}
            self.programs = [
                [(bytes(body[start:end]), [items[i] for i in used]) for start, end, used in stored]
                for stored in index["programs"]
            ]

    def recall(self, key: Key) -> Derived | None:
        return self._weights.get(_name(key))

    def write(
        self,
        programs: list[list[Stored]],
        weights: Mapping[Key, Derived],
        export: Callable[[Any], Array],
        tuning: dict[str, Any] | None = None,
    ) -> None:
        self._weights |= {_name(key): derived for key, derived in weights.items()}
        body = _Body(export)
        index = {
            "weights": [[name, body.numbers(items)] for name, items in self._weights.items()],
            "programs": [[body.program(*program) for program in stored] for stored in programs],
            "arrays": body.arrays,
            "tuning": tuning,
            "budget": self._budget,
        }
        text = json.dumps(index).encode()
        trailer = _TRAILER.pack(len(text), self._source)
        self._file.write([*body.chunks, text, trailer], is_tuned=tuning is not None)


class _Body:
    def __init__(self, export: Callable[[Any], Array]) -> None:
        self.chunks: list[bytes | memoryview] = []
        self.arrays: list[tuple[tuple[int, ...], str, int]] = []
        self._export, self._size = export, 0
        self._numbers: dict[int, int] = {}
        self._offsets: dict[bytes, int] = {}

    def numbers(self, items: Sequence[Any]) -> list[int]:
        """The position of each among the arrays. The items must outlive this object."""
        for item in items:
            if id(item) not in self._numbers:
                array, self._numbers[id(item)] = self._export(item), len(self.arrays)
                offset = self.place(np.ravel(array).view(UINT8).data)
                self.arrays.append((array.shape, array.dtype.name, offset))
        return [self._numbers[id(item)] for item in items]

    def program(self, code: bytes, constants: Sequence[Any]) -> tuple[int, int, list[int]]:
        start = self.place(memoryview(code))
        return start, start + len(code), self.numbers(constants)

    def place(self, data: memoryview) -> int:
        """The offset of these bytes, which are stored once."""
        if (key := digest([data])) not in self._offsets:
            padding = bytes(-self._size % storage.ALIGNMENT)
            self._offsets[key] = self._size + len(padding)
            self.chunks += [padding, data]
            self._size += len(padding) + len(data)
        return self._offsets[key]


def _name(key: Key) -> str:
    return digest([_spelled(key)]).hex()


def _spelled(item: Any) -> bytes:
    """Equal in every process for equal items, and only for those."""
    if isinstance(item, tuple):
        return b"(%b)" % b",".join(map(_spelled, item))
    if isinstance(item, Quant) and item is not DYNAMIC:
        numbers = [(a.dtype.name, a.shape, _constant_digest(a)) for a in item.stored_parameters]
        item = numbers, item.axis, item.block
    return repr(item).encode()


def _structure_chunks(graph: Graph) -> Iterator[bytes]:
    """Everything in the graph but its ports' names and its constants' data."""
    positions = {value: position for position, value in enumerate(graph.values)}
    custom_ops: dict[CustomOp, int] = {}
    for value in graph.values:
        operands = [positions[operand] for operand in value.inputs]
        attributes = [_exact(kind, setting) for _, kind, setting in settings(value)]
        shape = _exact("Shape", value.dims)
        yield repr((value.op.name, operands, attributes, value.dtype.type, shape)).encode()
        yield _spelled(value.quant)
        if custom := definition(value.op):
            yield b"%d" % custom_ops.setdefault(custom, len(custom_ops))
            yield from _custom_chunks(custom, value)
    yield repr([positions[port.value] for port in graph.outputs]).encode()


def _custom_chunks(custom: CustomOp, node: Value) -> Iterator[bytes]:
    """What programs hold of a custom op. They hold nothing of its C function."""
    outputs, items, integers, _, flops = custom.launch(node.inputs, node.attrs)
    sizes = (items, flops, *integers), *(shape for shape, _ in outputs)
    yield repr([[_exact("Shape", x) for x in sizes], [x.name for _, x in outputs]]).encode()
    yield digest([custom.vulkan.spirv if custom.vulkan else b""])


def _exact(kind: str, setting: Any) -> object:
    """A dimension that is named "n + 1" would print as that sum does."""
    if kind == "Shape" and not dims.is_static(setting):
        return tuple(map(dim_text.expression, setting))
    return exact_key(kind, setting)


def _constant_digest(data: Array) -> bytes:
    """Follows the array's own layout, which saves a copy."""
    in_memory_order = sorted(range(data.ndim), key=lambda axis: -data.strides[axis])
    ordered = data if isinstance(data, PackedInt4) else data.transpose(in_memory_order)
    contents = digest(arrays.stored_chunks(ordered))
    if data.nbytes >= _WORTH_RELEASING:
        storage.release_pages(data)
    return contents + repr(data.strides).encode()


@functools.cache
def _build() -> bytes:
    """Tells apart any two versions of the code, released or not."""
    versions = _native.BUILD, xgraph.__version__, np.__version__
    return digest(_code_chunks()) + repr(versions).encode()


def _code_chunks() -> Iterator[bytes]:
    for package in _COMPILER:
        for folder, _, names in sorted(os.walk(Path(xgraph.__file__).parent / package)):
            for name in sorted(name for name in names if name.endswith((".py", ".spv"))):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    yield file.read()
