"""Expands constants that are stored sparse."""

from __future__ import annotations

import math

import numpy as np

from xgraph.formats import flatbuffer as fb
from xgraph.formats.foreign import array_of, present, require
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import check_limits

_MAX_ELEMENTS = 1 << 28
_DAMAGED = "the indices of a sparse tensor do not fit its shape and data"


def _indices(member: fb.Member | None) -> Array:
    return np.array(present(member and member.value, "a sparse index").values, np.int64)


def densified(tensor: fb.Table, dtype: DType, data: memoryview) -> Array:
    """Levels nest like loops: first the axes, in a given order, then those within a block."""
    shape, layout = tensor.shape, tensor.sparsity
    order, blocked, levels = layout.traversal_order, layout.block_map, layout.dim_metadata
    check_limits(shape)
    require(math.prod(shape) <= _MAX_ELEMENTS, "a sparse tensor may have 2^28 elements at most")
    require(
        len(levels) == len(order)
        and sorted(order) == list(range(len(shape) + len(blocked)))
        and len(set(blocked) & set(range(len(shape)))) == len(blocked),
        _DAMAGED,
    )
    count, coordinates = 1, dict[int, Array]()
    for axis, level in zip(order, levels, strict=True):
        if level.is_sparse:
            bounds, here = _indices(level.segments), _indices(level.indices)
            repeats = np.diff(bounds)
            require(
                len(repeats) == count and np.all(repeats >= 0) and repeats.sum() == len(here),
                _DAMAGED,
            )
        else:
            require(0 < count * level.dense_size <= math.prod(shape), _DAMAGED)
            here = np.tile(np.arange(level.dense_size), count)
            repeats = np.full(count, level.dense_size)
        coordinates = {key: outer.repeat(repeats) for key, outer in coordinates.items()}
        coordinates[axis], count = here, len(here)
    for inner, axis in enumerate(blocked, len(shape)):
        size = levels[order.index(inner)].dense_size
        coordinates[axis] = coordinates[axis] * size + coordinates[inner]
    places = tuple(coordinates[axis] for axis in range(len(shape)))
    inside = (np.all((at >= 0) & (at < size)) for at, size in zip(places, shape, strict=True))
    require(shape and all(inside), _DAMAGED)
    dense = np.zeros(shape, dtype)
    dense[places] = array_of(data, dtype, [count])
    return dense
