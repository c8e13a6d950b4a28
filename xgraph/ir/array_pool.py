"""`ArrayPool`: finds arrays with equal contents, so that one can stand for them all."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import numpy as np
import xxhash

from xgraph.ir.bits import bits
from xgraph.ir.dtypes import Array
from xgraph.ir.packed_int4 import PackedInt4, held_bytes

#: A smaller array takes little more room than the node that holds it.
SHARE_FROM_SIZE = 1024
_SAMPLE_LENGTH = 64


class ArrayPool:
    """It keeps no array alive. Nothing may write to an array that it has seen."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()

    def shared(self, array: Array) -> Array:
        """The first array that had this shape, dtype and bits, in any layout."""
        if array.nbytes < SHARE_FROM_SIZE:
            return array
        # A sample tells most arrays apart, which spares reading them.
        held = held_bytes(array)
        kind = array.shape, array.dtype, isinstance(array, PackedInt4) and (array.is_offset,)
        for summary in _sample, _digest:
            known = self._arrays.setdefault((*kind, summary(held)), array)
            if known is array or _have_equal_bits(held_bytes(known), held):
                return known
        return array


def _sample(array: Array) -> bytes:
    middle = array.size // 2
    return bits(array.flat[middle : middle + _SAMPLE_LENGTH]).tobytes()


def _digest(array: Array) -> bytes:
    return xxhash.xxh3_128_digest(np.ascontiguousarray(bits(array)).data)


def _have_equal_bits(a: Array, b: Array) -> bool:
    is_same_memory = (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides)
    return is_same_memory or np.array_equal(bits(a), bits(b))
