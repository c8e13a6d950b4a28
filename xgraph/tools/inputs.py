"""Made-up inputs, for when only their shapes matter."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from xgraph.compiler.specialize import specialize
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import Array
from xgraph.ops.elementwise import CAST
from xgraph.ops.indexing import TAKE, TAKE_ALONG_AXIS
from xgraph.ops.method import integer
from xgraph.ops.scatter import SCATTER
from xgraph.runtime.state import State
from xgraph.value import Value


def random_inputs(
    graph: Graph, sizes: Mapping[str, int] | None = None, *, seed: int = 0
) -> dict[str, Array]:
    """An array for each input. Dynamic dimensions have the given `sizes`, or else 1.

    Floats are standard normal, 8-bit integers span their range, indices span what they index,
    and other integers are 0 or 1.
    """
    if not isinstance(graph, Graph):
        raise Error(f"random_inputs takes a Graph, not {type(graph).__name__}; see load()")
    size_of = dims.evaluator(chosen := all_sizes(graph, sizes or {}))
    if not graph.has_control:  # A branch need not take the sizes.
        specialize(graph, chosen)
    limits, generator = _index_limits(graph, size_of), np.random.default_rng(seed)
    arrays = {}
    for port in graph.inputs:
        shape = tuple(map(size_of, port.value.dims))
        if port.dtype in dtypes.FLOATS:
            array: Array = generator.standard_normal(shape, np.float32)
        elif port.value in limits:
            array = generator.integers(0, max(limits[port.value], 1), shape)
        elif port.dtype in (dtypes.INT8, dtypes.UINT8):
            array = generator.integers(0, 256, shape, np.uint8)
        else:
            array = generator.integers(0, 2, shape, np.uint8)
        arrays[port.name] = array.astype(port.dtype, copy=False)
    return arrays


def all_sizes(graph: Graph, given: Mapping[str, int]) -> dict[str, int]:
    """The given sizes, checked, and 1 for each other dynamic dimension; 0 for a state's own."""
    sizes = dict.fromkeys(graph.dynamic_dims, 1) | dict.fromkeys(graph.state_dims, 0)
    for name, size in given.items():
        if name not in sizes:
            known = ", ".join(map(repr, sizes)) or "none"
            raise Error(f"the graph has no dynamic dimension {name!r}; it has {known}")
        sizes[name] = integer(size, f"the size of {name!r}")
    return sizes


def starting_state(graph: Graph, sizes: Mapping[str, int] | None = None) -> State | None:
    """Zeros with those of the sizes that only states have; None for a graph without state."""
    own = {name: size for name, size in (sizes or {}).items() if name in graph.state_dims}
    return State.new(graph, own) if graph.states else None


def _index_limits(graph: Graph, size_of: Callable[[dims.Dim], int]) -> dict[Value, int]:
    """For each value that is used as an index, the length of the shortest axis that it indexes."""
    limits: dict[Value, int] = {}
    for node in reversed(graph.nodes):
        bounded = []
        if node.op in (TAKE, TAKE_ALONG_AXIS) and not graph.is_open(node.inputs[0]):
            bounded.append((node.inputs[1], size_of(node.inputs[0].dims[node.attrs["axis"]])))
        if node.op is SCATTER and not graph.is_open(node):
            sizes = (size_of(node.dims[axis]) for axis in node.attrs["axes"])
            bounded += zip(node.inputs[2:], sizes, strict=True)
        if node in limits and (node.op is CAST or node.op.only_moves_data):
            bounded.append((node.inputs[0], limits[node]))
        for value, limit in bounded:
            limits[value] = min(limit, limits.get(value, limit))
    return limits
