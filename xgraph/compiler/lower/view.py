"""Buffers, and strided views of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import attrs
import numpy as np

from xgraph.ir import dims
from xgraph.ir.dim_arrays import tabulate
from xgraph.ir.dims import Dim, Number, Shape
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import MAX_ELEMENTS, Ints


class Entries(NamedTuple):
    """An expression of `dims.INDEX`, for each index below a count. C fills them in."""

    entry: Number
    length: Dim
    #: int32, int64 or float32.
    dtype: DType
    #: "run_count" or "entropy", if each run writes that op's result instead.
    varying: str = ""


@attrs.define(eq=False)
class Buffer:
    """Memory. A back end decides where a temporary lives, and whether it needs to exist at all."""

    kind: Literal["input", "output", "constant", "table", "temporary"]
    #: In bytes. Inputs, outputs and temporaries are dense.
    size: Dim
    #: The position among the graph's inputs or outputs.
    index: int = 0
    #: A constant's array, in any layout. Offsets count from its first element.
    data: Array | None = None
    #: What a table holds, end to end.
    entries: tuple[Entries, ...] = ()


class View(NamedTuple):
    """Offset and strides count elements. Strides may be zero or negative.

    With dynamic sizes, a view has a property such as `is_dense` only if it has it for all sizes.
    """

    buffer: Buffer
    dtype: DType
    offset: Dim
    shape: Shape
    strides: Shape

    @classmethod
    def dense(cls, buffer: Buffer, dtype: DType, shape: Shape) -> View:
        return cls(buffer, dtype, 0, shape, dense_strides(shape))

    @classmethod
    def temporary(cls, dtype: DType, shape: Shape) -> View:
        return cls.dense(Buffer("temporary", math.prod(shape) * dtype.itemsize), dtype, shape)

    @classmethod
    def constant(cls, array: Array) -> View:
        width = array.itemsize
        if any(stride % width for stride in array.strides):
            array = array.copy()
        strides = tuple(
            stride // width if size > 1 else 0
            for size, stride in zip(array.shape, array.strides, strict=True)
        )
        return cls(Buffer("constant", array.nbytes, 0, array), array.dtype, 0, array.shape, strides)

    @classmethod
    def table(cls, entry: Number, length: Dim, dtype: DType) -> View:
        """A vector of `Entries`. It is a constant if no dynamic size plays a part."""
        if isinstance(length, int) and dims.names_in(entry) <= {""}:
            return cls.constant(np.array(tabulate(entry, length), dtype))
        entries = Entries(entry * 1.0 if dtype.kind == "f" else entry, length, dtype)
        return cls.dense(
            Buffer("table", length * dtype.itemsize, entries=(entries,)), dtype, (length,)
        )

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    @property
    def fixed_shape(self) -> Ints:
        """For a view such as a constant's. Guards would pin a dynamic size."""
        return tuple(map(int, self.shape))

    @property
    def is_constant(self) -> bool:
        """Whether its elements are known while compiling."""
        place = self.offset, *self.shape, *self.strides
        return self.buffer.data is not None and dims.is_static(place)

    @property
    def is_dense(self) -> bool:
        return _same_strides(self.shape, self.strides, dense_strides(self.shape))

    @property
    def has_dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] in (0, 1) or self.strides[-1] == 1

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for a constant's same view in every program. Keep `buffer.data` alive with it."""
        return id(self.buffer.data), self.offset, self.shape, self.strides

    def without_repeats(self, axes: int) -> View:
        """With size 1 along those of the first axes that only repeat the elements."""
        view = self
        for axis, stride in enumerate(self.strides[:axes]):
            view = view if stride else view.slice(axis, 0, 1)
        return view

    def array(self) -> Array:
        """A constant view's elements, without a copy."""
        data = self.buffer.data
        assert data is not None
        # NumPy's stride tricks do not know ml_dtypes' types, so they work on plain bits.
        bits, width = data.view(f"u{data.itemsize}"), data.itemsize
        start = np.lib.stride_tricks.as_strided(bits, (2,), (int(self.offset) * width,))[1:]
        strides = [int(stride) * width for stride in self.strides]
        return np.lib.stride_tricks.as_strided(start, self.fixed_shape, strides).view(self.dtype)

    def same_elements(self, other: View) -> bool:
        return (
            self.buffer is other.buffer
            and (self.offset, self.shape) == (other.offset, other.shape)
            and _same_strides(self.shape, self.strides, other.strides)
        )

    def transpose(self, axes: Sequence[int]) -> View:
        shape, strides = self.shape, self.strides
        return self.restrided(tuple([shape[i] for i in axes]), tuple([strides[i] for i in axes]))

    def restrided(self, shape: Shape, strides: Shape) -> View:
        return View(self.buffer, self.dtype, self.offset, shape, strides)

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        kept = [
            0 if size in (0, 1) else s for size, s in zip(self.shape, self.strides, strict=True)
        ]
        return self.restrided(shape, (0,) * (len(shape) - len(kept)) + tuple(kept))

    def slice(self, axis: int, start: Dim, size: Dim, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis] * (size != 0)
        is_taken = size not in (0, 1) and abs(step) <= MAX_ELEMENTS
        shape[axis], strides[axis] = size, strides[axis] * step * is_taken
        return View(self.buffer, self.dtype, offset, tuple(shape), tuple(strides))

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in another shape, if strides can express that."""
        if shape == self.shape:
            return self
        if 0 in shape or self.is_dense:
            return self.restrided(shape, dense_strides(shape))
        runs = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]
        strides: list[Dim] = []
        left: Dim = 1
        stride: Dim = 1
        for size in reversed(shape):
            while (rest := dims.exact_quotient(left, size)) is None:
                if not runs:
                    return None
                more, outer = runs.pop()
                if left == 1:
                    stride = outer
                elif outer != stride * left:
                    return None
                left *= more
            strides.append(stride)
            left, stride = rest, stride * size
        return self.restrided(shape, tuple(strides[::-1]))


def _same_strides(shape: Shape, first: Shape, second: Shape) -> bool:
    pairs = zip(shape, first, second, strict=True)
    return first == second or all(a == b or size in (0, 1) for size, a, b in pairs)


def dense_strides(shape: Shape) -> Shape:
    strides: list[Dim] = []
    stride: Dim = 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(strides[::-1])


def coalesce(views: Sequence[View], keep_last: int = 0) -> list[View]:
    """Views of one shape, with as few axes as their strides allow. The last ones may differ."""
    lead = len(views[0].shape) - keep_last
    sizes: list[Dim] = []
    axes: list[int] = []
    for axis, size in enumerate(views[0].shape[:lead]):
        if size == 1:
            continue
        if axes and all(v.strides[axes[-1]] == v.strides[axis] * size for v in views):
            sizes[-1], axes[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            axes.append(axis)
    return [
        v.restrided((*sizes, *v.shape[lead:]), (*[v.strides[i] for i in axes], *v.strides[lead:]))
        for v in views
    ]


def at_least_rank(view: View, rank: int) -> View:
    return view.broadcast((1,) * (rank - len(view.shape)) + view.shape)


def memory_of(array: Array) -> tuple[Array, int]:
    """The bytes that an array of any layout spans, and the offset of its first element there."""
    array = np.asarray(array)
    if array.flags.c_contiguous:
        return array.reshape(-1).view(np.uint8), 0
    low, high = np.lib.array_utils.byte_bounds(array)
    start, width = array.__array_interface__["data"][0] - low, array.itemsize
    whole = View.constant(array)._replace(offset=-start // width)
    return whole.restrided(((high - low) // width,), (1,)).array().view(np.uint8), start
