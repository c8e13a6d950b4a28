"""What one run computes of a graph with branches or loops, as a graph that has none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xgraph import reference
from xgraph.builder import Builder
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.node import INPUT, resized
from xgraph.ir.quant import DYNAMIC
from xgraph.ops.control import SIZE, size_name
from xgraph.tools.spoilers import has_nan, non_finite_count
from xgraph.value import Value


class StraightRun(NamedTuple):
    graph: Graph
    inputs: list[Array]
    #: For each of its nodes and true inputs, the value of the first graph that it stands for.
    origins: dict[Value, Value]


def straight_run(graph: Graph, inputs: Sequence[Array]) -> StraightRun:
    """Each node comes as the reference first runs it, and is an output if it can be.

    It comes again with its first infinity and its first NaN, which may be many steps later.
    What a branch, a loop or an earlier step gives is an input.
    """
    builder, arrays, origins = Builder(), [], dict[Value, Value]()
    sizes: dict[str, int] = {}
    latest: dict[Value, Array] = {}
    nodes: dict[Value, Value] = {}
    worst: dict[Value, int] = {}

    def operand(value: Value) -> Value:
        if value.quant is DYNAMIC:
            return nodes[value] if value in nodes else value.with_inputs(operand(value.inputs[0]))
        if value not in nodes:
            arrays.append(array := np.array(latest[value]))
            nodes[value] = builder.input(
                str(len(arrays)), array.shape, value.dtype, quant=value.quant
            )
            if value.op is INPUT:  # Any other only passes on the NaNs that a node has made.
                origins[nodes[value]] = value
        return nodes[value]

    for value, contents in reference.trace(graph, inputs):
        latest[value] = contents  # type: ignore[assignment]
        nodes.pop(value, None)
        severity = _severity(value, contents)
        is_new = severity > worst.get(value, -1)
        if value.op is INPUT:
            sizes |= zip(map(str, value.dims), latest[value].shape, strict=True)
        elif value.op is SIZE:
            sizes[size_name(value)] = int(latest[value])
        elif value.data is not None:
            nodes[value] = origins[value] = value
        elif is_new and not value.op.is_opaque:
            attributes = resized(value.attrs, dims.evaluator(sizes))
            node = nodes[value] = value.with_inputs(*map(operand, value.inputs), **attributes)
            origins[node] = value
            if node.quant is not DYNAMIC and node.dtype != dtypes.INT4:
                builder.output(str(len(origins)), node)
        if is_new:
            worst[value] = severity
    return StraightRun(builder.output("last", operand(graph.results[0])).build(), arrays, origins)


def _severity(value: Value, contents: Any) -> int:
    """2 with a NaN, 1 with an infinity, and otherwise 0."""
    if value.data is not None or not isinstance(contents, np.ndarray | np.generic):
        return 0
    return bool(non_finite_count(value, contents)) + has_nan(value, contents)
