"""What has to be known of a graph's nodes as a whole, before each is built."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx

from xgraph.formats.ordering import dependency_order

#: Operators that only pick among their operands' numbers, or turn their signs. Rounding before
#: one of them gives what rounding after it does.
MOVES = frozenset(
    """
    Abs Clip Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Max Min Neg
    Pad ReduceMax ReduceMin Relu Reshape ReverseSequence Shape Size Slice SpaceToDepth Split Squeeze
    Tile Transpose Trilu Unsqueeze Where
    """.split()  # noqa: SIM905
)
_TESTS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf", "IsNaN"}
_NARROW_TYPES = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16


def reads_of(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and the outer values that its subgraphs use."""
    graphs = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
    return [*node.input, *(name for graph in graphs for name in outer_reads(graph))]


def outer_reads(graph: onnx.GraphProto) -> list[str]:
    own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
    own.update(name for node in graph.node for name in node.output)
    used = [name for node in graph.node for name in reads_of(node)]
    return [name for name in (*used, *(x.name for x in graph.output)) if name not in own]


def in_dependency_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    writes = [filter(None, node.output) for node in nodes]
    return [nodes[i] for i in dependency_order(list(map(reads_of, nodes)), writes)]


def reaching_arithmetic(nodes: Sequence[onnx.NodeProto], escaping: Iterable[str]) -> set[str]:
    """The values that some node computes with, perhaps after moves. `escaping` are taken to be.

    ONNX Runtime's CPU does not round in a cast to float16 whose result is one of these.
    """
    names = set(escaping)
    for node in reversed(nodes):
        narrows = any(a.name == "to" and a.i in _NARROW_TYPES for a in node.attribute)
        if node.op_type in MOVES or (node.op_type == "Cast" and narrows):
            computes = node.op_type not in ("Shape", "Size") and not names.isdisjoint(node.output)
        else:
            computes = node.op_type not in ("Cast", "CastLike") and node.op_type not in _TESTS
        if computes:
            names.update(reads_of(node))
    return names
