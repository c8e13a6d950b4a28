"""Operators that make, move or pick elements."""

from __future__ import annotations

import numpy as np

from xgraph.builder import Builder
from xgraph.compiler.rewrite.computed_sizes import computed_shape
from xgraph.compiler.rewrite.sizes import from_sizes
from xgraph.formats import slices
from xgraph.formats.composites import (
    gather_nd,
    positions,
    split_sizes,
    squeeze,
)
from xgraph.formats.foreign import entry, relabelled, require
from xgraph.formats.tflite.layers import signed
from xgraph.formats.tflite.table import RULES, Call, Rule, rule
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import Array
from xgraph.ops.control import computed_range
from xgraph.ops.method import axis_of, check_rank
from xgraph.ops.shape import inverse
from xgraph.value import Value

_MAX_FLOAT_RANGE = 1 << 26

RULES |= {
    "BROADCAST_ARGS": Rule(lambda c: from_sizes(dims.broadcast_shapes(c.sizes(0), c.sizes(1)))),
    "BROADCAST_TO": Rule(lambda c: c[0].broadcast_to(c.sizes(1))),
    "DENSIFY": Rule(lambda c: c[0]),  # Every constant is read dense.
    "DEPTH_TO_SPACE": Rule(lambda c: c[0].depth_to_space(c.options.block_size), "DepthToSpace"),
    "EXPAND_DIMS": Rule(lambda c: c[0].expand_dims(c.number(1))),
    "FILL": Rule(lambda c: c[1].broadcast_to(c.sizes(0))),
    "GATHER_ND": Rule(lambda c: gather_nd(c.stored(0), c[1])),
    "RANK": Rule(lambda c: Value.lift(c[0].ndim)),
    "REVERSE_V2": Rule(lambda c: c[0].flip(c.ints(1))),
    "SHAPE": Rule(lambda c: from_sizes(c[0].dims), "Shape"),
    "SPACE_TO_DEPTH": Rule(lambda c: c[0].space_to_depth(c.options.block_size), "SpaceToDepth"),
    "SQUEEZE": Rule(lambda c: squeeze(c[0], c.options.squeeze_dims or None), "Squeeze"),
    "TILE": Rule(lambda c: c[0].tile(c.sizes(1))),
    "TRANSPOSE": Rule(lambda c: c[0].transpose(c.ints(1))),
    "ZEROS_LIKE": Rule(lambda c: c[0].operand(0).broadcast_to(c[0].dims)),
}


@rule("RESHAPE", "Reshape")
def _reshape(c: Call) -> Value:
    x, shape = c.stored(0), c.options.new_shape
    if c.has(1) and c[1].ndim == 1:
        shape = computed_shape(x, c[1]) or c.sizes(1)
    elif shape == (0,):  # Old converters write a scalar's shape so.
        shape = ()
    if 0 in shape and 0 in x.dims and shape.count(-1) == 1:
        # The -1 is inferred from the sizes that are not 0.
        have, known = (dims.product(n for n in s if n not in (0, -1)) for s in (x.dims, shape))
        shape = tuple(have // known if size == -1 else size for size in shape)
    return x.reshape(shape)


@rule("CONCATENATION", "Concatenation")
def _concatenate(c: Call) -> Value:
    first, *rest = c.operands()
    return first.concatenate(*rest, axis=c.options.axis, quant=c.quant(first))


@rule("PACK", "Pack")
def _pack(c: Call) -> Value:
    first, *rest = c.operands()
    return first.stack(*rest, axis=c.options.axis)


@rule("UNPACK", "Unpack")
def _unpack(c: Call) -> list[Value]:
    return [part.squeeze(c.options.axis) for part in c[0].split(len(c.outputs), c.options.axis)]


@rule("SPLIT", "Split")
def _split(c: Call) -> list[Value]:
    return c[1].split(len(c.outputs), c.number(0))


@rule("SPLIT_V", "SplitV")
def _split_sizes(c: Call) -> list[Value]:
    x, sizes, axis = c[0], c.sizes(1), axis_of(c.number(2), c[0].ndim)
    rest = x.dims[axis] - sum(size for size in sizes if size != -1)
    return split_sizes(x, [rest if size == -1 else size for size in sizes], axis)


def _pairs(c: Call, position: int, count: int) -> Array:
    require(c[position].dims == (count, 2), f"input {position} must hold {count} pairs")
    return np.array(c.sizes(position), object).reshape(count, 2)


@rule("PAD")
@rule("PADV2")
def _pad(c: Call) -> Value:
    x = relabelled(c[0], c.quant(c[0]))
    return x.pad(_pairs(c, 1, x.ndim), c[2].dequantize().reshape(()) if c.has(2) else 0)


@rule("MIRROR_PAD", "MirrorPad")
def _mirror_pad(c: Call) -> Value:
    return c[0].pad(_pairs(c, 1, c[0].ndim), mode="symmetric" if c.options.symmetric else "reflect")


@rule("SLICE")
def _slice(c: Call) -> Value:
    x, starts, sizes = c[0], c.sizes(1), c.offsets(2)
    require(len(starts) == len(sizes) == x.ndim, "each axis needs a start and a size")
    return x.slice(starts, list(map(_slice_size, x.dims, starts, sizes)))


def _slice_size(whole: Dim, start: Dim, size: Dim) -> Dim:
    """-1 takes the rest of the axis, and a dynamic size may turn out to be -1."""
    rest = whole - start
    if isinstance(size, int) or dims.never_negative(size):
        return rest if size == -1 else size
    return dims.maximum(size, 0) if rest == size + 1 else slices.from_end(size, rest + 1)


@rule("DYNAMIC_UPDATE_SLICE")
def _update_slice(c: Call) -> Value:
    """A start is moved so that the update fits."""
    x, update, starts = c[0], c[1], c[2].astype(dtypes.INT64)
    require(starts.dims == (x.ndim,) == (update.ndim,), "each axis needs a start")
    axes = [axis for axis in range(x.ndim) if update.dims[axis] != x.dims[axis]]
    indices = [
        starts[axis].maximum(0).minimum(x.dims[axis] - update.dims[axis])
        + positions(update.dims[axis], len(axes) - 1 - i)
        for i, axis in enumerate(axes)
    ]
    order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
    updated = x.transpose(order).at[tuple(indices)].set(update.transpose(order))
    return updated.transpose(inverse(tuple(order)))


@rule("STRIDED_SLICE", "StridedSlice")
def _strided_slice(c: Call) -> Value:
    """Bit i of each mask says how to read entry i of the starts, ends and steps."""
    x, options, columns = c[0], c.options, (c.offsets(1), c.offsets(2), c.ints(3))
    require(len(set(map(len, columns))) == 1, "there must be as many starts as ends and steps")
    entries = range(len(columns[0]))
    spread = [i for i in entries if options.ellipsis_mask >> i & 1]
    added = [i for i in entries if options.new_axis_mask >> i & 1 and i not in spread]
    skipped = x.ndim - (len(entries) - len(spread) - len(added))
    require(skipped >= 0 and len(spread) < 2, f"there are too many indices for rank {x.ndim}")
    spans: list[tuple[Dim, Dim, int]] = []
    shape: Shape = ()
    for i, (start, end, step) in enumerate(zip(*columns, strict=True)):
        remaining = x.dims[len(spans) :]
        first = None if options.begin_mask >> i & 1 else start
        last = None if options.end_mask >> i & 1 else end
        if i in spread:
            spans += [(0, size, 1) for size in remaining[:skipped]]
            shape += remaining[:skipped]
        elif i in added:
            shape += (1,)
        elif options.shrink_axis_mask >> i & 1:
            spans.append((slices.from_end(first or 0, remaining[0]), 1, 1))
        else:
            stop = None if options.offset else last
            first, count, _ = slices.span(first, stop, step, remaining[0])
            if options.offset:  # The end is a length, and LiteRT sizes the result by it alone.
                count = dims.minimum(count, dims.maximum(dims.ceil_divide(end, step), 0))
            spans.append((first, count, step))
            shape += (count,)
    rest = x.dims[len(spans) :]
    spans += [(0, size, 1) for size in rest]
    return (x.slice(*zip(*spans, strict=True)) if spans else x).reshape(shape + rest)


def _take(x: Value, indices: Value, axis: int) -> Value:
    """Also picks from constants with many scales, without widening them whole."""
    quant = x.quant
    if x.data is None or quant is None or (quant.per_tensor and x.dtype != dtypes.INT4):
        return x.take(indices, axis)
    if quant.block or quant.zero_point.any() or quant.axis not in (None, axis_of(axis, x.ndim)):
        return x.dequantize().take(indices, axis)
    stored = Value.new_constant(x.data.astype(dtypes.INT8, copy=False)).take(indices, axis)
    scales = Value.new_constant(quant.spread(x.data.shape)[0])
    return stored.astype(dtypes.FLOAT32) * (scales if quant.per_tensor else scales.take(indices, 0))


@rule("EMBEDDING_LOOKUP")
def _embedding(c: Call) -> Value:
    return _take(signed(c.stored(1)) if c.dtype in dtypes.FLOATS else c[1], c[0], 0)


@rule("GATHER", "Gather")
def _gather(c: Call) -> Value:
    x, indices, axis = c.stored(0), c[1], axis_of(c.options.axis, c[0].ndim)
    batch = c.options.batch_dims + (indices.ndim if c.options.batch_dims < 0 else 0)
    if not batch:
        return _take(x, indices, axis)
    require(0 < batch <= min(axis, indices.ndim), f"batch_dims cannot be {batch}")
    picked = indices.dims[batch:]
    spread = (*[1] * (axis - batch), dims.product(picked), *[1] * (x.ndim - 1 - axis))
    result = x.take_along_axis(indices.reshape(*indices.dims[:batch], *spread), axis)
    return result.reshape((*x.dims[:axis], *picked, *x.dims[axis + 1 :]))


@rule("ONE_HOT", "OneHot")
def _one_hot(c: Call) -> Value:
    depth = entry(c.sizes(1), 0, "depth")
    hot = c[0].expand_dims(-1) == positions(depth).astype(c[0].dtype)
    return hot.moveaxis(-1, c.options.axis).where(c[2].reshape(()), c[3].reshape(()))


@rule("RANGE")
def _range(c: Call) -> Value:
    if any(x.owner is not None for x in c.operands()):
        return computed_range(*(c[i].reshape(()) for i in range(3)))
    if c.dtype in dtypes.INTEGERS:
        start, end = (entry(c.sizes(i), 0, "bound") for i in (0, 1))
        return Builder().arange(start, end, c.number(2))
    numbers = [x.data.reshape(()) for x in c.operands() if x.data is not None and x.data.size == 1]
    require(len(numbers) == 3, "a range of floats needs a constant start, end and step")
    start, end, delta = np.array(numbers, np.float32)
    with np.errstate(all="ignore"):
        count = np.ceil((end - start) / delta)
    require(count <= _MAX_FLOAT_RANGE, "a range of floats may have 2^26 elements at most")
    # LiteRT adds the step again and again, so its rounding errors add up.
    steps = np.full(int(max(count, 0)), delta)
    steps[:1] = start
    return Value.new_constant(steps.cumsum())


def _blocks(c: Call) -> tuple[Value, int, int, Array]:
    """An image, its block's height and width, and its margins. A sequence gets a height of 1."""
    x, block = c[0], c.ints(1)
    require(x.ndim == len(block) + 2 and min(block, default=0) > 0, "the block does not fit")
    margins = _pairs(c, 2, len(block))
    if x.ndim == 3:
        x, block, margins = x.expand_dims(1), (1, *block), np.concatenate([[[0, 0]], margins])
    check_rank(x, 4, "the input")
    return x, block[0], block[1], margins


@rule("SPACE_TO_BATCH_ND")
def _space_to_batch(c: Call) -> Value:
    x, height, width, padding = _blocks(c)
    x = x.pad([(0, 0), *padding, (0, 0)]).split_dim(2, (-1, width)).split_dim(1, (-1, height))
    return x.transpose(2, 4, 0, 1, 3, 5).fuse_dims(0, 3).squeeze([1] * (c[0].ndim == 3))


@rule("BATCH_TO_SPACE_ND")
def _batch_to_space(c: Call) -> Value:
    x, height, width, ((top, bottom), (left, right)) = _blocks(c)
    x = x.split_dim(0, (height, width, -1)).transpose(2, 3, 0, 4, 1, 5)
    x = x.fuse_dims(3, 2).fuse_dims(1, 2)
    size = x.dims[0], x.dims[1] - top - bottom, x.dims[2] - left - right, x.dims[3]
    return x.slice((0, top, left, 0), size).squeeze([1] * (c[0].ndim == 3))
