"""Writes dispatches as the program that native/vulkan/records.h describes."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xgraph import _vulkan
from xgraph.compiler.lower.view import Buffer
from xgraph.compiler.program import ProgramWriter, Signature
from xgraph.compiler.records import parse_records, words
from xgraph.errors import Error
from xgraph.ir.dims import Dim
from xgraph.vulkan.dispatch import STATUS, Dispatch, Narrow
from xgraph.vulkan.kernels.transfer import transfer_shader
from xgraph.vulkan.runtime.pipelines import Pipelines

_RECORDS = parse_records(_vulkan.RECORDS)


class Timing(NamedTuple):
    #: The step whose time a profile adds the dispatch's to.
    step: int
    nanoseconds: Dim


def encode(
    signature: Signature,
    levels: Sequence[Sequence[Dispatch]],
    timings: Mapping[Dispatch, Timing],
    places: Mapping[Buffer, Any],
    pipelines: Pipelines,
    rounded_inputs: Mapping[int, Narrow] | None = None,
) -> tuple[bytes, list[Any]]:
    """The program and its constants. Without `rounded_inputs`, it takes no host arrays."""
    used = [[buffer for dispatch in level for buffer in dispatch.buffers] for level in levels]
    writer = ProgramWriter(
        signature,
        [[buffer for buffer in level if buffer is not STATUS.buffer] for level in used],
        _vulkan.BUFFER_ALIGNMENT,
        lambda buffer: (places[buffer], places[buffer].size),
    )
    reporters = list(dict.fromkeys(["", *(d.reporter for level in levels for d in level)]))
    if len(reporters) > _vulkan.MAX_STATUS_WORDS:
        raise Error(f"Vulkan: a graph may use {_vulkan.MAX_STATUS_WORDS - 1} different custom ops")
    buffers = dict(writer.numbers)
    numbers: dict[Dim, int] = {}

    def number(value: Dim) -> int:
        return numbers.setdefault(value, len(numbers))

    def constant(item: Any) -> int:
        return _vulkan.NO_CONSTANT if item is None else writer.constant(item)

    def transfer(narrow: Narrow | None = None) -> int:
        return constant(pipelines[transfer_shader(pipelines.device.info, narrow)])

    roundings = [
        _RECORDS["Rounding"](
            input=position,
            pipeline=transfer(narrow),
            size=narrow.dtype.itemsize,
            **narrow.rounding._asdict() if narrow.rounding else {},
        )
        for position, narrow in (rounded_inputs or {}).items()
    ]
    contents = _RECORDS["Contents"](
        dispatches=sum(map(len, levels)),
        roundings=len(roundings),
        transfer=_vulkan.NO_CONSTANT if rounded_inputs is None else transfer(),
        status_words=len(reporters) * any(STATUS.buffer in level for level in used),
    )
    pieces = [record.data for record in (contents, *roundings)]
    for level in levels:
        for dispatch in level:
            arguments = dispatch.arguments
            record = _RECORDS["Dispatch"](
                pipeline=constant(pipelines[dispatch.shader]),
                texture=constant(dispatch.image and places[dispatch.image]),
                groups=number(dispatch.groups),
                nanoseconds=number(timings[dispatch].nanoseconds),
                barrier=dispatch is level[0],
                step=timings[dispatch].step,
                arguments=len(arguments),
                pointers=sum(isinstance(x, Buffer) << i for i, x in enumerate(arguments)),
            )
            buffers[STATUS.buffer] = _vulkan.STATUS_BUFFER - reporters.index(dispatch.reporter)
            fields = [buffers[x] if isinstance(x, Buffer) else number(x) for x in arguments]
            pieces += [record.data, struct.pack(f"{len(fields)}q", *fields)]
    pieces += [name.encode().ljust(_vulkan.NAME_BYTES, b"\0") for name in reporters[1:]]
    return writer.finish(b"".join(pieces), words(list(numbers))), writer.constants
