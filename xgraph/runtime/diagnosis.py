"""Explains a failed run in terms of the user's own graph, which rewrites have not changed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from xgraph import reference
from xgraph.errors import Error, OpError
from xgraph.formats.text.labels import labels, printable
from xgraph.graph import Graph, in_order
from xgraph.ir import dims
from xgraph.ir.node import Ints, op_error
from xgraph.names import by_value
from xgraph.ops.indexing import TAKE, TAKE_ALONG_AXIS, check_range
from xgraph.ops.scatter import SCATTER
from xgraph.ops.size_checks import explained
from xgraph.reference.control import Interpreter
from xgraph.value import Value


def node_error(
    graph: Graph, node: Value | None, context: str, cause: Error, sizes: Mapping[str, int]
) -> Error:
    """`cause`, said of this node. `context` is a phrase such as " with 'n' = 3"."""
    if node is None:
        return Error(f"a node{context}: {cause}")
    free = {name: dims.named(name) for name in (*graph.dynamic_dims, *graph.found_sizes)}
    size_of = dims.evaluator({**free, **sizes})
    cause = explained(node, cause, size_of)
    label, text = labels(graph)[node], str(cause)
    if node.origin.operator and isinstance(cause, OpError):
        text = _Source(graph, node, size_of).said(cause.cause)
    place = f"; the node was made at {printable(label.place)}" * bool(label.place)
    return Error(f"node {label.brief}{context}: {text}{place}")


class _Source:
    """The imported node that a node is a part of."""

    def __init__(self, graph: Graph, node: Value, size_of: Callable[[dims.Dim], dims.Dim]) -> None:
        self._node, self._names, self._size_of = node, by_value(graph.named), size_of

        def is_part(value: Value) -> bool:
            return value.origin == node.origin

        used = in_order([], [node], lambda value: value.inputs if is_part(value) else ())
        self._operands = [value for value in used if not is_part(value)]

    def said(self, cause: str) -> str:
        """The operator, its operands and the cause, with shapes and axes in the model's layout."""
        layouts = (self._layout(x) for x in (self._node, *self._operands))
        axes = next((axes for axes in layouts if len(axes) == self._node.ndim), ())

        def shape(match: re.Match[str]) -> str:
            sizes = match[1].split(", ")
            moved = [sizes[axis] for axis in axes] if len(sizes) == len(axes) else sizes
            return f"({', '.join(moved)})"

        def axis(match: re.Match[str]) -> str:
            return f"axis {axes.index(int(match[1]))}" if int(match[1]) in axes else match[0]

        cause = re.sub(r"axis (\d+)", axis, re.sub(r"(?<=shape )\(([-\d, ]+)\)", shape, cause))
        operands = ", ".join(map(self._signature, self._operands))
        return f"{printable(self._node.origin.operator[:200])}({operands}): {cause}"

    def _layout(self, value: Value) -> Ints:
        """The transpose that takes a value to the model's layout, if there is one."""
        views = (name.view for name in self._names.get(value, ()))
        return next((view[0][1] for view in views if [*dict(view)] == ["transpose"]), ())  # type: ignore[misc]

    def _signature(self, value: Value) -> str:
        names = self._names.get(value, ())
        seen = min(names, key=lambda name: len(name.view)).meaning() if names else value
        return _sized(seen, self._size_of).signature


def explain_run(
    graph: Graph, error: BaseException, read_sources: Callable[[], Sequence[Any]]
) -> None:
    """Finds an index or a size that was out of range again in NumPy, and raises at its node.

    Devices check these in kernels that many nodes share, so they cannot tell.
    """
    if not isinstance(error, Error) or "out of range" not in str(error):
        return
    run = Interpreter(graph, [np.asarray(x) for x in read_sources()], reference.evaluate)
    try:
        with contextlib.suppress(MemoryError):
            _find_fault(graph, run)
    except Error as fault:
        raise node_error(graph, run.current, "", fault, run.sizes) from None


def _find_fault(graph: Graph, run: Interpreter) -> None:
    """Where there are no branches, it computes only what the indices need."""
    if graph.has_control or any(node.op.name == "roi_align" for node in graph.nodes):
        run.contents(graph.results)
        return
    for node in graph.nodes:
        if node.op in (TAKE, TAKE_ALONG_AXIS, SCATTER):
            axes = node.attrs["axes"] if node.op is SCATTER else (node.attrs["axis"],)
            vectors = run.contents(node.inputs[len(node.inputs) - len(axes) :])
            run.current, size_of = node, dims.evaluator(run.sizes)
            fixed = [_sized(operand, size_of) for operand in node.inputs]
            try:
                for axis, indices in zip(axes, vectors, strict=True):
                    check_range(np.asarray(indices), int(fixed[0].dims[axis]))
            except Error as error:
                raise op_error(node.op.name, error, fixed) from None


def _sized(value: Value, size_of: Callable[[dims.Dim], dims.Dim]) -> Value:
    return attrs.evolve(value, dims=tuple(map(size_of, value.dims)))
