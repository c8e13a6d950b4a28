"""`PackedInt4`: an int4 array that takes half a byte for each element."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from xgraph.ir.dtypes import INT4, UINT8, Array

#: A smaller array is not worth keeping packed.
_SMALLEST = 4096
_SIGN_BITS = 0x88


class PackedInt4(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for a constant's dense, read-only array, which NumPy cannot hold in 4 bits.

    Whatever asks for elements gets a copy of them all, a byte each. Only what reads `pairs` does
    not, as saving and packing for the CPU do.
    """

    dtype, itemsize = INT4, 1

    def __init__(self, pairs: Array, is_offset: bool) -> None:
        #: Two neighbours of the last axis in each byte, the first in the low half.
        self.pairs = pairs
        #: Whether they are stored as the number plus 8, rather than in two's complement.
        self.is_offset = is_offset
        self.shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
        self.ndim, self.size, self.nbytes = pairs.ndim, 2 * pairs.size, 2 * pairs.size
        self.strides = tuple(int(np.prod(self.shape[i + 1 :])) for i in range(self.ndim))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = _unpacked(self.pairs, self.shape, self.is_offset)
        return array if dtype is None else array.astype(dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __iter__(self) -> Any:
        return iter(np.asarray(self))

    def __getattr__(self, name: str) -> Any:
        # The address of a copy would outlive it.
        if name.startswith("_") or name == "ctypes":
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


def from_pairs(pairs: Array, shape: tuple[int, ...], is_offset: bool = False) -> Array:
    """The int4 array whose rows are in these bytes. A large one goes on using them."""
    if 2 * pairs.size < _SMALLEST or shape[-1] != 2 * pairs.shape[-1]:
        return _unpacked(pairs, shape, is_offset)
    return cast(Array, PackedInt4(pairs, is_offset))  # type: ignore[abstract]


def to_pairs(array: Array) -> Array:
    """An int4 array's rows in two's complement. An odd row ends with four zero bits."""
    if isinstance(array, PackedInt4):
        return array.pairs ^ _SIGN_BITS if array.is_offset else array.pairs
    raw = np.atleast_1d(array.view(UINT8) & 15)
    high, pairs = raw[..., 1::2], raw[..., ::2].copy()
    pairs[..., : high.shape[-1]] |= high << 4
    return pairs


def held_bytes(array: Array) -> Array:
    """The NumPy array in which a constant's array really lies."""
    return array.pairs if isinstance(array, PackedInt4) else array


def _unpacked(pairs: Array, shape: tuple[int, ...], is_offset: bool) -> Array:
    spread = pairs.astype("<u2", order="C")
    spread |= spread << 4
    spread &= 0x0F0F
    spread ^= 0x0808 * is_offset
    rows = spread.view(UINT8)[..., : shape[-1] if shape else 1]
    return np.ascontiguousarray(rows).view(INT4).reshape(shape)
