"""Operators that make, move or pick elements."""

from __future__ import annotations

import itertools
import math

from xgraph.formats.composites import along, flat_indices, gather_elements, pad_or_crop
from xgraph.formats.executorch.aten.arithmetic import typed
from xgraph.formats.executorch.aten.table import Labelled, Picks, Unused, Values, rule
from xgraph.formats.foreign import require
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import DType
from xgraph.ir.node import MAX_RANK, Ints
from xgraph.ops.method import axes_of, axis_of
from xgraph.ops.shape import inverse
from xgraph.value import Value


# Every result is converted to its declared dtype, and memory order is no concern of a graph.
@rule("clone", "alias_copy", "detach_copy", "lift_fresh_copy", "_to_copy", "et_vk.prepack")
@rule("dim_order_ops._to_dim_order_copy", "dim_order_ops._clone_dim_order")
def _copy(x: Value, *_placement: Unused) -> Value:
    return x


@rule("sym_size")
def _size(x: Labelled, axis: int) -> Dim:
    return x.dims[axis_of(axis, x.ndim)]


@rule("view_copy", "executorch_prim.et_view")
def _view(x: Labelled, shape: Shape) -> Value:
    return x.reshape(shape)


@rule("as_strided_copy")
def _as_strided(x: Labelled, shape: Ints, strides: Ints, offset: int | None) -> Value:
    require(
        len(shape) == len(strides) <= MAX_RANK, f"give sizes and strides for up to {MAX_RANK} axes"
    )
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    sizes = [shape[axis] for axis in order]
    dense = all(
        n == 1 or strides[order[i]] == math.prod(sizes[i + 1 :]) for i, n in enumerate(sizes)
    )
    if dense:
        run = x.flatten().slice([offset or 0], [math.prod(sizes)])
        return run.reshape(sizes).transpose(inverse(order))
    positions = Value.lift(offset or 0)
    for size, stride in zip(shape, strides, strict=True):
        positions = positions.expand_dims(-1) + Value.new_range(0, size, stride)
    return x.take(positions)


@rule("permute_copy")
def _permute(x: Labelled, axes: Ints) -> Value:
    return x.transpose(axes)


@rule("transpose_copy", "t_copy")
def _transpose(x: Labelled, first: int = 0, second: int = -1) -> Value:
    return x.swapaxes(first, second)


@rule("unsqueeze_copy")
def _unsqueeze(x: Labelled, axis: int) -> Value:
    return x.expand_dims(axis)


@rule("squeeze_copy")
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


@rule("flip")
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
    return x.split(list(itertools.accumulate(sizes))[:-1], axis)


@rule("stack")
def _stack(parts: Values, axis: int, *, dtype: DType) -> Value:
    return _cat(tuple(x.expand_dims(axis) for x in parts), axis, dtype=dtype)


@rule("slice_copy")
def _slice(x: Labelled, axis: int, start: Dim | None, end: Dim | None, step: int) -> Value:
    return along(x, axis, slice(start, end, step))


@rule("select_copy")
def _select(x: Labelled, axis: int, index: Dim) -> Value:
    return along(x, axis, index)


@rule("index_select")
def _index_select(x: Labelled, axis: int, indices: Value) -> Value:
    return x.take(indices.flatten(), axis)


@rule("index")
def _index(x: Labelled, picks: Picks) -> Value:
    """Index arrays on neighbouring axes broadcast together, and pick from those axes as one."""
    axes = [axis for axis, pick in enumerate(picks) if pick is not None]
    require(axes and axes[-1] - axes[0] < len(axes), "the indexed axes must be neighbours")
    coordinates = [pick for pick in picks if pick is not None]
    merged, sizes = x.fuse_dims(axes[0], len(axes)), x.dims[axes[0] : axes[-1] + 1]
    flat = coordinates[0] if len(axes) == 1 else flat_indices(coordinates, sizes, Value.lift(0))
    return merged.take(flat, axes[0])


@rule("gather")
def _gather(x: Labelled, axis: int, indices: Value, _sparse_grad: Unused = None) -> Value:
    return gather_elements(x, indices, axis)


@rule("embedding")
def _embedding(table: Value, indices: Value, *_for_training: Unused) -> Value:
    return table.take(indices, 0)


def _pairs(x: Value, pads: Shape) -> list[tuple[Dim, Dim]]:
    """PyTorch's pairs start at the last axis."""
    require(len(pads) % 2 == 0 and len(pads) <= 2 * x.ndim, f"the padding {pads} does not fit")
    return [(0, 0)] * (x.ndim - len(pads) // 2) + [*zip(pads[::2], pads[1::2], strict=True)][::-1]


@rule("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def _reflect(x: Value, pads: Shape) -> Value:
    return x.pad(_pairs(x, pads), mode="reflect")


@rule("replication_pad1d", "replication_pad2d", "replication_pad3d")
def _replicate(x: Value, pads: Shape) -> Value:
    return x.pad(_pairs(x, pads), mode="edge")


@rule("constant_pad_nd")
def _pad(x: Value, pads: Shape, fill: float) -> Value:
    return pad_or_crop(x, _pairs(x, pads), fill)


@rule("full")
def _full(shape: Shape, fill: float | Dim, *_placement: Unused, dtype: DType) -> Value:
    return Value.lift(fill).astype(dtype).broadcast_to(shape)


@rule("full_like")
def _full_like(x: Labelled, fill: float, *_placement: Unused, dtype: DType) -> Value:
    return _full(x.dims, fill, dtype=dtype)


@rule("scalar_tensor")
def _scalar_tensor(fill: float | Dim, *_placement: Unused, dtype: DType) -> Value:
    return _full((), fill, dtype=dtype)


@rule("arange")
def _arange(
    start: Dim | float,
    end: Dim | float | None = None,
    step: float | None = None,
    *_placement: Unused,
    dtype: DType,
) -> Value:
    start, end, step = (0, start, 1) if end is None else (start, end, 1 if step is None else step)
    require(step, "the step cannot be 0")
    if isinstance(start, dims.Symbolic) or isinstance(end, dims.Symbolic):
        require(step > 0 and step % 1 == 0, "a dynamic range needs a positive whole step")
        count = dims.ceil_divide(dims.as_dim(end) - dims.as_dim(start), int(step))
    else:
        require(math.isfinite((end - start) / step), "the range must be finite")
        count = math.ceil((end - start) / step)
    return typed(Value.new_range(0, count, 1), dtype) * step + typed(start, dtype)
