"""ExecuTorch: reads .pte programs, and reads and writes XNNPACK and Vulkan delegate payloads."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from xgraph.builder import Builder
from xgraph.compiler.rewrite.simplify import simplify
from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.formats.executorch import header, program, vulkan_reader, xnnpack_reader
from xgraph.formats.executorch.container import Container
from xgraph.formats.executorch.header import Header
from xgraph.formats.executorch.vulkan_emitter import vulkan_payload
from xgraph.formats.executorch.vulkan_writer import write_vulkan
from xgraph.formats.executorch.xnnpack_values import IS_INPUT, IS_OUTPUT, Payload
from xgraph.formats.executorch.xnnpack_writer import write_xnnpack
from xgraph.formats.foreign import Refusals
from xgraph.formats.narrow_floats import widened
from xgraph.formats.storage import read_file, user_path
from xgraph.graph import Graph

__all__ = ["Header", "load", "read", "vulkan_payload", "write_vulkan", "write_xnnpack"]


def load(
    path: str | os.PathLike[str],
    *,
    method: str | None = None,
    data_files: Iterable[str | os.PathLike[str]] = (),
) -> Graph:
    """`xg.load` for a .pte file, with a choice of its method and of its .ptd files."""
    files = [data_files] if isinstance(data_files, str | os.PathLike) else data_files
    return read(read_file(file := user_path(path)), file, method, list(map(user_path, files)))


def read(
    data: memoryview,
    path: Path | None = None,
    method: str | None = None,
    data_files: Sequence[Path] = (),
) -> Graph:
    """The graph of a program or of a bare payload."""
    identifier = fb.identifier(data)
    if identifier == b"ET12":
        return simplify(program.read(Container(data, path, data_files), method))
    builder, refusals = Builder(), Refusals()
    (_vulkan if identifier in (header.VULKAN, b"VK00") else _xnnpack)(data, builder, refusals)
    refusals.check("cannot import this ExecuTorch payload")
    return simplify(builder.build())


def _no_container(key: str) -> memoryview:
    raise Error("its constants are named data of the .pte file that held this payload; load that")


def _xnnpack(data: memoryview, builder: Builder, refusals: Refusals) -> None:
    payload = Payload(data, _no_container)
    inputs = {
        tensor.external_id: builder.input(
            f"input{position}",
            tensor.dims,
            payload.dtype(tensor.id_out),
            quant=payload.quant(tensor.id_out),
            external_id=tensor.external_id,
        )
        for position, tensor in enumerate(payload.externals(IS_INPUT))
    }
    outputs = xnnpack_reader.run(payload, inputs, refusals)
    for position, tensor in enumerate(payload.externals(IS_OUTPUT)):
        id = tensor.external_id
        builder.output(f"output{position}", outputs[id], external_id=None if id in inputs else id)


def _vulkan(data: memoryview, builder: Builder, refusals: Refusals) -> None:
    payload = vulkan_reader.Payload(data, _no_container, refusals)
    payload.run(
        [
            builder.input(f"input{position}", payload.tensor(id).dims, payload.staging_dtype(id))
            for position, id in enumerate(payload.graph.input_ids)
        ]
    )
    for position, id in enumerate(payload.graph.output_ids):
        result, dtype = payload.read_tensor(id), payload.staging_dtype(id)
        result = result if result.dtype == dtype else widened(result).astype(dtype)
        builder.output(f"output{position}", result)
