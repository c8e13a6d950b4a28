"""Works back from each table to the integers that make its indices cover it."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs
import numpy as np

from xgraph import reference
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.node import resized
from xgraph.ops.control import SIZE
from xgraph.ops.indexing import TAKE, TAKE_ALONG_AXIS
from xgraph.ops.scatter import SCATTER
from xgraph.value import Value

#: Their results lie among their operands, or else between bounds of their own.
_SELECTIONS = {"cast", "clamp", "minimum", "maximum", "where", "concatenate", "pad", "abs", "sort"}
_SELECTIONS |= {"floor", "ceil", "rint", "max", "min"}


class _Need(enum.IntEnum):
    """Where a value has several uses, the greatest need decides."""

    #: Any number is safe, since it wraps around. The span is wide enough to cover the table.
    WIDTH = 0
    #: It reaches an index in a way that no rule follows, so it had better stay small.
    CAUTION = 1
    BOUNDS = 2


class _Span(NamedTuple):
    least: int
    greatest: int
    need: _Need = _Need.BOUNDS

    def joined(self, other: _Span) -> _Span:
        if self.need != other.need or self.need != _Need.BOUNDS:
            return max(self, other, key=lambda span: (span.need, span.greatest))
        return _Span(max(self.least, other.least), min(self.greatest, other.greatest))


_SMALL = _Span(0, 1, _Need.CAUTION)


def index_spans(graph: Graph, size_of: Callable[[dims.Dim], int]) -> dict[Value, tuple[int, int]]:
    """The least and the greatest number for each integer input that leads to an index."""
    spans: dict[Value, _Span] = {}
    rules = _Rules(graph, size_of)
    for node in reversed(graph.nodes):
        wanted = list(rules.indices(node))
        if node in spans and node.owner is not None:
            wanted += rules.operands(node, _within_dtype(node, spans[node]))
        for value, span in wanted:
            if value.dtype != dtypes.BOOL:
                spans[value] = span.joined(spans.get(value, span))
    return {
        port.value: _within_dtype(port.value, span)[:2]
        for port in graph.inputs
        if (span := spans.get(port.value, _SMALL)).need != _Need.CAUTION
    }


def _within_dtype(value: Value, span: _Span) -> _Span:
    if value.dtype in dtypes.FLOATS:
        return span
    low, high = dtypes.integer_range(value.dtype)
    least = min(max(span.least, low), high)
    return _Span(least, max(min(span.greatest, high), least), span.need)


class _Rules:
    def __init__(self, graph: Graph, size_of: Callable[[dims.Dim], int]) -> None:
        self.graph, self.size_of = graph, size_of
        self.contents: dict[Value, Array] = {}

    def indices(self, node: Value) -> Iterator[tuple[Value, _Span]]:
        if node.op in (TAKE, TAKE_ALONG_AXIS) and not self.graph.is_open(table := node.inputs[0]):
            yield node.inputs[1], _Span(0, self.size_of(table.dims[node.attrs["axis"]]) - 1)
        elif node.op is SCATTER and not self.graph.is_open(node):
            for indices, axis in zip(node.inputs[2:], node.attrs["axes"], strict=True):
                yield indices, _Span(0, self.size_of(node.dims[axis]) - 1)
        elif node.op is SIZE:
            yield node.inputs[0], _SMALL

    def operands(self, node: Value, span: _Span) -> list[tuple[Value, _Span]]:
        """Spans for the operands that give the node this one."""
        if node.op.only_moves_data:
            return [(node.inputs[0], span)]
        if node.op.name in _SELECTIONS:
            return [(operand, span) for operand in node.inputs]
        if node.op.elementwise and span.need != _Need.CAUTION:
            if len(node.inputs) == 2 and (found := self._arithmetic(node, span)):
                return found
            if span.need == _Need.WIDTH:
                return [(operand, span) for operand in node.inputs]
        return [(x, _SMALL) for x in node.inputs if x.dtype not in dtypes.FLOATS]

    def _arithmetic(self, node: Value, span: _Span) -> list[tuple[Value, _Span]]:
        name, (x, other) = node.op.name, node.inputs
        least, greatest, need = span
        if name in ("add", "multiply", "bitwise_and", "bitwise_or") and self._extremes(x):
            x, other = other, x
        if name == "subtract" and need == _Need.BOUNDS and (ends := self._extremes(x)):
            return [(other, _Span(math.ceil(ends[1] - greatest), math.floor(ends[0] - least)))]
        if (ends := self._extremes(other)) is None:
            return self._of_two_variables(node, span)
        low, high = ends
        if name in ("left_shift", "right_shift", "shift_right_logical") and 0 <= low <= high < 63:
            name = "multiply" if name == "left_shift" else "floor_divide"
            low, high = 2**low, 2**high
        if name in ("remainder", "fmod", "bitwise_and") and low > 0:
            top = math.ceil(high) - (name != "bitwise_and")
            wraps = need == _Need.WIDTH or least <= 0 <= top <= greatest
            return [(x, _Span(0, top, _Need.WIDTH) if wraps else span)]
        if name in ("floor_divide", "divide") and low > 0:
            return [(x, _Span(math.ceil(least * high), math.ceil((greatest + 1) * low) - 1, need))]
        if name == "multiply" and low > 0 and (need == _Need.BOUNDS or high < 1):
            return [(x, _Span(math.ceil(least / high), math.floor(greatest / high), need))]
        if name in ("add", "subtract") and need == _Need.BOUNDS:
            low, high = (low, high) if name == "add" else (-high, -low)
            # A position that is counted from a negative offset would be no position.
            start = math.ceil(least - low)
            stop = math.floor(greatest - high)
            return [(x, _Span(max(start, min(stop, 0)), stop))]
        return []

    def _of_two_variables(self, node: Value, span: _Span) -> list[tuple[Value, _Span]]:
        (a, b), (least, greatest, need) = node.inputs, span
        if node.op.name in ("remainder", "fmod"):
            return [(a, _Span(0, greatest, _Need.WIDTH)), (b, _Span(greatest + 1, greatest + 1))]
        if node.op.name != "add" or need != _Need.BOUNDS:
            return []
        # As in row * width + column. Any other sum is shared evenly.
        width = greatest // 2 + 1
        for first, second in (b, a), (a, b):
            factors = map(self._extremes, first.inputs if first.op.name == "multiply" else ())
            if ends := next(filter(None, factors), None):
                a, b, width = first, second, max(min(math.ceil(ends[0]), greatest + 1), 1)
        return [(a, _Span(least, greatest - width + 1)), (b, _Span(0, width - 1))]

    def _extremes(self, value: Value) -> tuple[float, float] | None:
        """Of a value that constants and sizes decide."""
        if value.owner is not None or value.quant:
            return None
        stack = [value]
        try:
            while stack:
                if missing := [x for x in stack[-1].inputs if x not in self.contents]:
                    stack += missing
                elif (node := stack.pop()) not in self.contents:
                    sized = attrs.evolve(node, attrs=resized(node.attrs, self.size_of))
                    operands = [self.contents[x] for x in node.inputs]
                    self.contents[node] = np.asarray(reference.evaluate(sized, operands))
        except (Error, KeyError):  # It has a size that only a run finds.
            return None
        numbers = self.contents[value].astype(np.float64)
        if not numbers.size or not np.isfinite(numbers).all():
            return None
        return float(numbers.min()), float(numbers.max())
