"""Recognizes `x[a:b] = y`, which exporters write as a scatter to each of the slice's elements."""

from __future__ import annotations

import math

import numpy as np

from xgraph.compiler.rewrite.engine import Uses
from xgraph.compiler.rewrite.fold import reshaped
from xgraph.value import Value


def into_slice(node: Value, uses: Uses) -> Value | None:
    (x, updates, *indices), axes = node.inputs, node.attrs["axes"]
    vectors = [vector.data for vector in indices if vector.data is not None and vector.data.size]
    if not axes or len(vectors) < len(axes) or axes[-1] - axes[0] >= len(axes):
        return None
    spans = [np.unique(vector) for vector in vectors]
    if math.prod(map(len, spans)) != len(vectors[0]):
        return None
    if any(span[0] < 0 or np.diff(span, 2).any() for span in spans):
        return None
    grids = np.meshgrid(*spans, indexing="ij", copy=False)
    if any((grid.ravel() != vector).any() for grid, vector in zip(grids, vectors, strict=True)):
        return None
    start, size, step = map(list, (node.attrs["start"], updates.dims, node.attrs["step"]))
    for axis, span in zip(axes, spans, strict=True):
        if not isinstance(x.dims[axis], int):
            return None  # A run may find the indices out of range, and then names them.
        start[axis], size[axis] = int(span[0]), len(span)
        step[axis] = int(span[1] - span[0]) if len(span) > 1 else 1
    whole = reshaped(updates, tuple(size))
    return node.with_inputs(x, whole, start=tuple(start), step=tuple(step), axes=())
