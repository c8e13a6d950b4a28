"""Writes the file that native/library/records.h describes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from xgraph import _native
from xgraph.compiler.records import RECORDS, Text, numbered
from xgraph.formats.checksum import digest
from xgraph.graph import Graph, NamedValue
from xgraph.ir import dims
from xgraph.runtime.backend import Ranges
from xgraph.runtime.programs import ProgramBackend

_DTYPES, _KINDS = numbered(f"unknown {_native.DTYPES}"), numbered(_native.CONSTANT_KINDS)
_CHECKSUM = struct.Struct("<Q")


class Constant(NamedTuple):
    kind: str
    data: bytes | memoryview = b""
    #: The other fields of its StoredConstant.
    fields: Mapping[str, int] = {}


class Contents(NamedTuple):
    """What a file holds for its device."""

    #: Fields of the FileHeader.
    header: Mapping[str, int]
    #: Takes a constant of a program.
    export: Callable[[Any], Constant]
    #: Constants that no program names.
    others: Sequence[Constant] = ()
    #: The GPU's name, and the other fields of its GpuNeeds.
    gpu: tuple[str, Mapping[str, int]] | None = None


def chunks(
    graph: Graph, ranges: Ranges, layout: bytes, backend: ProgramBackend, contents: Contents
) -> Iterator[bytes | memoryview]:
    """`layout` is that of the graph's state, or empty."""
    sets, text, constants = backend.stored(), Text(), _Constants(contents.export)
    programs = [(number, *program) for number, own in enumerate(sets) for program in own]
    uses = [constants.number_of(item) for *_, items in programs for item in items]
    for constant in contents.others:
        constants.add(constant)
    before = [
        RECORDS["Range"](name=text.add(name), least=ranges[name][0], greatest=ranges[name][1]).data
        for name in graph.dynamic_dims
    ]
    before += [_port(graph, port, text) for port in (*graph.inputs, *graph.outputs, *graph.states)]
    before += [
        RECORDS["StoredProgram"](set=number, code=len(code), uses=len(items)).data
        for number, code, items in programs
    ]
    after = [struct.pack(f"{len(uses)}q", *uses)]
    if contents.gpu:
        after.append(RECORDS["GpuNeeds"](name=text.add(contents.gpu[0]), **contents.gpu[1]).data)
    code = b"".join(code for _, code, _ in programs)
    after += [layout, code, text.data]
    index = RECORDS["FileHeader"].layout.size + sum(map(len, before + after))
    index += len(constants.stored) * RECORDS["StoredConstant"].layout.size
    records, data, end = constants.laid_out(index)
    header = RECORDS["FileHeader"](
        magic=int.from_bytes(_native.FILE_MAGIC, "little", signed=True),
        size=end + _CHECKSUM.size,
        build=_native.BUILD,
        index=index,
        is_for_gpu=contents.gpu is not None,
        is_flow=backend.flow is not None,
        ranges=len(graph.dynamic_dims),
        inputs=len(graph.inputs),
        outputs=len(graph.outputs),
        states=len(graph.states),
        sets=len(sets),
        programs=len(programs),
        constants=len(records),
        uses=len(uses),
        layout=len(layout),
        code=len(code),
        text=len(text.data),
        **contents.header,
    )
    return with_checksum([header.data, *before, *records, *after, *data])


def with_checksum(parts: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """The parts, and then their checksum."""
    total, number, room = 0, 0, _native.CHECKED_PIECE
    piece = xxhash.xxh64(seed=number)
    for part in parts:
        yield part
        rest = memoryview(part)
        while len(rest) > room:
            piece.update(rest[:room])
            total, number = total + piece.intdigest(), number + 1
            rest, room, piece = rest[room:], _native.CHECKED_PIECE, xxhash.xxh64(seed=number)
        piece.update(rest)
        room -= len(rest)
    yield _CHECKSUM.pack((total + piece.intdigest()) % (1 << 64))


class _Constants:
    """Each is stored once, however many programs have a copy."""

    def __init__(self, export: Callable[[Any], Constant]) -> None:
        self.stored: list[Constant] = []
        self._export = export
        self._by_identity: dict[int, int] = {}
        self._by_contents: dict[object, int] = {}

    def number_of(self, item: Any) -> int:
        if id(item) not in self._by_identity:
            self._by_identity[id(item)] = self.add(self._export(item))
        return self._by_identity[id(item)]

    def add(self, constant: Constant) -> int:
        key = constant.kind, digest([constant.data]), *constant.fields.items()
        # Runs write to textures, so two that are alike are still two.
        if key not in self._by_contents or constant.kind == "texture":
            self._by_contents[key] = len(self.stored)
            self.stored.append(constant)
        return self._by_contents[key]

    def laid_out(self, end: int) -> tuple[list[bytes], list[bytes | memoryview], int]:
        """Their records, the bytes that follow offset `end`, and where those end."""
        records: list[bytes] = []
        data: list[bytes | memoryview] = []
        for kind, own, fields in [*self.stored, Constant("bytes")]:
            data += [bytes(padding := -end % _native.CONSTANT_ALIGNMENT), own]
            place = {"offset": end + padding, "size": len(own)}
            records.append(RECORDS["StoredConstant"](kind=_KINDS[kind], **place, **fields).data)
            end += padding + len(own)
        return records[:-1], data, end


def _port(graph: Graph, port: NamedValue, text: Text) -> bytes:
    fields: dict[str, float] = {"name": text.add(port.name), "rank": port.value.ndim}
    for axis, dim in enumerate(port.value.dims):
        if isinstance(dim, int):
            fields |= {f"dim{axis}": dim, f"name{axis}": _native.NO_NAME}
        else:
            is_known = graph.found_sizes.keys().isdisjoint(dims.names_in(dim))
            fields |= {f"dim{axis}": -1, f"name{axis}": text.add(str(dim) if is_known else "?")}
    if (quant := port.quant) and quant.per_tensor:
        fields |= {"scale": quant.scale.item(), "zero_point": quant.zero_point.item()}
    return RECORDS["PortInfo"](dtype=_DTYPES[port.dtype.name], **fields).data
