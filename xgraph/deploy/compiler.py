"""`compile`: writes all that a session would run for some ranges of sizes."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any, cast

from xgraph.custom.op import definition
from xgraph.deploy import file
from xgraph.errors import Error
from xgraph.formats import storage
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.node import MAX_ELEMENTS
from xgraph.ops.method import integer
from xgraph.runtime.backend import Backend, Options, Ranges
from xgraph.runtime.programs import ProgramBackend
from xgraph.runtime.session import Session, checked_ranges

#: Unless told otherwise, a program serves at least these sizes of those that a run finds.
_MOST_FOUND = 1 << 16


def compile(
    graph: Graph,
    path: str | os.PathLike[str],
    *,
    sizes: Mapping[str, int | tuple[int, int]] | None = None,
    most_found: int | None = None,
    device: str = "cpu",
    **options: Any,
) -> None:
    """Writes a program that the C library runs, as a session with these options would.

    `sizes` gives a size, or a (least, greatest) pair, for every dynamic dimension. `most_found`
    bounds the sizes that a run finds, such as a mask's count or a loop's steps. By default it is
    the elements of the graph's largest value, or 65,536 if that is more. The other options are
    those of `Session`: `threads`, `precision`, `isa`, `optimize`, `force` and `tune`.
    """
    if not isinstance(graph, Graph):
        raise Error(f"compile takes a Graph, from build() or load(), not {graph!r:.60}")
    if device == "reference":
        raise Error("the reference runs in NumPy; compile for device 'cpu' or 'vulkan'")
    if unknown := options.keys() - {"threads", "precision", "isa", "optimize", "force", "tune"}:
        raise Error(f"compile has no option {min(unknown)!r:.60}")
    target = storage.user_path(path)
    if device == "cpu":
        _refuse_custom_ops(graph)
    ranges = _all_ranges(graph, {} if sizes is None else sizes, most_found)
    with _CompilingSession(graph, device=device, sizes=ranges, **options) as session:
        backend = cast(ProgramBackend, session.backend)
        if device == "cpu":
            from xgraph.deploy.cpu import contents_of
        else:
            from xgraph.deploy.vulkan import contents_of  # type: ignore[assignment]
        layout = session._layout.code if session._layout else b""
        contents = contents_of(backend)  # type: ignore[arg-type]
        storage.write_file(target, file.chunks(graph, ranges, layout, backend, contents))


class _CompilingSession(Session):
    def _open(self, device: str, options: Options, isa: str | None) -> Backend:
        backend = super()._open(device, options, isa)
        if device != "cpu":
            from xgraph.deploy.vulkan import keep_driver_data

            keep_driver_data(backend)  # type: ignore[arg-type]
        return backend


def _refuse_custom_ops(graph: Graph) -> None:
    for node in graph.nodes:
        if custom := definition(node.op):
            raise Error(
                f"{custom.name} cannot be compiled for the CPU: its kernel is a"
                " function in this process, which a file cannot hold. Build the op from others, or"
                " compile it for Vulkan with a shader"
            )


def _all_ranges(graph: Graph, sizes: Any, most_found: Any) -> Ranges:
    ranges = checked_ranges(graph, sizes)
    if missing := [name for name in graph.dynamic_dims if name not in sizes]:
        raise Error(
            f"a program needs a range for each dynamic size, and {', '.join(map(repr, missing))}"
            f" got none; give one as in sizes={{{missing[0]!r}: (1, 8)}} or --dim {missing[0]}=1..8"
        )
    if most_found is not None:
        most = integer(most_found, "most_found")
        if not 0 <= most <= MAX_ELEMENTS:
            raise Error(f"most_found must be from 0 to 2^40, not {most}")
    else:
        most = max(_MOST_FOUND, _most_elements(graph, ranges)) if graph.found_sizes else 0
    return {**ranges, **{name: (0, most) for name in graph.found_sizes if name not in ranges}}


def _most_elements(graph: Graph, ranges: Ranges) -> int:
    size_of, most = dims.evaluator({name: high for name, (_, high) in ranges.items()}), 0
    for value in graph.values:
        if value.data is None and not graph.is_open(value):
            try:
                most = max(most, math.prod(map(size_of, value.dims)))
            except Error:  # The graph need not take the greatest sizes.
                continue
    return min(most, MAX_ELEMENTS)
