"""Constants, shapes, and operators that rearrange elements."""

from __future__ import annotations

import itertools

import numpy as np

from xgraph.compiler.rewrite import size_arithmetic as arithmetic
from xgraph.compiler.rewrite.computed_sizes import computed_shape
from xgraph.compiler.rewrite.sizes import from_sizes, numbers_in
from xgraph.errors import Error
from xgraph.formats.binding import Labelled
from xgraph.formats.composites import pad_or_crop, positions
from xgraph.formats.onnx import operands
from xgraph.formats.onnx.float64 import Float64, is_float64
from xgraph.formats.onnx.operands import Offsets, Operand, lift, plain
from xgraph.formats.onnx.table import choose, rule
from xgraph.formats.onnx.tensors import graph_dtype, stored_dtype
from xgraph.ir import dims, dtypes
from xgraph.ir.dim_arrays import array_evaluator
from xgraph.ir.dims import Dim, Real, Shape
from xgraph.ir.dtypes import Array
from xgraph.ir.node import Floats, Ints
from xgraph.ops.control import computed_range
from xgraph.ops.method import axis_of, check_choice, check_rank
from xgraph.value import Value


@rule("Constant")
def constant_node(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Operand:
    given = [np.array(x, np.float32) for x in (value_float, value_floats) if x is not None]
    given += [np.array(x, np.int64) for x in (value_int, value_ints) if x is not None]
    given += [] if value is None else [value]
    if len(given) != 1:
        raise Error("exactly one value is needed")
    return lift(given[0])


@rule("ConstantOfShape")
def constant_of_shape(shape: Shape, *, value: Array | None = None) -> Operand:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    if not is_float64(fill):
        return plain(lift(fill)).broadcast_to(shape)
    both = Float64.of(fill)
    single, whole = both.single.broadcast_to(shape), both.whole.broadcast_to(shape)
    if dims.is_static(shape):
        return np.broadcast_to(fill, tuple(map(int, shape)))
    return Float64(single, whole, None)


@rule("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    graph_dtype(stored_dtype(stash_type))
    if any(numbers_in(x) is None for x in (start, limit, delta)):
        return computed_range(*(x.reshape(()) for x in (start, limit, delta)))
    read = operands.numbers if start.dtype in dtypes.FLOATS else operands.shape
    (first,), (end,), (step,) = map(read, (start, limit, delta))
    if step == 0:
        raise Error("delta cannot be 0")
    if isinstance(step, int) and not any(isinstance(x, float | Real) for x in (first, end)):
        distance = dims.as_dim(end - first if step > 0 else first - end)
        count = dims.ceil_divide(dims.maximum(distance, 0), abs(step))
        return Value.new_range(dims.as_dim(first), count, step).astype(start.dtype)
    count = arithmetic.ceil(arithmetic.divide(arithmetic.subtract(end, first), step))
    steps = positions(dims.maximum(count, 0)).astype(start.dtype)
    return steps * delta.reshape(()) + start.reshape(())


@rule("EyeLike")
def eye_like(x: Labelled, *, k: int, dtype: int | None = None) -> Value:
    check_rank(x, 2, "the input")
    diagonal = positions(x.dims[0], 1) + k == positions(x.dims[1])
    return diagonal.astype(x.dtype if dtype is None else graph_dtype(stored_dtype(dtype)))


@rule("Identity")
def identity(x: Operand) -> Operand:
    return x


@rule("Shape")
def shape_of(x: Labelled, *, start: int = 0, end: int | None = None) -> Value:
    return from_sizes(x.dims[start:end])


@rule("Size")
def size_of(x: Labelled) -> Value:
    return from_sizes(dims.product(x.dims))


@rule("Reshape")
def reshape(x: Labelled, shape: Operand, *, allowzero: bool = False) -> Value:
    """Even when computed, 0 stands for the input's size on that axis, and -1 for what is left."""
    if isinstance(shape, Value) and (found := computed_shape(x, shape, copies_zeros=not allowzero)):
        return x.reshape(found)
    sizes = list(given := operands.shape(shape))
    for axis, size in enumerate(() if allowzero else given):
        if size == 0:
            sizes[axis] = x.dims[axis]
        elif axis < x.ndim and _is_unrelated(size, x):
            sizes[axis] += x.dims[axis] * arithmetic.equal(size, 0)
    for axis, size in enumerate(() if -1 in given else given):
        if _is_unrelated(size, x) and not dims.never_negative(size):
            others = dims.maximum(dims.product(sizes[:axis] + sizes[axis + 1 :]), 1)
            sizes[axis] += (x.element_count // others + 1) * arithmetic.equal(size, -1)
    return x.reshape(sizes)


def _is_unrelated(size: Dim, x: Value) -> bool:
    """Whether a size is dynamic, and may be 0 or less while x has elements.

    A size that divides the count of elements is left as it is, so that equal sizes stay the same.
    Exporters derive one size in several ways, so that is tried on large numbers, not proved.
    Should such a size be 0 after all, the count does not match, and the run raises an error.
    """
    if isinstance(size, int) or size in x.dims or dims.never_negative(size - 1):
        return False
    names = sorted(dims.names_in(size, x.element_count))
    value_of = array_evaluator({name: np.int64(1009 + 102 * i) for i, name in enumerate(names)})
    count, part = int(value_of(x.element_count)), int(value_of(size))
    return count == 0 or part <= 0 or count % part != 0


@rule("Flatten")
def flatten(x: Labelled, *, axis: int) -> Value:
    cut = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(dims.product(x.dims[:cut]), dims.product(x.dims[cut:]))


@rule("Unsqueeze")
def unsqueeze(x: Labelled, axes: Ints) -> Value:
    return x.expand_dims(axes)


@rule("Transpose")
def transpose(x: Labelled, *, perm: Ints | None = None) -> Value:
    return x.transpose() if perm is None else x.transpose(perm)


@rule("Expand")
def expand(x: Labelled, shape: Shape) -> Value:
    return x.broadcast_to(dims.broadcast_shapes(x.dims, shape))


@rule("Tile")
def tile(x: Labelled, repeats: Shape) -> Value:
    if len(repeats) != x.ndim:
        raise Error(f"{len(repeats)} repeats do not match rank {x.ndim}")
    return x.tile(repeats)


@rule("Concat")
def concat(first: Labelled, *others: Labelled, axis: int) -> Value:
    parts = [first, *others]
    if any((part.dtype, part.quant) != (first.dtype, first.quant) for part in others):
        parts = list(map(plain, parts))
    joined = parts[0].concatenate(*parts[1:], axis=axis)
    filled = [part for part in parts if part.dims[axis] != 0]
    return filled[0] if len(filled) == 1 and filled[0].dims == joined.dims else joined


def split_sizes(x: Value, sizes: Shape, axis: int) -> list[Value]:
    axis = axis_of(axis, x.ndim)
    *starts, total = itertools.accumulate(sizes, initial=0)
    if dims.differ(total, x.dims[axis]):
        raise Error(f"sizes {list(sizes)} do not add up to {x.dims[axis]}")
    before, after = x.dims[:axis], x.dims[axis + 1 :]
    return [
        x.slice([*[0] * len(before), start, *[0] * len(after)], [*before, size, *after])
        for start, size in zip(starts, sizes, strict=True)
    ]


@rule("Split")
def split(
    x: Labelled, split: Shape = (), *, axis: int, num_outputs: int | None = None, outputs: int
) -> tuple[Value, ...]:
    if split:
        return tuple(split_sizes(x, split, axis))
    if num_outputs is None:
        return tuple(x.split(outputs, axis))
    if not outputs <= num_outputs <= 1 << 16:
        raise Error(f"num_outputs is {num_outputs}, but the node has {outputs} outputs")
    total = x.dims[axis]
    size = dims.ceil_divide(total, num_outputs)
    sizes = (*[size] * (num_outputs - 1), total - size * (num_outputs - 1))
    return tuple(split_sizes(x, sizes, axis))


@rule("Pad")
def pad(
    x: Value,
    pads: Offsets,
    constant_value: Value | None = None,
    axes: Ints | None = None,
    *,
    mode: str,
    value: float = 0,
) -> Value:
    """The padding value was an attribute before opset 11. Negative pads remove elements."""
    chosen = range(x.ndim) if axes is None else [axis_of(axis, x.ndim) for axis in axes]
    if len(pads) != 2 * len(chosen):
        raise Error(f"{len(pads)} pads do not match {len(chosen)} axes")
    check_choice(mode, ("constant", "edge", "reflect", "wrap"), "mode")
    given = dict(zip(chosen, zip(pads, pads[len(chosen) :], strict=False), strict=True))
    sides = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode == "constant":
        return pad_or_crop(
            x, sides, value if constant_value is None else constant_value.reshape(())
        )
    # The other modes repeat what the cut has left.
    added = [(dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in sides]
    cut = [(a - c, b - d) for (a, b), (c, d) in zip(sides, added, strict=True)]
    return pad_or_crop(x, cut).pad(added, mode=mode)  # type: ignore[arg-type]


#: How a channel's index splits into a pixel's row and column within its block, and a channel.
_BLOCK_ORDERS = {"DCR": "ijc", "CRD": "cij"}


def _rearrange(x: Value, sizes: dict[str, Dim], old: str, new: str) -> Value:
    return x.reshape([sizes[axis] for axis in old]).transpose([old.index(axis) for axis in new])


@rule("DepthToSpace")
def depth_to_space(x: Labelled, *, blocksize: int, mode: str = "DCR") -> Value:
    check_rank(x, 4, "the input")
    n, channels, h, w = x.dims
    sizes = {"n": n, "c": channels // blocksize**2, "h": h, "w": w, "i": blocksize, "j": blocksize}
    blocks = _rearrange(x, sizes, f"n{choose(_BLOCK_ORDERS, mode, 'mode')}hw", "nchiwj")
    return blocks.reshape(n, sizes["c"], h * blocksize, w * blocksize)


@rule("SpaceToDepth")
def space_to_depth(x: Labelled, *, blocksize: int, mode: str = "DCR") -> Value:
    check_rank(x, 4, "the input")
    n, c, h, w = *x.dims[:2], x.dims[2] // blocksize, x.dims[3] // blocksize
    sizes = {"n": n, "c": c, "h": h, "w": w, "i": blocksize, "j": blocksize}
    blocks = _rearrange(x, sizes, "nchiwj", f"n{choose(_BLOCK_ORDERS, mode, 'mode')}hw")
    return blocks.reshape(n, c * blocksize**2, h, w)
