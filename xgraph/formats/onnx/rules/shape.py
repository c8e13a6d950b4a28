"""Constants, shapes, and operators that rearrange elements."""

from __future__ import annotations

import itertools
import math

import numpy as np

from xgraph.compiler.rewrite.sizes import from_sizes
from xgraph.errors import Error
from xgraph.formats import composites
from xgraph.formats.composites import pad_or_crop, positions
from xgraph.formats.onnx import operands
from xgraph.formats.onnx.operands import Labelled, Operand, constant, lift, plain
from xgraph.formats.onnx.table import choose, rule
from xgraph.formats.onnx.tensors import graph_dtype, stored_dtype
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import Array
from xgraph.ir.node import Floats, Ints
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
def constant_of_shape(shape: Shape, *, value: Array | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return plain(lift(fill)).broadcast_to(shape)


@rule("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    bounds = start, limit, delta
    dynamic = any(x.data is None and x.owner is None for x in bounds)
    if start.dtype in dtypes.FLOATS and not dynamic:
        first, end, step = (float(constant(x).item()) for x in bounds)
        steps = positions(max(math.ceil((end - first) / step), 0))
        dtype = dtypes.FLOAT32 if stash_type == 1 else graph_dtype(stored_dtype(stash_type))
        return (steps.astype(dtype) * step + first).astype(start.dtype)
    low, high, stride = map(operands.dim, bounds)
    if not isinstance(stride, int) or not stride:
        raise Error(f"delta must be fixed and not 0, but is {stride}")
    distance = high - low if stride > 0 else low - high
    # Counting from 0 up to a dynamic size needs no clipping, even if its sign is hard to prove.
    distance = (
        distance
        if low == 0 and stride > 0 and isinstance(high, dims.Symbolic)
        else dims.maximum(distance, 0)
    )
    return Value.new_range(low, dims.ceil_divide(distance, abs(stride)), stride).astype(start.dtype)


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
def reshape(x: Labelled, shape: Shape, *, allowzero: bool = False) -> Value:
    return x.reshape([x.dims[i] if n == 0 and not allowzero else n for i, n in enumerate(shape)])


@rule("Flatten")
def flatten(x: Labelled, *, axis: int) -> Value:
    cut = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(dims.product(x.dims[:cut]), dims.product(x.dims[cut:]))


@rule("Squeeze")
def squeeze(x: Labelled, axes: Ints | None = None) -> Value:
    return composites.squeeze(x, axes)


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
    if any(part.quant != first.quant for part in others):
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
    pads: Shape,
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
