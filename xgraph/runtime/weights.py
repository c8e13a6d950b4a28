"""Holds what is derived from a graph's constants, so that a new program packs nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from xgraph.compiler.lower.view import View
from xgraph.formats import storage
from xgraph.formats.storage import ALIGNMENT
from xgraph.ir.dtypes import UINT8, Array, DType

Key = tuple[Any, ...]
#: Arrays on the CPU, and places in a device's memory elsewhere.
Derived = Sequence[Any]

_LARGEST_SLAB = 32 << 20


class Weights:
    def __init__(
        self,
        constants: Iterable[Array] = (),
        recall: Callable[[Key], Derived | None] = lambda key: None,
    ) -> None:
        """Only `constants` outlive a program, so nothing is kept for other arrays.

        `recall` returns what was `kept` under a key in an earlier session, or else None.
        """
        self._positions = {id(array): position for position, array in enumerate(constants)}
        self._recall = recall
        self.kept: dict[Key, Derived] = {}
        self._slab: Array = np.empty(0, UINT8)
        self._allocated = 0

    def apart(self) -> Weights:
        """Another that finds what this one has, and keeps to itself what it derives."""
        other = Weights(recall=self.find)
        other._positions = self._positions
        return other

    def key(self, view: View, form: Key) -> Key | None:
        """For a constant view in a form, which must hold all else that the result depends on."""
        position = self._positions.get(id(view.buffer.data))
        return None if position is None else (position, *view[2:], *form)

    def find(self, key: Key | None) -> Derived | None:
        if key is not None and key not in self.kept and (found := self._recall(key)) is not None:
            self.kept[key] = found
        return self.kept.get(key)  # type: ignore[arg-type]

    def keep(self, key: Key | None, derived: Derived) -> None:
        if key is not None:
            self.kept[key] = derived

    def derived(self, view: View, form: Key, make: Callable[[], Derived]) -> Derived:
        """What `make` gave the first time that this view was wanted in this form."""
        found = self.find(key := self.key(view, form))
        if found is None:
            self.keep(key, found := make())
            storage.release_pages(view.buffer.data)  # type: ignore[arg-type]
        return found

    def allocate(self, shape: Sequence[Any], dtype: DType) -> Array:
        """Zeros, right after the last ones: kernels read ahead into the next layer's weights."""
        size = math.prod(shape) * dtype.itemsize
        if size > self._slab.size - ALIGNMENT:
            room = max(size, min(4 * self._allocated, _LARGEST_SLAB))
            self._slab = np.zeros(room + 2 * ALIGNMENT, UINT8)
        start = -self._slab.__array_interface__["data"][0] % ALIGNMENT
        array, self._slab = self._slab[start : start + size], self._slab[start + size :]
        self._allocated += size
        return array.view(dtype).reshape(shape)
