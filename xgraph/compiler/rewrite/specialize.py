"""Gives dynamic dimensions their sizes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from xgraph.compiler.rewrite.engine import replace_values
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.node import INPUT, Ints
from xgraph.value import Value


def sizes_of(graph: Graph, shapes: Sequence[Ints]) -> dict[str, int]:
    """The size of each dynamic dimension, given the shapes of the inputs."""
    sizes: dict[str, int] = {}
    for port, shape in zip(graph.inputs, shapes, strict=True):
        pairs = list(zip(port.shape, shape, strict=False))
        if len(shape) != len(port.shape) or any(
            isinstance(dim, int) and dim != size for dim, size in pairs
        ):
            raise Error(f"input {port.name!r} must have shape {port.shape}, not {tuple(shape)}")
        for dim, size in pairs:
            if isinstance(dim, str) and sizes.setdefault(str(dim), size) != size:
                raise Error(
                    f"input {port.name!r} of shape {tuple(shape)} makes {dim!r} {size},"
                    f" but it is already {sizes[dim]}"
                )
    return sizes


def specialize(
    graph: Graph, sizes: Mapping[str, int], origins: dict[Value, Value] | None = None
) -> Graph:
    """The graph with fixed shapes. Every op checks its operands again."""
    if not sizes:
        return graph
    evaluate = functools.cache(lambda dim: dims.evaluate(dim, sizes))

    def fixed(item: Any) -> Any:
        if type(item) is not tuple or dims.is_static(item):
            return item
        return tuple(dim if isinstance(dim, int) else evaluate(dim) for dim in item)

    replaced: dict[Value, Value] = {}
    try:
        for value in graph.values:
            if value.op is INPUT:
                replaced[value] = Value.new_input(
                    fixed(value.dims), value.dtype, value.quant, value.owner
                )
            elif value.data is None:
                operands = [replaced.get(operand, operand) for operand in value.inputs]
                replaced[value] = value.with_inputs(
                    *operands, **{k: fixed(v) for k, v in value.attrs.items()}
                )
    except Error as error:
        given = ", ".join(f"{name!r} = {size}" for name, size in sizes.items())
        raise Error(f"with {given}: {error}") from None
    if origins is not None:
        origins.update({new: origins[old] for old, new in replaced.items() if old in origins})
    return replace_values(graph, replaced)
