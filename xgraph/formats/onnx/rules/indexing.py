"""Slices, gathers and scatters."""

from __future__ import annotations

import math

import numpy as np

from xgraph.compiler.rewrite.size_arithmetic import truncate
from xgraph.errors import Error
from xgraph.formats import composites, slices
from xgraph.formats.binding import Labelled
from xgraph.formats.composites import along, coordinates_in, positions
from xgraph.formats.onnx.operands import constant, numbers
from xgraph.formats.onnx.table import rule
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.node import Ints
from xgraph.ops.indexing import flat_indices
from xgraph.ops.method import axis_of, check_choice, check_rank
from xgraph.value import Value

#: Scatters at run time and TopK compare all pairs, which is refused past this many.
MAX_PAIRS = 1 << 28


def check_pairs(shape: Shape) -> None:
    if math.prod(dim for dim in shape if isinstance(dim, int)) > MAX_PAIRS:
        raise Error(f"this would compare {list(shape)} pairs of elements, more than {MAX_PAIRS}")


@rule("Slice")
def slice_(
    x: Labelled,
    starts: Shape,
    ends: Shape,
    axes: Ints | None = None,
    steps: Ints | None = None,
    *,
    nonempty: bool,
) -> Value:
    axes = tuple(range(len(starts))) if axes is None else axes
    spans: list[tuple[Dim, Dim, int]] = [(0, size, 1) for size in x.dims]
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        size = x.dims[axis_of(axis, x.ndim)]
        if (
            nonempty
            and not isinstance(size, int)
            and (start, step) == (-1, 1)
            and slices.is_end(end)
        ):
            spans[axis] = size - 1, 1, 1
        elif nonempty and not isinstance(size, int) and (start, end, step) == (0, 1, 1):
            spans[axis] = 0, 1, 1
        else:
            spans[axis] = slices.span(start, end, step, size, starts_inside=True)
    return x.slice(*([span[i] for span in spans] for i in range(3)))  # type: ignore[arg-type]


@rule("Gather")
def gather(x: Labelled, indices: Value, *, axis: int) -> Value:
    if indices.data is not None and not indices.dims and indices.dtype in dtypes.INTEGERS:
        return along(x, axis, int(indices.data))
    return x.gather(indices, axis)


@rule("GatherElements")
def gather_elements(x: Labelled, indices: Value, *, axis: int) -> Value:
    return composites.gather_elements(x, indices, axis)


@rule("GatherND")
def gather_nd(x: Labelled, indices: Value, *, batch_dims: int = 0) -> Value:
    return composites.gather_nd(x, indices, batch_dims)


def _scatter(x: Value, places: Value, updates: Value, reduction: str) -> Value:
    """Puts the rows of `updates` at these rows of x. Both are matrices."""
    check_choice(reduction, ("none", "add", "mul", "max", "min", "mean"), "reduction")
    rows, count = x.dims[0], updates.dims[0]
    if count == 0:
        return x
    if reduction == "none" and places.owner is None and dims.is_static((rows, count)):
        check_pairs((rows,))
        sources = np.arange(int(rows))
        sources[constant(places)] = np.arange(int(rows), int(rows + count))
        return x.concatenate(updates).gather(sources)
    hits = positions(rows, 1) == places
    if reduction == "none":
        check_pairs(hits.dims)
        last = hits.where(positions(count), -1).max(1)
        return x.concatenate(updates).gather((last >= 0).where(last + rows, positions(rows)))
    hits = hits.expand_dims(2)
    check_pairs((rows, *updates.dims))
    if reduction in ("max", "min"):
        candidates = hits.where(updates, x.expand_dims(1))
        return x.maximum(candidates.max(1)) if reduction == "max" else x.minimum(candidates.min(1))
    if reduction == "mul":
        return x * hits.where(updates, 1).prod(1).astype(x.dtype)
    if reduction == "add":
        return x + hits.where(updates, 0).sum(1).astype(x.dtype)
    dtype = dtypes.FLOAT32 if x.dtype in dtypes.FLOATS else dtypes.INT64
    total = x.astype(dtype) + hits.where(updates, 0).astype(dtype).sum(1)
    terms = hits.astype(dtype).sum(1) + 1
    return (total / terms if x.dtype in dtypes.FLOATS else total // terms).astype(x.dtype)


@rule("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    coordinates = coordinates_in(indices, x.ndim)
    end, first = len(coordinates), Value.lift(0).broadcast_to(indices.dims[:-1])
    places = flat_indices(coordinates, x.dims[:end], first).flatten()
    width = dims.product(x.dims[end:])
    rows = x.reshape(dims.product(x.dims[:end]), width)
    return _scatter(rows, places, updates.reshape(*places.dims, width), reduction).reshape(x.dims)


@rule("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    check_rank(indices, x.ndim, "the indices")
    coordinates = [positions(size, x.ndim - 1 - i) for i, size in enumerate(indices.dims)]
    coordinates[axis_of(axis, x.ndim)] = indices
    places = flat_indices(coordinates, x.dims, Value.lift(0))
    column, changes = (v.flatten().expand_dims(1) for v in (x, updates.reshape(indices.dims)))
    return _scatter(column, places.flatten(), changes, reduction).reshape(x.dims)


@rule("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int, opset: int) -> Value:
    axis, (number,) = axis_of(axis, indices.ndim + 1), numbers(depth)
    count = truncate(number)
    wanted = indices.astype(dtypes.INT64).expand_dims(axis)
    if opset >= 11:
        wanted = (wanted < 0).where(wanted + count, wanted)
    return (wanted == positions(count, indices.ndim - axis)).where(values[1], values[0])


@rule("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: bool) -> Value:
    offset = positions(x.dims[-1]) - positions(x.dims[-2], 1)
    diagonal = 0 if k is None else k.reshape(())
    return (offset >= diagonal if upper else offset <= diagonal).where(x, 0)


@rule("ReverseSequence")
def reverse_sequence(x: Labelled, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise Error("batch_axis and time_axis must be 0 and 1, in either order")
    time = positions(x.dims[time_axis], x.ndim - 1 - time_axis)
    ends = lengths.reshape(-1, *[1] * (x.ndim - 1 - batch_axis))
    return x.take_along_axis((time < ends).where(ends - 1 - time, time), time_axis)


@rule("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    axis = axis_of(axis, cache.ndim)
    check_choice(mode, ("linear", "circular"), "mode")
    offset = positions(cache.dims[axis], cache.ndim - 1 - axis)
    offset -= (Value.lift(0) if starts is None else starts).reshape(-1, *[1] * (cache.ndim - 1))
    if mode == "circular":
        offset %= cache.dims[axis]
    written = (offset >= 0) & (offset < update.dims[axis])
    return written.where(update.take_along_axis(written.where(offset, 0), axis), cache)
