"""Slices, gathers and scatters."""

from __future__ import annotations

from xgraph.compiler.rewrite.ramps import counted_axis
from xgraph.compiler.rewrite.size_arithmetic import truncate
from xgraph.errors import Error
from xgraph.formats import composites, slices
from xgraph.formats.binding import Labelled
from xgraph.formats.composites import along, coordinates_in, positions
from xgraph.formats.foreign import relabelled, require
from xgraph.formats.onnx.operands import Offsets, numbers
from xgraph.formats.onnx.table import rule
from xgraph.ir import dtypes
from xgraph.ir.dims import Dim
from xgraph.ir.node import Ints
from xgraph.ops.method import axis_of, check_choice
from xgraph.ops.scatter import Combine, scatter
from xgraph.ops.shape import CONCATENATE
from xgraph.value import Value

_COMBINES: dict[str, Combine] = {
    "none": "set",
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}


@rule("Slice")
def slice_(
    x: Labelled,
    starts: Offsets,
    ends: Offsets,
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
    if batch_dims or (axes := _counted_axes(x, indices)) is None:
        return composites.gather_nd(x, indices, batch_dims)
    grid, rest = indices.dims[:-1], x.dims[len(axes) :]
    spread = x.reshape(*(size if i in axes else 1 for i, size in enumerate(grid)), *rest)
    return spread.broadcast_to(grid + rest)


def _counted_axes(x: Value, indices: Value) -> list[int] | None:
    """The axis along which each coordinate counts through all of x, if they all do.

    PyTorch exports `x[:, :]` on the left of an assignment so, and indexing under `vmap`.
    """
    parts = indices.inputs if indices.op is CONCATENATE else ()
    if not 0 < len(parts) <= x.ndim or indices.dims[-1] != len(parts):
        return None
    axes: list[int] = []
    for part, size in zip(parts, x.dims, strict=False):
        axis = counted_axis(part, size, axes[-1] + 1 if axes else 0)
        if axis is None or axis == part.ndim - 1 or part.dims != (*indices.dims[:-1], 1):
            return None
        axes.append(axis)
    return axes


def _scatter(x: Value, key: tuple[Value, ...], updates: Value, reduction: str) -> Value:
    check_choice(reduction, (*_COMBINES, "mean"), "reduction")
    if reduction != "mean":
        return scatter(x, key, updates, _COMBINES[reduction])
    dtype = dtypes.FLOAT32 if x.dtype in dtypes.FLOATS else dtypes.INT64
    total = x.astype(dtype).at[key].add(updates.astype(dtype))
    terms = total.operand(1).broadcast_to(x.dims).at[key].add(1)
    return (total / terms if x.dtype in dtypes.FLOATS else total // terms).astype(x.dtype)


@rule("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    key = coordinates_in(indices, x.ndim)
    updates = updates.reshape(*indices.dims[:-1], *x.dims[len(key) :])
    if reduction == "none" and _counted_axes(x, indices) == list(range(indices.ndim - 1)):
        return updates
    if key:
        return _scatter(x, tuple(key), updates, reduction)
    return _scatter(x[None], (Value.lift(0).broadcast_to(indices.dims[:-1]),), updates, reduction)[
        0
    ]


@rule("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    key = composites.element_key(x, indices, axis)
    return _scatter(x, key, updates.reshape(indices.dims), reduction)


@rule("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int, opset: int) -> Value:
    axis, (number,) = axis_of(axis, indices.ndim + 1), numbers(depth)
    count = truncate(number)
    wanted = indices.astype(dtypes.INT64).expand_dims(axis)
    if opset >= 11:
        wanted = (wanted < 0).where(wanted + count, wanted)
    return (wanted == positions(count, indices.ndim - axis)).where(values[1], values[0])


@rule("Trilu", "com.microsoft.Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    return (x.triu if upper else x.tril)(0 if k is None else k.reshape(()))


@rule("ReverseSequence")
def reverse_sequence(x: Labelled, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise Error("batch_axis and time_axis must be 0 and 1, in either order")
    time = positions(x.dims[time_axis], x.ndim - 1 - time_axis)
    ends = lengths.reshape(-1, *[1] * (x.ndim - 1 - batch_axis))
    return x.take_along_axis((time < ends).where(ends - 1 - time, time), time_axis)


@rule("TensorScatter")
def tensor_scatter(
    cache: Labelled, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    axis, cache = axis_of(axis, cache.ndim), relabelled(cache, None)
    check_choice(mode, ("linear", "circular"), "mode")
    require(axis, "axis cannot be that of the batch")
    batch, length = cache.dims[0], cache.dims[axis]
    update = update.reshape(*cache.dims[:axis], update.dims[axis], *cache.dims[axis + 1 :])
    places = positions(update.dims[axis]) + (0 if starts is None else starts.reshape(batch, 1))
    # A negative index would count from the end, so it is moved out of range.
    places = places % length if mode == "circular" else (places < 0).where(length, places)
    key = positions(batch, 1), *[slice(None)] * (axis - 1), places
    return cache.at[key].set(update.moveaxis(axis, 1).astype(cache.dtype))
