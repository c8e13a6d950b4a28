"""Frees the sizes of inputs that only one branch reads.

A merged decoder's first step takes empty arrays for the keys and values of the encoder, although
its file gives their length the same name as that of the encoder's output.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

import onnx

from xgraph.formats.onnx.node_lists import outer_reads, reads_of


def untie_branch_inputs(
    graph: onnx.GraphProto, inputs: Sequence[onnx.ValueInfoProto], kept: Container[str]
) -> None:
    """Renames such a size to "then.name" or "else.name", if an input elsewhere has it too.

    The leading axis is the batch, which stays tied. So do the names in `kept`.
    """
    sides = _sides(graph, {x.name for x in inputs})
    owners: dict[str, str] = {}
    for declared in sorted(inputs, key=lambda x: x.name in sides):
        side = sides.get(declared.name, "")
        for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
            name = dim.dim_param
            if owners.setdefault(name, side) != side and axis and name and name not in kept:
                dim.dim_param = f"{side}.{name}"


def _sides(graph: onnx.GraphProto, inputs: Container[str]) -> dict[str, str]:
    """For each value that only one side of an `If` on an input reads, "then" or "else"."""
    readers: dict[str, set[str]] = defaultdict(set, {x.name: {""} for x in graph.output})
    for node in graph.node:
        if node.op_type == "If" and node.input and node.input[0] in inputs:
            parts = [(a.name.removesuffix("_branch"), outer_reads(a.g)) for a in node.attribute]
        else:
            parts = [("", reads_of(node))]
        for side, names in parts:
            for name in names:
                readers[name].add(side)
    return {name: min(sides) for name, sides in readers.items() if sides in ({"then"}, {"else"})}
