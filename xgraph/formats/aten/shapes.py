"""Operators that make, move or pick elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from xgraph.formats import slices
from xgraph.formats.aten.arithmetic import scaled, typed
from xgraph.formats.aten.table import (
    Declared,
    Picks,
    Unused,
    Values,
    rule,
    scalar_as_vector,
)
from xgraph.formats.aten.updates import index_key, strided_positions
from xgraph.formats.binding import Labelled, Weights
from xgraph.formats.composites import (
    gather_elements,
    pad_or_crop,
    slice_axis,
    split_sizes,
)
from xgraph.formats.float64 import MAX_ELEMENTS
from xgraph.formats.foreign import require
from xgraph.formats.narrow_floats import converted, moved
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import MAX_RANK, Ints
from xgraph.ops.arrangement import repeated_positions
from xgraph.ops.method import axes_of, axis_of
from xgraph.ops.shape import inverse
from xgraph.value import Value


# The result's dtype is the one that it declares, and memory order is no concern of a graph.
@rule("clone", "alias_copy", "detach_copy", "lift_fresh_copy", "_to_copy", "et_vk.prepack")
@rule(
    "prims.convert_element_type",
    "dim_order_ops._to_dim_order_copy",
    "dim_order_ops._clone_dim_order",
)
def _copy(x: Declared, *_placement: Unused, declared: DType) -> Value:
    return converted(x, declared)


@rule("sym_size")
def _size(x: Labelled, axis: int) -> Dim:
    return x.dims[axis_of(axis, x.ndim)]


@rule("view_copy", "_unsafe_view", "executorch_prim.et_view")
def _view(x: Labelled, shape: Shape) -> Value:
    return x.reshape(shape)


@rule("as_strided_copy")
def _as_strided(x: Labelled, shape: Shape, strides: Shape, offset: Dim | None) -> Value:
    require(
        len(shape) == len(strides) <= MAX_RANK, f"give sizes and strides for up to {MAX_RANK} axes"
    )
    # The strides are dense if each is the product of the sizes of those before it.
    order, count = [axis for axis, size in enumerate(shape) if size == 1], dims.as_dim(1)
    while following := [i for i, step in enumerate(strides) if step == count and i not in order]:
        order.insert(0, following[0])
        count *= shape[following[0]]
    if len(order) == len(shape):
        run = x.flatten().slice([offset or 0], [count])
        return run.reshape([shape[axis] for axis in order]).transpose(inverse(order))
    return x.take(strided_positions(shape, strides, offset))


@rule("unfold_copy")
def _unfold(x: Labelled, axis: int, size: Dim, step: int) -> Value:
    """Each window along the axis, in a new last axis."""
    if not x.ndim:
        return x.broadcast_to((size,))
    require(step > 0, f"the step must be positive, not {step}")
    starts = Value.new_range(0, (_size(x, axis) - size) // step + 1, step)
    windows = x.take(starts.expand_dims(1) + Value.new_range(0, size, 1), axis)
    return windows.moveaxis(axis_of(axis, x.ndim) + 1, -1)


@rule("permute_copy")
def _permute(x: Labelled, axes: Ints) -> Value:
    return x.transpose(axes)


@rule("transpose_copy", "t_copy")
@scalar_as_vector
def _transpose(x: Labelled, first: int = 0, second: int = -1) -> Value:
    return x.swapaxes(first, second)


@rule("unsqueeze_copy")
def _unsqueeze(x: Labelled, axis: int) -> Value:
    return x.expand_dims(axis)


@rule("squeeze_copy")
@scalar_as_vector
def _squeeze(x: Labelled, axes: Ints | int | None = None) -> Value:
    """Axes of other sizes than 1 stay."""
    return x.squeeze([axis for axis in axes_of(axes, x.ndim) if x.dims[axis] == 1])


@rule("expand_copy")
def _expand(x: Labelled, shape: Shape, _implicit: Unused = None) -> Value:
    x = x.expand_dims(range(len(shape) - x.ndim))
    require(len(shape) == x.ndim, f"the shape {shape} has too few axes")
    return x.broadcast_to(
        [old if new == -1 else new for old, new in zip(x.dims, shape, strict=True)]
    )


@rule("repeat")
def _repeat(x: Labelled, counts: Shape) -> Value:
    return x.tile(counts)


@rule("repeat_interleave")
def _repeated_positions(counts: Value, total: Dim | None) -> Value:
    return repeated_positions(counts, total)


@rule("flip")
@scalar_as_vector
def _flip(x: Labelled, axes: Ints) -> Value:
    return x.flip(axes)


@rule("cat")
def _cat(parts: Values, axis: int, *, dtype: DType) -> Value:
    """PyTorch skips empty vectors, whatever the others' rank."""
    require(parts, "there is nothing to join")
    first, *rest = [x.astype(dtype) for x in parts if x.dims != (0,)] or parts
    return first.concatenate(*rest, axis=axis)


@rule("split_with_sizes_copy")
def _split(x: Labelled, sizes: Shape, axis: int) -> list[Value]:
    return split_sizes(x, sizes, axis)


@rule("stack")
def _stack(parts: Values, axis: int, *, dtype: DType) -> Value:
    return _cat(tuple(x.expand_dims(axis) for x in parts), axis, dtype=dtype)


@rule("slice_copy")
def _slice(x: Labelled, axis: int, start: Dim | None, end: Dim | None, step: int) -> Value:
    return slice_axis(x, axis, *slices.span(start, end, step, _size(x, axis)))


@rule("select_copy")
def _select(x: Labelled, axis: int, index: Dim) -> Value:
    return slice_axis(x, axis, slices.from_end(index, _size(x, axis)), 1).squeeze(axis)


@rule("index_select")
@scalar_as_vector
def _index_select(x: Labelled, axis: int, indices: Value) -> Value:
    return x.take(indices.flatten(), axis)


@rule("index", "_unsafe_index")
def _index(x: Labelled, picks: Picks) -> Value:
    return x[index_key(picks)]


@rule("copy")
def _copy_into(x: Labelled, source: Declared, *_placement: Unused, declared: DType) -> Value:
    return moved(converted(source, declared), lambda y: y.broadcast_to(x.dims))


@rule("gather")
def _gather(x: Labelled, axis: int, indices: Value, _sparse_grad: Unused = None) -> Value:
    source, picks = (v if v.ndim else v.reshape(1) for v in (x, indices))
    return gather_elements(source, picks, axis).reshape(indices.dims)


@rule("embedding")
def _embedding(table: Weights, indices: Value, *_for_training: Unused) -> Value:
    return table.take(indices, 0)


def _pairs(x: Value, pads: Shape) -> list[tuple[Dim, Dim]]:
    """PyTorch's pairs start at the last axis."""
    require(len(pads) % 2 == 0 and len(pads) <= 2 * x.ndim, f"the padding {pads} does not fit")
    return [(0, 0)] * (x.ndim - len(pads) // 2) + [*zip(pads[::2], pads[1::2], strict=True)][::-1]


@rule("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def _reflect(x: Value, pads: Shape) -> Value:
    return pad_or_crop(x, _pairs(x, pads), mode="reflect")


@rule("replication_pad1d", "replication_pad2d", "replication_pad3d")
def _replicate(x: Value, pads: Shape) -> Value:
    return pad_or_crop(x, _pairs(x, pads), mode="edge")


@rule("constant_pad_nd")
def _pad(x: Value, pads: Shape, fill: Value | float) -> Value:
    return pad_or_crop(x, _pairs(x, pads), typed(fill, x.dtype))


@rule("full")
def _full(shape: Shape, fill: Value | float | Dim, *_placement: Unused, dtype: DType) -> Value:
    return typed(fill, dtype).broadcast_to(shape)


@rule("empty", "empty_strided", "empty_permuted")
def _empty(shape: Shape, *_placement: Unused, dtype: DType) -> Value:
    return _full(shape, 0, dtype=dtype)


@rule("prims.iota")
def _iota(count: Dim, start: Dim, step: Dim, *_placement: Unused) -> Value:
    return Value.new_range(start, count, step)


@rule("prims.broadcast_in_dim")
def _broadcast_in_dim(x: Labelled, shape: Shape, axes: Ints) -> Value:
    return x.expand_dims([i for i in range(len(shape)) if i not in axes]).broadcast_to(shape)


@rule("full_like")
def _full_like(x: Labelled, fill: Value | float | Dim, *_placement: Unused, dtype: DType) -> Value:
    return _full(x.dims, fill, dtype=dtype)


@rule("scalar_tensor")
def _scalar_tensor(fill: Value | float | Dim, *_placement: Unused, dtype: DType) -> Value:
    return _full((), fill, dtype=dtype)


def _truncated(number: Any) -> Any:
    return int(number) if isinstance(number, float) else number


# The forms without `out` end with a dtype, a layout, a device and pin_memory, so only the number of
# arguments tells an end or a step from a dtype.
@rule("arange")
def _arange_to(
    end: Dim | float,
    _dtype: Unused,
    _layout: Unused,
    _device: Unused,
    _pin: Unused,
    *,
    dtype: DType,
) -> Value | Array:
    return _arange(end, dtype=dtype)


@rule("arange")
def _arange_between(
    start: Dim | float,
    end: Dim | float,
    _dtype: Unused,
    _layout: Unused,
    _device: Unused,
    _pin: Unused,
    *,
    dtype: DType,
) -> Value | Array:
    return _arange(start, end, dtype=dtype)


@rule("arange")
def _arange(
    start: Dim | float,
    end: Dim | float | None = None,
    step: float = 1,
    *_placement: Unused,
    dtype: DType,
) -> Value | Array:
    """A fixed range of floats is worked out in float64, as in PyTorch."""
    start, end = (0, start) if end is None else (start, end)
    numbers = (number for number in (start, end, step) if isinstance(number, float))
    require(all(map(math.isfinite, numbers)), "the range must be finite")
    if dtype == dtypes.INT64:  # PyTorch drops their fractions before it counts.
        start, end, step = map(_truncated, (start, end, step))
    require(step, "the step cannot be 0")
    length = end - start
    if isinstance(length, int | dims.Symbolic) and step % 1 == 0:
        count = dims.maximum(dims.ceil_divide(length, int(step)), 0)
    else:
        count = dims.maximum(dims.ceil(length / step), 0)
    if dtype in dtypes.FLOATS and isinstance(count, int) and not isinstance(start, dims.Symbolic):
        require(count <= MAX_ELEMENTS, "a range of floats may have 2^26 elements at most")
        return np.arange(count, dtype=np.float64) * step + start
    return scaled(typed(Value.new_range(0, count, 1), dtype), step) + typed(start, dtype)
