"""What one run computes of a graph with branches or loops, as a graph that has none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xgraph import reference
from xgraph.builder import Builder
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.node import INPUT, resized
from xgraph.ir.quant import DYNAMIC
from xgraph.ops.control import SIZE, size_name
from xgraph.value import Value


class StraightRun(NamedTuple):
    graph: Graph
    inputs: list[Array]
    #: For each of its values, the one of the first graph that it stands for.
    origins: dict[Value, Value]


def straight_run(graph: Graph, inputs: Sequence[Array]) -> StraightRun:
    """Each node comes once, as the reference first runs it, and is an output if it can be.

    What a branch, a loop or an earlier step gives is an input.
    """
    builder, arrays, origins = Builder(), [], dict[Value, Value]()
    sizes: dict[str, int] = {}
    latest: dict[Value, Array] = {}
    nodes: dict[Value, Value] = {}
    seen: set[Value] = set()

    def operand(value: Value) -> Value:
        if value.quant is DYNAMIC:
            return nodes[value] if value in nodes else value.with_inputs(operand(value.inputs[0]))
        if value not in nodes:
            arrays.append(array := np.array(latest[value]))
            nodes[value] = builder.input(
                str(len(arrays)), array.shape, value.dtype, quant=value.quant
            )
            origins[nodes[value]] = value
        return nodes[value]

    for value, contents in reference.trace(graph, inputs):
        latest[value] = contents  # type: ignore[assignment]
        nodes.pop(value, None)
        if value.op is INPUT:
            sizes |= zip(map(str, value.dims), latest[value].shape, strict=True)
        elif value.op is SIZE:
            sizes[size_name(value)] = int(latest[value])
        elif value.data is not None:
            nodes[value] = origins[value] = value
        elif value not in seen and not value.op.is_opaque:
            attributes = resized(value.attrs, dims.evaluator(sizes))
            node = nodes[value] = value.with_inputs(*map(operand, value.inputs), **attributes)
            origins[node] = value
            if node.quant is not DYNAMIC and node.dtype != dtypes.INT4:
                builder.output(str(len(origins)), node)
        seen.add(value)
    return StraightRun(builder.output("last", operand(graph.results[0])).build(), arrays, origins)
