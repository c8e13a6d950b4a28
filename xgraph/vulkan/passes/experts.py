"""Sorts the rows of a long prompt by their experts, so that a tile of them shares its weights.

Each expert's rows fill whole tiles, the last one padded. The product then runs on the tiles, each
of which picks one expert, and a gather puts the results back in order.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xgraph.compiler.guards import typical
from xgraph.compiler.rewrite.engine import Uses
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import INT4, INT32
from xgraph.ops.indexing import ARANGE
from xgraph.value import Value
from xgraph.vulkan.dispatch import Target, power_of_two

#: A row that runs alone reads each of its weights. In a tile it pays only for arithmetic, which
#: takes as long as reading the first of these numbers of bytes. Sorting and padding cost the second
#: for each weight. Both were measured on an H200, with the matrix units and without.
_BYTES_WITH_MATRICES, _BYTES_WITHOUT = (0.125, 24), (0.5, 56)
_LEAST_TILE, _MOST_TILE = 32, 128


class _Routes(NamedTuple):
    #: [tiles]: the expert of each.
    experts: Value
    #: [tiles, height]: the row that goes there. The padding repeats row 0.
    sources: Value
    #: [rows]: where each one goes, counting through the tiles.
    places: Value


class RowsByExpert:
    """A rule for `BY_EXPERTS`. Products with the same picks share the sorting."""

    def __init__(self, target: Target) -> None:
        has_matrices = target.half and target.info.tier != "plain"
        self._row_bytes, self._fixed_bytes = (
            _BYTES_WITH_MATRICES if has_matrices else _BYTES_WITHOUT
        )
        self._routes: dict[tuple[Value, int], _Routes] = {}
        self._tiles: dict[tuple[Value, _Routes], Value] = {}

    def __call__(self, node: Value, uses: Uses) -> Value | None:
        x, weights, picks, *bias = node.inputs
        batch, count = node.dims[:-2], int(weights.dims[0])
        rows = dims.product(batch)
        if x.dims[-2:-1] != (1,) or dims.product(picks.dims) != rows or not rows:
            return None
        if x.quant and x.attrs["axes"] > 1:  # Its rows cannot be rounded apart.
            return None
        share, width = (
            typical(rows) // count,
            0.5 if weights.dtype == INT4 else weights.dtype.itemsize,
        )
        if share * (width - self._row_bytes) < self._fixed_bytes:
            return None
        if (key := (picks, count)) not in self._routes:
            height = min(max(power_of_two(share // 2), _LEAST_TILE), _MOST_TILE)
            self._routes[key] = _route(picks.reshape(rows), count, height)
        routes = self._routes[key]
        if (x, routes) not in self._tiles:
            self._tiles[x, routes] = _tiled(x, batch, routes.sources)
        tiles = Value.apply(node.op, self._tiles[x, routes], weights, routes.experts, *bias)
        flat = tiles.reshape(dims.product(tiles.dims[:2]), tiles.dims[2])
        return flat.gather(routes.places).reshape(node.dims)


def _route(picks: Value, count: int, height: int) -> _Routes:
    (rows,), every = picks.dims, Value.new_constant(np.arange(count, dtype=INT32))
    tiles = (rows + count * (height - 1)) // height
    # The gather checks the picks, and makes negative ones count from the end.
    is_picked = every.gather(picks).equal(every[:, None])
    ranks = is_picked.astype(INT32).cumsum(1)
    filled = (ranks[:, -1, None] + (height - 1)) // height
    ends = filled.cumsum(0)
    places = is_picked.where(ranks - 1 + (ends - filled) * height, 0).max(0)
    experts = (ends[:-1] <= _numbers(tiles)).astype(INT32).sum(0)
    sources = Value.lift(np.int32(0)).broadcast_to((tiles * height,)).at[places].set(_numbers(rows))
    return _Routes(experts, sources.reshape(tiles, height), places)


def _tiled(x: Value, batch: Shape, sources: Value) -> Value:
    """The rows of x are not copied for each of their picks first."""
    if x.quant:
        return Value.apply(x.op, _tiled(x.inputs[0], batch, sources), **x.attrs)
    own = dims.product(x.dims[:-2])
    if x.dims[:-2] != batch:
        numbers = _numbers(own).reshape(x.dims[:-2]).broadcast_to(batch)
        sources = numbers.reshape(dims.product(batch)).gather(sources)
    return x.reshape(own, x.dims[-1]).gather(sources)


def _numbers(count: dims.Dim) -> Value:
    return Value.apply(ARANGE, span=(0, count, 1)).astype(INT32)
