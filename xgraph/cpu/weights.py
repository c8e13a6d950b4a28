"""Holds what is derived from a graph's constants, so that a new shape packs nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from xgraph.formats import storage
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints
from xgraph.lower.view import View

T = TypeVar("T")

_ALIGNMENT = 64
_LARGEST_SLAB = 32 << 20


class Weights:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._constants: dict[int, Array] = {}
        self._derived: dict[tuple[Any, ...], Any] = {}
        self._slab: Array = np.empty(0, np.uint8)
        self._allocated = 0

    def adopt(self, constants: Iterable[Array]) -> None:
        """Names the arrays that outlive a plan. Nothing is kept for others."""
        self._constants = {id(array): array for array in constants}

    def derived(self, view: View, form: tuple[Any, ...], make: Callable[[], T]) -> T:
        """What `make` gave the first time that this view was wanted in this form."""
        data = view.buffer.data
        if data is None or id(data) not in self._constants:
            return make()
        key = *view.key, *form
        if key not in self._derived:
            self._derived[key] = make()
            storage.release_pages(data)
        return self._derived[key]

    def resident(self, view: View) -> View:
        """A constant that no other program can change: a copy, if it is in a mapped file."""
        if view.buffer.data is None or not storage.is_mapped(view.buffer.data):
            return view
        whole = View.constant(view.buffer.data)
        copy = self.derived(whole, ("copy",), lambda: _copy_in_layout(whole.array()))
        return view._replace(buffer=copy.buffer)

    def allocate(self, shape: Ints, dtype: DType) -> Array:
        """Zeros, right after the last ones: kernels read ahead into the next layer's weights."""
        size = math.prod(shape) * dtype.itemsize
        if size > self._slab.size - _ALIGNMENT:
            room = max(size, min(4 * self._allocated, _LARGEST_SLAB))
            self._slab = np.zeros(room + 2 * _ALIGNMENT, np.uint8)
        start = -self._slab.__array_interface__["data"][0] % _ALIGNMENT
        array, self._slab = self._slab[start : start + size], self._slab[start + size :]
        self._allocated += size
        return array.view(dtype).reshape(shape)


def _copy_in_layout(array: Array) -> View:
    low, high = np.lib.array_utils.byte_bounds(array)
    start = array.__array_interface__["data"][0] - low
    copy = np.ndarray(array.shape, array.dtype, bytearray(high - low), start, array.strides)
    copy[...] = array
    return View.constant(copy)
