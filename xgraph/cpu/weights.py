"""Holds what is derived from a graph's constants, so that a new shape packs nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from xgraph.compiler.lower.view import View
from xgraph.formats import storage
from xgraph.formats.storage import ALIGNMENT
from xgraph.ir.dtypes import UINT8, Array, DType
from xgraph.ir.node import Ints

T = TypeVar("T")
Key = tuple[Any, ...]

_LARGEST_SLAB = 32 << 20


class Weights:
    def __init__(
        self, constants: Iterable[Array] = (), recall: Callable[[Key], Any] | None = None
    ) -> None:
        """Only `constants` outlive a plan, so nothing is kept for other arrays.

        `recall` returns what was `kept` under a key in an earlier session, or else None.
        """
        self._positions = {id(array): position for position, array in enumerate(constants)}
        self._recall = recall
        self.kept: dict[Key, Any] = {}
        self._slab: Array = np.empty(0, UINT8)
        self._allocated = 0

    def derived(self, view: View, form: Key, make: Callable[[], T]) -> T:
        """What `make` gave the first time that this view was wanted in this form.

        The form must hold all else that the result depends on. `Cache` says what a result may hold.
        """
        data = view.buffer.data
        if data is None or id(data) not in self._positions:
            return make()
        key = self._positions[id(data)], view.offset, view.shape, view.strides, *form
        if key not in self.kept:
            self.kept[key] = (self._recall and self._recall(key)) or make()
            storage.release_pages(data)
        return self.kept[key]

    def allocate(self, shape: Ints, dtype: DType) -> Array:
        """Zeros, right after the last ones: kernels read ahead into the next layer's weights."""
        size = math.prod(shape) * dtype.itemsize
        if size > self._slab.size - ALIGNMENT:
            room = max(size, min(4 * self._allocated, _LARGEST_SLAB))
            self._slab = np.zeros(room + 2 * ALIGNMENT, UINT8)
        start = -self._slab.__array_interface__["data"][0] % ALIGNMENT
        array, self._slab = self._slab[start : start + size], self._slab[start + size :]
        self._allocated += size
        return array.view(dtype).reshape(shape)


def memory_of(array: Array) -> tuple[Array, int]:
    """The bytes that the array spans, and the offset of its first element among them."""
    low, high = np.lib.array_utils.byte_bounds(array)
    start, width = array.__array_interface__["data"][0] - low, array.itemsize
    whole = View.constant(array)._replace(offset=-start // width)
    return whole.restrided(((high - low) // width,), (1,)).array().view(UINT8), start
