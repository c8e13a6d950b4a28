"""Buffers, and strided views of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import attrs
import numpy as np

from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints


@attrs.define(eq=False)
class Buffer:
    """Memory. A back end decides where a temporary lives, and whether it needs to exist at all."""

    kind: Literal["input", "output", "constant", "temporary"]
    #: In bytes. Inputs, outputs and temporaries are dense.
    size: int
    #: The position among the graph's inputs or outputs.
    index: int = 0
    #: A constant's array, in any layout. Offsets count from its first element.
    data: Array | None = None


class View(NamedTuple):
    """Offset and strides count elements. Strides may be zero or negative."""

    buffer: Buffer
    dtype: DType
    offset: int
    shape: Ints
    strides: Ints

    @classmethod
    def dense(cls, buffer: Buffer, dtype: DType, shape: Ints) -> View:
        return cls(buffer, dtype, 0, shape, dense_strides(shape))

    @classmethod
    def temporary(cls, dtype: DType, shape: Ints) -> View:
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

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.buffer.data is not None

    @property
    def is_dense(self) -> bool:
        return self.same_elements(self._replace(strides=dense_strides(self.shape)))

    @property
    def has_dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] <= 1 or self.strides[-1] == 1

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for the same view of a constant in every plan. Keep `buffer.data` alive with it."""
        return id(self.buffer.data), self.offset, self.shape, self.strides

    def array(self) -> Array:
        """A constant view's elements, without a copy."""
        data = self.buffer.data
        assert data is not None
        # NumPy's stride tricks do not know ml_dtypes' types, so they work on plain bits.
        bits, width = data.view(f"u{data.itemsize}"), data.itemsize
        start = np.lib.stride_tricks.as_strided(bits, (2,), (self.offset * width,))[1:]
        strides = [stride * width for stride in self.strides]
        return np.lib.stride_tricks.as_strided(start, self.shape, strides).view(self.dtype)

    def same_elements(self, other: View) -> bool:
        return (
            self.buffer is other.buffer
            and (self.offset, self.shape) == (other.offset, other.shape)
            and all(
                size <= 1 or a == b
                for size, a, b in zip(self.shape, self.strides, other.strides, strict=True)
            )
        )

    def transpose(self, axes: Sequence[int]) -> View:
        shape, strides = self.shape, self.strides
        return self.restrided(tuple([shape[i] for i in axes]), tuple([strides[i] for i in axes]))

    def restrided(self, shape: Ints, strides: Ints) -> View:
        return View(self.buffer, self.dtype, self.offset, shape, strides)

    def broadcast(self, shape: Ints) -> View:
        if shape == self.shape:
            return self
        kept = [s if size > 1 else 0 for size, s in zip(self.shape, self.strides, strict=True)]
        return self.restrided(shape, (0,) * (len(shape) - len(kept)) + tuple(kept))

    def slice(self, axis: int, start: int, size: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis] * (size > 0)
        shape[axis], strides[axis] = size, strides[axis] * step * (size > 1)
        return View(self.buffer, self.dtype, offset, tuple(shape), tuple(strides))

    def reshape(self, shape: Ints) -> View | None:
        """The same elements in another shape, if strides can express that."""
        if shape == self.shape:
            return self
        if 0 in shape:
            return self.restrided(shape, dense_strides(shape))
        runs = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]
        strides, left, stride = [], 1, 1
        for size in reversed(shape):
            while left % size:
                more, outer = runs.pop()
                if left == 1:
                    stride = outer
                elif outer != stride * left:
                    return None
                left *= more
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.restrided(shape, tuple(strides[::-1]))


def dense_strides(shape: Ints) -> Ints:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(strides[::-1])


def coalesce(views: Sequence[View], keep_last: int = 0) -> list[View]:
    """Views of one shape, with as few axes as their strides allow. The last ones may differ."""
    lead = len(views[0].shape) - keep_last
    sizes: list[int] = []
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
