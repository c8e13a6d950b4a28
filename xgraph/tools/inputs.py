"""Made-up inputs, for when only their shapes matter."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from xgraph.compiler.specialize import specialize
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import Array
from xgraph.ops.method import integer
from xgraph.runtime.state import State
from xgraph.tools.index_spans import index_spans


def random_inputs(
    graph: Graph, sizes: Mapping[str, int] | None = None, *, seed: int = 0
) -> dict[str, Array]:
    """An array for each input. Dynamic dimensions have the given `sizes`, or else 1.

    Floats are standard normal, 8-bit integers span their range, indices span what they index,
    even through arithmetic, and other integers are 0 or 1.
    """
    if not isinstance(graph, Graph):
        raise Error(f"random_inputs takes a Graph, not {type(graph).__name__}; see load()")
    chosen = all_sizes(graph, sizes or {})
    if not graph.has_control:  # A branch need not take the sizes.
        specialize(graph, chosen)
    return drawn_inputs(graph, chosen, seed)


def drawn_inputs(graph: Graph, sizes: Mapping[str, int], seed: int = 0) -> dict[str, Array]:
    """`random_inputs`, for sizes that are complete and valid."""
    size_of = dims.evaluator(sizes)
    spans, generator = index_spans(graph, size_of), np.random.default_rng(seed)
    arrays = {}
    for port in graph.inputs:
        shape = tuple(map(size_of, port.value.dims))
        if port.dtype in dtypes.FLOATS:
            array: Array = generator.standard_normal(shape, np.float32)
        elif port.value in spans:
            array = generator.integers(*spans[port.value], shape, endpoint=True)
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
