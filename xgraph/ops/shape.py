"""Ops that rearrange elements without choosing among them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import ANY, Array
from xgraph.ir.node import Ints, Node, Op, Typed, check_limits
from xgraph.ir.quant import Quant
from xgraph.ops.control import with_simple_size
from xgraph.ops.method import (
    Axes,
    DimLike,
    Operand,
    axes_of,
    axis_of,
    check_axis,
    check_choice,
    check_image,
    check_rank,
    check_size,
    common_dtype,
    integer,
    method,
)

if TYPE_CHECKING:
    from xgraph.value import Value

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def _reshape_rule(x: Node, *, shape: Shape) -> Typed:
    check_limits(shape)
    have, want = dims.product(x.dims), dims.product(shape)
    if dims.differ(have, want):
        raise Error(f"{have} elements cannot take shape {shape}; one size may be -1 to infer it")
    return shape, x.real_dtype


def _transpose_rule(x: Node, *, axes: Ints) -> Typed:
    if sorted(axes) != list(range(x.ndim)):
        raise Error(f"axes {axes} must name each of the {x.ndim} axes once")
    return tuple(x.dims[axis] for axis in axes), x.real_dtype


def _broadcast_rule(x: Node, *, shape: Shape) -> Typed:
    pairs = zip(reversed(x.dims), reversed(shape), strict=False)
    if x.ndim > len(shape) or not all(itertools.starmap(dims.stretches_to, pairs)):
        raise Error(f"cannot broadcast to {shape}; sizes, from the last axis, must match or be 1")
    return shape, x.real_dtype


def _concatenate_rule(first: Node, *others: Node, axis: int) -> Typed:
    check_axis(axis, first.ndim)
    shape = list(first.dims)
    for other in others:
        check_rank(other, first.ndim, "every operand")
        for i, dim in enumerate(other.dims):
            if i == axis:
                shape[i] += dim
            elif dims.differ(dim, shape[i]):
                raise Error(f"sizes {shape[i]} and {dim} differ on axis {i}; only axis {axis} may")
            elif isinstance(dim, int):
                shape[i] = dim
    return tuple(shape), common_dtype(ANY, first, *others)


def _pad_rule(x: Node, value: Node, *, before: Shape, after: Shape) -> Typed:
    check_rank(value, 0, "the padding value")
    if len(before) != x.ndim or len(after) != x.ndim:
        raise Error(f"give one (before, after) pair for each of the {x.ndim} axes")
    if any(dims.less(size, 0) for size in before + after):
        raise Error("padding must not be negative; slice to remove elements")
    shape = tuple(a + b + c for a, b, c in zip(before, x.dims, after, strict=True))
    return shape, common_dtype(ANY, x, value)


def _pad(x: Array, value: Array, *, before: Ints, after: Ints) -> Array:
    return np.pad(x, list(zip(before, after, strict=True)), constant_values=value) if x.ndim else x


RESHAPE = Op("reshape", _reshape_rule, lambda x, *, shape: x.reshape(shape), "moves")
TRANSPOSE = Op("transpose", _transpose_rule, np.transpose, "moves")
BROADCAST = Op("broadcast_to", _broadcast_rule, np.broadcast_to, "moves")
CONCATENATE = Op(
    "concatenate", _concatenate_rule, lambda *xs, axis: np.concatenate(xs, axis), "keeps"
)
PAD = Op("pad", _pad_rule, _pad, "keeps")


def inverse(axes: Sequence[int]) -> Ints:
    """The axes of the transpose that undoes this one."""
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def _inferred(shape: Shape, count: Dim) -> Shape:
    """`shape`, with its -1 replaced so that it holds `count` elements."""
    check_limits(tuple(1 if size == -1 else size for size in shape))
    if -1 not in shape:
        return shape
    known = dims.product(size for size in shape if size != -1)
    if shape.count(-1) > 1 or known == 0:
        raise Error(f"the -1 in {shape} could be any size; give that size")
    if isinstance(count, int) and isinstance(known, int) and count % known:
        raise Error(f"{count} elements cannot take shape {shape}: {known} does not divide them")
    return tuple(count // known if size == -1 else size for size in shape)


def _spread(items: tuple[Any, ...]) -> Any:
    """Arguments that may come as one sequence or one by one."""
    single = len(items) == 1 and isinstance(items[0], Iterable) and not isinstance(items[0], str)
    return items[0] if single and getattr(items[0], "ndim", None) != 0 else items


def _joined(x: Any, others: tuple[Any, ...], axis: int) -> tuple[list[Value], int]:
    """The operands and axis of f([a, b], axis), a.f(b, axis=axis) or a.f([b], axis)."""
    if others and isinstance(others[-1], int | np.integer):
        *rest, axis = others
        others = tuple(rest)
    first, *items = (
        item
        for part in (x, *others)
        for item in (part if isinstance(part, list | tuple) else [part])
    )
    return [first, *map(first.operand, items)], axis


class ShapeOps:
    __slots__ = ()

    @method
    def reshape(x: Value, *shape: DimLike | Sequence[DimLike]) -> Value:
        """The same elements in a new shape. One size may be -1, to be inferred."""
        sizes = _inferred(dims.as_shape(_spread(shape)), x.element_count)
        return x if sizes == x.dims else x.apply(RESHAPE, x, shape=sizes)

    @method
    def copy(x: Value) -> Value:
        """The same elements, as a node of their own."""
        return x.apply(RESHAPE, x, shape=x.dims)

    @method
    def flatten(x: Value) -> Value:
        """All the elements along one axis."""
        return x.reshape([x.element_count])

    @method
    def expand_dims(x: Value, axis: int | Sequence[int]) -> Value:
        """Inserts axes of size 1, at these positions of the result."""
        shape, axes = list(x.dims), list(_spread((axis,)))
        for position in axes_of(axes, x.ndim + len(axes)):
            shape.insert(position, 1)
        return x.reshape(shape)

    @method
    def squeeze(x: Value, axis: Axes = None) -> Value:
        """Removes the given axes of size 1, or all of them."""
        axes = (
            [i for i, dim in enumerate(x.dims) if dim == 1]
            if axis is None
            else axes_of(axis, x.ndim)
        )
        if any(dims.differ(x.dims[i], 1) for i in axes):
            raise Error(f"axis {axis} does not have size 1")
        return x.reshape([dim for i, dim in enumerate(x.dims) if i not in axes])

    @method
    def fuse_dims(x: Value, axis: int, count: int) -> Value:
        """Merges `count` axes, from `axis` on, into one."""
        first = axis_of(axis, x.ndim)
        end = first + integer(count, "count")
        if not first < end <= x.ndim:
            raise Error(f"there are not {count} axes from axis {axis} on")
        return x.reshape((*x.dims[:first], dims.product(x.dims[first:end]), *x.dims[end:]))

    @method
    def split_dim(x: Value, axis: int, sizes: Sequence[DimLike]) -> Value:
        """Splits one axis into several. One size may be -1, to be inferred."""
        index = axis_of(axis, x.ndim)
        parts = _inferred(dims.as_shape(sizes), x.dims[index])
        check_size(dims.product(parts), x.dims[index], f"the product of {parts}")
        return x.reshape((*x.dims[:index], *parts, *x.dims[index + 1 :]))

    @method
    def transpose(x: Value, *axes: int | Sequence[int]) -> Value:
        """Axis i of the result is axis axes[i] of x. With no axes, reverses them."""
        order = tuple(
            axis_of(axis, x.ndim) for axis in (_spread(axes) if axes else range(x.ndim)[::-1])
        )
        return x if order == tuple(range(x.ndim)) else x.apply(TRANSPOSE, x, axes=order)

    @method
    def swapaxes(x: Value, axis1: int, axis2: int) -> Value:
        """Exchanges two axes."""
        a, b = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
        return x.transpose([{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])

    @method
    def moveaxis(x: Value, source: int, destination: int) -> Value:
        """Moves one axis and keeps the order of the others."""
        order = list(range(x.ndim))
        order.insert(axis_of(destination, x.ndim), order.pop(axis_of(source, x.ndim)))
        return x.transpose(order)

    @method
    def broadcast_to(x: Value, shape: Sequence[DimLike]) -> Value:
        """Repeats x along new leading axes and axes of size 1."""
        sizes = dims.as_shape(shape)
        return x if sizes == x.dims else x.apply(BROADCAST, x, shape=sizes)

    @method
    def tile(x: Value, reps: DimLike | Sequence[DimLike]) -> Value:
        """Repeats x whole, `reps` times along each axis."""
        counts = dims.as_shape(reps)
        x = x.expand_dims(range(len(counts) - x.ndim))
        for axis, count in enumerate(counts, x.ndim - len(counts)):
            if count != 1:
                repeated = x.expand_dims(axis).broadcast_to((*x.dims[:axis], count, *x.dims[axis:]))
                x = repeated.fuse_dims(axis, 2)
        return x

    @method
    def concatenate(x: Value, *others: Any, axis: int = 0, quant: Quant | None = None) -> Value:
        """Joins along an axis: `b.concatenate([x, y], axis)` or `x.concatenate(y, axis=)`."""
        parts, axis = _joined(x, others, axis)
        axis = axis_of(axis, parts[0].ndim)
        return with_simple_size(parts[0].apply(CONCATENATE, *parts, axis=axis, quant=quant), axis)

    concat = concatenate

    @method
    def stack(x: Value, *others: Any, axis: int = 0) -> Value:
        """Joins values along a new axis; called as `concatenate` is."""
        parts, axis = _joined(x, others, axis)
        first, *rest = (part.expand_dims(axis) for part in parts)
        return first.concatenate(*rest, axis=axis)

    @method
    def split(x: Value, sections: int | Sequence[DimLike], axis: int = 0) -> list[Value]:
        """Cuts an axis into equal parts, or at the given indices."""
        index = axis_of(axis, x.ndim)
        size = x.dims[index]
        if isinstance(sections, Iterable):
            cuts: list[Any] = [None, *dims.as_shape(sections), None]
            return [
                x[(slice(None),) * index + (slice(*ends),)] for ends in itertools.pairwise(cuts)
            ]
        if integer(sections, "sections") < 1 or dims.differ(size % sections, 0):
            raise Error(f"{size} elements do not split into {sections} equal parts; give indices")
        parts = (
            x
            if isinstance(size, int)
            else x.split_dim(index, (sections, size // sections)).fuse_dims(index, 2)
        )
        shape = (*x.dims[:index], size // sections, *x.dims[index + 1 :])
        starts: list[Dim] = [0] * x.ndim
        return [
            parts.slice([*starts[:index], shape[index] * i, *starts[index + 1 :]], shape)
            for i in range(sections)
        ]

    even_split = split

    @method
    def pad(
        x: Value,
        pad_width: Any,
        constant_values: Operand = 0,
        *,
        mode: PadMode = "constant",
    ) -> Value:
        """Pads as NumPy does: `pad_width` is a size, (before, after), or a pair for each axis."""
        if type(constant_values) is str:
            raise Error(f"name the argument, as in mode={constant_values!r}")
        check_choice(mode, get_args(PadMode), "mode")
        try:
            widths = np.broadcast_to(np.array(pad_width, dtype=object), (x.ndim, 2))
        except ValueError:
            raise Error(f"give one (before, after) pair for each of the {x.ndim} axes") from None
        before, after = dims.as_shape(widths[:, 0]), dims.as_shape(widths[:, 1])
        padded = x.apply(PAD, x, x.operand(constant_values), before=before, after=after)
        if mode == "constant":
            return padded
        for axis, size in enumerate(x.dims):
            parts = [x]
            for place, start, width in (0, -before[axis], before[axis]), (2, size, after[axis]):
                if width != 0:
                    positions = _fold_positions(x.new_range(start, width, 1), size, mode)
                    parts.insert(place, x.take(positions, axis))
            x = parts[0].concatenate(*parts[1:], axis=axis) if parts[1:] else x
        return x

    @method
    def depth_to_space(x: Value, block_size: int) -> Value:
        """[n, h, w, block * block * c] to [n, h * block, w * block, c]."""
        batch, height, width, channels = _image(x, block_size)
        _check_multiple(channels, block_size**2, "the channel count")
        blocks = x.reshape(batch, height, width, block_size, block_size, channels // block_size**2)
        return blocks.swapaxes(2, 3).fuse_dims(1, 2).fuse_dims(2, 2)

    @method
    def space_to_depth(x: Value, block_size: int) -> Value:
        """[n, h * block, w * block, c] to [n, h, w, block * block * c]."""
        batch, height, width, channels = _image(x, block_size)
        _check_multiple(height, block_size, "the height")
        _check_multiple(width, block_size, "the width")
        blocks = x.reshape(
            batch, height // block_size, block_size, width // block_size, block_size, channels
        )
        return blocks.swapaxes(2, 3).fuse_dims(3, 3)


def _image(x: Node, block_size: int) -> Shape:
    check_image(x)
    if integer(block_size, "block_size") < 1:
        raise Error(f"block_size must be positive, not {block_size}")
    return x.dims


def _check_multiple(size: Dim, factor: int, what: str) -> None:
    if isinstance(size, int) and size % factor:
        raise Error(f"{what} must be a multiple of {factor}, not {size}; pad or slice the input")


def _fold_positions(positions: Value, size: Dim, mode: str) -> Value:
    """Brings positions beyond either end back inside an axis."""
    if mode == "edge":
        return positions.maximum(0).minimum(size - 1)
    if mode == "wrap":
        return positions % size
    period = 2 * size if mode == "symmetric" else dims.maximum(2 * size - 2, 1)
    turned = positions % period
    return turned.minimum(-turned + (period - (mode == "symmetric")))
