"""Computes only the rows that are read, such as the one token that a classifier takes."""

from __future__ import annotations

from typing import NamedTuple

from xgraph.compiler.rewrite.engine import replace_values
from xgraph.compiler.rewrite.regrouping import axis_groups
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ops.indexing import SLICE
from xgraph.ops.matrix import ATTENTION, FULLY_CONNECTED
from xgraph.ops.normalization import LAYER_NORM, RMS_NORM
from xgraph.ops.shape import RESHAPE, TRANSPOSE
from xgraph.value import Value


class _Part(NamedTuple):
    """A range along one axis."""

    axis: int
    start: Dim
    size: Dim
    step: int

    def shape(self, whole: Value) -> Shape:
        return (*whole.dims[: self.axis], self.size, *whole.dims[self.axis + 1 :])

    def of(self, x: Value) -> Value:
        here = [axis == self.axis for axis in range(x.ndim)]
        start = tuple(self.start if is_here else 0 for is_here in here)
        step = tuple(self.step if is_here else 1 for is_here in here)
        return x.apply(SLICE, x, start=start, size=self.shape(x), step=step)


#: What a node reads of each operand. None is the whole.
_Reads = list[_Part | None]


def drop_unread_rows(graph: Graph, origins: dict[Value, Value] | None = None) -> Graph:
    slices = {x: part for x in graph.values if x.op is SLICE and (part := _taken(x))}
    if not slices:
        return graph
    # The part on which all of a value's readers agree.
    wanted: dict[Value, _Part | None] = dict.fromkeys(graph.results)
    narrowed: dict[Value, _Reads] = {}
    for node in reversed(graph.values):
        reads: _Reads = [slices.get(node)] * len(node.inputs)
        if (part := wanted.get(node)) and (passed := _reads(node, part)):
            reads = narrowed[node] = passed
        for x, read in zip(node.inputs, reads, strict=True):
            if wanted.setdefault(x, read) != read:
                wanted[x] = None
    if not any(node.op is FULLY_CONNECTED for node in narrowed):
        return graph

    replaced: dict[Value, Value] = {}

    def operand(x: Value, read: _Part | None) -> Value:
        new = replaced.get(x, x)
        return new if read is None or x in narrowed else read.of(new)

    for node in graph.values:
        if (part := wanted.get(node)) and node in narrowed:
            changes = {"shape": part.shape(node)} if node.op is RESHAPE else {}
            replaced[node] = node.with_inputs(*map(operand, node.inputs, narrowed[node]), **changes)
        elif node in slices and node.inputs[0] in narrowed:
            replaced[node] = replaced[node.inputs[0]]
        elif not replaced.keys().isdisjoint(node.inputs):
            replaced[node] = node.with_inputs(*[replaced.get(x, x) for x in node.inputs])
        if origins is not None and node in replaced and node in origins:
            origins.setdefault(replaced[node], origins[node])
    return replace_values(graph, replaced)


def _taken(node: Value) -> _Part | None:
    """What a slice takes, if it cuts one axis only."""
    x = node.inputs[0]
    spans = zip(node.attrs["start"], node.dims, node.attrs["step"], strict=True)
    cuts = [_Part(axis, *span) for axis, span in enumerate(spans) if span != (0, x.dims[axis], 1)]
    if len(cuts) != 1 or x.dims[cuts[0].axis] == 1 or node.quant:
        return None
    # A position that a loop finds would draw the work into that loop.
    names = dims.names_in(cuts[0].start) | dims.names_in(cuts[0].size)
    return cuts[0] if names <= dims.names_in(x.dims[cuts[0].axis]) else None


def _reads(node: Value, part: _Part) -> _Reads | None:
    """None unless a part of the node needs only the same part of its operands."""
    if not node.inputs or node.quant or node.inputs[0].quant:
        return None
    x, op, whole = node.inputs[0], node.op, [None] * (len(node.inputs) - 1)
    if op in (FULLY_CONNECTED, LAYER_NORM, RMS_NORM):
        return [part, *whole] if part.axis < node.ndim - 1 else None
    if op is TRANSPOSE:
        return [part._replace(axis=node.attrs["axes"][part.axis])]
    if op is RESHAPE and 0 not in x.dims and dims.product(x.dims) == dims.product(node.dims):
        for old, new in axis_groups(x.dims, node.dims):
            if new == [part.axis] and len(old) == 1:
                return [part._replace(axis=old[0])]
    if op is ATTENTION and part.axis == 2 and node.attrs["causal"] == "none":
        masks = _broadcast_reads(node, node.inputs[3:], part)
        return None if masks is None else [part, None, None, *masks]
    return _broadcast_reads(node, node.inputs, part) if op.elementwise else None


def _broadcast_reads(node: Value, operands: tuple[Value, ...], part: _Part) -> _Reads | None:
    reads: _Reads = []
    for x in operands:
        axis = part.axis - node.ndim + x.ndim
        if axis < 0 or x.dims[axis] == 1:
            reads.append(None)
        elif x.dims[axis] == node.dims[part.axis] and not x.quant:
            reads.append(part._replace(axis=axis))
        else:
            return None
    return reads
